"""Trades channels for time and space.

`planning/folding.py` launches these kernels, and `arguments.py` describes their records. Strides
count vectors: `vector_width` elements of the coarse tensor, `interleave` times as many of the fine.
"""

import triton
import triton.language as tl

from fastkern.layout.kernels.common import CHANNEL, FRAME, OUT, SOURCE, begin
from fastkern.runtime.device_functions import divide, locate, prefetch


@triton.jit
def _element_offsets(vectors: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """One row of `WIDTH` offsets for each offset that counts vectors."""
    return (vectors * WIDTH)[:, None] + tl.arange(0, WIDTH)[None, :]


@triton.jit
def _tile(geometry: tl.tuple, CONFIG: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The row, column and mask of each of the program's vectors."""
    tile_row, tile_column = divide(tl.program_id(0), geometry.tiles_per_row)
    # Flat, because Triton would lay its lanes down the rows of a two-dimensional tile.
    index = tl.arange(0, CONFIG.tile_rows * CONFIG.tile_columns)
    row = tile_row * CONFIG.tile_rows + index // CONFIG.tile_columns
    column = tile_column * CONFIG.tile_columns + index % CONFIG.tile_columns
    return row, column, (row < geometry.rows.size) & (column < geometry.columns.size)


@triton.jit
def _prefetch_next_group(x_ptr: tl.tensor, groups: tl.tuple, CONFIG: tl.constexpr) -> None:
    """The first programs of each group fetch the next group's input, a cache line per thread."""
    group, program = divide(tl.program_id(0), groups.programs_per_group)
    if program * CONFIG.threads < groups.lines_per_group:
        thread = program * CONFIG.threads + tl.arange(0, CONFIG.threads)
        line = (group + 1) * groups.lines_per_group + thread
        pointers = x_ptr + line * CONFIG.line_elements
        prefetch(pointers, (thread < groups.lines_per_group) & (line < groups.lines))


@triton.jit
def unfold_kernel(
    out_ptr: tl.tensor,
    x_ptr: tl.tensor,
    geometry: tl.tuple,
    first_channel: tl.int32,
    first_frame: tl.int32,
    factors: tl.tuple,
    x_strides: tl.tuple,
    prefetch_groups: tl.tuple,
    PREFETCH: tl.constexpr,
    CONFIG: tl.constexpr,
    HINTS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """`channel_to_space3d`: `x` is coarse and `out` is fine."""
    WIDTH: tl.constexpr = CONFIG.vector_width
    if prefetch_groups is not None:
        _prefetch_next_group(x_ptr, prefetch_groups, PREFETCH)
    row, column, mask = _tile(geometry, CONFIG)
    row_axes, column_axes = geometry.rows.axes, geometry.columns.axes
    frame, subframe = divide(first_frame + locate(row, row_axes, FRAME), factors.temporal)
    folded = first_channel + locate(row, row_axes, CHANNEL) + subframe * factors.spatial_squared
    if CONFIG.interleave == 1:
        folded += locate(column, column_axes, CHANNEL)
    x_ptr += _element_offsets(locate(column, column_axes, SOURCE), WIDTH)
    picture = locate(row, row_axes, SOURCE) + frame * x_strides.frame
    out_vectors = locate(row, row_axes, OUT) + locate(column, column_axes, OUT)
    out_ptr += _element_offsets(out_vectors, WIDTH * CONFIG.interleave)

    begin(HINTS, ARCH)
    channel, _ = divide(folded, factors.repeats)
    start = (picture + channel * x_strides.channel) * WIDTH
    value = tl.load(x_ptr + start[:, None], mask[:, None], eviction_policy=HINTS.load_eviction)
    if CONFIG.interleave == 2:
        channel, _ = divide(folded + 1, factors.repeats)
        start = (picture + channel * x_strides.channel) * WIDTH
        odd = tl.load(x_ptr + start[:, None], mask[:, None], eviction_policy=HINTS.load_eviction)
        value = tl.reshape(tl.join(value, odd), (CONFIG.tile_rows * CONFIG.tile_columns, 2 * WIDTH))
    tl.store(out_ptr, value, mask[:, None], cache_modifier=HINTS.store_modifier)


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
    GROUP_SIZE: tl.constexpr,
    CONFIG: tl.constexpr,
    HINTS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """`avg_pool3d_channels`: `x` is fine and `out` is coarse."""
    WIDTH: tl.constexpr = CONFIG.vector_width
    X_WIDTH: tl.constexpr = WIDTH * CONFIG.interleave
    row, column, mask = _tile(geometry, CONFIG)
    row_axes, column_axes = geometry.rows.axes, geometry.columns.axes
    frame = first_frame + locate(row, row_axes, FRAME)
    folded = first_channel + locate(row, row_axes, CHANNEL)
    x_vectors = locate(row, row_axes, SOURCE) + locate(column, column_axes, SOURCE)
    x_ptr += _element_offsets(x_vectors, X_WIDTH)
    out_ptr += _element_offsets(
        locate(row, row_axes, OUT) + locate(column, column_axes, OUT), WIDTH
    )

    begin(HINTS, ARCH)
    for member in tl.static_range(0, GROUP_SIZE, CONFIG.interleave):
        rest, right = divide(folded + member, factors.spatial)
        rest, below = divide(rest, factors.spatial)
        channel, subframe = divide(rest, factors.temporal)
        start = channel * x_strides.channel + (subframe - padding) * x_strides.frame
        start = (start + below * x_strides.height + right * x_strides.width) * X_WIDTH
        exists = (mask & (frame + subframe >= 0))[:, None]
        value = tl.load(x_ptr + start[:, None], exists, 0.0, eviction_policy=HINTS.load_eviction)
        value = value.to(tl.float32)
        if CONFIG.interleave == 2:
            pairs = tl.reshape(value, (CONFIG.tile_rows * CONFIG.tile_columns, WIDTH, 2))
            value, odd = tl.split(pairs)
        if member == 0:
            total = value
        else:
            total += value
        if CONFIG.interleave == 2:
            total += odd
    tl.store(out_ptr, total * weight, mask[:, None])
