"""Lays tiles over a move, so that both its loads and its stores are coalesced."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from fastkern.layout import tiles
from fastkern.layout.views import LONG_ROW, OUT, SOURCE, Move, Piece, pieces_of
from fastkern.runtime import indexing
from fastkern.runtime.plan import MAX_ALIGNMENT, Gpu, Launch, Plan, Pointer, Wide

_LONG_LINE = 8192


class _Tiling(NamedTuple):
    """One piece of a move as `kernels._move_tile` takes it."""

    tiles: int
    geometry: tuple[Any, ...]
    form: tuple[Any, ...]


def _shape(tile: tiles.Tile, rows: int, columns: int, transposes: bool) -> tuple[int, int]:
    rows, columns = map(indexing.next_power_of_2, (rows, columns))
    if not transposes:
        width = tile.elements if rows == 1 else min(max(columns // 8, LONG_ROW), tile.elements)
    elif rows * tile.side < tile.elements:
        width = tile.elements // rows
    else:
        width = min(columns, tile.side)
    return tile.elements // width, width


def _tiling(tile: tiles.Tile, piece: Piece) -> _Tiling:
    rows, columns = sides = piece.sides
    counts = [math.prod(axis.size for axis in side) for side in sides]
    grains = [math.gcd(side[-1].size, MAX_ALIGNMENT) for side in sides]
    shape = _shape(tile, counts[0], counts[1], piece.transposes)
    down, across = map(indexing.cdiv, counts, shape)
    geometry = (
        indexing.divider(across),
        (counts[0] // grains[0], indexing.walk(rows)),
        (counts[1] // grains[1], indexing.walk(columns)),
        tuple(Wide(distance // piece.accesses[OUT].run) for distance in piece.move.copies),
    )
    form = shape, tuple(grains), tuple(map(tuple, piece.accesses))
    return _Tiling(down * across, geometry, form)


def _launch(gpu: Gpu, tile: tiles.Tile, piece: Piece, other: Piece | None = None) -> Launch:
    from fastkern.layout import kernels

    first, second = _tiling(tile, piece), other and _tiling(tile, other)
    out, source = piece.pointers[:2]
    second_out, second_source = other.pointers if other else (None, None)
    arguments = {
        "out_ptr": out,
        "source_ptr": source,
        "addend_ptr": piece.addend,
        "factor": piece.move.factor,
        "geometry": first.geometry,
        "tiles": first.tiles,
        "second_out_ptr": second_out,
        "second_source_ptr": second_source,
        "second_geometry": second and second.geometry,
    }
    constants = {"FORM": first.form, "SECOND_FORM": second and second.form}
    pace = {"PACE": tile.pace, "ARCH": gpu.arch}
    grid = (first.tiles + (second.tiles if second else 0), 1, 1)
    return Launch(kernels.move_kernel, grid, tile.warps, arguments, constants | pace)


def _phase(piece: Piece, operand: int) -> int:
    view = (piece.move.out, piece.move.source)[operand]
    return (view.operand.misalignment + piece.pointers[operand].byte_offset) % MAX_ALIGNMENT


def _has_odd_lines(piece: Piece) -> bool:
    """Whether long lines start at odd addresses, but at the same ones on both sides."""
    out, source, *addend = piece.accesses
    return (
        piece.sides[1][-1].size >= _LONG_LINE
        and piece.move.factor is None
        and all(access.densest == 1 and access.is_plain for access in (out, source))
        and not any(access.varies for access in addend)
        and piece.pointers[OUT].alignment < MAX_ALIGNMENT
        and _phase(piece, OUT) == _phase(piece, SOURCE)
        and all(axis.strides[OUT] == axis.strides[SOURCE] for axis in piece.sides[0])
    )


def _line_launch(gpu: Gpu, tile: tiles.Tile, piece: Piece) -> Launch:
    from fastkern.layout import kernels

    lines, (columns,) = piece.sides
    out, source = piece.pointers[:2]
    out_phase = _phase(piece, OUT)
    run = MAX_ALIGNMENT // out.dtype.itemsize
    blocks_per_line = indexing.cdiv(columns.size + run - 1, tile.elements)

    def early(pointer: Pointer) -> Pointer:
        return pointer._replace(
            byte_offset=pointer.byte_offset - out_phase, alignment=MAX_ALIGNMENT
        )

    arguments = {
        "out_ptr": early(out),
        "source_ptr": early(source),
        "addend_ptr": piece.addend,
        "blocks_per_line": indexing.divider(blocks_per_line),
        "walk": indexing.walk(lines),
        "length": columns.size,
        "lead": out_phase // out.dtype.itemsize,
    }
    constants = {"BLOCK": tile.elements, "RUN": run, "PACE": tile.pace, "ARCH": gpu.arch}
    grid = (blocks_per_line * math.prod(axis.size for axis in lines), 1, 1)
    return Launch(kernels.line_kernel, grid, tile.warps, arguments, constants)


def plan_moves(gpu: Gpu, *moves: Move) -> Plan:
    """Two moves without an epilogue share a launch."""
    pieces = [piece for move in moves if 0 not in move.out.shape for piece in pieces_of(move)]
    elements = sum(math.prod(move.out.shape) for move in moves)
    first = pieces[0]
    tensors = [p for p, access in zip(first.pointers, first.accesses, strict=True) if access.varies]
    element_bytes = sum(pointer.dtype.itemsize for pointer in tensors)
    element_bytes += len(first.move.copies) * tensors[OUT].dtype.itemsize
    is_narrow = any(pointer.alignment < MAX_ALIGNMENT for pointer in tensors)
    tile = tiles.choose(gpu, elements, elements * element_bytes, is_narrow)
    if tile is tiles.NARROW and all(map(_has_odd_lines, pieces)):
        return Plan([_line_launch(gpu, tile, piece) for piece in pieces])
    if tile is tiles.NARROW and tensors[OUT].alignment < 4 < tensors[SOURCE].alignment:
        # Measured 10% quicker where only the stores are narrow, and slower everywhere else.
        tile = tile._replace(release_early=True)
    if tile is tiles.CACHED and not (first.transposes or first.accesses[-1].varies):
        tile = tiles.IN_PLACE
    if len(moves) == len(pieces) == 2:
        return Plan([_launch(gpu, tile, *pieces)])
    return Plan([_launch(gpu, tile, piece) for piece in pieces])
