"""The RMS norms of B and C, once for all heads of a group, and their gradients."""

import triton
import triton.language as tl

from fastkern.mamba3.kernels import terms
from fastkern.mamba3.kernels.backward import tiles
from fastkern.mamba3.kernels.sequences import locate_chunk
from fastkern.runtime.device_functions import release_successor, wait_for_predecessor


@triton.jit
def _rows(
    first: tl.tensor, left: tl.tensor, group: tl.tensor, CONFIG: tl.constexpr, TILING: tl.constexpr
) -> tl.tuple:
    """Each row's offset from the first B or C of `projected`, and whether it exists."""
    position = tiles.positions(CONFIG, TILING)
    rank = tl.arange(0, TILING.rows)[:, None] % CONFIG.rank_block
    place = (first + position) * CONFIG.width + (rank * CONFIG.groups + group) * CONFIG.d_state
    return place, (position < left) & (rank < CONFIG.rank)


@triton.jit
def _unit_rows(row_ptr: tl.tensor, exists: tl.tensor, CONFIG: tl.constexpr) -> tl.tuple:
    """The pairs divided by their row's RMS, and its reciprocal."""
    first, second = terms.load_pairs(row_ptr, exists, CONFIG)
    mean_square = tl.sum(first * first + second * second, 1)[:, None] * (1.0 / CONFIG.d_state)
    scale = tl.rsqrt(mean_square + terms.EPSILON)
    return first * scale, second * scale, scale


@triton.jit
def _normalize(
    normalized_ptr: tl.tensor,
    row_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    exists: tl.tensor,
    CONFIG: tl.constexpr,
) -> None:
    first, second, _ = _unit_rows(row_ptr, exists, CONFIG)
    weights, pair = terms.load_pairs(norm_ptr, True, CONFIG), tl.arange(0, CONFIG.pair_block)
    pairs, index = (first * weights[0], second * weights[1]), tl.program_id(0).to(tl.int64)
    tiles.store_pair_tile(normalized_ptr, index, pair[None, :], pairs, CONFIG)


@triton.jit
def norms_kernel(
    B_ptr: tl.tensor,
    C_ptr: tl.tensor,
    is_used_ptr: tl.tensor,
    projected_ptr: tl.tensor,
    B_norm_ptr: tl.tensor,
    C_norm_ptr: tl.tensor,
    batch: tl.tuple,
    CONFIG: tl.constexpr,
    TILING: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """One chunk of one group. It also notes whether the slot holds a chunk."""
    slot, group = tl.program_id(0) // CONFIG.groups, tl.program_id(0) % CONFIG.groups
    wait_for_predecessor(ARCH)
    release_successor(ARCH)
    _, first, left = locate_chunk(batch, slot, TILING.tokens)
    tl.store(is_used_ptr + slot, (left > 0).to(tl.int32), group == 0)
    if left > 0:
        place, exists = _rows(first, left, group, CONFIG, TILING)
        _normalize(B_ptr, projected_ptr + CONFIG.B_offset + place, B_norm_ptr, exists, CONFIG)
        _normalize(C_ptr, projected_ptr + CONFIG.C_offset + place, C_norm_ptr, exists, CONFIG)


@triton.jit
def _normalize_backward(
    d_row_ptr: tl.tensor,
    partial_norm_ptr: tl.tensor,
    d_normalized_ptr: tl.tensor,
    row_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    exists: tl.tensor,
    blocks: tl.tensor,
    CONFIG: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    index, pair = tl.program_id(0).to(tl.int64), tl.arange(0, CONFIG.pair_block)[None, :]
    d_first = tl.full((TILING.rows, CONFIG.pair_block), 0, tl.float32)
    d_second = tl.full((TILING.rows, CONFIG.pair_block), 0, tl.float32)
    for block in range(blocks):
        part = tiles.load_pair_tile(
            d_normalized_ptr, index * blocks + block, pair, TILING.rows, CONFIG
        )
        d_first, d_second = d_first + part[0], d_second + part[1]

    first, second, scale = _unit_rows(row_ptr, exists, CONFIG)
    d_weights = tl.sum(d_first * first, 0)[None, :], tl.sum(d_second * second, 0)[None, :]
    tiles.store_columns(partial_norm_ptr + index * CONFIG.d_state, pair, d_weights, True, CONFIG)
    weights = terms.load_pairs(norm_ptr, True, CONFIG)
    d_first, d_second = d_first * weights[0], d_second * weights[1]
    mean = tl.sum(d_first * first + d_second * second, 1)[:, None] * (1.0 / CONFIG.d_state)
    d_raw = scale * (d_first - first * mean), scale * (d_second - second * mean)
    terms.store_pairs(d_row_ptr, d_raw, exists, CONFIG.d_state, CONFIG)


@triton.jit
def norms_backward_kernel(
    d_projected_ptr: tl.tensor,
    partial_B_norm_ptr: tl.tensor,
    partial_C_norm_ptr: tl.tensor,
    d_B_ptr: tl.tensor,
    d_C_ptr: tl.tensor,
    projected_ptr: tl.tensor,
    B_norm_ptr: tl.tensor,
    C_norm_ptr: tl.tensor,
    batch: tl.tuple,
    blocks: tl.int32,
    CONFIG: tl.constexpr,
    TILING: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """One chunk of one group. `d_B` and `d_C` have a part for each of `blocks` of its heads."""
    slot, group = tl.program_id(0) // CONFIG.groups, tl.program_id(0) % CONFIG.groups
    wait_for_predecessor(ARCH)
    release_successor(ARCH)
    _, first, left = locate_chunk(batch, slot, TILING.tokens)
    if left <= 0:
        return
    place, exists = _rows(first, left, group, CONFIG, TILING)
    in_B, in_C = place + CONFIG.B_offset, place + CONFIG.C_offset
    _normalize_backward(
        d_projected_ptr + in_B,
        partial_B_norm_ptr,
        d_B_ptr,
        projected_ptr + in_B,
        B_norm_ptr,
        exists,
        blocks,
        CONFIG,
        TILING,
    )
    _normalize_backward(
        d_projected_ptr + in_C,
        partial_C_norm_ptr,
        d_C_ptr,
        projected_ptr + in_C,
        C_norm_ptr,
        exists,
        blocks,
        CONFIG,
        TILING,
    )
