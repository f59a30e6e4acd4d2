"""A prefill's scalars and angles. Computed where they are used, Triton repeats them per layout."""

import triton
import triton.language as tl

from fastkern.mamba3.kernels import terms
from fastkern.mamba3.kernels.sequences import chunk_in, extent
from fastkern.runtime.device_functions import release_successor, wait_for_predecessor

# A chunk's `scalars`, each a row of one per token: the weight of its update for itself and for
# later tokens, the decay so far as a negated logarithm in two parts, and the keys' factor.
OWN, LATER = tl.constexpr(0), tl.constexpr(1)
LOST, LOST_REST = tl.constexpr(2), tl.constexpr(3)
TO_END, SCALARS = tl.constexpr(4), tl.constexpr(5)


@triton.jit
def angle_tile(
    keys_ptr: tl.tensor, job: tl.tensor, position: tl.tensor, FORM: tl.constexpr, ROWS: tl.constexpr
) -> tl.tensor:
    """Until a chunk's keys are made, its angles wait in their place."""
    first_ptr = (keys_ptr + job * (ROWS * 2 * FORM.pair_block)).to(tl.pointer_type(tl.int32))
    return first_ptr + position[:, None] * FORM.pair_block


@triton.jit
def coefficients_kernel(
    scalars_ptr: tl.tensor,
    decays_ptr: tl.tensor,
    turns_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    projected_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    dt_bias_ptr: tl.tensor,
    decay_floor: tl.float32,
    sequences: tl.int32,
    length: tl.int32,
    FORM: tl.constexpr,
    ROWS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """One chunk of one head. Angles count from the chunk's start, and `turns` gets their last."""
    TOKENS: tl.constexpr = ROWS // FORM.rank_block
    job, head = tl.program_id(0).to(tl.int64), tl.program_id(0) % FORM.heads
    position, pair = tl.arange(0, TOKENS), tl.arange(0, FORM.angle_block)[None, :]
    wait_for_predecessor(ARCH)
    release_successor(ARCH)
    _, first, left = chunk_in(
        offsets_ptr, tl.program_id(0) // FORM.heads, sequences, length, TOKENS
    )
    if left <= 0:
        return
    token_ptr = projected_ptr + first * FORM.width + position * FORM.width
    exists, has_next = position < left, position + 1 < left

    delta = terms.step_size(token_ptr, dt_bias_ptr, head, exists, FORM)
    own = delta * terms.shares(token_ptr, head, exists, FORM)[0]
    next_delta = terms.step_size(token_ptr + FORM.width, dt_bias_ptr, head, has_next, FORM)
    later = own + next_delta * terms.shares(token_ptr + FORM.width, head, has_next, FORM)[1]
    loss = delta * terms.decay_rate(token_ptr, decay_floor, head, exists, FORM)
    turns = terms.turn(token_ptr[:, None], delta[:, None], pair, exists[:, None], FORM)

    # In fp64, so that weak decay after strong decay survives a subtraction.
    loss = tl.where(loss > 200, 200.0, loss).to(tl.float64)
    lost, all_lost = tl.cumsum(loss, 0), tl.sum(loss)
    tl.store(decays_ptr + job, tl.exp(-all_lost))
    scalars_ptr += job * SCALARS * TOKENS + position
    tl.store(scalars_ptr + OWN * TOKENS, own)
    tl.store(scalars_ptr + LATER * TOKENS, later)
    tl.store(scalars_ptr + LOST * TOKENS, lost)
    tl.store(scalars_ptr + LOST_REST * TOKENS, lost - lost.to(tl.float32))
    tl.store(scalars_ptr + TO_END * TOKENS, later * tl.exp((lost - all_lost).to(tl.float32)))

    angles = tl.cumsum(turns, 0)
    tl.store(angle_tile(keys_ptr, job, position, FORM, ROWS) + pair, angles)
    last_ptr = turns_ptr + job * FORM.angle_block + pair + 0 * position[:, None]
    tl.store(last_ptr, angles, position[:, None] == TOKENS - 1)


@triton.jit
def turns_kernel(
    starts_ptr: tl.tensor,
    new_angle_ptr: tl.tensor,
    turns_ptr: tl.tensor,
    angle_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    length: tl.int32,
    FORM: tl.constexpr,
    ROWS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """One head's angles at the start of each chunk, and at the end."""
    TOKENS: tl.constexpr = ROWS // FORM.rank_block
    CHUNKS: tl.constexpr = 64
    head, pair = tl.program_id(0) % FORM.heads, tl.arange(0, FORM.angle_block)
    is_turned, in_cache = pair < FORM.angles, tl.program_id(0).to(tl.int64) * FORM.angles + pair
    wait_for_predecessor(ARCH)
    release_successor(ARCH)
    _, count, first_slot = extent(offsets_ptr, tl.program_id(0) // FORM.heads, length, TOKENS)
    angle = tl.full(pair.shape, 0, tl.int32)
    if angle_ptr is not None:
        angle = terms.from_radians(terms.load_fp32(angle_ptr + in_cache, is_turned))
    for done in range(0, tl.cdiv(count, TOKENS), CHUNKS):
        chunk = done + tl.arange(0, CHUNKS)[:, None]
        place = ((first_slot + chunk).to(tl.int64) * FORM.heads + head) * FORM.angle_block + pair
        turns = tl.load(turns_ptr + place, chunk * TOKENS < count, other=0)
        tl.store(starts_ptr + place, angle + tl.cumsum(turns, 0) - turns, chunk * TOKENS < count)
        angle += tl.sum(turns, 0)
    tl.store(new_angle_ptr + in_cache, terms.to_radians(angle), is_turned)
