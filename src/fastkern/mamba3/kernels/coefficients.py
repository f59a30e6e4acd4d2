"""A prefill's scalars and angles. Computed where they are used, Triton repeats them per layout."""

import triton
import triton.language as tl

from fastkern.mamba3.kernels import terms
from fastkern.mamba3.kernels.sequences import locate_chunk, sequence_bounds
from fastkern.runtime.device_functions import release_successor, wait_for_predecessor

# A chunk's `scalars`, each a row of one per token: the weight of its update for itself and for
# later tokens, the decay so far (a negated logarithm, as two fp32), and the keys' factor.
OWN, LATER = tl.constexpr(0), tl.constexpr(1)
DECAY_HIGH, DECAY_LOW = tl.constexpr(2), tl.constexpr(3)
TO_END, SCALARS = tl.constexpr(4), tl.constexpr(5)
# A token's decay is cut to this, which already leaves nothing of the state.
MAX_DECAY = tl.constexpr(200.0)


@triton.jit
def angle_tile(
    angles_ptr: tl.tensor, job: tl.tensor, position: tl.tensor, ANGLE_STRIDES: tl.constexpr
) -> tl.tensor:
    return angles_ptr + job * ANGLE_STRIDES.job + position[:, None] * ANGLE_STRIDES.token


@triton.jit
def coefficients_kernel(
    scalars_ptr: tl.tensor,
    decays_ptr: tl.tensor,
    turns_ptr: tl.tensor,
    angles_ptr: tl.tensor,
    projected_ptr: tl.tensor,
    dt_bias_ptr: tl.tensor,
    A_floor: tl.float32,
    batch: tl.tuple,
    CONFIG: tl.constexpr,
    ROWS: tl.constexpr,
    ANGLE_STRIDES: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """One chunk of one head. Angles count from the chunk's start, and `turns` gets their last."""
    TOKENS: tl.constexpr = ROWS // CONFIG.rank_block
    job, head = tl.program_id(0).to(tl.int64), tl.program_id(0) % CONFIG.heads
    position, pair = tl.arange(0, TOKENS), tl.arange(0, CONFIG.angle_block)[None, :]
    wait_for_predecessor(ARCH)
    release_successor(ARCH)
    _, first, left = locate_chunk(batch, tl.program_id(0) // CONFIG.heads, TOKENS)
    if left <= 0:
        return
    token_ptr = projected_ptr + first * CONFIG.width + position * CONFIG.width
    exists, has_next = position < left, position + 1 < left

    delta = terms.step_size(token_ptr, dt_bias_ptr, head, exists, CONFIG)
    own = delta * terms.shares(token_ptr, head, exists, CONFIG)[0]
    next_delta = terms.step_size(token_ptr + CONFIG.width, dt_bias_ptr, head, has_next, CONFIG)
    later = own + next_delta * terms.shares(token_ptr + CONFIG.width, head, has_next, CONFIG)[1]
    decay = delta * terms.decay_rate(token_ptr, A_floor, head, exists, CONFIG)
    turns = terms.turn(token_ptr[:, None], delta[:, None], pair, exists[:, None], CONFIG)

    # In fp64, so that weak decay after strong decay survives a subtraction.
    decay = tl.where(decay > MAX_DECAY, MAX_DECAY, decay).to(tl.float64)
    so_far, total = tl.cumsum(decay, 0), tl.sum(decay)
    tl.store(decays_ptr + job, tl.exp(-total))
    scalars_ptr += job * SCALARS * TOKENS + position
    tl.store(scalars_ptr + OWN * TOKENS, own)
    tl.store(scalars_ptr + LATER * TOKENS, later)
    tl.store(scalars_ptr + DECAY_HIGH * TOKENS, so_far)
    tl.store(scalars_ptr + DECAY_LOW * TOKENS, so_far - so_far.to(tl.float32))
    tl.store(scalars_ptr + TO_END * TOKENS, later * tl.exp((so_far - total).to(tl.float32)))

    angles = tl.cumsum(turns, 0)
    tl.store(angle_tile(angles_ptr, job, position, ANGLE_STRIDES) + pair, angles)
    last_ptr = turns_ptr + job * CONFIG.angle_block + pair + 0 * position[:, None]
    tl.store(last_ptr, angles, position[:, None] == TOKENS - 1)


@triton.jit
def turns_kernel(
    starts_ptr: tl.tensor,
    new_angle_ptr: tl.tensor,
    turns_ptr: tl.tensor,
    angle_ptr: tl.tensor,
    batch: tl.tuple,
    has_state: tl.int32,
    CONFIG: tl.constexpr,
    ROWS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """One head's angles at the start of each chunk, and at the end."""
    TOKENS: tl.constexpr = ROWS // CONFIG.rank_block
    CHUNKS: tl.constexpr = 64
    head, pair = tl.program_id(0) % CONFIG.heads, tl.arange(0, CONFIG.angle_block)
    is_turned, in_cache = pair < CONFIG.angles, tl.program_id(0).to(tl.int64) * CONFIG.angles + pair
    wait_for_predecessor(ARCH)
    release_successor(ARCH)
    _, count, first_slot = sequence_bounds(batch, tl.program_id(0) // CONFIG.heads, TOKENS)
    angle = terms.from_radians(terms.load_fp32(angle_ptr + in_cache, is_turned & (has_state != 0)))
    for done in range(0, tl.cdiv(count, TOKENS), CHUNKS):
        chunk = done + tl.arange(0, CHUNKS)[:, None]
        place = (
            (first_slot + chunk).to(tl.int64) * CONFIG.heads + head
        ) * CONFIG.angle_block + pair
        turns = tl.load(turns_ptr + place, chunk * TOKENS < count, other=0)
        tl.store(starts_ptr + place, angle + tl.cumsum(turns, 0) - turns, chunk * TOKENS < count)
        angle += tl.sum(turns, 0)
    tl.store(new_angle_ptr + in_cache, terms.to_radians(angle), is_turned)
