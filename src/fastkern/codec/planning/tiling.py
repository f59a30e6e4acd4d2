"""Cuts a product on the byte grid into blocks, by an estimate of each cut's cycles.

Shared memory bounds the kernel, at 128 bytes a cycle. The estimate counts that traffic, and
is for ranking alone.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import NamedTuple

from fastkern.runtime.indexing import cdiv
from fastkern.runtime.plan import Gpu

STEP = 128
"""Columns that a warp takes at once."""
MAX_SPLITS = 8
MAX_PARTIAL_BYTES = 24 * 2**20
TOKEN_TILES = (1, 2, 4, 8)

TABLE_BYTES = 64 * 1024
_MAX_DEPTH = 4
# Left free where the rotation's blocks still run while the product's start.
_ROTATION_BYTES = 16 * 1024
# What one multiprocessor gets from L2 while all read it.
_L2_BYTES_PER_CYCLE = 24
_BLOCK_CYCLES, _BARRIER_CYCLES, _LAUNCH_CYCLES = 3000, 200, 3000


class Shape(NamedTuple):
    rows: int
    steps: int
    stages: int


class Tile(NamedTuple):
    """What `grid_tile.cuh` is compiled for."""

    token_tiles: int
    """Of 8 tokens."""
    row_tiles: int
    """Of 16 rows, for each warp."""
    column_warps: int
    depth: int
    """Rounds that shared memory holds."""
    warps: int = 8

    @property
    def row_warps(self) -> int:
        return self.warps // self.column_warps

    @property
    def rows(self) -> int:
        return 16 * self.row_tiles * self.row_warps

    @property
    def tokens(self) -> int:
        return 8 * self.token_tiles

    def shared_bytes(self, stages: int) -> int:
        one_round = self.column_warps * STEP * (self.rows * stages // 8 + 2 * self.tokens)
        sums = 4 * self.column_warps * self.tokens * (self.rows + 4)
        return (
            max(TABLE_BYTES + self.depth * one_round, sums) + 4 * self.tokens + 8 * self.rows + 32
        )

    @property
    def can_spare_registers(self) -> bool:
        """Whether half of them will do. The block then starts beside the rotation's."""
        return self.warps == 8 and self.row_tiles * self.token_tiles <= 4

    @property
    def constants(self) -> dict[str, int]:
        return {
            "TOKEN_TILES": self.token_tiles,
            "ROW_TILES": self.row_tiles,
            "COLUMN_WARPS": self.column_warps,
            "DEPTH": self.depth,
        }


class Cut(NamedTuple):
    """A tile, and how much of the weight each block takes. These two sizes compile nothing."""

    tile: Tile
    block_rows: int
    split_steps: int

    def splits(self, shape: Shape) -> int:
        return cdiv(shape.steps, self.split_steps)

    def blocks(self, shape: Shape, tokens: int) -> int:
        down, across = cdiv(shape.rows, self.block_rows), cdiv(tokens, self.tile.tokens)
        return down * across * self.splits(shape)

    def partial_bytes(self, shape: Shape, tokens: int) -> int:
        return partial_bytes(self.splits(shape), tokens, shape.rows)


def partial_bytes(splits: int, tokens: int, rows: int) -> int:
    return 4 * splits * tokens * rows if splits > 1 else 0


def fitting_tiles(gpu: Gpu, stages: int, token_tiles: int) -> Iterator[Tile]:
    """Each as deep as fits. A block has a thread for each of its rows."""
    roomy = gpu.shared_bytes - _ROTATION_BYTES * gpu.overlaps_launches
    for row_tiles in (1, 2, 4):
        for column_warps in (1, 2, 4, 8):
            tile = Tile(token_tiles, row_tiles, column_warps, depth=2)
            if tile.rows > 32 * tile.warps or tile.shared_bytes(stages) > gpu.shared_bytes:
                continue
            deeper = (tile._replace(depth=depth) for depth in range(_MAX_DEPTH, 2, -1))
            yield next((each for each in deeper if each.shared_bytes(stages) <= roomy), tile)


def cuts(shape: Shape, tile: Tile, tokens: int) -> Iterator[Cut]:
    """A warp can skip its last tile of rows, and a split is a whole number of rounds."""
    rounds = cdiv(shape.steps, tile.column_warps)
    lengths = {cdiv(rounds, splits) * tile.column_warps for splits in range(1, MAX_SPLITS + 1)}
    for split_steps in sorted(lengths, reverse=True):
        for skipped in range(tile.row_warps if tile.row_tiles > 1 else 1):
            cut = Cut(tile, tile.rows - 16 * skipped, split_steps)
            if cut.partial_bytes(shape, tokens) <= MAX_PARTIAL_BYTES:
                yield cut


def cycles(gpu: Gpu, shape: Shape, tokens: int, cut: Cut) -> float:
    tile, row_tiles = cut.tile, cut.block_rows // 16
    # For 16 rows and one step. A copy takes a cycle for each line, and moves at most 64 bytes.
    lookups, copies = 18 * shape.stages, 16 * shape.stages / min(tile.column_warps, 4)
    token_traffic = tile.token_tiles * (16 * tile.row_warps + 32)
    in_shared = row_tiles * (lookups + copies) + token_traffic
    from_l2 = STEP * (cut.block_rows * shape.stages / 8 + 2 * tile.tokens) / _L2_BYTES_PER_CYCLE
    step = max(in_shared, from_l2) + _BARRIER_CYCLES / tile.column_warps
    sums = tile.tokens * tile.rows * (tile.column_warps + 2) / 16
    block = _BLOCK_CYCLES + cut.split_steps * step + sums
    total = block * cdiv(cut.blocks(shape, tokens), gpu.multiprocessors)
    if partials := cut.partial_bytes(shape, tokens):
        total += _LAUNCH_CYCLES + 2 * partials / (_L2_BYTES_PER_CYCLE * gpu.multiprocessors)
    return total


def _quickest(gpu: Gpu, shape: Shape, tokens: int, tiles: list[Tile]) -> Cut:
    every_cut = (cut for tile in tiles for cut in cuts(shape, tile, tokens))
    return min(every_cut, key=functools.partial(cycles, gpu, shape, tokens))


@functools.cache
def tiles_for(gpu: Gpu, shape: Shape) -> tuple[Tile, ...]:
    """The few tiles that serve a weight at every token count: the best for each of these counts."""
    fitting = [tile for n in TOKEN_TILES for tile in fitting_tiles(gpu, shape.stages, n)]
    best = (_quickest(gpu, shape, tokens, fitting).tile for tokens in (8, 16, 32, 64, 256))
    return tuple(dict.fromkeys(best))


def choose(gpu: Gpu, shape: Shape, tokens: int) -> Cut:
    return _quickest(gpu, shape, tokens, list(tiles_for(gpu, shape)))
