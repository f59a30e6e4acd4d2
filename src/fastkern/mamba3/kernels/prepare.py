"""The products of a prefill that need no state, for all chunks at once."""

import triton
import triton.language as tl

from fastkern.mamba3.kernels import terms
from fastkern.mamba3.kernels.coefficients import (
    LATER,
    LOST,
    LOST_REST,
    OWN,
    SCALARS,
    TO_END,
    angle_tile,
)
from fastkern.mamba3.kernels.sequences import chunk_in
from fastkern.runtime.device_functions import release_successor, wait_for_predecessor


@triton.jit
def prepare_kernel(
    queries_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    new_k_ptr: tl.tensor,
    scalars_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    projected_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    B_norm_ptr: tl.tensor,
    C_norm_ptr: tl.tensor,
    B_bias_ptr: tl.tensor,
    C_bias_ptr: tl.tensor,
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
    position, rank = row // FORM.rank_block, (row % FORM.rank_block)[:, None]
    narrow = scores_ptr.dtype.element_ty

    wait_for_predecessor(ARCH)
    release_successor(ARCH)
    sequence, first, left = chunk_in(offsets_ptr, slot, sequences, length, TOKENS)
    if left <= 0:
        return
    token_ptr = projected_ptr + first * FORM.width + position[:, None] * FORM.width
    is_real = (position[:, None] < left) & (rank < FORM.rank)
    is_turned = pair < FORM.angle_block
    angle = tl.load(angle_tile(keys_ptr, job, position, FORM, ROWS) + pair, is_turned, other=0)
    angle += tl.load(starts_ptr + job * FORM.angle_block + pair, is_turned, other=0)
    scalars_ptr += job * SCALARS * TOKENS + position
    own, later = tl.load(scalars_ptr + OWN * TOKENS), tl.load(scalars_ptr + LATER * TOKENS)
    lost, rest = tl.load(scalars_ptr + LOST * TOKENS), tl.load(scalars_ptr + LOST_REST * TOKENS)
    to_end, from_start = tl.load(scalars_ptr + TO_END * TOKENS)[:, None], tl.exp(-lost)[:, None]

    turn = terms.cos_and_sin(angle)
    q = terms.key(token_ptr + FORM.C_at, C_norm_ptr, C_bias_ptr, head, rank, is_real, turn, FORM)
    k = terms.key(token_ptr + FORM.B_at, B_norm_ptr, B_bias_ptr, head, rank, is_real, turn, FORM)
    # Every thread has read its angles before keys replace them.
    tl.debug_barrier()
    place = job * (ROWS * WIDTH) + row[:, None] * WIDTH
    terms.store_pairs(
        queries_ptr + place, (q[0] * from_start, q[1] * from_start), True, WIDTH, FORM
    )
    terms.store_pairs(keys_ptr + place, (k[0] * to_end, k[1] * to_end), True, WIDTH, FORM)
    if left <= TOKENS:
        in_cache = ((sequence.to(tl.int64) * FORM.rank + rank) * FORM.heads + head) * FORM.d_state
        is_last = is_real & (position[:, None] == left - 1)
        terms.store_pairs(new_k_ptr + in_cache, k, is_last, FORM.d_state, FORM)

    scores = terms.product(q[0].to(narrow), tl.trans(k[0].to(narrow)), None)
    scores = terms.product(q[1].to(narrow), tl.trans(k[1].to(narrow)), scores)
    decay = tl.exp((lost[None, :] - lost[:, None]) + (rest[None, :] - rest[:, None]))
    scores *= tl.where(position[None, :] < position[:, None], decay * later[None, :], own[:, None])
    scores = tl.where(position[None, :] <= position[:, None], scores, 0.0)
    tl.store(scores_ptr + job * (ROWS * ROWS) + row[:, None] * ROWS + row[None, :], scores)
