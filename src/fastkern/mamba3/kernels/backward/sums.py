"""Sums the chunks' parts of a parameter's gradient, in a fixed order."""

import triton
import triton.language as tl

from fastkern.runtime.device_functions import release_successor, wait_for_predecessor


@triton.jit
def sum_kernel(
    total_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    is_used_ptr: tl.tensor,
    rows: tl.int32,
    rows_per_slot: tl.int32,
    columns: tl.int32,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """Some columns of a matrix. The rows of slots that hold no chunk were never written."""
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    wait_for_predecessor(ARCH)
    release_successor(ARCH)
    sums = tl.full((ROWS, COLUMNS), 0, tl.float32)
    for done in range(0, rows, ROWS):
        row = done + tl.arange(0, ROWS)
        is_used = tl.load(is_used_ptr + row // rows_per_slot, row < rows, other=0) != 0
        place = row.to(tl.int64)[:, None] * columns + column[None, :]
        sums += tl.load(parts_ptr + place, is_used[:, None] & (column < columns), other=0.0)
    tl.store(total_ptr + column, tl.sum(sums, 0), column < columns)
