"""The public layout ops. They take fp16, bf16 and fp32 with any strides, and return `out`."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fastkern.layout import checks, reference
from fastkern.layout.planning import folding, moves
from fastkern.runtime.op import define

_define = partial(define, checks, reference)
_TRANSPOSE = _define(moves.ndhwc_to_ncdhw, x="Tensor")
_TRANSPOSE_BIAS = _define(moves.ndhwc_to_ncdhw_bias, x="Tensor", bias="Tensor")
_TRANSPOSE_ADD = _define(
    moves.ndhwc_to_ncdhw_add, out_may_be="residual", x="Tensor", residual="Tensor"
)
_TO_TOKENS = _define(moves.ncdhw_to_blc, x="Tensor")
_QUANTIZE = _define(moves.ncdhw_quantize_fp8_static_ndhwc, x="Tensor", scale="float")
_UPSAMPLE = _define(moves.upsample2x_quantize_fp8_static_nhwc, x="Tensor", scale="float")
_PACK = _define(moves.pack_causal_cache3_nhwc, previous="Tensor", current="Tensor")
_UPDATE_CACHE = _define(moves.update_cache2_ncdhw, cur="Tensor", prev="Tensor")
_UNSHUFFLE = _define(moves.time_unshuffle2, x="Tensor")
_UNFOLD = _define(
    folding.channel_to_space3d,
    x="Tensor",
    out_channels="int",
    temporal_factor="int",
    spatial_factor="int",
    repeats="int",
    first_chunk="bool",
)
_POOL = _define(
    folding.avg_pool3d_channels,
    x="Tensor",
    out_channels="int",
    factor_t="int",
    factor_s="int",
    group_size="int",
)
_ADD_BIAS = _define(moves.add_bias_ncdhw, out_may_be="x", x="Tensor", bias="Tensor")


def ndhwc_to_ncdhw(x: Tensor, out: Tensor | None = None) -> Tensor:
    """`(B, T, H, W, C)` to `(B, C, T, H, W)`."""
    call = _TRANSPOSE.traced if is_dynamo_compiling() else _TRANSPOSE.eager
    return call(out, x)


def ndhwc_to_ncdhw_bias(x: Tensor, bias: Tensor, out: Tensor | None = None) -> Tensor:
    """`ndhwc_to_ncdhw(x)` plus a `bias` of shape `(C,)`."""
    call = _TRANSPOSE_BIAS.traced if is_dynamo_compiling() else _TRANSPOSE_BIAS.eager
    return call(out, x, bias)


def ndhwc_to_ncdhw_add(x: Tensor, residual: Tensor, out: Tensor | None = None) -> Tensor:
    """`ndhwc_to_ncdhw(x)` plus a `residual` of shape `(B, C, T, H, W)`, which may be `out`."""
    call = _TRANSPOSE_ADD.traced if is_dynamo_compiling() else _TRANSPOSE_ADD.eager
    return call(out, x, residual)


def ncdhw_to_blc(x: Tensor, out: Tensor | None = None) -> Tensor:
    """`(B, C, T, H, W)` to `(B, T * H * W, C)`."""
    call = _TO_TOKENS.traced if is_dynamo_compiling() else _TO_TOKENS.eager
    return call(out, x)


def ncdhw_quantize_fp8_static_ndhwc(x: Tensor, scale: float, out: Tensor | None = None) -> Tensor:
    """`(B, C, T, H, W)` to `(B, T, H, W, C)` in `float8_e4m3fn`: `x / scale`, saturated."""
    call = _QUANTIZE.traced if is_dynamo_compiling() else _QUANTIZE.eager
    return call(out, x, scale)


def upsample2x_quantize_fp8_static_nhwc(
    x: Tensor, scale: float, out: Tensor | None = None
) -> Tensor:
    """`(N, C, H, W)` to `(N, 2H, 2W, C)` in `float8_e4m3fn`: the nearest `x / scale`, saturated."""
    call = _UPSAMPLE.traced if is_dynamo_compiling() else _UPSAMPLE.eager
    return call(out, x, scale)


def pack_causal_cache3_nhwc(previous: Tensor, current: Tensor, out: Tensor | None = None) -> Tensor:
    """`(B, C, 2, H, W)` and `(B, C, 1, H, W)` to `(B, H, W, 3C)`, the oldest frame first."""
    call = _PACK.traced if is_dynamo_compiling() else _PACK.eager
    return call(out, previous, current)


def update_cache2_ncdhw(cur: Tensor, prev: Tensor, out: Tensor | None = None) -> Tensor:
    """The last two frames of `prev`, `(B, C, 2, H, W)`, followed by `cur`, `(B, C, T, H, W)`."""
    call = _UPDATE_CACHE.traced if is_dynamo_compiling() else _UPDATE_CACHE.eager
    return call(out, cur, prev)


def time_unshuffle2(x: Tensor, out: Tensor | None = None) -> Tensor:
    """`(B, 2C, T, H, W)` to `(B, C, 2T, H, W)`: the halves of the channels alternate in time."""
    call = _UNSHUFFLE.traced if is_dynamo_compiling() else _UNSHUFFLE.eager
    return call(out, x)


def channel_to_space3d(
    x: Tensor,
    out_channels: int,
    temporal_factor: int,
    spatial_factor: int,
    repeats: int = 1,
    first_chunk: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """Unfolds channels into time and space, as Wan's `DupUp3D` does.

    With `ft` and `fs` the factors, `out[b, o, t*ft + i, h*fs + j, w*fs + k]` is
    `x[b, (((o*ft + i)*fs + j)*fs + k) // repeats, t, h, w]`. Spare channels are ignored.
    `first_chunk` drops the first `ft - 1` frames of the result.
    """
    call = _UNFOLD.traced if is_dynamo_compiling() else _UNFOLD.eager
    return call(out, x, out_channels, temporal_factor, spatial_factor, repeats, first_chunk)


def avg_pool3d_channels(
    x: Tensor,
    out_channels: int,
    factor_t: int,
    factor_s: int,
    group_size: int,
    out: Tensor | None = None,
) -> Tensor:
    """Folds time and space into channels and averages groups of them, as Wan's `AvgDown3D` does.

    Zero frames are put in front to reach a multiple of `factor_t`, and count in the averages.
    `out_channels * group_size` must equal `C * factor_t * factor_s**2`; a group is at most 8.
    """
    call = _POOL.traced if is_dynamo_compiling() else _POOL.eager
    return call(out, x, out_channels, factor_t, factor_s, group_size)


def add_bias_ncdhw(x: Tensor, bias: Tensor) -> Tensor:
    """Adds a `bias` of shape `(C,)` to `x`, `(B, C, T, H, W)`, in place, and returns `x`."""
    call = _ADD_BIAS.traced if is_dynamo_compiling() else _ADD_BIAS.eager
    needs_gradient = getattr(x, "requires_grad", False) or getattr(bias, "requires_grad", False)
    if needs_gradient and torch.is_grad_enabled():
        # The backward pass keeps its inputs, so it must not be given the tensor that changes.
        return x.copy_(call(None, x.clone(), bias))
    return call(x, x, bias)
