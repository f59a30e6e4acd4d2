"""How much work one block takes, by the size of the call."""

from __future__ import annotations

from typing import NamedTuple

from fastkern.layout.kernels.arguments import Hints
from fastkern.runtime.plan import Gpu


class Tile(NamedTuple):
    warps: int
    elements_per_thread: int
    transpose_columns: int = 64
    """The width of a tile that transposes. 64 16-bit elements fill a cache line."""
    copy_columns: int = 2048
    """The width of a tile that copies long rows."""
    unfold_rows: int = 2
    """The height of a tile that unfolds."""
    hints: Hints = Hints()

    @property
    def elements(self) -> int:
        return 32 * self.warps * self.elements_per_thread


# Latency decides, so the work is spread over many small blocks.
SMALL = Tile(4, 8, transpose_columns=32, copy_columns=512)
# Odd sizes take an access for every few bytes, and small blocks keep more of them in flight.
NARROW = Tile(4, 16, hints=Hints(release_early=False))
CACHED = Tile(8, 16, copy_columns=1024)
# Adding a bias in place measured 5% quicker so with cold input.
IN_PLACE = Tile(4, 32)
# The data about fills L2, and input that has been read makes room for the rest.
SPILLING = Tile(8, 16, hints=Hints(load_eviction="evict_first"))
# DRAM decides, and is quicker with more consecutive bytes.
STREAMING = Tile(16, 16, transpose_columns=128)


def choose(gpu: Gpu, elements: int, bytes_moved: int, is_narrow: bool) -> Tile:
    if elements <= 8192 * gpu.multiprocessors:
        return SMALL
    if is_narrow:
        return NARROW
    if bytes_moved <= 0.75 * gpu.l2_bytes:
        return CACHED
    return SPILLING if bytes_moved <= 1.25 * gpu.l2_bytes else STREAMING


def choose_for_folding(gpu: Gpu, read: int, written: int, itemsize: int, vector_width: int) -> Tile:
    """`read` and `written` count elements."""
    tile = choose(gpu, written, (read + written) * itemsize, vector_width * itemsize < 8)
    if tile is NARROW:
        # More columns spread the cost of decoding a row.
        return tile._replace(elements_per_thread=32)
    # Output that leaves L2 first spares input that is still to be repeated.
    evicts_output = written >= 4 * read and written * itemsize > gpu.l2_bytes / 2
    hints = Hints(store_modifier=".cs" if evicts_output else "")
    if tile is STREAMING and written >= read:
        return Tile(8, 8, unfold_rows=4, hints=hints)
    return Tile(8, 16, unfold_rows=1, hints=hints) if evicts_output else tile
