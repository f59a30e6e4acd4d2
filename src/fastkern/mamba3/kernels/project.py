"""The projections around a step of a few tokens."""

import triton
import triton.language as tl

from fastkern.mamba3.kernels import terms
from fastkern.runtime.device_functions import release_successor, wait_for_predecessor


@triton.jit
def project_kernel(
    out_ptr: tl.tensor,
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    row_step: tl.int64,
    X_RUN: tl.constexpr,
    X_STEP: tl.constexpr,
    STRIDES: tl.constexpr,
    SHAPE: tl.constexpr,
    TILE: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """`x @ weight.T` for one token. cuBLAS takes longer to launch than this takes to run."""
    BLOCKS: tl.constexpr = (SHAPE[0] + TILE[0] - 1) // TILE[0]
    token = (tl.program_id(0) // BLOCKS).to(tl.int64)
    row = tl.program_id(0) % BLOCKS * TILE[0] + tl.arange(0, TILE[0])
    weight_ptr += row[:, None].to(tl.int64) * STRIDES[0]
    wait_for_predecessor(ARCH)
    release_successor(ARCH)
    sums = tl.zeros((TILE[0],), tl.float32)
    for start in range(0, SHAPE[1], TILE[1]):
        column = (start + tl.arange(0, TILE[1])[None, :]).to(tl.int64)
        inside = column < SHAPE[1]
        weight = terms.load_fp32(
            weight_ptr + column * STRIDES[1], inside & (row[:, None] < SHAPE[0])
        )
        sums += tl.sum(
            weight * terms.load_fp32(x_ptr + token * row_step * X_RUN + column * X_STEP, inside), 1
        )
    tl.store(out_ptr + token * SHAPE[0] + row, sums, row < SHAPE[0])
