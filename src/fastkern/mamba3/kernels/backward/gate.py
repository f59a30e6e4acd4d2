"""Makes each chunk's scanned rows again, and takes y's gradient back through gate and norm."""

import triton
import triton.language as tl

from fastkern.mamba3.kernels import terms
from fastkern.mamba3.kernels.backward import tiles
from fastkern.mamba3.kernels.gate import gate_weights
from fastkern.mamba3.kernels.sequences import locate_chunk
from fastkern.runtime.device_functions import (
    fast_reciprocal,
    release_successor,
    wait_for_predecessor,
)


@triton.jit
def gate_backward_kernel(
    d_projected_ptr: tl.tensor,
    d_out_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    partial_mimo_z_ptr: tl.tensor,
    partial_mimo_o_ptr: tl.tensor,
    partial_norm_ptr: tl.tensor,
    d_y_ptr: tl.tensor,
    states_ptr: tl.tensor,
    B_ptr: tl.tensor,
    C_ptr: tl.tensor,
    angles_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    scalars_ptr: tl.tensor,
    projected_ptr: tl.tensor,
    D_ptr: tl.tensor,
    B_bias_ptr: tl.tensor,
    C_bias_ptr: tl.tensor,
    mimo_x_ptr: tl.tensor,
    mimo_z_ptr: tl.tensor,
    mimo_o_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    batch: tl.tuple,
    first_head: tl.int32,
    CONFIG: tl.constexpr,
    TILING: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """One chunk of one head. It writes the gradients of z and of the rows, and the scores."""
    ROWS: tl.constexpr = TILING.rows
    slot = tl.program_id(0) // TILING.pass_heads
    head = first_head + tl.program_id(0) % TILING.pass_heads
    job, in_pass = tiles.jobs(slot, head, CONFIG, TILING)
    dtype = scores_ptr.dtype.element_ty
    wait_for_predecessor(ARCH)
    release_successor(ARCH)
    _, first, left = locate_chunk(batch, slot, TILING.tokens)
    if left <= 0:
        return

    scores = tl.full((ROWS, ROWS), 0, tl.float32)
    out = tl.full((ROWS, CONFIG.head_block), 0, tl.float32)
    for part in tl.range(0, TILING.parts, num_stages=TILING.part_stages):
        pair = part * TILING.pairs + tl.arange(0, TILING.pairs)[None, :]
        turn = tiles.rotation(angles_ptr, starts_ptr, job, pair, CONFIG, TILING)
        q = tiles.rotated(C_ptr, C_bias_ptr, slot, head, pair, turn, CONFIG, TILING)
        k = tiles.rotated(B_ptr, B_bias_ptr, slot, head, pair, turn, CONFIG, TILING)
        state = tiles.load_pair_tile(states_ptr, in_pass, pair, CONFIG.head_block, CONFIG)
        for member in tl.static_range(2):
            scores = terms.dot(q[member], tl.trans(k[member]), scores)
            out = terms.dot(q[member], tl.trans(state[member]), out)
    scores = tiles.masked(scores, scalars_ptr, job, CONFIG, TILING).to(dtype)
    tl.store(tiles.tile(scores_ptr, in_pass, ROWS, ROWS), scores)
    chunk_ptr = projected_ptr + first * CONFIG.width
    v = tiles.values(chunk_ptr, mimo_x_ptr, head, left, CONFIG, TILING)
    out = terms.dot(scores, v.to(dtype), out * tiles.from_start(scalars_ptr, job, CONFIG, TILING))
    out += tl.load(D_ptr + head).to(tl.float32) * v.to(tl.float32)
    if CONFIG.normalizes:
        scale = tl.rsqrt(tl.sum(out * out, 1)[:, None] * (1.0 / CONFIG.headdim) + terms.EPSILON)
        out *= scale

    rank = tl.arange(0, CONFIG.rank_block)[:, None]
    channel = tl.arange(0, CONFIG.head_block)[None, :]
    z_weight, out_weight = gate_weights(
        mimo_z_ptr, mimo_o_ptr, norm_ptr, head, rank, channel, CONFIG
    )
    z_weight = tiles.for_each_token(z_weight, CONFIG, TILING)
    out_weight = tiles.for_each_token(out_weight, CONFIG, TILING)
    position, token = tiles.positions(CONFIG, TILING), tl.arange(0, TILING.tokens)[:, None]
    z_ptr, exists = tiles.head_channels(chunk_ptr, head, position, left, CONFIG.width, CONFIG)
    d_y_ptr, _ = tiles.head_channels(
        d_y_ptr + first * CONFIG.inner, head, position, left, CONFIG.inner, CONFIG
    )
    z, d_y = terms.load_fp32(z_ptr, exists), terms.load_fp32(d_y_ptr, exists)
    sigmoid = fast_reciprocal(1 + tl.exp(-z * z_weight))
    gate = z * z_weight * sigmoid
    d_weighted_z = d_y * out_weight * out * (sigmoid + gate * (1 - sigmoid))
    d_out = d_y * gate
    if CONFIG.is_mimo:
        d_z_weight = tiles.sum_tokens(d_weighted_z * z, CONFIG)
        tiles.store_rank_weight(partial_mimo_z_ptr, job, d_z_weight, CONFIG)
    d_z_ptr, has_z = tiles.head_channels(
        d_projected_ptr + first * CONFIG.width, head, token, left, CONFIG.width, CONFIG
    )
    tl.store(d_z_ptr, tiles.sum_ranks(d_weighted_z * z_weight, CONFIG), has_z)

    d_out_weight = tiles.sum_tokens(d_out * out, CONFIG)
    d_out *= out_weight
    if CONFIG.normalizes:
        d_out = scale * (d_out - out * tl.sum(d_out * out, 1)[:, None] * (1.0 / CONFIG.headdim))
    tl.store(tiles.tile(d_out_ptr, in_pass, ROWS, CONFIG.head_block), d_out)

    # `out_weight` is the product of `mimo_o` and the norm's weight.
    if CONFIG.normalizes:
        has_channel = channel < CONFIG.headdim
        d_norm = d_out_weight * terms.rank_weight(mimo_o_ptr, head, rank, channel, CONFIG)
        partial_norm_ptr += job * CONFIG.headdim + channel
        tl.store(partial_norm_ptr, tl.sum(d_norm, 0)[None, :], has_channel)
        d_out_weight *= terms.load_fp32(norm_ptr + head * CONFIG.headdim + channel, has_channel)
    if CONFIG.is_mimo:
        tiles.store_rank_weight(partial_mimo_o_ptr, job, d_out_weight, CONFIG)
