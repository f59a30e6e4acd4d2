"""Chooses a block's work, and its use of the caches, from the size of the call."""

from __future__ import annotations

from typing import NamedTuple

from fastkern.runtime.plan import Gpu


class Tile(NamedTuple):
    warps: int
    elements_per_thread: int
    prefetch: bool = False
    release_early: bool = True
    gate_eviction: str = ""
    eviction: str = ""
    """Triton's `eviction_policy` for the inputs besides the gate."""


class Work(NamedTuple):
    elements: int
    """Of the forward pass's output."""
    bytes_moved: int
    bytes_written: int
    output_itemsize: int
    is_backward: bool = False


# Latency decides, so each thread does little and starts its loads before its turn.
TINY = Tile(8, 2, prefetch=True)
SMALL = Tile(8, 4, prefetch=True)
# An H100 starts about one block per cycle, so from here on blocks must be fewer and larger.
MEDIUM = Tile(16, 4)
# L2's bandwidth decides, and a prefetch would spend some of it.
CACHED = Tile(8, 8)
# The data about fills L2, and gates that have been read make room for the rest. On data that
# fits, the same hint costs 20%.
SPILLING = Tile(8, 8, release_early=False, gate_eviction="evict_first")
# The data overflows L2, but the output fits if the inputs leave first, and never waits for DRAM.
OUTPUT_CACHED = Tile(8, 8, release_early=False, gate_eviction="evict_first", eviction="evict_first")
# DRAM decides, and a prefetch keeps it busy while the kernel before drains.
STREAMING = Tile(8, 8, release_early=False, prefetch=True)
# The same in fp32, where a second vector for each thread costs up to 10%.
STREAMING_FP32 = STREAMING._replace(elements_per_thread=4)
TILES = (TINY, SMALL, MEDIUM, CACHED, SPILLING, OUTPUT_CACHED, STREAMING, STREAMING_FP32)

# The bounds of `OUTPUT_CACHED` in a forward pass, as shares of L2.
_MIN_MOVED, _MAX_WRITTEN = 1.15, 0.5


def _streaming(work: Work) -> Tile:
    return STREAMING_FP32 if work.output_itemsize == 4 else STREAMING


def choose_tile(gpu: Gpu, work: Work) -> Tile:
    for max_per_sm, tile in ((2048, TINY), (6144, SMALL), (16384, MEDIUM)):
        if work.elements <= max_per_sm * gpu.multiprocessors:
            return tile
    moved, written = work.bytes_moved / gpu.l2_bytes, work.bytes_written / gpu.l2_bytes
    if work.is_backward:
        # It starts on rows that L2 still holds. Beyond L2's size, evicting early only loses them.
        return CACHED if moved <= 0.5 else OUTPUT_CACHED if moved <= 1 else _streaming(work)
    if moved <= 0.7:
        return CACHED
    if moved > _MIN_MOVED and written <= _MAX_WRITTEN:
        return OUTPUT_CACHED
    return SPILLING if moved <= 1.25 else _streaming(work)


def reachable_tiles(work: Work) -> list[Tile]:
    """Those that any number of the same rows can get."""
    tiles = [TINY, SMALL, MEDIUM, CACHED, _streaming(work)]
    if work.is_backward:
        return [*tiles, OUTPUT_CACHED]
    has_small_output = work.bytes_written * _MIN_MOVED <= work.bytes_moved * _MAX_WRITTEN
    return [*tiles, SPILLING, OUTPUT_CACHED] if has_small_output else [*tiles, SPILLING]
