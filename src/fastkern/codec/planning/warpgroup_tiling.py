"""Chooses the tile of `warpgroup_product.cu`, by an estimate of each one's time."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from fastkern.codec.planning.limits import MAX_SCRATCH_BYTES, max_grid_tokens
from fastkern.codec.planning.tiling import TABLE_BYTES, partial_bytes
from fastkern.runtime.indexing import cdiv
from fastkern.runtime.plan import Gpu

STEP = 512
"""Columns that a warp takes at once."""
_TILE_TOKENS = (8, 16, 32, 64, 128, 192, 256)
_CLUSTERS, _SPLITS = (1, 2, 4), (1, 2, 3, 4, 6, 8)
# A tile for each of these counts is compiled, unless one that is there comes this close.
_COUNTS, _CLOSE = (*_TILE_TOKENS, 512, 1024, 2048), 1.04


class Shape(NamedTuple):
    rows: tuple[int, ...]
    """Of each weight in the launch."""
    steps: int
    stages: int


class Tile(NamedTuple):
    """What the kernel is compiled for."""

    tokens: int
    row_groups: int
    """Warpgroups of 64 rows."""
    column_groups: int
    cluster: int
    splits: int
    index_depth: int
    """Steps of indices that shared memory holds."""
    slot_chunks: int
    """Of 64 columns, in one copy of tokens."""
    token_depth: int

    @property
    def warps(self) -> int:
        return 4 * self.row_groups * self.column_groups

    @property
    def parts(self) -> int:
        """Warpgroups that add up their sums in shared memory."""
        return self.cluster * self.column_groups

    @property
    def constants(self) -> dict[str, int]:
        names = "tokens", "column_groups", "splits", "index_depth", "slot_chunks", "token_depth"
        return {name.upper(): getattr(self, name) for name in names}

    def shared_bytes(self, stages: int) -> int:
        slots = self.column_groups * self.token_depth
        indices = self.index_depth * stages * self.warps * 1024
        inputs = slots * self.slot_chunks * self.tokens * 128 + TABLE_BYTES + indices
        inbox = cdiv(self.tokens, 8 * self.parts) * max(self.parts - 1, 1) * self.warps * 512
        return max(inputs, inbox) + 16 * slots + 32

    def scratch_bytes(self, shape: Shape, tokens: int) -> int:
        rotated = cdiv(tokens, self.tokens) * self.tokens * (2 * STEP * shape.steps + 4)
        return rotated + partial_bytes(self.splits, tokens, sum(shape.rows))

    def count_for(self, rows: int, tokens: int) -> int:
        return cdiv(rows, 64 * self.row_groups) * cdiv(tokens, self.tokens)

    def turns(self, gpu: Gpu, shape: Shape, tokens: int) -> int:
        """How many tiles the busiest multiprocessor takes."""
        # Larger clusters do not pack evenly: an H100 holds 30 of four blocks.
        usable = gpu.multiprocessors if self.cluster <= 2 else gpu.multiprocessors * 10 // 11
        workers = max(usable // (self.cluster * self.splits), len(shape.rows))
        counts = [self.count_for(rows, tokens) for rows in shape.rows]
        candidates = itertools.count(cdiv(sum(counts), workers))
        return next(n for n in candidates if sum(cdiv(count, n) for count in counts) <= workers)

    def blocks(self, gpu: Gpu, shape: Shape, tokens: int) -> list[int]:
        """For each weight. A block takes several tiles in turn, unless it adds up parts."""
        turns = self.turns(gpu, shape, tokens) if self.parts == 1 else 1
        clusters = (cdiv(self.count_for(rows, tokens), turns) for rows in shape.rows)
        return [count * self.splits * self.cluster for count in clusters]


def _groups(tokens: int) -> list[tuple[int, int]]:
    """Row and column groups. Four warpgroups have the registers for 64 tokens."""
    limits = {(2, 2): (8, 64), (4, 1): (8, 64), (1, 2): (8, 128), (2, 1): (64, 256)}
    return [groups for groups, (low, high) in limits.items() if low <= tokens <= high]


def _with_rings(gpu: Gpu, shape: Shape, *sizes: int) -> Tile:
    """Long copies cost fewer barriers, and small rings leave room for the rotation's blocks."""
    tokens, row_groups, column_groups, cluster, splits = sizes
    is_long = shape.steps > 2 * column_groups * cluster * splits
    index_depth = 2 if tokens <= 16 and row_groups * column_groups == 2 and is_long else 1
    longest = min((64 if tokens <= 16 else 256) // tokens, 8)
    rings = [(n, 3 if n * tokens > 64 else 5) for n in (8, 4, 2) if n <= longest]
    tiles = (
        Tile(tokens, row_groups, column_groups, cluster, splits, index_depth, *ring)
        for ring in (*rings, (1, 4))
    )
    return next(tile for tile in tiles if tile.shared_bytes(shape.stages) <= gpu.shared_bytes)


def _tiles(gpu: Gpu, shape: Shape) -> Iterator[Tile]:
    for tokens, cluster, splits in itertools.product(_TILE_TOKENS, _CLUSTERS, _SPLITS):
        for groups in _groups(tokens):
            ranges = cluster * splits
            if ranges <= shape.steps and (groups[0] < 4 or ranges == 1):
                yield _with_rings(gpu, shape, tokens, *groups, cluster, splits)


def nanoseconds(gpu: Gpu, shape: Shape, tokens: int, tile: Tile) -> float:
    """Less what all tiles share. The factors are a least-squares fit on an H100, within 6% RMS."""
    n, rows, columns = tile.tokens, tile.row_groups, tile.column_groups
    steps = cdiv(shape.steps, tile.cluster * tile.splits)
    rounds, turns = cdiv(steps, columns), tile.turns(gpu, shape, tokens)
    lookups = 79 * (steps + rounds * columns) * rows * shape.stages
    one = 600 * rounds + lookups + steps * n * (5.2 * rows + 3.3)
    if tile.parts > 1:
        one += 13 * rows * columns * n * (1 - 1 / tile.parts)
    # A block that adds up parts fills the tables for each tile.
    total = 69 * rows * columns * shape.stages + turns * one + 1500 * (turns - 1) * (tile.parts > 1)
    if partials := partial_bytes(tile.splits, tokens, sum(shape.rows)):
        total += 1300 + 6e-4 * partials
    return total + 1000 * (n < min(tokens, 64))


def _quickest(gpu: Gpu, shape: Shape, tokens: int, tiles: list[Tile]) -> tuple[float, Tile]:
    fitting = (tile for tile in tiles if tile.scratch_bytes(shape, tokens) <= MAX_SCRATCH_BYTES)
    timed = ((nanoseconds(gpu, shape, tokens, tile), tile) for tile in fitting)
    return min(timed, default=(float("inf"), tiles[0]))


@functools.cache
def tiles_for(gpu: Gpu, shape: Shape) -> tuple[Tile, ...]:
    """The few tiles that serve these weights at every token count."""
    every, kept = list(_tiles(gpu, shape)), list[Tile]()
    most = max_grid_tokens(STEP * shape.steps, has_warpgroups=True)
    for tokens in (count for count in _COUNTS if count <= max(most, _COUNTS[0])):
        time, tile = _quickest(gpu, shape, tokens, every)
        if not kept or _quickest(gpu, shape, tokens, kept)[0] > _CLOSE * time:
            kept.append(tile)
    return tuple(kept)


def choose(gpu: Gpu, shape: Shape, tokens: int) -> Tile:
    return _quickest(gpu, shape, tokens, list(tiles_for(gpu, shape)))[1]
