"""Sums the chunks' parts of the parameters' gradients, in a fixed order."""

import triton
import triton.language as tl

from fastkern.runtime.device_functions import release_successor, wait_for_predecessor


@triton.jit
def _sum_columns(
    matrix: tl.tuple, is_used_ptr: tl.tensor, column: tl.tensor, ROWS: tl.constexpr
) -> None:
    """The rows of slots that hold no chunk were never written."""
    sums = tl.full((ROWS, column.shape[0]), 0, tl.float32)
    for done in range(0, matrix.rows, ROWS):
        row = done + tl.arange(0, ROWS)
        is_used = tl.load(
            is_used_ptr + row // matrix.rows_per_slot, row < matrix.slot_rows, other=1
        )
        exists = ((is_used != 0) & (row < matrix.rows))[:, None] & (column < matrix.columns)
        place = row.to(tl.int64)[:, None] * matrix.columns + column[None, :]
        sums += tl.load(matrix.parts_ptr + place, exists, other=0.0)
    tl.store(matrix.total_ptr + column, tl.sum(sums, 0), column < matrix.columns)


@triton.jit
def sum_kernel(
    matrices: tl.tuple,
    is_used_ptr: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """Some columns of one of the matrices, each a `planning.backward.Parts`."""
    wait_for_predecessor(ARCH)
    release_successor(ARCH)
    first = tl.program_id(0) * COLUMNS
    for index in tl.static_range(len(matrices)):
        if (first >= 0) & (first < matrices[index].columns):
            _sum_columns(matrices[index], is_used_ptr, first + tl.arange(0, COLUMNS), ROWS)
        first -= tl.cdiv(matrices[index].columns, COLUMNS) * COLUMNS
