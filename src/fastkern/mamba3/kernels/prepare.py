"""The products of a prefill that need no state, for all chunks at once."""

import triton
import triton.language as tl

from fastkern.mamba3.kernels import terms
from fastkern.mamba3.kernels.coefficients import (
    DECAY_HIGH,
    DECAY_LOW,
    LATER,
    OWN,
    SCALARS,
    TO_END,
    angle_tile,
)
from fastkern.mamba3.kernels.sequences import locate_chunk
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
    B_norm_ptr: tl.tensor,
    C_norm_ptr: tl.tensor,
    B_bias_ptr: tl.tensor,
    C_bias_ptr: tl.tensor,
    batch: tl.tuple,
    CONFIG: tl.constexpr,
    ROWS: tl.constexpr,
    ANGLE_STRIDES: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """One chunk of one head, with a row per token and rank, as `scan_kernel` multiplies it.

    Queries are decayed from the chunk's start, keys to its end, and scores from key to query.
    """
    TOKENS: tl.constexpr = ROWS // CONFIG.rank_block
    WIDTH: tl.constexpr = 2 * CONFIG.pair_block
    job = tl.program_id(0).to(tl.int64)
    slot, head = tl.program_id(0) // CONFIG.heads, tl.program_id(0) % CONFIG.heads
    row, pair = tl.arange(0, ROWS), tl.arange(0, CONFIG.pair_block)[None, :]
    position, rank = row // CONFIG.rank_block, (row % CONFIG.rank_block)[:, None]
    dtype = scores_ptr.dtype.element_ty

    wait_for_predecessor(ARCH)
    release_successor(ARCH)
    sequence, first, left = locate_chunk(batch, slot, TOKENS)
    if left <= 0:
        return
    token_ptr = projected_ptr + first * CONFIG.width + position[:, None] * CONFIG.width
    is_real = (position[:, None] < left) & (rank < CONFIG.rank)
    is_turned, angles_ptr = pair < CONFIG.angle_block, keys_ptr.to(tl.pointer_type(tl.int32))
    angle = tl.load(angle_tile(angles_ptr, job, position, ANGLE_STRIDES) + pair, is_turned, other=0)
    angle += tl.load(starts_ptr + job * CONFIG.angle_block + pair, is_turned, other=0)
    scalars_ptr += job * SCALARS * TOKENS + position
    own, later = tl.load(scalars_ptr + OWN * TOKENS), tl.load(scalars_ptr + LATER * TOKENS)
    high = tl.load(scalars_ptr + DECAY_HIGH * TOKENS)
    low = tl.load(scalars_ptr + DECAY_LOW * TOKENS)
    to_end, from_start = tl.load(scalars_ptr + TO_END * TOKENS)[:, None], tl.exp(-high)[:, None]

    turn = terms.cos_and_sin(angle)
    q = terms.key(
        token_ptr + CONFIG.C_offset, C_norm_ptr, C_bias_ptr, head, rank, is_real, turn, CONFIG
    )
    k = terms.key(
        token_ptr + CONFIG.B_offset, B_norm_ptr, B_bias_ptr, head, rank, is_real, turn, CONFIG
    )
    # Every thread has read its angles before keys replace them.
    tl.debug_barrier()
    place = job * (ROWS * WIDTH) + row[:, None] * WIDTH
    terms.store_pairs(
        queries_ptr + place, (q[0] * from_start, q[1] * from_start), True, WIDTH, CONFIG
    )
    terms.store_pairs(keys_ptr + place, (k[0] * to_end, k[1] * to_end), True, WIDTH, CONFIG)
    if left <= TOKENS:
        in_cache = (
            (sequence.to(tl.int64) * CONFIG.rank + rank) * CONFIG.heads + head
        ) * CONFIG.d_state
        is_last = is_real & (position[:, None] == left - 1)
        terms.store_pairs(new_k_ptr + in_cache, k, is_last, CONFIG.d_state, CONFIG)

    scores = terms.dot(q[0].to(dtype), tl.trans(k[0].to(dtype)), None)
    scores = terms.dot(q[1].to(dtype), tl.trans(k[1].to(dtype)), scores)
    decay = tl.exp((high[None, :] - high[:, None]) + (low[None, :] - low[:, None]))
    scores *= tl.where(position[None, :] < position[:, None], decay * later[None, :], own[:, None])
    scores = tl.where(position[None, :] <= position[:, None], scores, 0.0)
    tl.store(scores_ptr + job * (ROWS * ROWS) + row[:, None] * ROWS + row[None, :], scores)
