"""Plans the two ops that trade channels for space. Their index maps divide, so they are no moves.

A tile's columns cover the coarse picture, and its rows all else. Besides the two tensors' offsets,
each axis advances two counters that the kernel decodes: the folded channel and the fine frame.
Decoding is costly, and a row does it once for all its columns.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from fastkern.layout.kernels.arguments import (
    Dimension,
    FoldConfig,
    Geometry,
    PoolFactors,
    PoolStrides,
    Prefetch,
    PrefetchConfig,
    UnfoldFactors,
    UnfoldStrides,
)
from fastkern.layout.planning import tiles
from fastkern.layout.reference import fp32_reciprocal
from fastkern.runtime import indexing
from fastkern.runtime.indexing import Axis, cdiv, divider
from fastkern.runtime.plan import Gpu, Launch, Operand, Plan, Wide

_CACHE_LINE_BYTES = 64


class _Partition(NamedTuple):
    """As much of the index space as one launch's 32-bit offsets reach."""

    out_start: int
    x_start: int
    first_channel: int
    first_frame: int
    programs: int
    geometry: Geometry


def _axis(size: int, out: int, x: int, channel: int = 0, frame: int = 0) -> Axis:
    return Axis(size, (out, x, channel, frame))


def _vectorize(coarse: Operand, fine: Operand, factor: int) -> tuple[int, int]:
    """A `FoldConfig`'s `vector_width` and `interleave`."""
    *coarse_strides, coarse_pixel_stride = coarse.strides
    *fine_strides, fine_pixel_stride = fine.strides
    fine_width = math.gcd(fine.alignment(), *fine_strides)
    if fine_pixel_stride != 1 or factor > 2 or fine_width < factor:
        return 1, 1
    if coarse_pixel_stride != 1:
        return 1, factor
    width = math.gcd(coarse.shape[-1], coarse.alignment(), *coarse_strides, fine_width // factor)
    return width, factor


def _tile(gpu: Gpu, out: Operand, x: Operand, vector_width: int) -> tiles.Tile:
    read, written = math.prod(x.shape), math.prod(out.shape)
    return tiles.choose_for_folding(gpu, read, written, x.dtype.itemsize, vector_width)


def _config(
    tile: tiles.Tile, columns: list[Axis], vector_width: int, interleave: int, min_rows: int
) -> FoldConfig:
    """A tile that is `min_rows` high, or higher where the picture is small."""
    vectors = tile.elements // (vector_width * interleave)
    picture = indexing.next_power_of_2(math.prod(axis.size for axis in columns))
    tile_columns = min(picture, vectors // min_rows)
    return FoldConfig(vectors // tile_columns, tile_columns, vector_width, interleave)


def _dimension(axes: list[Axis]) -> Dimension:
    merged = indexing.merge(axes) or axes[:1]
    return Dimension(math.prod(axis.size for axis in merged), indexing.walk(merged))


def _partitions(
    rows: list[Axis], columns: list[Axis], config: FoldConfig, out_width: int, x_width: int
) -> Iterator[_Partition]:
    """The geometries' strides count vectors of `out_width` and `x_width` elements."""
    for (out_start, x_start, channel, frame), axes in indexing.split(rows + columns, 1):
        axes = [
            Axis(size, (out // out_width, x // x_width, *counters))
            for size, (out, x, *counters) in axes
        ]
        own_rows, own_columns = _dimension(axes[: len(rows)]), _dimension(axes[len(rows) :])
        tiles_per_row = cdiv(own_columns.size, config.tile_columns)
        programs = cdiv(own_rows.size, config.tile_rows) * tiles_per_row
        geometry = Geometry(divider(tiles_per_row), own_rows, own_columns)
        yield _Partition(out_start, x_start, channel, frame, programs, geometry)


def _prefetch(gpu: Gpu, out: Operand, x: Operand, programs: int) -> Prefetch | None:
    """DRAM loses time at each turn from writing to reading, so a large output groups its reads."""
    read, written = (math.prod(each.shape) * x.dtype.itemsize for each in (x, out))
    if written < 2 * gpu.l2_bytes or not (x.is_contiguous() and out.is_contiguous()):
        return None
    # Twice as much no longer survives in L2 until its turn.
    programs_per_group = max(programs * min(gpu.l2_bytes // 25, read) // read, 1)
    lines = read // _CACHE_LINE_BYTES
    return Prefetch(divider(programs_per_group), cdiv(lines * programs_per_group, programs), lines)


def channel_to_space3d(
    gpu: Gpu,
    out: Operand,
    x: Operand,
    out_channels: int,
    ft: int,
    fs: int,
    repeats: int,
    first_chunk: bool,
) -> Plan:
    from fastkern.layout.kernels.fold import unfold_kernel

    batch, _, frames, _, _ = out.shape
    *_, height, width = x.shape
    out_b, out_c, out_t, out_h, out_w = out.strides
    x_b, x_c, x_t, x_h, x_w = x.strides
    # With a factor of two, a thread interleaves even and odd pixels and stores them at once.
    x_width, interleave = _vectorize(x, out, fs)
    out_width = x_width * interleave
    rows = [
        _axis(batch, out_b, x_b),
        _axis(out_channels, out_c, 0, channel=ft * fs * fs),
        _axis(frames, out_t, 0, frame=1),
        _axis(fs, out_h, 0, channel=fs),
    ]
    columns = [
        _axis(height, fs * out_h, x_h),
        _axis(width // x_width, x_width * fs * out_w, x_width * x_w),
        _axis(fs // interleave, out_w, 0, channel=1),
    ]
    tile = _tile(gpu, out, x, x_width)
    config = _config(tile, columns, x_width, interleave, tile.unfold_rows)
    constants = {
        "PREFETCH": PrefetchConfig(32 * tile.warps, _CACHE_LINE_BYTES // x.dtype.itemsize),
        "CONFIG": config,
        "HINTS": tile.hints,
        "ARCH": gpu.arch,
    }
    launches, parts = [], list(_partitions(rows, columns, config, out_width, x_width))
    may_prefetch = len(parts) == 1 and tile.hints.store_modifier
    for part in parts:
        coarse_frame, subframe = divmod(part.first_frame + (ft - 1 if first_chunk else 0), ft)
        arguments = {
            "out_ptr": out.pointer(part.out_start, out_width),
            "x_ptr": x.pointer(part.x_start + coarse_frame * x_t, x_width),
            "geometry": part.geometry,
            "first_channel": part.first_channel,
            "first_frame": subframe,
            "factors": UnfoldFactors(divider(ft), fs * fs, divider(repeats)),
            "x_strides": UnfoldStrides(Wide(x_c // x_width), Wide(x_t // x_width)),
            "prefetch_groups": _prefetch(gpu, out, x, part.programs) if may_prefetch else None,
        }
        grid = (part.programs, 1, 1)
        launches.append(Launch(unfold_kernel, grid, tile.warps, arguments, constants))
    return Plan(launches)


def avg_pool3d_channels(
    gpu: Gpu, out: Operand, x: Operand, out_channels: int, ft: int, fs: int, group_size: int
) -> Plan:
    from fastkern.layout.kernels.fold import pool_kernel

    batch, _, frames, height, width = out.shape
    out_b, out_c, out_t, out_h, out_w = out.strides
    x_b, _, x_t, x_h, x_w = x.strides
    # With a factor of two, neighbours in a group are neighbours in memory, and load at once.
    out_width, interleave = _vectorize(out, x, fs) if group_size % fs == 0 else (1, 1)
    x_width = out_width * interleave
    rows = [
        _axis(batch, out_b, x_b),
        _axis(frames, out_t, ft * x_t, frame=ft),
        _axis(out_channels, out_c, 0, channel=group_size),
    ]
    columns = [
        _axis(height, out_h, fs * x_h),
        _axis(width // out_width, out_width * out_w, out_width * fs * x_w),
    ]
    padding = frames * ft - x.shape[2]
    tile = _tile(gpu, out, x, out_width)
    config = _config(tile, columns, out_width, interleave, min_rows=1)
    constants = {"GROUP_SIZE": group_size, "CONFIG": config, "HINTS": tile.hints, "ARCH": gpu.arch}
    launches = []
    for part in _partitions(rows, columns, config, out_width, x_width):
        arguments = {
            "out_ptr": out.pointer(part.out_start, out_width),
            "x_ptr": x.pointer(part.x_start, x_width),
            "geometry": part.geometry,
            "first_channel": part.first_channel,
            # Only its sign matters, within a partition's reach.
            "first_frame": min(part.first_frame - padding, 0),
            "factors": PoolFactors(divider(fs), divider(ft)),
            "x_strides": PoolStrides(*(Wide(stride // x_width) for stride in x.strides[1:])),
            "padding": padding,
            "weight": fp32_reciprocal(group_size),
        }
        grid = (part.programs, 1, 1)
        launches.append(Launch(pool_kernel, grid, tile.warps, arguments, constants))
    return Plan(launches)
