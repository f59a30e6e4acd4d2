"""Sums each cluster in the order of its positions, so that the result never varies."""

import triton
import triton.language as tl

from fastkern.runtime.device_functions import release_successor, wait_for_predecessor


@triton.jit
def merge_kernel(
    out_ptr: tl.tensor,
    visual_ptr: tl.tensor,
    target_ptr: tl.tensor,
    out_strides: tl.tuple,
    visual_strides: tl.tuple,
    tokens: tl.int32,
    vectors: tl.int32,
    blocks: tl.int32,
    BLOCK: tl.constexpr,
    VECTOR_WIDTH: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """Strides count vectors of `VECTOR_WIDTH` elements."""
    row = tl.program_id(0) // blocks
    item, position = row // tokens, row % tokens
    column = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    visual_stride = 1 if VECTOR_WIDTH > 1 else visual_strides.column
    visual_ptr += item * visual_strides.batch * VECTOR_WIDTH + column * visual_stride
    out_ptr += (item * out_strides.batch + position * out_strides.row) * VECTOR_WIDTH
    out_ptr += column * (1 if VECTOR_WIDTH > 1 else out_strides.column)
    target_ptr += item.to(tl.int64) * tokens
    inside = column < vectors * VECTOR_WIDTH

    wait_for_predecessor(ARCH)
    release_successor(ARCH)
    # Unlike 0, -0 leaves a lone token's bits as they are.
    total = tl.full((BLOCK,), -(2**31), tl.int32).to(tl.float32, bitcast=True)
    for start in range(0, tokens, 256):
        other = start + tl.arange(0, 256)
        target = tl.load(target_ptr + other, other < tokens, other=-1)
        members = tl.where(target == position, other, tokens)
        member = tl.min(members)
        while member < tokens:
            member_ptr = visual_ptr + member * visual_strides.row * VECTOR_WIDTH
            total += tl.load(member_ptr, inside).to(tl.float32)
            member = tl.min(tl.where(members > member, members, tokens))
    tl.store(out_ptr, total, inside)
