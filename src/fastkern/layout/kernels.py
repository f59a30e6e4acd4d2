"""The layout kernels. `tiling.py` prepares the move and `folding.py` the other two."""

import triton
import triton.language as tl

from fastkern.runtime.device_functions import (
    divide,
    locate,
    prefetch,
    release_successor,
    to_fp8_bits,
    wait_for_predecessor,
)

OUT, SOURCE = tl.constexpr(0), tl.constexpr(1)
ADDEND = tl.constexpr(2)
CHANNEL, FRAME = tl.constexpr(2), tl.constexpr(3)


@triton.jit
def _begin(PACE: tl.constexpr, ARCH: tl.constexpr) -> None:
    """`PACE` is whether to release the next kernel at once, and hints for loads and stores."""
    wait_for_predecessor(ARCH)
    if PACE[0]:
        release_successor(ARCH)


@triton.jit
def _round_down(offsets: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    return (offsets.to(tl.uint32) // RUN * RUN).to(tl.int32)


@triton.jit
def _side_offsets(
    index: tl.tensor,
    walk: tl.tuple,
    OPERAND: tl.constexpr,
    ACCESS: tl.constexpr,
    SIDE: tl.constexpr,
) -> tl.tensor:
    """Offsets along one side, computed so that Triton sees what `views.Access` knows."""
    RUN: tl.constexpr = ACCESS[0] * ACCESS[1]
    if ACCESS[3] != SIDE:
        offsets = _round_down(locate(index, walk, OPERAND), RUN)
    elif ACCESS[4]:
        offsets = index
    elif RUN > 1:
        # Triton cannot see through `locate`, and hints hold only on an operation made right here.
        start = locate(_round_down(index, RUN), walk, OPERAND)
        offsets = tl.max_contiguous(tl.multiple_of(start + (index & RUN - 1), RUN), RUN)
    else:
        # Without an alignment the hint widens no access. It only lays the lanes along this side.
        offsets = tl.max_contiguous(locate(index, walk, OPERAND) + (index >> 31), 2)
    return offsets


@triton.jit
def _tile_offsets(
    row: tl.tensor, column: tl.tensor, geometry: tl.tuple, OPERAND: tl.constexpr, FORM: tl.constexpr
) -> tl.tensor:
    down = _side_offsets(row, geometry[1][1], OPERAND, FORM[2][OPERAND], 0)
    across = _side_offsets(column, geometry[2][1], OPERAND, FORM[2][OPERAND], 1)
    return down[:, None] + across[None, :]


@triton.jit
def _move_tile(
    tile: tl.tensor,
    out_ptr: tl.tensor,
    source_ptr: tl.tensor,
    addend_ptr: tl.tensor,
    factor: tl.float32,
    geometry: tl.tuple,
    FORM: tl.constexpr,
    PACE: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """`geometry` is (tiles across, rows, columns, copies), and `FORM` is (tile, grains, accesses).

    A side is its length in grains and its walk.
    """
    tile_row, tile_column = divide(tile, geometry[0])
    row = tile_row * FORM[0][0] + tl.arange(0, FORM[0][0])
    column = tile_column * FORM[0][1] + tl.arange(0, FORM[0][1])
    row_inside = (row < geometry[1][0] * FORM[1][0])[:, None]
    inside = row_inside & (column < geometry[2][0] * FORM[1][1])[None, :]
    source_ptr += _tile_offsets(row, column, geometry, SOURCE, FORM)
    out_ptr += _tile_offsets(row, column, geometry, OUT, FORM)

    _begin(PACE, ARCH)
    value = tl.load(source_ptr, inside, eviction_policy=PACE[1])
    if addend_ptr is not None:
        if FORM[2][ADDEND][2]:
            addend_ptr += _tile_offsets(row, column, geometry, ADDEND, FORM)
            addend = tl.load(addend_ptr, inside)
        else:
            addend = tl.load(addend_ptr + locate(row, geometry[1][1], ADDEND)[:, None], row_inside)
        value = value.to(tl.float32) + addend.to(tl.float32)
    if factor is not None:
        value = to_fp8_bits(value.to(tl.float32) * factor, ARCH)
    tl.store(out_ptr, value, inside)
    for copy in tl.static_range(len(geometry[3])):
        tl.store(out_ptr + geometry[3][copy] * (FORM[2][OUT][0] * FORM[2][OUT][1]), value, inside)


@triton.jit
def move_kernel(
    out_ptr: tl.tensor,
    source_ptr: tl.tensor,
    addend_ptr: tl.tensor,
    factor: tl.float32,
    geometry: tl.tuple,
    tiles: tl.int32,
    second_out_ptr: tl.tensor,
    second_source_ptr: tl.tensor,
    second_geometry: tl.tuple,
    FORM: tl.constexpr,
    SECOND_FORM: tl.constexpr,
    PACE: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """Programs past `tiles` serve the second move, if there is one."""
    tile = tl.program_id(0)
    if second_out_ptr is None or tile < tiles:
        _move_tile(tile, out_ptr, source_ptr, addend_ptr, factor, geometry, FORM, PACE, ARCH)
    else:
        _move_tile(
            tile - tiles,
            second_out_ptr,
            second_source_ptr,
            None,
            None,
            second_geometry,
            SECOND_FORM,
            PACE,
            ARCH,
        )


@triton.jit
def _move_run(
    out_ptr: tl.tensor, source_ptr: tl.tensor, bias: tl.tensor, mask: tl.tensor, PACE: tl.constexpr
) -> None:
    value = tl.load(source_ptr, mask, eviction_policy=PACE[1])
    if bias is not None:
        value = value.to(tl.float32) + bias.to(tl.float32)
    tl.store(out_ptr, value, mask)


@triton.jit
def line_kernel(
    out_ptr: tl.tensor,
    source_ptr: tl.tensor,
    addend_ptr: tl.tensor,
    blocks_per_line: tl.tuple,
    walk: tl.tuple,
    length: tl.int32,
    lead: tl.int32,
    BLOCK: tl.constexpr,
    RUN: tl.constexpr,
    PACE: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """A move of long, dense lines that start anywhere. Blocks start at aligned output addresses.

    Both pointers lie `lead` elements early, which aligns them, and share their strides.
    """
    line, block = divide(tl.program_id(0), blocks_per_line)
    line_start = lead + locate(line, walk, OUT)
    start = _round_down(line_start, RUN) + block * BLOCK
    first_column = start - line_start
    lanes = tl.arange(0, BLOCK)
    out_ptr += start + lanes
    source_ptr += start + lanes

    _begin(PACE, ARCH)
    bias = None if addend_ptr is None else tl.load(addend_ptr + locate(line, walk, ADDEND))
    if first_column >= 0 and first_column + BLOCK <= length:
        _move_run(out_ptr, source_ptr, bias, None, PACE)
    else:
        column = first_column + lanes
        _move_run(out_ptr, source_ptr, bias, (column >= 0) & (column < length), PACE)


@triton.jit
def _runs(starts: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    """The offsets of a tile of runs, from starts that count runs."""
    return (starts * RUN)[:, None] + tl.arange(0, RUN)[None, :]


@triton.jit
def _fold_tile(geometry: tl.tuple, SHAPE: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The block's rows and columns, and which pairs exist. A side is its length and its walk."""
    tile_row, tile_column = divide(tl.program_id(0), geometry[0])
    # Flat, because Triton would lay its lanes down the rows of a two-dimensional tile.
    index = tl.arange(0, SHAPE[0] * SHAPE[1])
    row = tile_row * SHAPE[0] + index // SHAPE[1]
    column = tile_column * SHAPE[1] + index % SHAPE[1]
    return row, column, (row < geometry[1][0]) & (column < geometry[2][0])


@triton.jit
def _read_ahead(x_ptr: tl.tensor, bursts: tl.tuple, BURST: tl.constexpr) -> None:
    """The first blocks of each period fetch the next period's input, a line per thread.

    `bursts` is (a period's blocks, its lines, all lines) and `BURST` is (threads, line length).
    """
    period, block = divide(tl.program_id(0), bursts[0])
    if block * BURST[0] < bursts[1]:
        own = block * BURST[0] + tl.arange(0, BURST[0])
        line = (period + 1) * bursts[1] + own
        prefetch(x_ptr + line * BURST[1], (own < bursts[1]) & (line < bursts[2]))


@triton.jit
def unfold_kernel(
    out_ptr: tl.tensor,
    x_ptr: tl.tensor,
    geometry: tl.tuple,
    first_channel: tl.int32,
    first_frame: tl.int32,
    factors: tl.tuple,
    x_strides: tl.tuple,
    bursts: tl.tuple,
    BURST: tl.constexpr,
    SHAPE: tl.constexpr,
    VECTOR: tl.constexpr,
    PHASES: tl.constexpr,
    PACE: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """`channel_to_space3d`. Strides count runs: `VECTOR` in `x`, `VECTOR * PHASES` in `out`."""
    if bursts is not None:
        _read_ahead(x_ptr, bursts, BURST)
    row, column, inside = _fold_tile(geometry, SHAPE)
    down, across = geometry[1][1], geometry[2][1]
    frame, later = divide(first_frame + locate(row, down, FRAME), factors[0])
    folded = first_channel + locate(row, down, CHANNEL) + later * factors[1]
    if PHASES == 1:
        folded += locate(column, across, CHANNEL)
    x_ptr += _runs(locate(column, across, SOURCE), VECTOR)
    picture = locate(row, down, SOURCE) + frame * x_strides[1]
    out_ptr += _runs(locate(row, down, OUT) + locate(column, across, OUT), VECTOR * PHASES)

    _begin(PACE, ARCH)
    start = (picture + divide(folded, factors[2])[0] * x_strides[0]) * VECTOR
    value = tl.load(x_ptr + start[:, None], inside[:, None], eviction_policy=PACE[1])
    if PHASES == 2:
        start = (picture + divide(folded + 1, factors[2])[0] * x_strides[0]) * VECTOR
        odd = tl.load(x_ptr + start[:, None], inside[:, None], eviction_policy=PACE[1])
        value = tl.reshape(tl.join(value, odd), (SHAPE[0] * SHAPE[1], 2 * VECTOR))
    tl.store(out_ptr, value, inside[:, None], cache_modifier=PACE[2])


@triton.jit
def pool_kernel(
    out_ptr: tl.tensor,
    x_ptr: tl.tensor,
    geometry: tl.tuple,
    first_channel: tl.int32,
    first_frame: tl.int32,
    factors: tl.tuple,
    x_strides: tl.tuple,
    padding: tl.int32,
    weight: tl.float32,
    SHAPE: tl.constexpr,
    GROUP: tl.constexpr,
    VECTOR: tl.constexpr,
    PHASES: tl.constexpr,
    PACE: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """`avg_pool3d_channels`. Strides count runs: `VECTOR * PHASES` in `x`, `VECTOR` in `out`."""
    row, column, inside = _fold_tile(geometry, SHAPE)
    down, across = geometry[1][1], geometry[2][1]
    frame = first_frame + locate(row, down, FRAME)
    folded = first_channel + locate(row, down, CHANNEL)
    x_ptr += _runs(locate(row, down, SOURCE) + locate(column, across, SOURCE), VECTOR * PHASES)
    out_ptr += _runs(locate(row, down, OUT) + locate(column, across, OUT), VECTOR)

    _begin(PACE, ARCH)
    for member in tl.static_range(0, GROUP, PHASES):
        rest, right = divide(folded + member, factors[0])
        rest, below = divide(rest, factors[0])
        channel, later = divide(rest, factors[1])
        start = channel * x_strides[0] + (later - padding) * x_strides[1]
        start = (start + below * x_strides[2] + right * x_strides[3]) * (VECTOR * PHASES)
        is_real = (inside & (frame + later >= 0))[:, None]
        value = tl.load(x_ptr + start[:, None], is_real, other=0.0, eviction_policy=PACE[1])
        value = value.to(tl.float32)
        if PHASES == 2:
            value, odd = tl.split(tl.reshape(value, (SHAPE[0] * SHAPE[1], VECTOR, 2)))
        if member == 0:
            total = value
        else:
            total += value
        if PHASES == 2:
            total += odd
    tl.store(out_ptr, total * weight, inside[:, None])
