"""The records that the planners fill and the kernels read.

A kernel takes the `Config`s and `Hints` at compile time, so each new value of one compiles.
"""

from __future__ import annotations

from typing import NamedTuple

from fastkern.runtime.indexing import Walk

Divider = tuple[int, int, int]
"""What `indexing.divider` returns."""

OUT, SOURCE, ADDEND = 0, 1, 2
"""The order of an axis's strides."""
CHANNEL, FRAME = 2, 3
"""The folding kernels have no addend. Their axes also advance a folded channel and a fine frame."""


class Hints(NamedTuple):
    """What changes a kernel's speed but not its result."""

    release_early: bool = True
    """Whether the next kernel may start before this one's loads."""
    load_eviction: str = ""
    store_modifier: str = ""


class Dimension(NamedTuple):
    """The rows or the columns of a tiled matrix."""

    size: int
    """A move counts it in units of its `MoveConfig`'s `row_multiple` or `column_multiple`."""
    axes: Walk


class Geometry(NamedTuple):
    """An index space as a matrix, which the programs tile in row-major order."""

    tiles_per_row: Divider
    rows: Dimension
    columns: Dimension
    copy_offsets: tuple[int, ...] = ()
    """A move also stores each element this many vectors from its place in the output."""


class Access(NamedTuple):
    """How a tile reads or writes one tensor."""

    vector_width: int
    """Elements per load or store."""
    along_columns: bool
    """Whether vectors and adjacent lanes advance the column rather than the row."""
    is_dense: bool
    """Whether, in that direction, an index is its own offset."""


class MoveConfig(NamedTuple):
    tile_rows: int
    tile_columns: int
    row_multiple: int
    """Divides the number of rows, which tells Triton that a vector's elements share a mask."""
    column_multiple: int
    out: Access
    source: Access
    addend: Access | None
    """None also for an addend with one value per row."""


class FoldConfig(NamedTuple):
    tile_rows: int
    tile_columns: int
    vector_width: int
    """Elements of the coarse picture per load or store."""
    interleave: int
    """Elements of the fine picture that a thread takes for each of those: 1 or 2."""


class Prefetch(NamedTuple):
    """Cuts the grid into groups of programs, each of which prefetches the next one's input."""

    programs_per_group: Divider
    lines_per_group: int
    """Cache lines."""
    lines: int


class PrefetchConfig(NamedTuple):
    threads: int
    line_elements: int


class UnfoldFactors(NamedTuple):
    temporal: Divider
    spatial_squared: int
    repeats: Divider


class UnfoldStrides(NamedTuple):
    """The input's, in vectors."""

    channel: int
    frame: int


class PoolFactors(NamedTuple):
    spatial: Divider
    temporal: Divider


class PoolStrides(NamedTuple):
    """The input's, in vectors."""

    channel: int
    frame: int
    height: int
    width: int


class PixelConfig(NamedTuple):
    """A program takes `pixels` of one line of a picture, each as `chunks` runs of channels."""

    channels: int
    chunk: int
    chunks: int
    pixels: int


class Lines(NamedTuple):
    """Divides a program's number into its batch item, frame, line, and tile of that line."""

    frames: Divider
    height: Divider
    tiles: Divider


class SplitAxis(NamedTuple):
    """An axis that may be two in memory. Strides count vectors."""

    inner_size: Divider
    outer_stride: int
    inner_stride: int


class Video(NamedTuple):
    """Where a channels-last input keeps its pixels. Strides count vectors."""

    batch_stride: int
    frame: SplitAxis
    line: SplitAxis
    pixel: SplitAxis
    channel_stride: int


class ConvInputSizes(NamedTuple):
    """Those of `x`, and of what the result adds to them."""

    frames: int
    height: int
    width: int
    history: int
    cached_frames: int
    padding: int


class ConvInputSteps(NamedTuple):
    """Which steps a call takes, as 0 or 1. They are arguments, so that no choice compiles."""

    bias: int
    residual: int
    norm: int
    silu: int
    keep_sum: int


class ConvInputWidths(NamedTuple):
    """Each input's elements per load. Above 1, its channels are adjacent."""

    x: int
    bias: int
    residual: int
    norm_weight: int
    cache: int


class PoolConfig(NamedTuple):
    """`outputs` adjacent channels of the result take all of `inputs` adjacent ones of `x`."""

    factor_t: int
    factor_s: int
    group_size: int
    inputs: int
    outputs: int
    vector_width: int
