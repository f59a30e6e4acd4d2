"""From a chunk's scanned rows to its output: the norm, the gate and the sum over ranks."""

import triton
import triton.language as tl

from fastkern.mamba3.kernels import terms
from fastkern.mamba3.kernels.sequences import locate_chunk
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
    CONFIG: tl.constexpr,
) -> tl.tuple:
    after = terms.rank_weight(mimo_o_ptr, head, rank, channel, CONFIG)
    if CONFIG.normalizes:
        after *= terms.load_fp32(
            norm_ptr + head * CONFIG.headdim + channel, channel < CONFIG.headdim
        )
    return terms.rank_weight(mimo_z_ptr, head, rank, channel, CONFIG), after


@triton.jit
def gate_chunk(
    out_ptr: tl.tensor,
    projected_ptr: tl.tensor,
    rows: tl.tensor,
    weights: tl.tuple,
    head: tl.tensor,
    first: tl.tensor,
    left: tl.tensor,
    CONFIG: tl.constexpr,
) -> None:
    """`first` is the chunk's first token, and its sequence has `left` from there."""
    TOKENS: tl.constexpr = rows.shape[0] // CONFIG.rank_block
    position = tl.arange(0, rows.shape[0])[:, None] // CONFIG.rank_block
    channel = tl.arange(0, CONFIG.head_block)[None, :]
    z_ptr = projected_ptr + first * CONFIG.width + head * CONFIG.headdim + channel
    z = terms.load_fp32(
        z_ptr + position * CONFIG.width, (channel < CONFIG.headdim) & (position < left)
    )
    z_weight, out_weight = weights
    z *= z_weight
    if CONFIG.normalizes:
        rows *= tl.rsqrt(tl.sum(rows * rows, 1)[:, None] * (1.0 / CONFIG.headdim) + terms.EPSILON)
    rows *= z * fast_reciprocal(1 + tl.exp(-z)) * out_weight
    if CONFIG.rank > 1:
        rows = tl.sum(tl.reshape(rows, (TOKENS, CONFIG.rank_block, CONFIG.head_block)), 1)
    token = tl.arange(0, TOKENS)[:, None]
    out_ptr += (first * CONFIG.heads + head) * CONFIG.headdim + channel
    tl.store(
        out_ptr + token * (CONFIG.heads * CONFIG.headdim),
        rows,
        (channel < CONFIG.headdim) & (token < left),
    )


@triton.jit
def gate_kernel(
    out_ptr: tl.tensor,
    ungated_ptr: tl.tensor,
    projected_ptr: tl.tensor,
    mimo_z_ptr: tl.tensor,
    mimo_o_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    batch: tl.tuple,
    CONFIG: tl.constexpr,
    ROWS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    job, head = tl.program_id(0).to(tl.int64), tl.program_id(0) % CONFIG.heads
    row, channel = tl.arange(0, ROWS)[:, None], tl.arange(0, CONFIG.head_block)[None, :]
    wait_for_predecessor(ARCH)
    release_successor(ARCH)
    slot = tl.program_id(0) // CONFIG.heads
    _, first, left = locate_chunk(batch, slot, ROWS // CONFIG.rank_block)
    if left > 0:
        rank = row % CONFIG.rank_block
        weights = gate_weights(mimo_z_ptr, mimo_o_ptr, norm_ptr, head, rank, channel, CONFIG)
        rows = tl.load(ungated_ptr + (job * ROWS + row) * CONFIG.head_block + channel)
        gate_chunk(out_ptr, projected_ptr, rows, weights, head, first, left, CONFIG)
