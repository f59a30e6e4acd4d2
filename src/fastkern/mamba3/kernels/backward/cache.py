"""The gradients of a cache's angle, and of its k and v, whose update the next token adds again."""

import triton
import triton.language as tl

from fastkern.mamba3.kernels import terms
from fastkern.mamba3.kernels.backward import tiles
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
    first_cache_row: tl.int32,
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
    start, count, _ = sequence_bounds(batch, sequence, TILING.tokens)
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
            job = first_cache_row.to(tl.int64) * CONFIG.heads + whole
            part_ptr = partial_mimo_x_ptr + (job * CONFIG.rank + rank) * CONFIG.headdim + channel
            tl.store(part_ptr, d_shared_v * share * x, has_channel)
    d_x = share * d_shared_x + terms.load_fp32(d_new_v_ptr + in_v, has_channel & is_empty)
    tl.store(d_v_ptr + in_v, d_x, has_channel)
    tl.store(d_cached_share_ptr + whole, tl.sum(d_shared_x * x))

    pair = tl.arange(0, CONFIG.angle_block)
    in_angle, is_kept = whole * CONFIG.angles + pair, (pair < CONFIG.angles) & is_empty
    tl.store(d_angle_ptr + in_angle, terms.load_fp32(d_new_angle_ptr + in_angle, is_kept), is_kept)


@triton.jit
def _turning_pairs(row_ptr: tl.tensor, exists: tl.tensor, CONFIG: tl.constexpr) -> tl.tuple:
    if CONFIG.is_mimo:
        return tiles.load_columns(
            row_ptr, tl.arange(0, CONFIG.angle_block)[None, :], exists, CONFIG
        )
    else:
        column = tl.arange(0, 2 * CONFIG.angle_block)[None, :]
        both = terms.load_fp32(row_ptr + column, exists & (column < CONFIG.d_state))
        return tl.split(tl.reshape(both, (both.shape[0], CONFIG.angle_block, 2)))


@triton.jit
def _turned(
    row_ptr: tl.tensor, d_row_ptr: tl.tensor, exists: tl.tensor, CONFIG: tl.constexpr
) -> tl.tensor:
    """The gradient of an angle that turns each pair in all rows."""
    pairs, d_pairs = (
        _turning_pairs(row_ptr, exists, CONFIG),
        _turning_pairs(d_row_ptr, exists, CONFIG),
    )
    return tl.sum(tiles.across(pairs, d_pairs), 0)[None, :]


@triton.jit
def cache_angle_kernel(
    total_ptr: tl.tensor,
    given_ptr: tl.tensor,
    ssm_ptr: tl.tensor,
    d_ssm_ptr: tl.tensor,
    k_ptr: tl.tensor,
    d_k_ptr: tl.tensor,
    sign: tl.int32,
    CONFIG: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """One head of a cache: `given` plus or minus the gradient of an angle that turns ssm and k.

    Turning a given cache's angle, ssm and k together does nothing but turn the new cache's.
    """
    whole = tl.program_id(0).to(tl.int64)
    sequence, head = whole // CONFIG.heads, whole % CONFIG.heads
    pair = tl.arange(0, CONFIG.angle_block)[None, :]
    channel, rank = (
        tl.arange(0, CONFIG.head_block)[:, None],
        tl.arange(0, CONFIG.rank_block)[:, None],
    )
    in_ssm = (whole * CONFIG.headdim + channel) * CONFIG.d_state
    in_k = ((sequence * CONFIG.rank + rank) * CONFIG.heads + head) * CONFIG.d_state
    wait_for_predecessor(ARCH)
    release_successor(ARCH)
    d_angle = _turned(ssm_ptr + in_ssm, d_ssm_ptr + in_ssm, channel < CONFIG.headdim, CONFIG)
    d_angle += _turned(k_ptr + in_k, d_k_ptr + in_k, rank < CONFIG.rank, CONFIG)
    in_angle, is_turned = whole * CONFIG.angles + pair, pair < CONFIG.angles
    given = terms.load_fp32(given_ptr + in_angle, is_turned)
    tl.store(total_ptr + in_angle, given + sign * d_angle, is_turned)
