"""Up to how many tokens a product works from the indices. More restore the weight for cuBLAS."""

from __future__ import annotations

from fastkern.runtime.indexing import cdiv

MAX_TOKENS = 96
"""For a weight off the byte grid."""
MAX_GRID_TOKENS = 256
MAX_WARPGROUP_TOKENS = 2048
"""For a weight on the grid, on Hopper."""
MAX_SCRATCH_BYTES = 63_000_000
_MAX_ROTATED_BYTES = 32 * 2**20


def max_off_grid_tokens(columns: int) -> int:
    return min(MAX_TOKENS, _fitting_beside_partials(columns))


def max_grid_tokens(columns: int, has_warpgroups: bool) -> int:
    if not has_warpgroups:
        return min(MAX_GRID_TOKENS, _fitting_beside_partials(columns))
    # A power of two, so that some tile needs no padding.
    fitting = MAX_SCRATCH_BYTES // (1024 * cdiv(max(columns, 1), 512) + 4)
    return min(MAX_WARPGROUP_TOKENS, 1 << fitting.bit_length() - 1) if fitting >= 8 else 0


def _fitting_beside_partials(columns: int) -> int:
    # The rotated tokens are fp16, and padded to a multiple of at most 32.
    return _MAX_ROTATED_BYTES // (2 * max(columns, 1)) // 32 * 32
