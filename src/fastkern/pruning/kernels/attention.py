"""The raters' attention in two passes: each softmax's denominator, then the visual columns.

Both walk the lists of raters and of real keys from `list_real.cu`, so other text costs nothing and
padding changes no sum. `TILE` is an `AttentionTile`, strides count vectors of `VECTOR_WIDTH`
elements, and logits are in base 2. `tiles` blocks take turns at an item's tiles of raters.
"""

import triton
import triton.language as tl

from fastkern.runtime.device_functions import release_successor, wait_for_predecessor

# Unlike -inf, it can be subtracted from a hidden key's logit.
_LOWEST = tl.constexpr(-3e38)


@triton.jit
def _rows(
    ptr: tl.tensor,
    strides: tl.tuple,
    item: tl.tensor,
    head: tl.tensor,
    row: tl.tensor,
    VECTOR_WIDTH: tl.constexpr,
) -> tl.tensor:
    return ptr + (item * strides.batch + head * strides.head + row * strides.row) * VECTOR_WIDTH


@triton.jit
def _products(
    query_ptr: tl.tensor,
    key_ptr: tl.tensor,
    has_query: tl.tensor,
    has_key: tl.tensor,
    strides: tl.tuple,
    vectors: tl.int32,
    TILE: tl.constexpr,
    VECTOR_WIDTH: tl.constexpr,
) -> tl.tensor:
    """Takes a pointer to each query and to each key, and the two strides along a head.

    The keys are the rows, because Hopper's fastest product needs 64 of those.
    """
    query_stride, key_stride = strides
    sums = tl.zeros((TILE.keys, TILE.raters), tl.float32)
    for step in range(TILE.steps):
        depth = step * TILE.depth + tl.arange(0, TILE.depth)
        inside = depth < vectors * VECTOR_WIDTH
        a_ptr = key_ptr[:, None] + depth[None, :] * (1 if VECTOR_WIDTH > 1 else key_stride)
        b_ptr = query_ptr[None, :] + depth[:, None] * (1 if VECTOR_WIDTH > 1 else query_stride)
        a = tl.load(a_ptr, has_key[:, None] & inside[None, :], other=0.0)
        b = tl.load(b_ptr, has_query[None, :] & inside[:, None], other=0.0)
        sums = tl.dot(a, b, sums, input_precision="tf32x3")
    return sums


@triton.jit
def _last_key(
    position_ptr: tl.tensor,
    item: tl.tensor,
    text: tl.tensor,
    texts: tl.int32,
    keys: tl.int32,
    causal: tl.int32,
) -> tl.tensor:
    """The index of the last key that each query sees."""
    if position_ptr is None:
        position = text + (keys - texts)
    else:
        given = tl.load(position_ptr + item * texts + text)
        position = tl.minimum(tl.maximum(given, -1), keys).to(tl.int32)
    return tl.where(causal != 0, position, keys)


@triton.jit
def partial_sum_kernel(
    part_ptr: tl.tensor,
    query_ptr: tl.tensor,
    key_ptr: tl.tensor,
    query_position_ptr: tl.tensor,
    count_ptr: tl.tensor,
    rater_list_ptr: tl.tensor,
    key_list_ptr: tl.tensor,
    query_strides: tl.tuple,
    key_strides: tl.tuple,
    heads: tl.int32,
    group: tl.int32,
    texts: tl.int32,
    keys: tl.int32,
    vectors: tl.int32,
    tiles: tl.int32,
    splits: tl.int32,
    causal: tl.int32,
    scale: tl.float32,
    TILE: tl.constexpr,
    VECTOR_WIDTH: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """Stores the logarithm of the sum over a split's keys, as `(batch, heads, texts, splits)`."""
    rest, split = tl.program_id(0) // splits, tl.program_id(0) % splits
    rest, head = rest // heads, rest % heads
    item, tile = (rest // tiles).to(tl.int64), rest % tiles
    wait_for_predecessor(ARCH)
    release_successor(ARCH)
    raters, real_keys = tl.load(count_ptr + 2 * item), tl.load(count_ptr + 2 * item + 1)
    share = tl.cdiv(real_keys, TILE.max_splits * TILE.keys) * TILE.keys
    share = tl.maximum(share, TILE.min_keys_per_split)
    end = tl.minimum((split + 1) * share, real_keys)
    # Hoisted addresses would take the registers of half the blocks.
    for first_slot in tl.range(tile * TILE.raters, raters, tiles * TILE.raters, disable_licm=True):
        slot = first_slot + tl.arange(0, TILE.raters)
        is_rater = slot < raters
        text = tl.load(rater_list_ptr + item * texts + slot, is_rater, other=0)
        last_key = _last_key(query_position_ptr, item, text, texts, keys, causal)
        queries = _rows(query_ptr, query_strides, item, head, text, VECTOR_WIDTH)
        # Each element has a peak of its own, so that the loop needs no reduction across warps.
        peaks = tl.full((TILE.keys, TILE.raters), _LOWEST, tl.float32)
        totals = tl.zeros((TILE.keys, TILE.raters), tl.float32)
        for start in tl.range(split * share, end, TILE.keys, num_stages=TILE.stages):
            key_slot = start + tl.arange(0, TILE.keys)
            is_real = key_slot < end
            index = tl.load(key_list_ptr + item * keys + key_slot, is_real, other=0)
            rows = _rows(key_ptr, key_strides, item, head // group, index, VECTOR_WIDTH)
            strides = query_strides.column, key_strides.column
            dots = _products(queries, rows, is_rater, is_real, strides, vectors, TILE, VECTOR_WIDTH)
            is_seen = is_real[:, None] & (index[:, None] <= last_key[None, :])
            logits = tl.where(is_seen, dots * scale, -float("inf"))
            ratios = tl.exp2(-tl.abs(logits - peaks))
            totals = tl.where(logits > peaks, totals * ratios + 1, totals + ratios)
            peaks = tl.maximum(peaks, logits)
        peak = tl.max(peaks, 0)
        total = tl.sum(totals * tl.exp2(peaks - peak[None, :]), 0)
        row = (item * heads + head) * texts + slot
        tl.store(part_ptr + row * splits + split, peak + tl.log2(total), is_rater)


@triton.jit
def denominator_kernel(
    denominator_ptr: tl.tensor,
    part_ptr: tl.tensor,
    count_ptr: tl.tensor,
    heads: tl.int32,
    texts: tl.int32,
    splits: tl.int32,
    TILE: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """Joins the splits' logarithms into one, as `(batch, heads, texts)`."""
    tiles = tl.cdiv(texts, TILE.raters)
    slot = tl.program_id(0) % tiles * TILE.raters + tl.arange(0, TILE.raters)
    item_and_head = (tl.program_id(0) // tiles).to(tl.int64)
    row, split = item_and_head * texts + slot, tl.arange(0, TILE.max_splits)[None, :]
    wait_for_predecessor(ARCH)
    release_successor(ARCH)
    is_rater = slot < tl.load(count_ptr + 2 * (item_and_head // heads))
    has_part = is_rater[:, None] & (split < splits)
    parts = tl.load(part_ptr + row[:, None] * splits + split, has_part, other=-float("inf"))
    peak = tl.maximum(tl.max(parts, 1), _LOWEST)
    total = tl.sum(tl.exp2(parts - peak[:, None]), 1)
    tl.store(denominator_ptr + row, peak + tl.log2(total), is_rater)


@triton.jit
def probability_kernel(
    out_ptr: tl.tensor,
    denominator_ptr: tl.tensor,
    query_ptr: tl.tensor,
    key_ptr: tl.tensor,
    query_position_ptr: tl.tensor,
    visual_position_ptr: tl.tensor,
    key_mask_ptr: tl.tensor,
    count_ptr: tl.tensor,
    rater_list_ptr: tl.tensor,
    out_strides: tl.tuple,
    query_strides: tl.tuple,
    key_strides: tl.tuple,
    heads: tl.int32,
    group: tl.int32,
    texts: tl.int32,
    keys: tl.int32,
    tokens: tl.int32,
    vectors: tl.int32,
    tiles: tl.int32,
    causal: tl.int32,
    scale: tl.float32,
    TILE: tl.constexpr,
    VECTOR_WIDTH: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """The list of raters goes on with the other text, whose rows get zeros."""
    token_tiles = tl.cdiv(tokens, TILE.keys)
    rest = tl.program_id(0) // token_tiles
    token = tl.program_id(0) % token_tiles * TILE.keys + tl.arange(0, TILE.keys)
    item, tile = (rest // tiles).to(tl.int64), rest % tiles
    wait_for_predecessor(ARCH)
    release_successor(ARCH)
    raters = tl.load(count_ptr + 2 * item)
    out_ptr += item * out_strides.batch + token[:, None] * out_strides.column
    for first_slot in range(tile * TILE.raters, texts, tiles * TILE.raters):
        slot = first_slot + tl.arange(0, TILE.raters)
        is_rater = slot < raters
        text = tl.load(rater_list_ptr + item * texts + slot, slot < texts, other=0)
        denominators = denominator_ptr + item * heads * texts + slot
        mean = tl.zeros((TILE.keys, TILE.raters), tl.float32)
        if first_slot < raters:
            index = token
            if visual_position_ptr is not None:
                given = tl.load(
                    visual_position_ptr + item * tokens + token, token < tokens, other=-1
                )
                index = tl.minimum(tl.maximum(given, -1), keys).to(tl.int32)
            is_real = (index >= 0) & (index < keys)
            if key_mask_ptr is not None:
                is_real &= tl.load(key_mask_ptr + item * keys + index, is_real, other=0) != 0
            total = tl.zeros((TILE.keys, TILE.raters), tl.float32)
            for head in tl.range(0, heads, num_stages=TILE.stages):
                denominator = tl.load(denominators + head * texts, is_rater, other=0.0)
                queries = _rows(query_ptr, query_strides, item, head, text, VECTOR_WIDTH)
                rows = _rows(key_ptr, key_strides, item, head // group, index, VECTOR_WIDTH)
                strides = query_strides.column, key_strides.column
                dots = _products(
                    queries, rows, is_rater, is_real, strides, vectors, TILE, VECTOR_WIDTH
                )
                total += tl.exp2(dots * scale - denominator[None, :])

            last_key = _last_key(query_position_ptr, item, text, texts, keys, causal)
            is_seen = is_real[:, None] & (index[:, None] <= last_key[None, :])
            mean = tl.where(is_seen, total / heads, 0.0)
            mean = tl.where(index[:, None] >= keys, float("nan"), mean)
        inside = (slot < texts)[None, :] & (token < tokens)[:, None]
        mean = tl.where(is_rater[None, :], mean, 0.0)
        tl.store(out_ptr + text[None, :] * out_strides.row, mean, inside)
