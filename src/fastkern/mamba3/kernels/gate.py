"""From a chunk's scanned rows to its output: the norm, the gate and the sum over ranks."""

import triton
import triton.language as tl

from fastkern.mamba3.kernels import terms
from fastkern.mamba3.kernels.sequences import chunk_in
from fastkern.runtime.device_functions import (
    fast_reciprocal,
    release_successor,
    wait_for_predecessor,
)


@triton.jit
def gate_weights(
    mimo_z_ptr: tl.tensor,
    mimo_o_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    head: tl.tensor,
    rank: tl.tensor,
    channel: tl.tensor,
    FORM: tl.constexpr,
) -> tl.tuple:
    after = terms.rank_weight(mimo_o_ptr, head, rank, channel, FORM)
    if FORM.normalizes:
        after *= terms.load_fp32(norm_ptr + head * FORM.headdim + channel, channel < FORM.headdim)
    return terms.rank_weight(mimo_z_ptr, head, rank, channel, FORM), after


@triton.jit
def gate_chunk(
    out_ptr: tl.tensor,
    projected_ptr: tl.tensor,
    rows: tl.tensor,
    weights: tl.tuple,
    head: tl.tensor,
    first: tl.tensor,
    left: tl.tensor,
    FORM: tl.constexpr,
) -> None:
    """`first` is the chunk's first token, and its sequence has `left` from there."""
    TOKENS: tl.constexpr = rows.shape[0] // FORM.rank_block
    position = tl.arange(0, rows.shape[0])[:, None] // FORM.rank_block
    channel = tl.arange(0, FORM.head_block)[None, :]
    z_ptr = projected_ptr + first * FORM.width + head * FORM.headdim + channel
    z = terms.load_fp32(z_ptr + position * FORM.width, (channel < FORM.headdim) & (position < left))
    z *= weights[0]
    if FORM.normalizes:
        rows *= tl.rsqrt(tl.sum(rows * rows, 1)[:, None] * (1.0 / FORM.headdim) + terms.EPSILON)
    rows *= z * fast_reciprocal(1 + tl.exp(-z)) * weights[1]
    if FORM.rank > 1:
        rows = tl.sum(tl.reshape(rows, (TOKENS, FORM.rank_block, FORM.head_block)), 1)
    token = tl.arange(0, TOKENS)[:, None]
    out_ptr += (first * FORM.heads + head) * FORM.headdim + channel
    tl.store(out_ptr + token * FORM.x_at, rows, (channel < FORM.headdim) & (token < left))


@triton.jit
def gate_kernel(
    out_ptr: tl.tensor,
    ungated_ptr: tl.tensor,
    projected_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    mimo_z_ptr: tl.tensor,
    mimo_o_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    sequences: tl.int32,
    length: tl.int32,
    FORM: tl.constexpr,
    ROWS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    job, head = tl.program_id(0).to(tl.int64), tl.program_id(0) % FORM.heads
    row, channel = tl.arange(0, ROWS)[:, None], tl.arange(0, FORM.head_block)[None, :]
    wait_for_predecessor(ARCH)
    release_successor(ARCH)
    slot = tl.program_id(0) // FORM.heads
    _, first, left = chunk_in(offsets_ptr, slot, sequences, length, ROWS // FORM.rank_block)
    if left > 0:
        rank = row % FORM.rank_block
        weights = gate_weights(mimo_z_ptr, mimo_o_ptr, norm_ptr, head, rank, channel, FORM)
        rows = tl.load(ungated_ptr + (job * ROWS + row) * FORM.head_block + channel)
        gate_chunk(out_ptr, projected_ptr, rows, weights, head, first, left, FORM)
