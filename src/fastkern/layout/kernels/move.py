"""Copies one strided view to another, with an optional addend or fp8 rounding.

`planning/tiling.py` launches these kernels, and `arguments.py` describes their records.
"""

import triton
import triton.language as tl

from fastkern.layout.kernels.common import ADDEND, OUT, SOURCE, begin
from fastkern.runtime.device_functions import divide, locate, to_fp8_bits


@triton.jit
def _round_down(offsets: tl.tensor, MULTIPLE: tl.constexpr) -> tl.tensor:
    return (offsets.to(tl.uint32) // MULTIPLE * MULTIPLE).to(tl.int32)


@triton.jit
def _offsets(
    index: tl.tensor,
    axes: tl.tuple,
    OPERAND: tl.constexpr,
    ACCESS: tl.constexpr,
    IS_COLUMN: tl.constexpr,
) -> tl.tensor:
    """The offsets of rows or columns, computed so that Triton sees what `ACCESS` promises."""
    WIDTH: tl.constexpr = ACCESS.vector_width
    if ACCESS.along_columns != IS_COLUMN:
        offsets = _round_down(locate(index, axes, OPERAND), WIDTH)
    elif ACCESS.is_dense:
        offsets = index
    elif WIDTH > 1:
        # Triton cannot see through `locate`, and hints hold only on an operation made right here.
        start = locate(_round_down(index, WIDTH), axes, OPERAND)
        offsets = tl.max_contiguous(tl.multiple_of(start + (index & WIDTH - 1), WIDTH), WIDTH)
    else:
        # Without an alignment the hint widens no access. It only lays the lanes in this direction.
        offsets = tl.max_contiguous(locate(index, axes, OPERAND) + (index >> 31), 2)
    return offsets


@triton.jit
def _tile_offsets(
    row: tl.tensor,
    column: tl.tensor,
    geometry: tl.tuple,
    OPERAND: tl.constexpr,
    ACCESS: tl.constexpr,
    MOVE: tl.constexpr,
) -> tl.tensor:
    row_offsets = _offsets(row, geometry.rows.axes, OPERAND, ACCESS, False)
    column_offsets = _offsets(column, geometry.columns.axes, OPERAND, ACCESS, True)
    return row_offsets[:, None] + column_offsets[None, :]


@triton.jit
def _move_tile(
    tile: tl.tensor,
    out_ptr: tl.tensor,
    source_ptr: tl.tensor,
    addend_ptr: tl.tensor,
    multiplier: tl.float32,
    geometry: tl.tuple,
    MOVE: tl.constexpr,
    CONFIG: tl.constexpr,
    HINTS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """`MOVE` numbers the launch's moves, and so keeps their code apart.

    Triton 3.6 compiles a function once for all tuples with as many leaves, however they are nested.
    """
    tile_row, tile_column = divide(tile, geometry.tiles_per_row)
    row = tile_row * CONFIG.tile_rows + tl.arange(0, CONFIG.tile_rows)
    column = tile_column * CONFIG.tile_columns + tl.arange(0, CONFIG.tile_columns)
    row_mask = (row < geometry.rows.size * CONFIG.row_multiple)[:, None]
    mask = row_mask & (column < geometry.columns.size * CONFIG.column_multiple)[None, :]
    source_ptr += _tile_offsets(row, column, geometry, SOURCE, CONFIG.source, MOVE)
    out_ptr += _tile_offsets(row, column, geometry, OUT, CONFIG.out, MOVE)

    begin(HINTS, ARCH)
    value = tl.load(source_ptr, mask, eviction_policy=HINTS.load_eviction)
    if addend_ptr is not None:
        if CONFIG.addend is not None:
            addend_ptr += _tile_offsets(row, column, geometry, ADDEND, CONFIG.addend, MOVE)
            addend = tl.load(addend_ptr, mask)
        else:
            addend_ptr += locate(row, geometry.rows.axes, ADDEND)[:, None]
            addend = tl.load(addend_ptr, row_mask)
        value = value.to(tl.float32) + addend.to(tl.float32)
    if multiplier is not None:
        value = to_fp8_bits(value.to(tl.float32) * multiplier, ARCH)
    tl.store(out_ptr, value, mask)
    for copy in tl.static_range(len(geometry.copy_offsets)):
        tl.store(out_ptr + geometry.copy_offsets[copy] * CONFIG.out.vector_width, value, mask)


@triton.jit
def move_kernel(
    out_ptr: tl.tensor,
    source_ptr: tl.tensor,
    addend_ptr: tl.tensor,
    multiplier: tl.float32,
    geometry: tl.tuple,
    tiles: tl.int32,
    second_out_ptr: tl.tensor,
    second_source_ptr: tl.tensor,
    second_geometry: tl.tuple,
    CONFIG: tl.constexpr,
    SECOND_CONFIG: tl.constexpr,
    HINTS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """One tile per program. Programs past `tiles` serve the second move, if there is one."""
    tile = tl.program_id(0)
    if second_out_ptr is None or tile < tiles:
        _move_tile(
            tile, out_ptr, source_ptr, addend_ptr, multiplier, geometry, 0, CONFIG, HINTS, ARCH
        )
    else:
        _move_tile(
            tile - tiles,
            second_out_ptr,
            second_source_ptr,
            None,
            None,
            second_geometry,
            1,
            SECOND_CONFIG,
            HINTS,
            ARCH,
        )


@triton.jit
def _move_block(
    out_ptr: tl.tensor, source_ptr: tl.tensor, bias: tl.tensor, mask: tl.tensor, HINTS: tl.constexpr
) -> None:
    value = tl.load(source_ptr, mask, eviction_policy=HINTS.load_eviction)
    if bias is not None:
        value = value.to(tl.float32) + bias.to(tl.float32)
    tl.store(out_ptr, value, mask)


@triton.jit
def line_kernel(
    out_ptr: tl.tensor,
    source_ptr: tl.tensor,
    addend_ptr: tl.tensor,
    blocks_per_row: tl.tuple,
    row_axes: tl.tuple,
    columns: tl.int32,
    misalignment: tl.int32,
    BLOCK: tl.constexpr,
    VECTOR_WIDTH: tl.constexpr,
    HINTS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """A move of long, dense rows that start anywhere. Blocks start at aligned addresses.

    Both pointers lie `misalignment` elements early, which aligns them, and share their strides.
    """
    row, block = divide(tl.program_id(0), blocks_per_row)
    row_start = misalignment + locate(row, row_axes, OUT)
    start = _round_down(row_start, VECTOR_WIDTH) + block * BLOCK
    first_column = start - row_start
    lanes = tl.arange(0, BLOCK)
    out_ptr += start + lanes
    source_ptr += start + lanes

    begin(HINTS, ARCH)
    bias = None if addend_ptr is None else tl.load(addend_ptr + locate(row, row_axes, ADDEND))
    if first_column >= 0 and first_column + BLOCK <= columns:
        _move_block(out_ptr, source_ptr, bias, None, HINTS)
    else:
        column = first_column + lanes
        _move_block(out_ptr, source_ptr, bias, (column >= 0) & (column < columns), HINTS)
