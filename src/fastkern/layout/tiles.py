"""How much work one block takes, by the size of the call."""

from __future__ import annotations

from typing import NamedTuple

from fastkern.runtime.plan import Gpu


class Tile(NamedTuple):
    warps: int
    elements_per_thread: int
    side: int = 64
    """The width of a tile that transposes. 64 16-bit elements fill a cache line."""
    rows: int = 2
    """The height of a tile that unfolds."""
    release_early: bool = True
    load_eviction: str = ""
    store_modifier: str = ""

    @property
    def elements(self) -> int:
        return 32 * self.warps * self.elements_per_thread

    @property
    def pace(self) -> tuple[bool, str, str]:
        """The kernels' `PACE`."""
        return self.release_early, self.load_eviction, self.store_modifier


# Latency decides, so the work is spread over many small blocks.
SMALL = Tile(4, 8, side=32)
# Odd sizes take an access for every few bytes, and small blocks keep more of them in flight.
NARROW = Tile(4, 16, release_early=False)
CACHED = Tile(8, 16)
# Adding a bias in place measured 5% quicker so with cold input.
IN_PLACE = Tile(4, 32)
# The data about fills L2, and input that has been read makes room for the rest.
SPILLING = Tile(8, 16, load_eviction="evict_first")
# DRAM decides, and serves longer runs better.
STREAMING = Tile(16, 16, side=128)


def choose(gpu: Gpu, elements: int, bytes_moved: int, is_narrow: bool) -> Tile:
    if elements <= 8192 * gpu.multiprocessors:
        return SMALL
    if is_narrow:
        return NARROW
    if bytes_moved <= 0.75 * gpu.l2_bytes:
        return CACHED
    return SPILLING if bytes_moved <= 1.25 * gpu.l2_bytes else STREAMING


def choose_for_folding(gpu: Gpu, read: int, written: int, itemsize: int, vector: int) -> Tile:
    tile = choose(gpu, written, (read + written) * itemsize, vector * itemsize < 8)
    if tile is NARROW:
        # More columns spread the cost of decoding a row.
        return tile._replace(elements_per_thread=32)
    # Output that leaves L2 first spares input that is still to be repeated.
    is_flood = written >= 4 * read and written * itemsize > gpu.l2_bytes / 2
    modifier = ".cs" if is_flood else ""
    if tile is STREAMING and written >= read:
        return Tile(8, 8, rows=4, store_modifier=modifier)
    return Tile(8, 16, rows=1, store_modifier=modifier) if is_flood else tile
