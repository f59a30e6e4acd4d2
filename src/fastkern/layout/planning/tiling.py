"""Lays tiles over a move, so that both its loads and its stores are coalesced."""

from __future__ import annotations

import math
from typing import NamedTuple

from fastkern.layout.kernels.arguments import OUT, SOURCE, Dimension, Geometry, Hints, MoveConfig
from fastkern.layout.planning import tiles
from fastkern.layout.planning.views import MIN_ROW_LENGTH, Move, Move2d, View, split_2d
from fastkern.runtime import indexing
from fastkern.runtime.indexing import cdiv, next_power_of_2
from fastkern.runtime.plan import MAX_ALIGNMENT, Gpu, Launch, Plan, Pointer, Wide

# With no more rows than this, a large tile of several would hang far over the last.
_FEW_ROWS = 16
_MIN_LINE_KERNEL_COLUMNS = 8192


class _Tiling(NamedTuple):
    tiles: int
    geometry: Geometry
    config: MoveConfig


def _tile_columns(tile: tiles.Tile, rows: int, columns: int, transposes: bool) -> int:
    """Each width is a kernel to compile, so there are few."""
    rows, columns = next_power_of_2(rows), next_power_of_2(columns)
    if not transposes:
        if rows == 1 or (rows <= _FEW_ROWS and tile is not tiles.SMALL):
            return tile.elements
        return tile.copy_columns if columns >= 8 * tile.copy_columns else MIN_ROW_LENGTH
    if tile is tiles.SMALL:
        # Powers of four: a small call has lanes to spare.
        rows, columns = (4 ** (size.bit_length() // 2) for size in (rows, columns))
    if rows * tile.transpose_columns < tile.elements:
        return tile.elements // rows
    return min(columns, tile.transpose_columns)


def _tiling(tile: tiles.Tile, part: Move2d) -> _Tiling:
    rows, columns = (math.prod(axis.size for axis in axes) for axes in (part.rows, part.columns))
    tile_columns = _tile_columns(tile, rows, columns, part.transposes)
    accesses = [matrix.access for matrix in part.matrices]
    tile_rows = tile.elements // tile_columns
    # Both rows of such a tile can share a mask, which saves a few instructions.
    row_multiple = math.gcd(rows, 2) if tile_rows == 2 else 1
    config = MoveConfig(
        tile_rows=tile_rows,
        tile_columns=tile_columns,
        row_multiple=max(
            [row_multiple, *(a.vector_width for a in accesses if not a.along_columns)]
        ),
        column_multiple=max([1, *(a.vector_width for a in accesses if a.along_columns)]),
        out=part.out.access,
        source=part.source.access,
        addend=part.addend.access if part.addend else None,
    )
    tiles_per_row = cdiv(columns, tile_columns)
    geometry = Geometry(
        indexing.divider(tiles_per_row),
        Dimension(rows // config.row_multiple, indexing.walk(part.rows)),
        Dimension(columns // config.column_multiple, indexing.walk(part.columns)),
        tuple(Wide(offset // config.out.vector_width) for offset in part.move.copy_offsets),
    )
    return _Tiling(cdiv(rows, tile_rows) * tiles_per_row, geometry, config)


def _move_launch(gpu: Gpu, tile: tiles.Tile, part: Move2d, other: Move2d | None = None) -> Launch:
    from fastkern.layout.kernels.move import move_kernel

    first, second = _tiling(tile, part), other and _tiling(tile, other)
    arguments = {
        "out_ptr": part.out.pointer,
        "source_ptr": part.source.pointer,
        "addend_ptr": part.addend.pointer if part.addend else part.row_bias,
        "multiplier": part.move.multiplier,
        "geometry": first.geometry,
        "tiles": first.tiles,
        "second_out_ptr": other and other.out.pointer,
        "second_source_ptr": other and other.source.pointer,
        "second_geometry": second and second.geometry,
    }
    constants = {
        "CONFIG": first.config,
        "SECOND_CONFIG": second and second.config,
        "HINTS": tile.hints,
        "ARCH": gpu.arch,
    }
    grid = (first.tiles + (second.tiles if second else 0), 1, 1)
    return Launch(move_kernel, grid, tile.warps, arguments, constants)


def _misalignment(view: View, pointer: Pointer) -> int:
    """In bytes."""
    return (view.operand.misalignment + pointer.byte_offset) % MAX_ALIGNMENT


def _suits_line_kernel(part: Move2d) -> bool:
    """Whether long, dense rows are misaligned, but equally so in the source and the output."""
    out, source = part.out.pointer, part.source.pointer
    return (
        part.columns[-1].size >= _MIN_LINE_KERNEL_COLUMNS
        and out.dtype == source.dtype
        and part.addend is None
        and all(each.access.along_columns and each.access.is_dense for each in part.matrices)
        and out.alignment < MAX_ALIGNMENT
        and _misalignment(part.move.out, out) == _misalignment(part.move.source, source)
        and all(axis.strides[OUT] == axis.strides[SOURCE] for axis in part.rows)
    )


def _line_launch(gpu: Gpu, tile: tiles.Tile, part: Move2d) -> Launch:
    from fastkern.layout.kernels.move import line_kernel

    (columns,) = part.columns
    misalignment = _misalignment(part.move.out, part.out.pointer)
    itemsize = part.out.pointer.dtype.itemsize
    vector_width = MAX_ALIGNMENT // itemsize
    blocks_per_row = cdiv(columns.size + vector_width - 1, tile.elements)

    def aligned(pointer: Pointer) -> Pointer:
        return pointer._replace(
            byte_offset=pointer.byte_offset - misalignment, alignment=MAX_ALIGNMENT
        )

    arguments = {
        "out_ptr": aligned(part.out.pointer),
        "source_ptr": aligned(part.source.pointer),
        "addend_ptr": part.row_bias,
        "blocks_per_row": indexing.divider(blocks_per_row),
        "row_axes": indexing.walk(part.rows),
        "columns": columns.size,
        "misalignment": misalignment // itemsize,
    }
    constants = {
        "BLOCK": tile.elements,
        "VECTOR_WIDTH": vector_width,
        "HINTS": tile.hints,
        "ARCH": gpu.arch,
    }
    grid = (blocks_per_row * math.prod(axis.size for axis in part.rows), 1, 1)
    return Launch(line_kernel, grid, tile.warps, arguments, constants)


def plan_moves(gpu: Gpu, *moves: Move) -> Plan:
    """Two moves without an epilogue share a launch."""
    parts = [part for move in moves if 0 not in move.out.shape for part in split_2d(move)]
    elements = sum(math.prod(move.out.shape) for move in moves)
    first = parts[0]
    out, source = first.out.pointer, first.source.pointer
    pointers = [matrix.pointer for matrix in first.matrices]
    element_bytes = sum(pointer.dtype.itemsize for pointer in pointers)
    element_bytes += len(first.move.copy_offsets) * out.dtype.itemsize
    is_narrow = any(pointer.alignment < MAX_ALIGNMENT for pointer in pointers)
    tile = tiles.choose(gpu, elements, elements * element_bytes, is_narrow)
    if tile is tiles.NARROW and all(map(_suits_line_kernel, parts)):
        return Plan([_line_launch(gpu, tile, part) for part in parts])
    if tile is tiles.NARROW and out.alignment < 4 < source.alignment:
        # Measured 10% quicker where only the stores are narrow, and slower everywhere else.
        tile = tile._replace(hints=Hints(release_early=True))
    if tile is tiles.CACHED and first.row_bias and not first.transposes:
        tile = tiles.IN_PLACE
    if len(moves) == len(parts) == 2:
        return Plan([_move_launch(gpu, tile, *parts)])
    return Plan([_move_launch(gpu, tile, part) for part in parts])
