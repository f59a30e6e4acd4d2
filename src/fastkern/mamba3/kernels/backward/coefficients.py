"""From the gradients of a chunk's angles and scalars to those of the projected token."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from fastkern.mamba3.kernels import terms
from fastkern.mamba3.kernels.backward import tiles
from fastkern.mamba3.kernels.coefficients import LATER, MAX_DECAY, OWN
from fastkern.mamba3.kernels.sequences import locate_chunk, sequence_bounds
from fastkern.runtime.device_functions import release_successor, wait_for_predecessor


@triton.jit
def _sums_to_end(values: tl.tensor) -> tl.tensor:
    """For each token, the sum from it to the chunk's end."""
    return values + (tl.sum(values, 0) - tl.cumsum(values, 0))


@triton.jit
def angles_backward_kernel(
    d_projected_ptr: tl.tensor,
    d_angle_ptr: tl.tensor,
    d_delta_ptr: tl.tensor,
    d_query_angles_ptr: tl.tensor,
    d_key_angles_ptr: tl.tensor,
    d_kept_ptr: tl.tensor,
    d_added_ptr: tl.tensor,
    d_end_angle_ptr: tl.tensor,
    projected_ptr: tl.tensor,
    dt_bias_ptr: tl.tensor,
    batch: tl.tuple,
    CONFIG: tl.constexpr,
    TILING: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """One chunk, for all heads, as they share the angles' rates. `d_delta` gets Δ's part."""
    TOKENS: tl.constexpr = TILING.tokens
    slot, position = tl.program_id(0), tl.arange(0, TOKENS)
    token, pair = position[:, None], tl.arange(0, CONFIG.angle_block)[None, :]
    wait_for_predecessor(ARCH)
    release_successor(ARCH)
    sequence, first, left = locate_chunk(batch, slot, TOKENS)
    if left <= 0:
        return
    is_first = slot == sequence_bounds(batch, sequence, TOKENS)[2]
    in_tokens, is_turned = (first + position) * CONFIG.width, pair < CONFIG.angles
    in_rates, has_rate = in_tokens[:, None] + CONFIG.angle_offset + pair, is_turned & (token < left)
    rate = libdevice.tanh(terms.load_fp32(projected_ptr + in_rates, has_rate))

    d_rate = tl.full((TOKENS, CONFIG.angle_block), 0, tl.float32)
    for head in tl.range(0, CONFIG.heads, num_stages=TILING.stages):
        job = slot.to(tl.int64) * CONFIG.heads + head
        in_cache = (sequence.to(tl.int64) * CONFIG.heads + head) * CONFIG.angles + pair
        place = (job * TOKENS + token) * CONFIG.angle_block + pair
        d_angles = tl.load(d_query_angles_ptr + place) + tl.load(d_key_angles_ptr + place)
        across = (2 * job + 1) * CONFIG.pair_block + pair
        d_later = terms.load_fp32(d_end_angle_ptr + in_cache, is_turned)
        d_later -= tl.load(d_kept_ptr + across) + tl.load(d_added_ptr + across)
        d_turn = _sums_to_end(d_angles) + d_later
        if d_angle_ptr is not None:
            is_start = is_first & (token == 0)
            tl.store(d_angle_ptr + in_cache + 0 * token, d_turn, is_start & is_turned)
        d_turn *= terms.TAU / 2
        tl.store(d_delta_ptr + job * TOKENS + position, tl.sum(d_turn * rate, 1))
        delta = terms.step_size(
            projected_ptr + in_tokens, dt_bias_ptr, head, position < left, CONFIG
        )
        d_rate += d_turn * delta[:, None]
    tl.store(d_projected_ptr + in_rates, d_rate * (1 - rate * rate), has_rate)


@triton.jit
def rates_backward_kernel(
    d_projected_ptr: tl.tensor,
    d_rates_ptr: tl.tensor,
    projected_ptr: tl.tensor,
    batch: tl.tuple,
    parts: tl.int32,
    CONFIG: tl.constexpr,
    TILING: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """The end of `angles_backward_kernel`, given the rates' gradient in `parts` for each chunk."""
    TOKENS: tl.constexpr = TILING.tokens
    slot, token = tl.program_id(0), tl.arange(0, TOKENS)[:, None]
    pair = tl.arange(0, CONFIG.angle_block)[None, :]
    wait_for_predecessor(ARCH)
    release_successor(ARCH)
    _, first, left = locate_chunk(batch, slot, TOKENS)
    if left <= 0:
        return
    in_rates = (first + token) * CONFIG.width + CONFIG.angle_offset + pair
    has_rate = (pair < CONFIG.angles) & (token < left)
    rate = libdevice.tanh(terms.load_fp32(projected_ptr + in_rates, has_rate))
    d_rate = tl.full((TOKENS, CONFIG.angle_block), 0, tl.float32)
    for part in range(parts):
        index = slot.to(tl.int64) * parts + part
        d_rate += tl.load(tiles.tile(d_rates_ptr, index, TOKENS, CONFIG.angle_block))
    tl.store(d_projected_ptr + in_rates, d_rate * (1 - rate * rate), has_rate)


@triton.jit
def _token_sums(
    rows_ptr: tl.tensor,
    job: tl.tensor,
    position: tl.tensor,
    exists: tl.tensor,
    PARTS: tl.constexpr,
    TERMS: tl.constexpr,
) -> tl.tensor:
    """Sums a value that is stored for each part of the pairs and each row."""
    TOKENS: tl.constexpr = position.shape[0]
    rows_ptr += (job * (PARTS * TOKENS) + position) * TERMS.ranks
    total = terms.load_fp32(rows_ptr, exists)
    for each in range(1, PARTS * TERMS.ranks):
        place = each // TERMS.ranks * (TOKENS * TERMS.ranks) + each % TERMS.ranks
        total += terms.load_fp32(rows_ptr + place, exists)
    return total


@triton.jit
def _weight_gradients(
    d_log_own_ptr: tl.tensor,
    d_log_key_ptr: tl.tensor,
    scalars_ptr: tl.tensor,
    job: tl.tensor,
    position: tl.tensor,
    exists: tl.tensor,
    TERMS: tl.constexpr,
) -> tl.tuple:
    """Those of the weights of a token's update for itself and for later tokens."""
    TOKENS: tl.constexpr = position.shape[0]
    d_log_own = _token_sums(d_log_own_ptr, job, position, exists, 1, TERMS)
    d_log_key = _token_sums(d_log_key_ptr, job, position, exists, TERMS.parts, TERMS)
    scalars_ptr += job * TERMS.scalars * TOKENS + position
    own = terms.load_fp32(scalars_ptr + OWN * TOKENS, exists)
    later = terms.load_fp32(scalars_ptr + LATER * TOKENS, exists)
    # Where a weight has underflowed, so has its own derivative.
    d_own = tl.where(own == 0, 0.0, d_log_own / own)
    return d_own, tl.where(later == 0, 0.0, (d_log_key - d_log_own) / later)


@triton.jit
def _decay_gradient(
    d_log_query_ptr: tl.tensor,
    d_log_key_ptr: tl.tensor,
    d_kept_ptr: tl.tensor,
    d_added_ptr: tl.tensor,
    job: tl.tensor,
    position: tl.tensor,
    exists: tl.tensor,
    CONFIG: tl.constexpr,
    TERMS: tl.constexpr,
) -> tl.tensor:
    """That of each token's Δ times its rate. Without `d_kept`, the last query has the state's."""
    keys = _token_sums(d_log_key_ptr, job, position, exists, TERMS.parts, TERMS)
    queries = _token_sums(d_log_query_ptr, job, position, exists, TERMS.parts, TERMS)
    d_decay = _sums_to_end(keys - queries)
    if d_kept_ptr is not None:
        along = 2 * job * CONFIG.pair_block + tl.arange(0, CONFIG.pair_block)[:, None]
        d_decay -= tl.sum(tl.load(d_kept_ptr + along) + tl.load(d_added_ptr + along), 0)[None, :]
    return d_decay


@triton.jit
def _sigmoid(x: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp(-x))


@triton.jit
def scalars_backward_kernel(
    d_projected_ptr: tl.tensor,
    partial_dt_bias_ptr: tl.tensor,
    d_delta_ptr: tl.tensor,
    d_log_query_ptr: tl.tensor,
    d_log_own_ptr: tl.tensor,
    d_log_key_ptr: tl.tensor,
    d_kept_ptr: tl.tensor,
    d_added_ptr: tl.tensor,
    d_cached_share_ptr: tl.tensor,
    scalars_ptr: tl.tensor,
    projected_ptr: tl.tensor,
    dt_bias_ptr: tl.tensor,
    A_floor: tl.float32,
    batch: tl.tuple,
    CONFIG: tl.constexpr,
    TILING: tl.constexpr,
    TERMS: tl.constexpr,
    HEADS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """One chunk of some heads, a column each: the gradients of dt, a and trap."""
    TOKENS: tl.constexpr = TILING.tokens
    BLOCKS: tl.constexpr = CONFIG.heads // HEADS
    slot, position = tl.program_id(0) // BLOCKS, tl.arange(0, TOKENS)[:, None]
    head = tl.program_id(0) % BLOCKS * HEADS + tl.arange(0, HEADS)[None, :]
    job = slot.to(tl.int64) * CONFIG.heads + head
    wait_for_predecessor(ARCH)
    release_successor(ARCH)
    sequence, first, left = locate_chunk(batch, slot, TOKENS)
    if left <= 0:
        return
    exists = position < left
    is_first = (slot == sequence_bounds(batch, sequence, TOKENS)[2]) & (position == 0)

    # A step's two shares: one weighs this token's update, and the other the last token's.
    d_own, d_later = _weight_gradients(
        d_log_own_ptr, d_log_key_ptr, scalars_ptr, job, position, exists, TERMS
    )
    d_own += d_later
    _, d_previous = _weight_gradients(
        d_log_own_ptr,
        d_log_key_ptr,
        scalars_ptr,
        tl.where(position == 0, job - CONFIG.heads, job),
        (position + TOKENS - 1) % TOKENS,
        exists & ~is_first,
        TERMS,
    )
    if d_cached_share_ptr is not None:
        d_cached = tl.load(d_cached_share_ptr + sequence.to(tl.int64) * CONFIG.heads + head)
        d_previous = tl.where(is_first, d_cached, d_previous)

    in_tokens = (first + position) * CONFIG.width
    token_ptr, d_token_ptr = projected_ptr + in_tokens, d_projected_ptr + in_tokens + head
    delta = terms.step_size(token_ptr, dt_bias_ptr, head, exists, CONFIG)
    own_share, previous_share = terms.shares(token_ptr, head, exists, CONFIG)
    d_trap = delta * own_share * previous_share * (d_own - d_previous)
    tl.store(d_token_ptr + CONFIG.trap_offset, d_trap, exists)

    rate = terms.decay_rate(token_ptr, A_floor, head, exists, CONFIG)
    d_decay = _decay_gradient(
        d_log_query_ptr,
        d_log_key_ptr,
        d_kept_ptr,
        d_added_ptr,
        job,
        position,
        exists,
        CONFIG,
        TERMS,
    )
    d_decay = tl.where(delta * rate > MAX_DECAY, 0.0, d_decay)
    raw = terms.load_fp32(token_ptr + CONFIG.a_offset + head, exists)
    slope = _sigmoid(raw) if CONFIG.softplus else tl.where(raw < 0, rate * rate, 1.0)
    d_a = tl.where(rate == A_floor, 0.0, d_decay * delta * slope)
    tl.store(d_token_ptr + CONFIG.a_offset, d_a, exists)

    d_delta = tl.load(d_delta_ptr + job * TOKENS + position)
    d_delta += d_own * own_share + d_previous * previous_share + d_decay * rate
    dt = terms.load_fp32(token_ptr + CONFIG.dt_offset + head, exists)
    dt += tl.load(dt_bias_ptr + head).to(tl.float32)
    d_dt = tl.where(exists, d_delta * _sigmoid(dt), 0.0)
    tl.store(d_token_ptr + CONFIG.dt_offset, d_dt, exists)
    tl.store(partial_dt_bias_ptr + job, tl.sum(d_dt, 0)[None, :])
