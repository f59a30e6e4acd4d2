"""The parts of a chunk that several backward kernels read or write.

In scratch memory a row of pairs has all first members, then all second members.
"""

import triton
import triton.language as tl

from fastkern.mamba3.kernels import terms
from fastkern.mamba3.kernels.coefficients import DECAY_HIGH, DECAY_LOW, LATER, OWN, SCALARS


@triton.jit
def jobs(slot: tl.tensor, head: tl.tensor, CONFIG: tl.constexpr, TILING: tl.constexpr) -> tl.tuple:
    """The index of a head's chunk among those of all heads, and among those of one pass."""
    wide = slot.to(tl.int64)
    return wide * CONFIG.heads + head, wide * TILING.pass_heads + head % TILING.pass_heads


@triton.jit
def tile(
    buffer_ptr: tl.tensor, index: tl.tensor, HEIGHT: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """Pointers to one of a buffer's matrices."""
    row, column = tl.arange(0, HEIGHT)[:, None], tl.arange(0, WIDTH)[None, :]
    return buffer_ptr + index * (HEIGHT * WIDTH) + (row * WIDTH + column)


@triton.jit
def pair_tile(
    buffer_ptr: tl.tensor,
    index: tl.tensor,
    pair: tl.tensor,
    HEIGHT: tl.constexpr,
    CONFIG: tl.constexpr,
) -> tl.tuple:
    """Pointers to the first and to the second members of some pairs of one matrix."""
    WIDTH: tl.constexpr = 2 * CONFIG.pair_block
    row = tl.arange(0, HEIGHT)[:, None]
    first_ptr = buffer_ptr + index * (HEIGHT * WIDTH) + (row * WIDTH + pair)
    return first_ptr, first_ptr + CONFIG.pair_block


@triton.jit
def load_pair_tile(
    buffer_ptr: tl.tensor,
    index: tl.tensor,
    pair: tl.tensor,
    HEIGHT: tl.constexpr,
    CONFIG: tl.constexpr,
) -> tl.tuple:
    first_ptr, second_ptr = pair_tile(buffer_ptr, index, pair, HEIGHT, CONFIG)
    return tl.load(first_ptr), tl.load(second_ptr)


@triton.jit
def store_pair_tile(
    buffer_ptr: tl.tensor, index: tl.tensor, pair: tl.tensor, pairs: tl.tuple, CONFIG: tl.constexpr
) -> None:
    first_ptr, second_ptr = pair_tile(buffer_ptr, index, pair, pairs[0].shape[0], CONFIG)
    tl.store(first_ptr, pairs[0])
    tl.store(second_ptr, pairs[1])


@triton.jit
def _columns(pair: tl.tensor, CONFIG: tl.constexpr) -> tl.tuple:
    if CONFIG.is_mimo:
        return pair, pair + CONFIG.d_state // 2
    else:
        return 2 * pair, 2 * pair + 1


@triton.jit
def load_columns(
    row_ptr: tl.tensor, pair: tl.tensor, exists: tl.tensor, CONFIG: tl.constexpr
) -> tl.tuple:
    """Some pairs from rows of `d_state` values in the layer's own order."""
    first, second = _columns(pair, CONFIG)
    mask = exists & (pair < CONFIG.d_state // 2)
    return terms.load_fp32(row_ptr + first, mask), terms.load_fp32(row_ptr + second, mask)


@triton.jit
def store_columns(
    row_ptr: tl.tensor, pair: tl.tensor, pairs: tl.tuple, exists: tl.tensor, CONFIG: tl.constexpr
) -> None:
    first, second = _columns(pair, CONFIG)
    mask = exists & (pair < CONFIG.d_state // 2)
    tl.store(row_ptr + first, pairs[0], mask)
    tl.store(row_ptr + second, pairs[1], mask)


@triton.jit
def positions(CONFIG: tl.constexpr, TILING: tl.constexpr) -> tl.tensor:
    """A column of each row's token in the chunk."""
    return tl.arange(0, TILING.rows)[:, None] // CONFIG.rank_block


@triton.jit
def for_each_token(per_rank: tl.tensor, CONFIG: tl.constexpr, TILING: tl.constexpr) -> tl.tensor:
    """Makes a row per rank broadcast against a chunk's rows."""
    if CONFIG.rank > 1:
        COLUMNS: tl.constexpr = per_rank.shape[1]
        each = tl.broadcast_to(per_rank[None, :, :], (TILING.tokens, CONFIG.rank_block, COLUMNS))
        per_rank = tl.reshape(each, (TILING.rows, COLUMNS))
    return per_rank


@triton.jit
def x_weight(
    mimo_x_ptr: tl.tensor, head: tl.tensor, CONFIG: tl.constexpr, TILING: tl.constexpr
) -> tl.tensor:
    """`mimo_x` for each row."""
    rank, channel = tl.arange(0, CONFIG.rank_block), tl.arange(0, CONFIG.head_block)
    weight = terms.rank_weight(mimo_x_ptr, head, rank[:, None], channel[None, :], CONFIG)
    return for_each_token(weight, CONFIG, TILING)


@triton.jit
def sum_ranks(rows: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """A row per token."""
    if CONFIG.rank > 1:
        TOKENS: tl.constexpr = rows.shape[0] // CONFIG.rank_block
        rows = tl.sum(tl.reshape(rows, (TOKENS, CONFIG.rank_block, rows.shape[1])), 1)
    return rows


@triton.jit
def sum_tokens(rows: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """A row per rank."""
    if CONFIG.rank > 1:
        TOKENS: tl.constexpr = rows.shape[0] // CONFIG.rank_block
        return tl.sum(tl.reshape(rows, (TOKENS, CONFIG.rank_block, rows.shape[1])), 0)
    else:
        return tl.sum(rows, 0)[None, :]


@triton.jit
def store_rank_weight(
    partial_ptr: tl.tensor, job: tl.tensor, d_weight: tl.tensor, CONFIG: tl.constexpr
) -> None:
    """Stores a chunk's part of the gradient of `mimo_x`, `mimo_z` or `mimo_o`."""
    rank, channel = tl.arange(0, CONFIG.rank_block)[:, None], tl.arange(0, CONFIG.head_block)
    place = (job * CONFIG.rank + rank) * CONFIG.headdim + channel[None, :]
    exists = (rank < CONFIG.rank) & (channel[None, :] < CONFIG.headdim)
    tl.store(partial_ptr + place, d_weight, exists)


@triton.jit
def head_channels(
    chunk_ptr: tl.tensor,
    head: tl.tensor,
    position: tl.tensor,
    left: tl.tensor,
    WIDTH: tl.constexpr,
    CONFIG: tl.constexpr,
) -> tl.tuple:
    """Pointers to a head's channels in tokens that lie `WIDTH` apart, and which of them exist."""
    channel = tl.arange(0, CONFIG.head_block)[None, :]
    pointers = chunk_ptr + head * CONFIG.headdim + (position * WIDTH + channel)
    return pointers, (position < left) & (channel < CONFIG.headdim)


@triton.jit
def values(
    chunk_ptr: tl.tensor,
    mimo_x_ptr: tl.tensor,
    head: tl.tensor,
    left: tl.tensor,
    CONFIG: tl.constexpr,
    TILING: tl.constexpr,
) -> tl.tensor:
    """The rows of v, from a pointer to the chunk's first projected token."""
    position = positions(CONFIG, TILING)
    x_ptr, exists = head_channels(
        chunk_ptr + CONFIG.x_offset, head, position, left, CONFIG.width, CONFIG
    )
    v = tl.load(x_ptr, exists, other=0.0)
    if CONFIG.is_mimo:
        v = v.to(tl.float32) * x_weight(mimo_x_ptr, head, CONFIG, TILING)
    return v


@triton.jit
def scalar(
    scalars_ptr: tl.tensor,
    job: tl.tensor,
    WHICH: tl.constexpr,
    CONFIG: tl.constexpr,
    TILING: tl.constexpr,
) -> tl.tensor:
    """One of `coefficients_kernel`'s scalars for each row."""
    position = tl.arange(0, TILING.rows) // CONFIG.rank_block
    return tl.load(scalars_ptr + (job * SCALARS + WHICH) * TILING.tokens + position)


@triton.jit
def from_start(
    scalars_ptr: tl.tensor, job: tl.tensor, CONFIG: tl.constexpr, TILING: tl.constexpr
) -> tl.tensor:
    """A column of the decay from the chunk's start."""
    return tl.exp(-scalar(scalars_ptr, job, DECAY_HIGH, CONFIG, TILING))[:, None]


@triton.jit
def masked(
    scores: tl.tensor,
    scalars_ptr: tl.tensor,
    job: tl.tensor,
    CONFIG: tl.constexpr,
    TILING: tl.constexpr,
) -> tl.tensor:
    """Multiplies by each key's weight for each query."""
    position = tl.arange(0, TILING.rows) // CONFIG.rank_block
    own = scalar(scalars_ptr, job, OWN, CONFIG, TILING)
    later = scalar(scalars_ptr, job, LATER, CONFIG, TILING)
    high = scalar(scalars_ptr, job, DECAY_HIGH, CONFIG, TILING)
    low = scalar(scalars_ptr, job, DECAY_LOW, CONFIG, TILING)
    decay = tl.exp((high[None, :] - high[:, None]) + (low[None, :] - low[:, None]))
    scores *= tl.where(position[None, :] < position[:, None], decay * later[None, :], own[:, None])
    return tl.where(position[None, :] <= position[:, None], scores, 0.0)


@triton.jit
def rotation(
    angles_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    job: tl.tensor,
    pair: tl.tensor,
    CONFIG: tl.constexpr,
    TILING: tl.constexpr,
) -> tl.tuple:
    """The cosines and sines of some pairs, for each row."""
    position, is_turned = positions(CONFIG, TILING), pair < CONFIG.angle_block
    angles_ptr += job * (TILING.tokens * CONFIG.angle_block)
    angle = tl.load(angles_ptr + (position * CONFIG.angle_block + pair), is_turned, other=0)
    angle += tl.load(starts_ptr + job * CONFIG.angle_block + pair, is_turned, other=0)
    return terms.cos_and_sin(angle)


@triton.jit
def rotated(
    normalized_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    slot: tl.tensor,
    head: tl.tensor,
    pair: tl.tensor,
    turn: tl.tuple,
    CONFIG: tl.constexpr,
    TILING: tl.constexpr,
) -> tl.tuple:
    """Some pairs of the keys from B, or of the queries from C, in the dtype of the products."""
    index = slot.to(tl.int64) * CONFIG.groups + head // (CONFIG.heads // CONFIG.groups)
    first, second = load_pair_tile(normalized_ptr, index, pair, TILING.rows, CONFIG)
    rank = tl.arange(0, CONFIG.rank_block)[:, None]
    bias_ptr += (head * CONFIG.rank + rank) * CONFIG.d_state
    biases = load_columns(bias_ptr, pair, rank < CONFIG.rank, CONFIG)
    first = first.to(tl.float32) + for_each_token(biases[0], CONFIG, TILING)
    second = second.to(tl.float32) + for_each_token(biases[1], CONFIG, TILING)
    cos, sin = turn
    dtype = normalized_ptr.dtype.element_ty
    return (first * cos - second * sin).to(dtype), (first * sin + second * cos).to(dtype)


@triton.jit
def along(pairs: tl.tuple, d_pairs: tl.tuple) -> tl.tensor:
    """The gradient of the logarithm of a factor that scales each pair."""
    return pairs[0].to(tl.float32) * d_pairs[0] + pairs[1].to(tl.float32) * d_pairs[1]


@triton.jit
def across(pairs: tl.tuple, d_pairs: tl.tuple) -> tl.tensor:
    """The gradient of an angle that turns each pair."""
    return pairs[0].to(tl.float32) * d_pairs[1] - pairs[1].to(tl.float32) * d_pairs[0]


@triton.jit
def store_state_terms(
    terms_ptr: tl.tensor,
    pairs: tl.tuple,
    d_pairs: tl.tuple,
    job: tl.tensor,
    pair: tl.tensor,
    CONFIG: tl.constexpr,
) -> None:
    """A row of `along` and then one of `across`, for a part of a chunk's last state."""
    terms_ptr += job * (2 * CONFIG.pair_block) + pair
    tl.store(terms_ptr, tl.sum(along(pairs, d_pairs), 0)[None, :])
    tl.store(terms_ptr + CONFIG.pair_block, tl.sum(across(pairs, d_pairs), 0)[None, :])


@triton.jit
def last_key_gradient(
    d_new_k_ptr: tl.tensor,
    sequence: tl.tensor,
    head: tl.tensor,
    pair: tl.tensor,
    left: tl.tensor,
    CONFIG: tl.constexpr,
    TILING: tl.constexpr,
) -> tl.tuple:
    """What the new cache's k adds to the gradient of a chunk's keys."""
    rank = tl.arange(0, CONFIG.rank_block)[:, None]
    in_k = ((sequence.to(tl.int64) * CONFIG.rank + rank) * CONFIG.heads + head) * CONFIG.d_state
    exists = (rank < CONFIG.rank) & (left <= TILING.tokens)
    first, second = load_columns(d_new_k_ptr + in_k, pair, exists, CONFIG)
    first, second = for_each_token(first, CONFIG, TILING), for_each_token(second, CONFIG, TILING)
    is_last = positions(CONFIG, TILING) == left - 1
    return tl.where(is_last, first, 0.0), tl.where(is_last, second, 0.0)
