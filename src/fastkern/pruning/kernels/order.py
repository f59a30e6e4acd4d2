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
def _count(mask_ptr: tl.tensor, tokens: tl.int32) -> tl.tensor:
    counts = tl.zeros((1024,), tl.int32)
    for start in range(0, tokens, 1024):
        token = start + tl.arange(0, 1024)
        counts += (tl.load(mask_ptr + token, token < tokens, other=0) != 0).to(tl.int32)
    return tl.sum(counts)


@triton.jit
def sum_kernel(
    score_ptr: tl.tensor,
    attention_ptr: tl.tensor,
    strides: tl.tuple,
    texts: tl.int32,
    tokens: tl.int32,
    rater_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    length_ptr: tl.tensor,
    BLOCK: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """Without `rater_ptr`, all text rates. With `mask_ptr`, it also counts the real tokens."""
    item, token = _own_tokens(tokens, BLOCK)
    attention_ptr += item * strides.batch + token[:, None] * strides.column
    wait_for_predecessor(ARCH)
    release_successor(ARCH)
    sums = tl.zeros((BLOCK, 32), tl.float64)
    for start in range(0, texts, 32):
        text = start + tl.arange(0, 32)[None, :]
        inside = (token < tokens)[:, None] & (text < texts)
        if rater_ptr is not None:
            inside &= tl.load(rater_ptr + item * texts + text, text < texts, other=0) != 0
        sums += tl.load(attention_ptr + text * strides.row, inside, other=0.0).to(tl.float64)
    score = tl.sum(sums, 1)
    # NaN has no place in an order.
    score = tl.where(score == score, score, 0)
    if mask_ptr is not None:
        mask_ptr += item * tokens
        is_real = tl.load(mask_ptr + token, token < tokens, other=0) != 0
        # Padding comes last, even after a score of -inf.
        lowest = tl.full((BLOCK,), -1.7976931348623157e308, tl.float64)
        score = tl.where(is_real, tl.maximum(score, lowest), -float("inf"))
        if tl.min(token) == 0:
            tl.store(length_ptr + item, _count(mask_ptr, tokens))
    tl.store(score_ptr + item * tokens + token, score, token < tokens)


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
