"""The one kernel behind every activation."""

import triton
import triton.language as tl

from fastkern.runtime.device_functions import (
    locate,
    prefetch,
    release_successor,
    to_fp8_bits,
    wait_for_predecessor,
)


@triton.jit
def activation_kernel(
    out_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    up_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    vectors: tl.int32,
    walk: tl.tuple,
    FORMULA: tl.constexpr,
    VECTOR: tl.constexpr,
    BLOCK: tl.constexpr,
    PREFETCH: tl.constexpr,
    RELEASE_EARLY: tl.constexpr,
    GATE_EVICTION: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """Computes `BLOCK` runs of `VECTOR` adjacent elements, wherever the rows end.

    `walk` counts vectors, in the output and then in the input.
    `up_ptr` and `scale_ptr` may be None.
    """
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = (index < vectors)[:, None]
    out_start = locate(index, walk, 0)[:, None] * VECTOR
    x_start = locate(index, walk, 1)[:, None] * VECTOR
    lanes = tl.arange(0, VECTOR)[None, :]

    if PREFETCH:
        prefetch(gate_ptr + x_start, inside)
        if up_ptr is not None:
            prefetch(up_ptr + x_start, inside)
    wait_for_predecessor(ARCH)
    if RELEASE_EARLY:
        release_successor(ARCH)

    # Idle lanes get 1, as a zero would send their warp down fp32 division's slow path.
    gate = tl.load(gate_ptr + x_start + lanes, inside, other=1.0, eviction_policy=GATE_EVICTION)
    if up_ptr is not None:
        up = tl.load(up_ptr + x_start + lanes, inside)
    if scale_ptr is not None:
        scale = tl.load(scale_ptr)

    y = FORMULA(gate.to(tl.float32), out_ptr.dtype.element_ty == tl.float32)
    if up_ptr is not None:
        y *= up.to(tl.float32)
    if scale_ptr is not None:
        y = to_fp8_bits(y / scale, ARCH)
    if not RELEASE_EARLY:
        release_successor(ARCH)
    tl.store(out_ptr + out_start + lanes, y, inside)
