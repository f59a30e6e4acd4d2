"""The gradients of each chunk's values and scores."""

import triton
import triton.language as tl

from fastkern.mamba3.kernels import terms
from fastkern.mamba3.kernels.backward import tiles
from fastkern.mamba3.kernels.coefficients import TO_END
from fastkern.mamba3.kernels.sequences import locate_chunk
from fastkern.runtime.device_functions import release_successor, wait_for_predecessor


@triton.jit
def values_backward_kernel(
    d_projected_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    d_log_own_ptr: tl.tensor,
    partial_D_ptr: tl.tensor,
    partial_mimo_x_ptr: tl.tensor,
    d_new_v_ptr: tl.tensor,
    d_out_ptr: tl.tensor,
    d_states_ptr: tl.tensor,
    B_ptr: tl.tensor,
    angles_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    scalars_ptr: tl.tensor,
    projected_ptr: tl.tensor,
    D_ptr: tl.tensor,
    B_bias_ptr: tl.tensor,
    mimo_x_ptr: tl.tensor,
    batch: tl.tuple,
    first_head: tl.int32,
    CONFIG: tl.constexpr,
    TILING: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """One chunk of one head. It replaces the scores with the gradient of `q @ k.T`."""
    ROWS: tl.constexpr = TILING.rows
    slot = tl.program_id(0) // TILING.pass_heads
    head = first_head + tl.program_id(0) % TILING.pass_heads
    job, in_pass = tiles.jobs(slot, head, CONFIG, TILING)
    dtype = scores_ptr.dtype.element_ty
    wait_for_predecessor(ARCH)
    release_successor(ARCH)
    sequence, first, left = locate_chunk(batch, slot, TILING.tokens)
    if left <= 0:
        return

    d_v = tl.full((ROWS, CONFIG.head_block), 0, tl.float32)
    for part in tl.range(0, TILING.parts, num_stages=TILING.part_stages):
        pair = part * TILING.pairs + tl.arange(0, TILING.pairs)[None, :]
        turn = tiles.rotation(angles_ptr, starts_ptr, job, pair, CONFIG, TILING)
        k = tiles.rotated(B_ptr, B_bias_ptr, slot, head, pair, turn, CONFIG, TILING)
        d_end = tiles.load_pair_tile(d_states_ptr, in_pass, pair, CONFIG.head_block, CONFIG)
        for member in tl.static_range(2):
            d_v = terms.dot(k[member], tl.trans(d_end[member]), d_v)
    scores_ptr = tiles.tile(scores_ptr, in_pass, ROWS, ROWS)
    scores = tl.load(scores_ptr)
    d_out = tl.load(tiles.tile(d_out_ptr, in_pass, ROWS, CONFIG.head_block))
    d_v *= tiles.scalar(scalars_ptr, job, TO_END, CONFIG, TILING)[:, None]
    d_v = terms.dot(tl.trans(scores), d_out, d_v)
    d_v += tl.load(D_ptr + head).to(tl.float32) * d_out.to(tl.float32)

    position = tiles.positions(CONFIG, TILING)
    token, channel = tl.arange(0, TILING.tokens)[:, None], tl.arange(0, CONFIG.head_block)[None, :]
    in_x = first * CONFIG.width + CONFIG.x_offset
    x_ptr, exists = tiles.head_channels(
        projected_ptr + in_x, head, position, left, CONFIG.width, CONFIG
    )
    v = terms.load_fp32(x_ptr, exists)
    if CONFIG.is_mimo:
        tiles.store_rank_weight(partial_mimo_x_ptr, job, tiles.sum_tokens(d_v * v, CONFIG), CONFIG)
        x_weight = tiles.x_weight(mimo_x_ptr, head, CONFIG, TILING)
        v, d_v = v * x_weight, d_v * x_weight
    in_v = (sequence.to(tl.int64) * CONFIG.heads + head) * CONFIG.headdim + channel
    d_last_x = terms.load_fp32(d_new_v_ptr + in_v, channel < CONFIG.headdim)
    d_x = tiles.sum_ranks(d_v, CONFIG) + tl.where(token == left - 1, d_last_x, 0.0)
    d_x_ptr, has_x = tiles.head_channels(
        d_projected_ptr + in_x, head, token, left, CONFIG.width, CONFIG
    )
    tl.store(d_x_ptr, d_x, has_x)
    tl.store(partial_D_ptr + job, tl.sum(d_out.to(tl.float32) * v))

    d_scores = terms.dot(d_out, tl.trans(v.to(dtype)), None)
    own = tl.where(position == tl.trans(position), d_scores * scores.to(tl.float32), 0.0)
    tl.store(d_log_own_ptr + job * ROWS + tl.arange(0, ROWS), tl.sum(own, 1))
    # Every thread has read its scores before their gradient replaces them.
    tl.debug_barrier()
    tl.store(scores_ptr, tiles.masked(d_scores, scalars_ptr, job, CONFIG, TILING))
