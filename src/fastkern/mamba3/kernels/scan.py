"""Carries one head's state through its sequence's chunks, in registers."""

import triton
import triton.language as tl

from fastkern.mamba3.kernels import terms
from fastkern.mamba3.kernels.gate import gate_chunk, gate_weights
from fastkern.mamba3.kernels.sequences import sequence_bounds
from fastkern.runtime.device_functions import (
    fast_reciprocal,
    release_successor,
    wait_for_predecessor,
)


@triton.jit
def _read_state(state: tl.tensor, q: tl.tensor) -> tl.tensor:
    if q.dtype == tl.float16:
        # Under weak decay, the state outgrows fp16.
        peak = tl.maximum(tl.max(tl.abs(state), 1), 1e-30)[:, None]
        return terms.dot((state * fast_reciprocal(peak)).to(q.dtype), tl.trans(q), None) * peak
    else:
        return terms.dot(state.to(q.dtype), tl.trans(q), None)


@triton.jit
def advance(state: tl.tensor, decay: tl.tensor, v: tl.tensor, k: tl.tensor) -> tl.tensor:
    if k.dtype == tl.float32:
        # Tensor cores round their sums towards zero, which would add up over the chunks.
        return tl.fma(state, decay, terms.dot(tl.trans(v), k, None))
    else:
        return terms.dot(tl.trans(v), k, state * decay)


@triton.jit
def scan_kernel(
    out_ptr: tl.tensor,
    ungated_ptr: tl.tensor,
    new_ssm_ptr: tl.tensor,
    new_k_ptr: tl.tensor,
    new_v_ptr: tl.tensor,
    ssm_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    queries_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    decays_ptr: tl.tensor,
    projected_ptr: tl.tensor,
    dt_bias_ptr: tl.tensor,
    D_ptr: tl.tensor,
    mimo_x_ptr: tl.tensor,
    mimo_z_ptr: tl.tensor,
    mimo_o_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    batch: tl.tuple,
    CONFIG: tl.constexpr,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
    STAGES: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """Where programs share a head's channels, they leave `ungated` for `gate_kernel`."""
    TOKENS: tl.constexpr = ROWS // CONFIG.rank_block
    WIDTH: tl.constexpr = 2 * CONFIG.pair_block
    PARTS: tl.constexpr = CONFIG.head_block // CHANNELS
    whole = tl.program_id(0) // PARTS
    sequence, head, row = whole // CONFIG.heads, whole % CONFIG.heads, tl.arange(0, ROWS)[:, None]
    channel = tl.program_id(0) % PARTS * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    column, has_column = terms.state_columns(CONFIG)
    has_channel, in_v = channel < CONFIG.headdim, whole.to(tl.int64) * CONFIG.headdim + channel
    in_ssm, has_entry = tl.trans(in_v) * CONFIG.d_state + column, tl.trans(has_channel) & has_column

    wait_for_predecessor(ARCH)
    release_successor(ARCH)
    start, count, first_slot = sequence_bounds(batch, sequence, TOKENS)
    first_ptr = projected_ptr + start * CONFIG.width
    x_ptr = first_ptr + CONFIG.x_offset + head * CONFIG.headdim + channel
    state = tl.full((CHANNELS, WIDTH), 0, tl.float32)
    last_x = tl.full((1, CHANNELS), 0, tl.float32)
    if ssm_ptr is not None:
        state = terms.load_fp32(ssm_ptr + in_ssm, has_entry)
        last_x = terms.load_fp32(v_ptr + in_v, has_channel)
        share = terms.step_size(first_ptr, dt_bias_ptr, head, count > 0, CONFIG)
        share *= terms.shares(first_ptr, head, count > 0, CONFIG)[1]
    for each in range(CONFIG.rank):
        in_k = ((sequence.to(tl.int64) * CONFIG.rank + each) * CONFIG.heads + head) * CONFIG.d_state
        last_k = tl.full((WIDTH,), 0, tl.float32)
        if ssm_ptr is not None:
            last_k = terms.load_fp32(k_ptr + in_k + column, has_column)
            last_v = last_x * terms.rank_weight(mimo_x_ptr, head, each, channel, CONFIG)
            state += tl.trans(share * last_v) * last_k
        # An empty sequence keeps its cache.
        tl.store(new_k_ptr + in_k + column, last_k, has_column & (count == 0))
    x = terms.load_fp32(
        x_ptr + tl.cast(count - 1, tl.int64) * CONFIG.width, has_channel & (count > 0)
    )
    tl.store(new_v_ptr + in_v, tl.where(count > 0, x, last_x), has_channel)

    position, rank = row // CONFIG.rank_block, row % CONFIG.rank_block
    x_weight = terms.rank_weight(mimo_x_ptr, head, rank, channel, CONFIG)
    weights = gate_weights(mimo_z_ptr, mimo_o_ptr, norm_ptr, head, rank, channel, CONFIG)
    skip = tl.load(D_ptr + head).to(tl.float32)
    for chunk in tl.range(0, tl.cdiv(count, TOKENS), num_stages=STAGES):
        job = (first_slot + chunk).to(tl.int64) * CONFIG.heads + head
        done, left = tl.cast(chunk, tl.int64) * TOKENS, count - chunk * TOKENS
        place = job * (ROWS * WIDTH) + row * WIDTH + tl.arange(0, WIDTH)[None, :]
        q, k = tl.load(queries_ptr + place), tl.load(keys_ptr + place)
        scores = tl.load(scores_ptr + job * (ROWS * ROWS) + row * ROWS + tl.trans(row))
        exists = has_channel & (position < left)
        v = tl.load(x_ptr + done * CONFIG.width + position * CONFIG.width, exists, other=0.0)
        wide_v = v.to(tl.float32)
        if CONFIG.is_mimo:
            wide_v *= x_weight
            v = wide_v.to(q.dtype)

        out = terms.dot(tl.trans(v), tl.trans(scores), _read_state(state, q))
        state = advance(state, tl.load(decays_ptr + job), v, k)
        out = tl.trans(out) + skip * wide_v
        if PARTS > 1:
            tl.store(ungated_ptr + (job * ROWS + row) * CONFIG.head_block + channel, out)
        else:
            gate_chunk(out_ptr, projected_ptr, out, weights, head, start + done, left, CONFIG)
    tl.store(new_ssm_ptr + in_ssm, state, has_entry)
