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
    runs: tl.int32,
    blocks: tl.int32,
    BLOCK: tl.constexpr,
    RUN: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """Strides count runs of `RUN` elements."""
    row = tl.program_id(0) // blocks
    item, position = row // tokens, row % tokens
    column = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    visual_ptr += item * visual_strides[0] * RUN + column * (1 if RUN > 1 else visual_strides[2])
    out_ptr += (item * out_strides[0] + position * out_strides[1]) * RUN
    out_ptr += column * (1 if RUN > 1 else out_strides[2])
    target_ptr += item.to(tl.int64) * tokens
    inside = column < runs * RUN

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
            total += tl.load(visual_ptr + member * visual_strides[1] * RUN, inside).to(tl.float32)
            member = tl.min(tl.where(members > member, members, tokens))
    tl.store(out_ptr, total, inside)
