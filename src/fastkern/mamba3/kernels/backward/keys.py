"""The gradients of each chunk's queries and keys, and through them of its decays and angles.

A token's decay scales the queries and shrinks the keys from that token on, and it scales the
chunk's last state. Its angle turns the same queries and keys. Turning all later chunks as well is
the same as turning the chunk's last state back, and the new cache forward. So both gradients are
sums over the rest of the chunk, and no rounding error adds up along the sequence. These kernels
store those sums' terms.
"""

import triton
import triton.language as tl

from fastkern.mamba3.kernels import terms
from fastkern.mamba3.kernels.backward import tiles
from fastkern.mamba3.kernels.coefficients import TO_END
from fastkern.mamba3.kernels.sequences import locate_chunk
from fastkern.runtime.device_functions import release_successor, wait_for_predecessor


@triton.jit
def _unrotate_and_add(
    total: tl.tuple,
    partial_bias_ptr: tl.tensor,
    d_rotated: tl.tuple,
    turn: tl.tuple,
    job: tl.tensor,
    pair: tl.tensor,
    CONFIG: tl.constexpr,
) -> tl.tuple:
    """Adds one head's gradient of the normalised B or C to `total`, and stores that of its bias."""
    cos, sin = turn
    first = d_rotated[0] * cos + d_rotated[1] * sin
    second = d_rotated[1] * cos - d_rotated[0] * sin
    rank = tl.arange(0, CONFIG.rank_block)[:, None]
    d_bias = tiles.sum_tokens(first, CONFIG), tiles.sum_tokens(second, CONFIG)
    row_ptr = partial_bias_ptr + (job * CONFIG.rank + rank) * CONFIG.d_state
    tiles.store_columns(row_ptr, pair, d_bias, rank < CONFIG.rank, CONFIG)
    return total[0] + first, total[1] + second


@triton.jit
def _own_block(first_head: tl.tensor, CONFIG: tl.constexpr, TILING: tl.constexpr) -> tl.tuple:
    """This program's slot, the first head of its block, and its row of pairs."""
    BLOCKS: tl.constexpr = TILING.pass_heads // TILING.block_heads
    whole, part = tl.program_id(0) // TILING.parts, tl.program_id(0) % TILING.parts
    pair = part * TILING.pairs + tl.arange(0, TILING.pairs)[None, :]
    return whole // BLOCKS, first_head + whole % BLOCKS * TILING.block_heads, pair


@triton.jit
def _store_terms(
    d_log_ptr: tl.tensor,
    d_angles_ptr: tl.tensor,
    pairs: tl.tuple,
    d_pairs: tl.tuple,
    job: tl.tensor,
    pair: tl.tensor,
    CONFIG: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    """`d_log` gets a value for each row, and `d_angles` one for each token and pair."""
    part, token = tl.program_id(0) % TILING.parts, tl.arange(0, TILING.tokens)[:, None]
    d_log_ptr += (job * TILING.parts + part) * TILING.rows + tl.arange(0, TILING.rows)
    tl.store(d_log_ptr, tl.sum(tiles.along(pairs, d_pairs), 1))
    d_angles = tiles.sum_ranks(tiles.across(pairs, d_pairs), CONFIG)
    d_angles_ptr += job * (TILING.tokens * CONFIG.angle_block) + (token * CONFIG.angle_block + pair)
    tl.store(d_angles_ptr, d_angles, pair < CONFIG.angle_block)


@triton.jit
def queries_backward_kernel(
    d_C_ptr: tl.tensor,
    d_query_angles_ptr: tl.tensor,
    d_log_query_ptr: tl.tensor,
    partial_C_bias_ptr: tl.tensor,
    d_out_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    states_ptr: tl.tensor,
    B_ptr: tl.tensor,
    C_ptr: tl.tensor,
    angles_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    scalars_ptr: tl.tensor,
    B_bias_ptr: tl.tensor,
    C_bias_ptr: tl.tensor,
    batch: tl.tuple,
    first_head: tl.int32,
    CONFIG: tl.constexpr,
    TILING: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """Some pairs of one chunk, for a block of heads that share C."""
    slot, block_head, pair = _own_block(first_head, CONFIG, TILING)
    wait_for_predecessor(ARCH)
    release_successor(ARCH)
    if locate_chunk(batch, slot, TILING.tokens)[2] <= 0:
        return

    zeros = tl.full((TILING.rows, TILING.pairs), 0, tl.float32)
    d_C = zeros, zeros
    for each in tl.range(0, TILING.block_heads, num_stages=TILING.stages):
        head = block_head + each
        job, in_pass = tiles.jobs(slot, head, CONFIG, TILING)
        state = tiles.load_pair_tile(states_ptr, in_pass, pair, CONFIG.head_block, CONFIG)
        turn = tiles.rotation(angles_ptr, starts_ptr, job, pair, CONFIG, TILING)
        k = tiles.rotated(B_ptr, B_bias_ptr, slot, head, pair, turn, CONFIG, TILING)
        d_out = tl.load(tiles.tile(d_out_ptr, in_pass, TILING.rows, CONFIG.head_block))
        d_scores = tl.load(tiles.tile(scores_ptr, in_pass, TILING.rows, TILING.rows))
        from_start = tiles.from_start(scalars_ptr, job, CONFIG, TILING)
        d_q = terms.dot(d_out, state[0], None), terms.dot(d_out, state[1], None)
        d_q = d_q[0] * from_start, d_q[1] * from_start
        d_q = terms.dot(d_scores, k[0], d_q[0]), terms.dot(d_scores, k[1], d_q[1])

        q = tiles.rotated(C_ptr, C_bias_ptr, slot, head, pair, turn, CONFIG, TILING)
        _store_terms(d_log_query_ptr, d_query_angles_ptr, q, d_q, job, pair, CONFIG, TILING)
        d_C = _unrotate_and_add(d_C, partial_C_bias_ptr, d_q, turn, job, pair, CONFIG)

    block = (slot.to(tl.int64) * CONFIG.heads + block_head) // TILING.block_heads
    tiles.store_pair_tile(d_C_ptr, block, pair, d_C, CONFIG)


@triton.jit
def keys_backward_kernel(
    d_B_ptr: tl.tensor,
    d_key_angles_ptr: tl.tensor,
    d_log_key_ptr: tl.tensor,
    d_added_ptr: tl.tensor,
    partial_B_bias_ptr: tl.tensor,
    d_new_k_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    d_states_ptr: tl.tensor,
    B_ptr: tl.tensor,
    C_ptr: tl.tensor,
    angles_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    scalars_ptr: tl.tensor,
    projected_ptr: tl.tensor,
    B_bias_ptr: tl.tensor,
    C_bias_ptr: tl.tensor,
    mimo_x_ptr: tl.tensor,
    batch: tl.tuple,
    first_head: tl.int32,
    CONFIG: tl.constexpr,
    TILING: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """Some pairs of one chunk, for a block of heads that share B.

    `d_added` gets the terms of what the keys add to the chunk's last state.
    """
    slot, block_head, pair = _own_block(first_head, CONFIG, TILING)
    wait_for_predecessor(ARCH)
    release_successor(ARCH)
    sequence, first, left = locate_chunk(batch, slot, TILING.tokens)
    if left <= 0:
        return
    chunk_ptr = projected_ptr + first * CONFIG.width
    dtype = scores_ptr.dtype.element_ty

    zeros = tl.full((TILING.rows, TILING.pairs), 0, tl.float32)
    d_B = zeros, zeros
    for each in tl.range(0, TILING.block_heads, num_stages=TILING.stages):
        head = block_head + each
        job, in_pass = tiles.jobs(slot, head, CONFIG, TILING)
        turn = tiles.rotation(angles_ptr, starts_ptr, job, pair, CONFIG, TILING)
        q = tiles.rotated(C_ptr, C_bias_ptr, slot, head, pair, turn, CONFIG, TILING)
        v = tiles.values(chunk_ptr, mimo_x_ptr, head, left, CONFIG, TILING).to(dtype)
        d_end = tiles.load_pair_tile(d_states_ptr, in_pass, pair, CONFIG.head_block, CONFIG)
        to_end = tiles.scalar(scalars_ptr, job, TO_END, CONFIG, TILING)[:, None]
        d_k = terms.dot(v, d_end[0], None), terms.dot(v, d_end[1], None)
        d_k = d_k[0] * to_end, d_k[1] * to_end

        k = tiles.rotated(B_ptr, B_bias_ptr, slot, head, pair, turn, CONFIG, TILING)
        tiles.store_state_terms(d_added_ptr, k, d_k, job, pair, CONFIG)
        d_scores = tl.trans(tl.load(tiles.tile(scores_ptr, in_pass, TILING.rows, TILING.rows)))
        d_k = terms.dot(d_scores, q[0], d_k[0]), terms.dot(d_scores, q[1], d_k[1])
        _store_terms(d_log_key_ptr, d_key_angles_ptr, k, d_k, job, pair, CONFIG, TILING)

        d_last = tiles.last_key_gradient(d_new_k_ptr, sequence, head, pair, left, CONFIG, TILING)
        d_k = d_k[0] + d_last[0], d_k[1] + d_last[1]
        d_B = _unrotate_and_add(d_B, partial_B_bias_ptr, d_k, turn, job, pair, CONFIG)

    block = (slot.to(tl.int64) * CONFIG.heads + block_head) // TILING.block_heads
    tiles.store_pair_tile(d_B_ptr, block, pair, d_B, CONFIG)
