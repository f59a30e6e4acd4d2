"""The two sequential kernels: each chunk's first state, and the gradient of its last.

A program carries some pairs of one head's state. That feeds no product, so the loops are short.
"""

import triton
import triton.language as tl

from fastkern.mamba3.kernels import terms
from fastkern.mamba3.kernels.backward import tiles
from fastkern.mamba3.kernels.coefficients import TO_END
from fastkern.mamba3.kernels.scan import advance
from fastkern.mamba3.kernels.sequences import sequence_bounds
from fastkern.runtime.device_functions import release_successor, wait_for_predecessor


@triton.jit
def _own_pairs(first_head: tl.tensor, CONFIG: tl.constexpr, TILING: tl.constexpr) -> tl.tuple:
    """This program's sequence, head and row of pairs."""
    whole, part = tl.program_id(0) // TILING.parts, tl.program_id(0) % TILING.parts
    pair = part * TILING.pairs + tl.arange(0, TILING.pairs)[None, :]
    return whole // TILING.pass_heads, first_head + whole % TILING.pass_heads, pair


@triton.jit
def _state_rows(sequence: tl.tensor, head: tl.tensor, CONFIG: tl.constexpr) -> tl.tuple:
    """A column of the head's offsets in a cache's v, and which of them exist."""
    channel = tl.arange(0, CONFIG.head_block)[:, None]
    in_v = (sequence.to(tl.int64) * CONFIG.heads + head) * CONFIG.headdim + channel
    return in_v, channel < CONFIG.headdim


@triton.jit
def states_kernel(
    states_ptr: tl.tensor,
    d_end_angle_ptr: tl.tensor,
    d_new_angle_ptr: tl.tensor,
    d_new_ssm_ptr: tl.tensor,
    d_new_k_ptr: tl.tensor,
    ssm_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    B_ptr: tl.tensor,
    angles_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    scalars_ptr: tl.tensor,
    decays_ptr: tl.tensor,
    projected_ptr: tl.tensor,
    dt_bias_ptr: tl.tensor,
    B_bias_ptr: tl.tensor,
    mimo_x_ptr: tl.tensor,
    batch: tl.tuple,
    first_head: tl.int32,
    CONFIG: tl.constexpr,
    TILING: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """`d_end_angle` gets the gradient of an angle that turns the whole new cache."""
    sequence, head, pair = _own_pairs(first_head, CONFIG, TILING)
    in_v, has_channel = _state_rows(sequence, head, CONFIG)
    dtype = states_ptr.dtype.element_ty
    wait_for_predecessor(ARCH)
    release_successor(ARCH)
    start, count, first_slot = sequence_bounds(batch, sequence, TILING.tokens)
    if count <= 0:
        return
    first_ptr = projected_ptr + start * CONFIG.width

    first = tl.full((CONFIG.head_block, TILING.pairs), 0, tl.float32)
    second = tl.full((CONFIG.head_block, TILING.pairs), 0, tl.float32)
    if ssm_ptr is not None:
        first, second = tiles.load_columns(
            ssm_ptr + in_v * CONFIG.d_state, pair, has_channel, CONFIG
        )
        share = terms.step_size(first_ptr, dt_bias_ptr, head, count > 0, CONFIG)
        share *= terms.shares(first_ptr, head, count > 0, CONFIG)[1]
        last_x = share * terms.load_fp32(v_ptr + in_v, has_channel)
        channel = tl.arange(0, CONFIG.head_block)[:, None]
        for rank in range(CONFIG.rank):
            in_k = (sequence.to(tl.int64) * CONFIG.rank + rank) * CONFIG.heads + head
            last_k = tiles.load_columns(k_ptr + in_k * CONFIG.d_state, pair, True, CONFIG)
            last_v = last_x * terms.rank_weight(mimo_x_ptr, head, rank, channel, CONFIG)
            first, second = first + last_v * last_k[0], second + last_v * last_k[1]

    chunks = tl.cdiv(count, TILING.tokens)
    for chunk in tl.range(0, chunks, num_stages=TILING.scan_stages):
        slot, done = first_slot + chunk, tl.cast(chunk, tl.int64) * TILING.tokens
        job, in_pass = tiles.jobs(slot, head, CONFIG, TILING)
        tiles.store_pair_tile(states_ptr, in_pass, pair, (first, second), CONFIG)
        turn = tiles.rotation(angles_ptr, starts_ptr, job, pair, CONFIG, TILING)
        to_end = tiles.scalar(scalars_ptr, job, TO_END, CONFIG, TILING)[:, None]
        turn = turn[0] * to_end, turn[1] * to_end
        k = tiles.rotated(B_ptr, B_bias_ptr, slot, head, pair, turn, CONFIG, TILING)
        chunk_ptr, left = first_ptr + done * CONFIG.width, count - chunk * TILING.tokens
        v = tiles.values(chunk_ptr, mimo_x_ptr, head, left, CONFIG, TILING).to(dtype)
        decay = tl.load(decays_ptr + job)
        first, second = advance(first, decay, v, k[0]), advance(second, decay, v, k[1])

    d_ssm = tiles.load_columns(d_new_ssm_ptr + in_v * CONFIG.d_state, pair, has_channel, CONFIG)
    d_angle = tl.sum(tiles.across((first, second), d_ssm), 0)[None, :]
    last_slot, last_left = first_slot + chunks - 1, count - (chunks - 1) * TILING.tokens
    last_job = tiles.jobs(last_slot, head, CONFIG, TILING)[0]
    last_turn = tiles.rotation(angles_ptr, starts_ptr, last_job, pair, CONFIG, TILING)
    keys = tiles.rotated(B_ptr, B_bias_ptr, last_slot, head, pair, last_turn, CONFIG, TILING)
    d_keys = tiles.last_key_gradient(d_new_k_ptr, sequence, head, pair, last_left, CONFIG, TILING)
    d_angle += tl.sum(tiles.across(keys, d_keys), 0)[None, :]
    in_angle = (sequence.to(tl.int64) * CONFIG.heads + head) * CONFIG.angles + pair
    d_angle += terms.load_fp32(d_new_angle_ptr + in_angle, pair < CONFIG.angles)
    tl.store(d_end_angle_ptr + in_angle, d_angle, pair < CONFIG.angles)


@triton.jit
def states_backward_kernel(
    d_states_ptr: tl.tensor,
    d_kept_ptr: tl.tensor,
    d_ssm_ptr: tl.tensor,
    d_new_ssm_ptr: tl.tensor,
    states_ptr: tl.tensor,
    d_out_ptr: tl.tensor,
    C_ptr: tl.tensor,
    angles_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    scalars_ptr: tl.tensor,
    decays_ptr: tl.tensor,
    C_bias_ptr: tl.tensor,
    batch: tl.tuple,
    first_head: tl.int32,
    CONFIG: tl.constexpr,
    TILING: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """Walks the chunks from the last to the first.

    `d_kept` gets the terms of what a chunk's last state keeps of its first, as `keys.py` explains.
    """
    sequence, head, pair = _own_pairs(first_head, CONFIG, TILING)
    in_v, has_channel = _state_rows(sequence, head, CONFIG)
    in_ssm = in_v * CONFIG.d_state
    wait_for_predecessor(ARCH)
    release_successor(ARCH)
    _, count, first_slot = sequence_bounds(batch, sequence, TILING.tokens)
    first, second = tiles.load_columns(d_new_ssm_ptr + in_ssm, pair, has_channel, CONFIG)

    chunks = tl.cdiv(count, TILING.tokens)
    for done in tl.range(0, chunks, num_stages=TILING.scan_stages):
        slot = first_slot + chunks - 1 - done
        job, in_pass = tiles.jobs(slot, head, CONFIG, TILING)
        tiles.store_pair_tile(d_states_ptr, in_pass, pair, (first, second), CONFIG)
        turn = tiles.rotation(angles_ptr, starts_ptr, job, pair, CONFIG, TILING)
        from_start = tiles.from_start(scalars_ptr, job, CONFIG, TILING)
        turn = turn[0] * from_start, turn[1] * from_start
        q = tiles.rotated(C_ptr, C_bias_ptr, slot, head, pair, turn, CONFIG, TILING)
        d_out = tl.load(tiles.tile(d_out_ptr, in_pass, TILING.rows, CONFIG.head_block))
        decay = tl.load(decays_ptr + job)
        state = tiles.load_pair_tile(states_ptr, in_pass, pair, CONFIG.head_block, CONFIG)
        d_start = first * decay, second * decay
        tiles.store_state_terms(d_kept_ptr, state, d_start, job, pair, CONFIG)
        first, second = advance(first, decay, d_out, q[0]), advance(second, decay, d_out, q[1])

    if d_ssm_ptr is not None:
        tiles.store_columns(d_ssm_ptr + in_ssm, pair, (first, second), has_channel, CONFIG)
