"""Orders each item's tokens from the best score to the worst, with ties to the lower position."""

import triton
import triton.language as tl

from fastkern.runtime.device_functions import release_successor, wait_for_predecessor


@triton.jit
def _own_tokens(tokens: tl.int32, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    blocks = tl.cdiv(tokens, BLOCK)
    item = (tl.program_id(0) // blocks).to(tl.int64)
    return item, tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def sum_kernel(
    score_ptr: tl.tensor,
    attention_ptr: tl.tensor,
    strides: tl.tuple,
    texts: tl.int32,
    tokens: tl.int32,
    BLOCK: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    item, token = _own_tokens(tokens, BLOCK)
    attention_ptr += item * strides.batch + token[:, None] * strides.column
    wait_for_predecessor(ARCH)
    release_successor(ARCH)
    sums = tl.zeros((BLOCK, 32), tl.float64)
    for start in range(0, texts, 32):
        text = start + tl.arange(0, 32)[None, :]
        inside = (token < tokens)[:, None] & (text < texts)
        sums += tl.load(attention_ptr + text * strides.row, inside, other=0.0).to(tl.float64)
    score = tl.sum(sums, 1)
    # NaN has no place in an order, and its item stays whole anyway.
    tl.store(score_ptr + item * tokens + token, tl.where(score == score, score, 0), token < tokens)


@triton.jit
def order_kernel(
    order_ptr: tl.tensor,
    score_ptr: tl.tensor,
    tokens: tl.int32,
    BLOCK: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    item, token = _own_tokens(tokens, BLOCK)
    score_ptr += item * tokens
    wait_for_predecessor(ARCH)
    release_successor(ARCH)
    own = tl.load(score_ptr + token, token < tokens)[:, None]
    better = tl.zeros((BLOCK, 128), tl.int32)
    for start in range(0, tokens, 128):
        other = start + tl.arange(0, 128)[None, :]
        theirs = tl.load(score_ptr + other, other < tokens, other=-float("inf"))
        better += tl.where(other < token[:, None], theirs >= own, theirs > own).to(tl.int32)
    tl.store(order_ptr + item * tokens + tl.sum(better, 1), token, token < tokens)
