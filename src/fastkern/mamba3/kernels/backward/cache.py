"""The gradients of a given cache's k and v, whose update the first token adds once more."""

import triton
import triton.language as tl

from fastkern.mamba3.kernels import terms
from fastkern.mamba3.kernels.sequences import sequence_bounds
from fastkern.runtime.device_functions import release_successor, wait_for_predecessor


@triton.jit
def cache_backward_kernel(
    d_angle_ptr: tl.tensor,
    d_k_ptr: tl.tensor,
    d_v_ptr: tl.tensor,
    d_cached_share_ptr: tl.tensor,
    partial_mimo_x_ptr: tl.tensor,
    d_ssm_ptr: tl.tensor,
    d_new_angle_ptr: tl.tensor,
    d_new_k_ptr: tl.tensor,
    d_new_v_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    projected_ptr: tl.tensor,
    dt_bias_ptr: tl.tensor,
    mimo_x_ptr: tl.tensor,
    batch: tl.tuple,
    CONFIG: tl.constexpr,
    TILING: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """One head of one sequence. An empty sequence hands the new cache's gradients through."""
    whole = tl.program_id(0).to(tl.int64)
    sequence, head = tl.program_id(0) // CONFIG.heads, tl.program_id(0) % CONFIG.heads
    channel, column = tl.arange(0, CONFIG.head_block), tl.arange(0, 2 * CONFIG.pair_block)
    has_channel, has_column = channel < CONFIG.headdim, column < CONFIG.d_state
    in_v = whole * CONFIG.headdim + channel
    wait_for_predecessor(ARCH)
    release_successor(ARCH)
    start, count, first_slot = sequence_bounds(batch, sequence, TILING.tokens)
    is_empty, first_ptr = count == 0, projected_ptr + start * CONFIG.width
    share = terms.step_size(first_ptr, dt_bias_ptr, head, count > 0, CONFIG)
    share *= terms.shares(first_ptr, head, count > 0, CONFIG)[1]

    in_ssm = in_v[:, None] * CONFIG.d_state + column[None, :]
    d_ssm = terms.load_fp32(d_ssm_ptr + in_ssm, has_channel[:, None] & has_column[None, :])
    x = terms.load_fp32(v_ptr + in_v, has_channel)
    d_shared_x = tl.full((CONFIG.head_block,), 0, tl.float32)
    for rank in range(CONFIG.rank):
        in_k = ((sequence.to(tl.int64) * CONFIG.rank + rank) * CONFIG.heads + head) * CONFIG.d_state
        weight = terms.rank_weight(mimo_x_ptr, head, rank, channel, CONFIG)
        d_k = tl.sum(d_ssm * (share * x * weight)[:, None], 0)
        d_k += terms.load_fp32(d_new_k_ptr + in_k + column, has_column & is_empty)
        tl.store(d_k_ptr + in_k + column, d_k, has_column)
        d_shared_v = tl.sum(d_ssm * terms.load_fp32(k_ptr + in_k + column, has_column)[None, :], 1)
        d_shared_x += d_shared_v * weight
        if CONFIG.is_mimo:
            # It joins the first chunk's part.
            job = first_slot.to(tl.int64) * CONFIG.heads + head
            part_ptr = partial_mimo_x_ptr + (job * CONFIG.rank + rank) * CONFIG.headdim + channel
            part = terms.load_fp32(part_ptr, has_channel & ~is_empty)
            # Several warps may hold one channel, and all must read it before one writes it.
            tl.debug_barrier()
            tl.store(part_ptr, part + d_shared_v * share * x, has_channel & ~is_empty)
    d_x = share * d_shared_x + terms.load_fp32(d_new_v_ptr + in_v, has_channel & is_empty)
    tl.store(d_v_ptr + in_v, d_x, has_channel)
    tl.store(d_cached_share_ptr + whole, tl.sum(d_shared_x * x))

    pair = tl.arange(0, CONFIG.angle_block)
    in_angle, is_kept = whole * CONFIG.angles + pair, (pair < CONFIG.angles) & is_empty
    tl.store(d_angle_ptr + in_angle, terms.load_fp32(d_new_angle_ptr + in_angle, is_kept), is_kept)
