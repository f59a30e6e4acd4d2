"""The first half of a language model's MLP, for one token."""

import triton
import triton.language as tl

from fastkern.mamba3.kernels import terms
from fastkern.runtime.device_functions import release_successor, wait_for_predecessor


@triton.jit
def gated_projection_kernel(
    out_ptr: tl.tensor,
    sum_ptr: tl.tensor,
    x_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    epsilon: tl.float32,
    SHAPE: tl.constexpr,
    TILE: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """Some values and their gates. `SHAPE` and `TILE` are those of half the weight.

    Every program takes the norm of `x + residual` while its rows arrive.
    """
    row = tl.program_id(0) * TILE.rows + tl.arange(0, TILE.rows)
    column = tl.arange(0, TILE.columns)[None, :]
    inside = column < SHAPE.columns
    exists = inside & (row[:, None] < SHAPE.rows)
    weight_ptr += row[:, None].to(tl.int64) * SHAPE.columns + column
    wait_for_predecessor(ARCH)
    release_successor(ARCH)
    values = terms.load_fp32(weight_ptr, exists)
    gates = terms.load_fp32(weight_ptr + SHAPE.rows * SHAPE.columns, exists)
    total = terms.load_fp32(x_ptr + column, inside) + terms.load_fp32(residual_ptr + column, inside)
    weighted = total * terms.load_fp32(norm_ptr + column, inside)
    scale = tl.rsqrt(tl.sum(total * total, 1) / SHAPE.columns + epsilon)
    value, gate = tl.sum(values * weighted, 1) * scale, tl.sum(gates * weighted, 1) * scale
    tl.store(out_ptr + row, value * gate / (1 + tl.exp(-gate)), row < SHAPE.rows)
    tl.store(sum_ptr + column, total, inside & (tl.program_id(0) == 0))
