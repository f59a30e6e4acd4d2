"""The step between two layers of a language model."""

import triton
import triton.language as tl

from fastkern.mamba3.kernels import terms
from fastkern.runtime.device_functions import release_successor, wait_for_predecessor


@triton.jit
def add_norm_kernel(
    out_ptr: tl.tensor,
    sum_ptr: tl.tensor,
    x_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    epsilon: tl.float32,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """One token's `x + residual`, and the RMS norm of that."""
    column = tl.arange(0, BLOCK)
    place, inside = tl.program_id(0).to(tl.int64) * WIDTH + column, column < WIDTH
    wait_for_predecessor(ARCH)
    release_successor(ARCH)
    weight = terms.load_fp32(weight_ptr + column, inside)
    total = terms.load_fp32(x_ptr + place, inside) + terms.load_fp32(residual_ptr + place, inside)
    tl.store(sum_ptr + place, total, inside)
    scale = tl.rsqrt(tl.sum(total * total) / WIDTH + epsilon)
    tl.store(out_ptr + place, total * scale * weight, inside)
