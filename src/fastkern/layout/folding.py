"""Plans the two ops that trade channels for space. Their index maps divide, so they are no moves.

A tile's columns run over the coarse picture, and its rows over all else. Besides the two tensors'
offsets, each axis advances two counters that the kernel decodes: the folded channel and the fine
frame. Decoding is costly, and a row does it once for all its columns.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from fastkern.layout import tiles
from fastkern.layout.reference import fp32_reciprocal
from fastkern.runtime import indexing
from fastkern.runtime.indexing import Axis
from fastkern.runtime.plan import Gpu, Launch, Operand, Plan, Wide

_LINE_BYTES = 64


class _Piece(NamedTuple):
    """One launch's share of the space, by where it starts."""

    out_start: int
    x_start: int
    channel: int
    frame: int
    grid: tuple[int, int, int]
    geometry: tuple[Any, ...]


def _axis(size: int, out: int, x: int, channel: int = 0, frame: int = 0) -> Axis:
    return Axis(size, (out, x, channel, frame))


def _runs(coarse: Operand, fine: Operand, factor: int) -> tuple[int, int]:
    """How many coarse elements a thread takes along the width, and how many fine ones for each."""
    fine_run = math.gcd(fine.alignment(), *fine.strides[:4])
    if fine.strides[4] != 1 or factor > 2 or fine_run < factor:
        return 1, 1
    if coarse.strides[4] != 1:
        return 1, factor
    divisors = coarse.shape[4], coarse.alignment(), *coarse.strides[:4], fine_run // factor
    return math.gcd(*divisors), factor


def _tile(gpu: Gpu, out: Operand, x: Operand, vector: int) -> tiles.Tile:
    read, written = math.prod(x.shape), math.prod(out.shape)
    return tiles.choose_for_folding(gpu, read, written, x.dtype.itemsize, vector)


def _shape(tile: tiles.Tile, columns: list[Axis], run: int, rows: int) -> tuple[int, int]:
    """Rows and columns of a tile that is `rows` high, or higher where the picture is small."""
    vectors = tile.elements // run
    width = min(indexing.next_power_of_2(math.prod(axis.size for axis in columns)), vectors // rows)
    return vectors // width, width


def _pieces(
    rows: list[Axis], columns: list[Axis], shape: tuple[int, int], runs: tuple[int, int]
) -> Iterator[_Piece]:
    for starts, axes in indexing.split(rows + columns, 1):
        axes = [
            Axis(size, (out // runs[0], x // runs[1], *counters))
            for size, (out, x, *counters) in axes
        ]
        sides = [
            indexing.merge(side) or side[:1] for side in (axes[: len(rows)], axes[len(rows) :])
        ]
        counts = [math.prod(axis.size for axis in side) for side in sides]
        down, across = map(indexing.cdiv, counts, shape)
        geometry = indexing.divider(across), *zip(counts, map(indexing.walk, sides), strict=True)
        out_start, x_start, channel, frame = starts
        yield _Piece(out_start, x_start, channel, frame, (down * across, 1, 1), geometry)


def _bursts(gpu: Gpu, out: Operand, x: Operand, blocks: int) -> tuple[Any, ...] | None:
    """DRAM loses time at each turn between writing and reading, so a flood reads in bursts."""
    read, written = (math.prod(each.shape) * x.dtype.itemsize for each in (x, out))
    if written < 2 * gpu.l2_bytes or not (x.is_contiguous() and out.is_contiguous()):
        return None
    # Twice as much no longer survives in L2 until its turn.
    period = max(blocks * min(gpu.l2_bytes // 25, read) // read, 1)
    lines = read // _LINE_BYTES
    return indexing.divider(period), indexing.cdiv(lines * period, blocks), lines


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
    from fastkern.layout import kernels

    out_b, out_c, out_t, out_h, out_w = out.strides
    x_b, x_c, x_t, x_h, x_w = x.strides
    # With a factor of two, a thread interleaves both phases and stores them together.
    vector, phases = _runs(x, out, fs)
    rows = [
        _axis(out.shape[0], out_b, x_b),
        _axis(out_channels, out_c, 0, channel=ft * fs * fs),
        _axis(out.shape[2], out_t, 0, frame=1),
        _axis(fs, out_h, 0, channel=fs),
    ]
    columns = [
        _axis(x.shape[3], fs * out_h, x_h),
        _axis(x.shape[4] // vector, vector * fs * out_w, vector * x_w),
        _axis(fs // phases, out_w, 0, channel=1),
    ]
    tile = _tile(gpu, out, x, vector)
    shape = _shape(tile, columns, vector * phases, tile.rows)
    constants: dict[str, Any] = {
        "SHAPE": shape,
        "VECTOR": vector,
        "PHASES": phases,
        "PACE": tile.pace,
    }
    constants["BURST"] = 32 * tile.warps, _LINE_BYTES // x.dtype.itemsize
    launches, pieces = [], list(_pieces(rows, columns, shape, (vector * phases, vector)))
    is_one_flood = len(pieces) == 1 and tile.store_modifier
    for piece in pieces:
        coarse_frame, fine_frame = divmod(piece.frame + (ft - 1 if first_chunk else 0), ft)
        arguments = {
            "out_ptr": out.pointer(piece.out_start, vector * phases),
            "x_ptr": x.pointer(piece.x_start + coarse_frame * x_t, vector),
            "geometry": piece.geometry,
            "first_channel": piece.channel,
            "first_frame": fine_frame,
            "factors": (indexing.divider(ft), fs * fs, indexing.divider(repeats)),
            "x_strides": (Wide(x_c // vector), Wide(x_t // vector)),
            "bursts": _bursts(gpu, out, x, piece.grid[0]) if is_one_flood else None,
        }
        launches.append(
            Launch(
                kernels.unfold_kernel,
                piece.grid,
                tile.warps,
                arguments,
                constants | {"ARCH": gpu.arch},
            )
        )
    return Plan(launches)


def avg_pool3d_channels(
    gpu: Gpu, out: Operand, x: Operand, out_channels: int, ft: int, fs: int, group_size: int
) -> Plan:
    from fastkern.layout import kernels

    batch, _, frames, height, width = out.shape
    out_b, out_c, out_t, out_h, out_w = out.strides
    x_b, _, x_t, x_h, x_w = x.strides
    # With a factor of two, neighbours in a group are neighbours in memory, and load together.
    vector, phases = _runs(out, x, fs) if group_size % fs == 0 else (1, 1)
    run = vector * phases
    rows = [
        _axis(batch, out_b, x_b),
        _axis(frames, out_t, ft * x_t, frame=ft),
        _axis(out_channels, out_c, 0, channel=group_size),
    ]
    columns = [
        _axis(height, out_h, fs * x_h),
        _axis(width // vector, vector * out_w, vector * fs * x_w),
    ]
    padding = frames * ft - x.shape[2]
    tile = _tile(gpu, out, x, vector)
    shape = _shape(tile, columns, run, rows=1)
    constants = {"SHAPE": shape, "GROUP": group_size, "VECTOR": vector, "PHASES": phases}
    constants |= {"PACE": tile.pace, "ARCH": gpu.arch}
    launches = []
    for piece in _pieces(rows, columns, shape, (vector, run)):
        arguments = {
            "out_ptr": out.pointer(piece.out_start, vector),
            "x_ptr": x.pointer(piece.x_start, run),
            "geometry": piece.geometry,
            "first_channel": piece.channel,
            # Only its sign matters, within a piece's reach.
            "first_frame": min(piece.frame - padding, 0),
            "factors": (indexing.divider(fs), indexing.divider(ft)),
            "x_strides": tuple(Wide(stride // run) for stride in x.strides[1:]),
            "padding": padding,
            "weight": fp32_reciprocal(group_size),
        }
        launches.append(Launch(kernels.pool_kernel, piece.grid, tile.warps, arguments, constants))
    return Plan(launches)
