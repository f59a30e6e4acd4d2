"""The terms of one token, for the prefill. step.cu has the same terms.

An angle is an int32 that counts 2**-32 turns, so that sums are exact and wrap by themselves.
"""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from fastkern.mamba3.layer import NORM_EPSILON
from fastkern.runtime.device_functions import fast_cos, fast_sin

TAU, EPSILON = tl.constexpr(6.283185307179586), tl.constexpr(NORM_EPSILON)


@triton.jit
def load_fp32(pointer: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointer, mask, other=0.0).to(tl.float32)


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    return tl.maximum(x, 0.0) + libdevice.log1p(libdevice.exp(-tl.abs(x)))


@triton.jit
def step_size(
    token_ptr: tl.tensor,
    dt_bias_ptr: tl.tensor,
    head: tl.tensor,
    exists: tl.tensor,
    CONFIG: tl.constexpr,
) -> tl.tensor:
    """Δ, and 0 for padding."""
    raw = load_fp32(token_ptr + CONFIG.dt_offset + head, exists)
    return tl.where(exists, _softplus(raw + tl.load(dt_bias_ptr + head).to(tl.float32)), 0.0)


@triton.jit
def decay_rate(
    token_ptr: tl.tensor,
    floor: tl.float32,
    head: tl.tensor,
    exists: tl.tensor,
    CONFIG: tl.constexpr,
) -> tl.tensor:
    """-A."""
    raw = load_fp32(token_ptr + CONFIG.a_offset + head, exists)
    rate = _softplus(raw) if CONFIG.softplus else tl.where(raw < 0, 1 / (1 - raw), 1 + raw)
    return tl.where(rate < floor, floor, rate)


@triton.jit
def shares(
    token_ptr: tl.tensor, head: tl.tensor, exists: tl.tensor, CONFIG: tl.constexpr
) -> tl.tuple:
    """λ and 1 - λ: how a step is shared between this token's update and the last one's."""
    raw = load_fp32(token_ptr + CONFIG.trap_offset + head, exists)
    return 1 / (1 + tl.exp(-raw)), 1 / (1 + tl.exp(raw))


@triton.jit
def to_angle(turns: tl.tensor) -> tl.tensor:
    return tl.floor((turns - tl.floor(turns + 0.5)) * 4294967296.0 + 0.5).to(tl.int32)


@triton.jit
def to_radians(angle: tl.tensor) -> tl.tensor:
    return (angle.to(tl.uint32, bitcast=True).to(tl.float64) * (TAU / 4294967296.0)).to(tl.float32)


@triton.jit
def from_radians(radians: tl.tensor) -> tl.tensor:
    # In fp64, or each step would add the same rounding of 2π.
    return tl.floor(radians.to(tl.float64) * (4294967296.0 / TAU) + 0.5).to(tl.int64).to(tl.int32)


@triton.jit
def turn(
    token_ptr: tl.tensor, delta: tl.tensor, pair: tl.tensor, exists: tl.tensor, CONFIG: tl.constexpr
) -> tl.tensor:
    """What a token adds to each pair's angle."""
    raw = load_fp32(token_ptr + CONFIG.angle_offset + pair, exists & (pair < CONFIG.angles))
    return to_angle(libdevice.tanh(raw) * delta * 0.5)


@triton.jit
def cos_and_sin(angle: tl.tensor) -> tl.tuple:
    radians = angle.to(tl.float32) * (TAU / 4294967296.0)
    return fast_cos(radians), fast_sin(radians)


@triton.jit
def load_pairs(row_ptr: tl.tensor, exists: tl.tensor, CONFIG: tl.constexpr) -> tl.tuple:
    """The first and second members of the rotary pairs, for a column of pointers to vectors."""
    if CONFIG.is_mimo:
        pair = tl.arange(0, CONFIG.pair_block)[None, :]
        mask = exists & (pair < CONFIG.d_state // 2)
        first = load_fp32(row_ptr + pair, mask)
        second = load_fp32(row_ptr + CONFIG.d_state // 2 + pair, mask)
    else:
        column = tl.arange(0, 2 * CONFIG.pair_block)[None, :]
        both = load_fp32(row_ptr + column, exists & (column < CONFIG.d_state))
        first, second = tl.split(tl.reshape(both, (both.shape[0], CONFIG.pair_block, 2)))
    return first, second


@triton.jit
def store_pairs(
    row_ptr: tl.tensor,
    pairs: tl.tuple,
    exists: tl.tensor,
    WIDTH: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    first, second = pairs
    if CONFIG.is_mimo:
        pair = tl.arange(0, CONFIG.pair_block)[None, :]
        tl.store(row_ptr + pair, first, exists & (pair < WIDTH // 2))
        tl.store(row_ptr + WIDTH // 2 + pair, second, exists & (pair < WIDTH // 2))
    else:
        column = tl.arange(0, 2 * CONFIG.pair_block)[None, :]
        tl.store(row_ptr + column, tl.interleave(first, second), exists & (column < WIDTH))


@triton.jit
def state_columns(CONFIG: tl.constexpr) -> tl.tuple:
    """For each column of a padded row from `store_pairs`, its true index, if it has one."""
    column = tl.arange(0, 2 * CONFIG.pair_block)
    if CONFIG.is_mimo and CONFIG.d_state != 2 * CONFIG.pair_block:
        pair = column % CONFIG.pair_block
        return column // CONFIG.pair_block * (
            CONFIG.d_state // 2
        ) + pair, pair < CONFIG.d_state // 2
    else:
        return column, column < CONFIG.d_state


@triton.jit
def key(
    raw_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    head: tl.tensor,
    rank: tl.tensor,
    exists: tl.tensor,
    rotation: tl.tuple,
    CONFIG: tl.constexpr,
) -> tl.tuple:
    """A key from B, or a query from C, per row. `rank` and `exists` are columns."""
    group = head // (CONFIG.heads // CONFIG.groups)
    first, second = load_pairs(
        raw_ptr + (rank * CONFIG.groups + group) * CONFIG.d_state, exists, CONFIG
    )
    mean_square = tl.sum(first * first + second * second, 1)[:, None] * (1.0 / CONFIG.d_state)
    scale = tl.rsqrt(mean_square + EPSILON)
    weights = load_pairs(norm_ptr, True, CONFIG)
    if CONFIG.rank == 1:
        biases = load_pairs(bias_ptr + head * CONFIG.d_state, True, CONFIG)
    else:
        biases = load_pairs(bias_ptr + (head * CONFIG.rank + rank) * CONFIG.d_state, exists, CONFIG)
    first = first * scale * weights[0] + biases[0]
    second = second * scale * weights[1] + biases[1]
    cos, sin = rotation
    return first * cos - second * sin, first * sin + second * cos


@triton.jit
def rank_weight(
    weight_ptr: tl.tensor,
    head: tl.tensor,
    rank: tl.tensor,
    channel: tl.tensor,
    CONFIG: tl.constexpr,
) -> tl.tensor:
    """Rows of `mimo_x`, `mimo_z` or `mimo_o`, for one rank or a column of them."""
    if CONFIG.is_mimo:
        weight_ptr += (head * CONFIG.rank + rank) * CONFIG.headdim + channel
        return load_fp32(weight_ptr, (channel < CONFIG.headdim) & (rank < CONFIG.rank))
    else:
        return tl.full(channel.shape, 1.0, tl.float32)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, sums: tl.tensor) -> tl.tensor:
    return tl.dot(a, b, sums, input_precision="tf32x3")
