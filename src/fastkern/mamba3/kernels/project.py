"""The projections around a step. cuBLAS takes longer to launch than these take to run."""

import triton
import triton.language as tl

from fastkern.mamba3.kernels import terms
from fastkern.runtime.device_functions import release_successor, wait_for_predecessor


@triton.jit
def project_kernel(
    out_ptr: tl.tensor,
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    x_row_stride: tl.int64,
    x_column_stride: tl.int64,
    VECTOR_WIDTH: tl.constexpr,
    STRIDES: tl.constexpr,
    SHAPE: tl.constexpr,
    TILE: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """`x @ weight.T` for one token.

    `x_row_stride` counts vectors, and `x_column_stride` is None for dense rows. `STRIDES`, `SHAPE`
    and `TILE` are the weight's.
    """
    BLOCKS: tl.constexpr = (SHAPE.rows + TILE.rows - 1) // TILE.rows
    token = (tl.program_id(0) // BLOCKS).to(tl.int64)
    row = tl.program_id(0) % BLOCKS * TILE.rows + tl.arange(0, TILE.rows)
    weight_ptr += row[:, None].to(tl.int64) * STRIDES.rows
    wait_for_predecessor(ARCH)
    release_successor(ARCH)
    sums = tl.zeros((TILE.rows,), tl.float32)
    for start in range(0, SHAPE.columns, TILE.columns):
        column = (start + tl.arange(0, TILE.columns)[None, :]).to(tl.int64)
        inside = column < SHAPE.columns
        weight = terms.load_fp32(
            weight_ptr + column * STRIDES.columns, inside & (row[:, None] < SHAPE.rows)
        )
        in_row = column if x_column_stride is None else column * x_column_stride
        x = terms.load_fp32(x_ptr + token * x_row_stride * VECTOR_WIDTH + in_row, inside)
        sums += tl.sum(weight * x, 1)
    tl.store(out_ptr + token * SHAPE.rows + row, sums, row < SHAPE.rows)


@triton.jit
def project_batch_kernel(
    out_ptr: tl.tensor,
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    x_row_stride: tl.int64,
    x_column_stride: tl.int64,
    batch: tl.int32,
    VECTOR_WIDTH: tl.constexpr,
    STRIDES: tl.constexpr,
    SHAPE: tl.constexpr,
    TILE: tl.constexpr,
    TOKENS: tl.constexpr,
    STAGES: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """`project_kernel` for `TOKENS` tokens at once, on tensor cores."""
    BLOCKS: tl.constexpr = (SHAPE.rows + TILE.rows - 1) // TILE.rows
    token = (tl.program_id(0) // BLOCKS * TOKENS + tl.arange(0, TOKENS)[:, None]).to(tl.int64)
    row = (tl.program_id(0) % BLOCKS * TILE.rows + tl.arange(0, TILE.rows)).to(tl.int64)
    x_ptr += token * x_row_stride * VECTOR_WIDTH
    weight_ptr += row[:, None] * STRIDES.rows
    wait_for_predecessor(ARCH)
    release_successor(ARCH)
    sums = tl.zeros((TOKENS, TILE.rows), tl.float32)
    for start in tl.range(0, SHAPE.columns, TILE.columns, num_stages=STAGES):
        column = (start + tl.arange(0, TILE.columns)[None, :]).to(tl.int64)
        inside = column < SHAPE.columns
        in_row = column if x_column_stride is None else column * x_column_stride
        x = tl.load(x_ptr + in_row, inside & (token < batch), other=0.0)
        weight = tl.load(
            weight_ptr + column * STRIDES.columns, inside & (row[:, None] < SHAPE.rows), other=0.0
        )
        if x.dtype == tl.float32:
            # Tensor cores round their sums towards zero, which would add up over the tiles.
            sums += terms.dot(x, tl.trans(weight), None)
        else:
            sums = terms.dot(x, tl.trans(weight), sums)
    exists = (token < batch) & (row[None, :] < SHAPE.rows)
    tl.store(out_ptr + token * SHAPE.rows + row[None, :], sums, exists)
