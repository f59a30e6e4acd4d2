"""The parts of a prefill that need no state, for all chunks at once."""

import triton
import triton.language as tl

from fastkern.mamba3.kernels import terms
from fastkern.mamba3.kernels.sequences import chunk_in, extent
from fastkern.runtime.device_functions import release_successor, wait_for_predecessor


@triton.jit
def turns_kernel(
    turns_ptr: tl.tensor,
    new_angle_ptr: tl.tensor,
    angle_ptr: tl.tensor,
    projected_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    dt_bias_ptr: tl.tensor,
    length: tl.int32,
    FORM: tl.constexpr,
    ROWS: tl.constexpr,
    ANGLES: tl.constexpr,
    CHUNKS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """Some of one head's angles at the start of each chunk, and at the end."""
    TOKENS: tl.constexpr = ROWS // FORM.rank_block
    BLOCKS: tl.constexpr = (FORM.angles + ANGLES - 1) // ANGLES
    row = tl.program_id(0) // BLOCKS
    sequence, head = row // FORM.heads, row % FORM.heads
    pair = tl.program_id(0) % BLOCKS * ANGLES + tl.arange(0, ANGLES)
    is_turned, in_cache = pair < FORM.angles, row.to(tl.int64) * FORM.angles + pair

    wait_for_predecessor(ARCH)
    release_successor(ARCH)
    start, count, first_slot = extent(offsets_ptr, sequence, length, TOKENS)
    angle = tl.zeros((ANGLES,), tl.int32)
    if angle_ptr is not None:
        angle = terms.from_radians(terms.load_fp32(angle_ptr + in_cache, is_turned))
    for done in range(0, count, CHUNKS * TOKENS):
        token = done + tl.arange(0, CHUNKS * TOKENS)[:, None]
        token_ptr = projected_ptr + (start + token) * FORM.width
        delta = terms.step_size(token_ptr, dt_bias_ptr, head, token < count, FORM)
        turns = terms.turn(token_ptr, delta, pair[None, :], token < count, FORM)
        totals = tl.sum(tl.reshape(turns, (CHUNKS, TOKENS, ANGLES)), 1)
        chunk = done // TOKENS + tl.arange(0, CHUNKS)[:, None]
        place = ((first_slot + chunk).to(tl.int64) * FORM.heads + head) * FORM.pair_block + pair
        tl.store(turns_ptr + place, angle + tl.cumsum(totals, 0) - totals, chunk * TOKENS < count)
        angle += tl.sum(totals, 0)
    tl.store(new_angle_ptr + in_cache, terms.to_radians(angle), is_turned)


@triton.jit
def prepare_kernel(
    queries_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    decays_ptr: tl.tensor,
    new_k_ptr: tl.tensor,
    turns_ptr: tl.tensor,
    projected_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    dt_bias_ptr: tl.tensor,
    B_norm_ptr: tl.tensor,
    C_norm_ptr: tl.tensor,
    B_bias_ptr: tl.tensor,
    C_bias_ptr: tl.tensor,
    decay_floor: tl.float32,
    sequences: tl.int32,
    length: tl.int32,
    FORM: tl.constexpr,
    ROWS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """One chunk of one head, with a row per token and rank, as `scan_kernel` multiplies it.

    Queries are decayed from the chunk's start, keys to its end, and scores from key to query.
    """
    TOKENS: tl.constexpr = ROWS // FORM.rank_block
    WIDTH: tl.constexpr = 2 * FORM.pair_block
    job = tl.program_id(0).to(tl.int64)
    slot, head = tl.program_id(0) // FORM.heads, tl.program_id(0) % FORM.heads
    row, pair = tl.arange(0, ROWS), tl.arange(0, FORM.pair_block)[None, :]
    position, rank = row // FORM.rank_block, row % FORM.rank_block

    wait_for_predecessor(ARCH)
    release_successor(ARCH)
    sequence, first, left = chunk_in(offsets_ptr, slot, sequences, length, TOKENS)
    if left <= 0:
        return
    token_ptr = projected_ptr + first * FORM.width + position * FORM.width
    exists, has_next = position < left, position + 1 < left
    leads, is_real = exists & (rank == 0), (exists & (rank < FORM.rank))[:, None]

    delta = terms.step_size(token_ptr, dt_bias_ptr, head, exists, FORM)
    own = delta * terms.shares(token_ptr, head, exists, FORM)[0]
    next_delta = terms.step_size(token_ptr + FORM.width, dt_bias_ptr, head, has_next, FORM)
    later = own + next_delta * terms.shares(token_ptr + FORM.width, head, has_next, FORM)[1]
    # In fp64, so that weak decay after strong decay survives the subtraction.
    loss = delta * terms.decay_rate(token_ptr, decay_floor, head, exists, FORM)
    loss = tl.where(leads, tl.where(loss > 200, 200.0, loss), 0.0).to(tl.float64)
    lost, all_lost = tl.cumsum(loss, 0), tl.sum(loss)
    tl.store(decays_ptr + job, tl.exp(-all_lost))
    coarse = lost.to(tl.float32)
    fine = (lost - coarse).to(tl.float32)

    token_ptr = token_ptr[:, None]
    angle = tl.load(turns_ptr + job * FORM.pair_block + pair, pair < FORM.angles, other=0)
    angle += tl.cumsum(terms.turn(token_ptr, delta[:, None], pair, leads[:, None], FORM), 0)
    rotation = terms.cos_and_sin(angle)
    narrow = scores_ptr.dtype.element_ty
    place, rank = job * (ROWS * WIDTH) + row[:, None] * WIDTH, rank[:, None]

    q = terms.key(
        token_ptr + FORM.C_at, C_norm_ptr, C_bias_ptr, head, rank, is_real, rotation, FORM
    )
    factor = tl.exp(-coarse)[:, None]
    terms.store_pairs(queries_ptr + place, (q[0] * factor, q[1] * factor), True, WIDTH, FORM)
    q = q[0].to(narrow), q[1].to(narrow)
    k = terms.key(
        token_ptr + FORM.B_at, B_norm_ptr, B_bias_ptr, head, rank, is_real, rotation, FORM
    )
    factor = (later * tl.exp((lost - all_lost).to(tl.float32)))[:, None]
    terms.store_pairs(keys_ptr + place, (k[0] * factor, k[1] * factor), True, WIDTH, FORM)
    if left <= TOKENS:
        cache_ptr = (
            new_k_ptr
            + ((sequence.to(tl.int64) * FORM.rank + rank) * FORM.heads + head) * FORM.d_state
        )
        terms.store_pairs(cache_ptr, k, is_real & ~has_next[:, None], FORM.d_state, FORM)

    scores = terms.product(q[0], tl.trans(k[0].to(narrow)), None)
    scores = terms.product(q[1], tl.trans(k[1].to(narrow)), scores)
    exponent = (coarse[None, :] - coarse[:, None]) + (fine[None, :] - fine[:, None])
    scores *= tl.where(
        position[None, :] < position[:, None], tl.exp(exponent) * later[None, :], own[:, None]
    )
    scores = tl.where(position[None, :] <= position[:, None], scores, 0.0)
    tl.store(scores_ptr + job * (ROWS * ROWS) + row[:, None] * ROWS + row[None, :], scores)
