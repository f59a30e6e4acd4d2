"""The two kernels behind every activation: its forward pass and its backward pass.

A block computes `BLOCK` vectors of `VECTOR` adjacent results, wherever the rows end. `walk` maps a
vector's index to its offset, in vectors, in each tensor in the order of the pointers. With
`PAIRED`, gates and ups alternate, and one access takes `VECTOR` pairs through the gate's pointer.
"""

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
def _prefetch_x(
    gate_ptr: tl.tensor, up_ptr: tl.tensor, start: tl.tensor, inside: tl.tensor
) -> None:
    prefetch(gate_ptr + start, inside)
    if up_ptr is not None:
        prefetch(up_ptr + start, inside)


@triton.jit
def _load_pairs(
    pointers: tl.tensor, inside: tl.tensor, VECTOR: tl.constexpr, EVICTION: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    lanes = tl.arange(0, 2 * VECTOR)[None, :]
    pairs = tl.load(pointers + lanes, inside, other=1.0, eviction_policy=EVICTION)
    gate, up = tl.split(tl.reshape(pairs, (pairs.shape[0], VECTOR, 2)))
    return gate, up


@triton.jit
def activation_kernel(
    out_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    up_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    scalars: tl.tuple,
    vectors: tl.int32,
    walk: tl.tuple,
    FORMULA: tl.constexpr,
    VECTOR: tl.constexpr,
    BLOCK: tl.constexpr,
    PAIRED: tl.constexpr,
    TILE: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """`up_ptr`, `scale_ptr` and `scalars` may be None."""
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = (index < vectors)[:, None]
    out_start = locate(index, walk, 0)[:, None] * VECTOR
    x_start = locate(index, walk, 1)[:, None] * (2 * VECTOR if PAIRED else VECTOR)
    lanes = tl.arange(0, VECTOR)[None, :]

    if TILE.prefetch:
        _prefetch_x(gate_ptr, up_ptr, x_start, inside)
    wait_for_predecessor(ARCH)
    if TILE.release_early:
        release_successor(ARCH)

    up = None
    if PAIRED:
        gate, up = _load_pairs(gate_ptr + x_start, inside, VECTOR, TILE.eviction)
    else:
        # Idle lanes get 1, as a zero would send their warp down fp32 division's slow path.
        gate = tl.load(gate_ptr + x_start + lanes, inside, 1.0, eviction_policy=TILE.gate_eviction)
        if up_ptr is not None:
            up = tl.load(up_ptr + x_start + lanes, inside, eviction_policy=TILE.eviction)
    if scale_ptr is not None:
        scale = tl.load(scale_ptr)

    if up is not None:
        up = up.to(tl.float32)
    y = FORMULA(gate.to(tl.float32), up, scalars, out_ptr.dtype.element_ty == tl.float32)
    if scale_ptr is not None:
        y = to_fp8_bits(y / scale, ARCH)
    if not TILE.release_early:
        release_successor(ARCH)
    tl.store(out_ptr + out_start + lanes, y, inside)


@triton.jit
def activation_backward_kernel(
    grad_gate_ptr: tl.tensor,
    grad_up_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    up_ptr: tl.tensor,
    scalars: tl.tuple,
    vectors: tl.int32,
    walk: tl.tuple,
    FORMULA: tl.constexpr,
    VECTOR: tl.constexpr,
    BLOCK: tl.constexpr,
    PAIRED: tl.constexpr,
    GRAD_EXPANDED: tl.constexpr,
    TILE: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """With `GRAD_EXPANDED` the gradient is the same along a row, and its offsets count elements."""
    # The kernel before most likely ended on the last rows, which L2 then still holds.
    index = (tl.num_programs(0) - 1 - tl.program_id(0)) * BLOCK + tl.arange(0, BLOCK)
    inside = (index < vectors)[:, None]
    x_vector: tl.constexpr = 2 * VECTOR if PAIRED else VECTOR
    out_start = locate(index, walk, 0)[:, None] * x_vector
    grad_start = locate(index, walk, 1)[:, None] * (1 if GRAD_EXPANDED else VECTOR)
    x_start = locate(index, walk, 2)[:, None] * x_vector
    lanes = tl.arange(0, VECTOR)[None, :]

    if TILE.prefetch:
        _prefetch_x(gate_ptr, up_ptr, x_start, inside)
        if not GRAD_EXPANDED:
            prefetch(grad_ptr + grad_start, inside)
    wait_for_predecessor(ARCH)
    if TILE.release_early:
        release_successor(ARCH)

    up = None
    if PAIRED:
        gate, up = _load_pairs(gate_ptr + x_start, inside, VECTOR, TILE.eviction)
    else:
        gate = tl.load(gate_ptr + x_start + lanes, inside, eviction_policy=TILE.gate_eviction)
        if up_ptr is not None:
            up = tl.load(up_ptr + x_start + lanes, inside, eviction_policy=TILE.eviction)
    if GRAD_EXPANDED:
        grad = tl.load(grad_ptr + grad_start, inside)
    else:
        grad = tl.load(grad_ptr + grad_start + lanes, inside, eviction_policy=TILE.eviction)

    if up is not None:
        up = up.to(tl.float32)
    precise: tl.constexpr = gate_ptr.dtype.element_ty == tl.float32
    grad_gate, grad_up = FORMULA(grad.to(tl.float32), gate.to(tl.float32), up, scalars, precise)
    if not TILE.release_early:
        release_successor(ARCH)
    if PAIRED:
        pairs = tl.reshape(tl.join(grad_gate, grad_up), (BLOCK, x_vector))
        tl.store(grad_gate_ptr + out_start + tl.arange(0, x_vector)[None, :], pairs, inside)
    else:
        tl.store(grad_gate_ptr + out_start + lanes, grad_gate, inside)
        if grad_up_ptr is not None:
            tl.store(grad_up_ptr + out_start + lanes, grad_up, inside)
