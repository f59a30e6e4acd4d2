"""The public layout ops. B, C, T, H and W are batch, channels, frames, height and width."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fastkern.layout import checks, reference, samples
from fastkern.layout.autocast import AutocastOp
from fastkern.layout.planning import folding, moves
from fastkern.runtime import registry
from fastkern.runtime.batching import Batch
from fastkern.runtime.op import Op
from fastkern.runtime.torch_compat import are_transforms_active

_VIDEOS = Batch(("x",), core_ndim=4)
_MAX_SIZES = {"channels": 24, "height": 10, "width": 24}
_MISALIGNED_ROWS = {"channels": 2, "frames": 3, "height": 53, "width": 53}
_register = partial(registry.register, exact=True, max_sizes=_MAX_SIZES)


_TRANSPOSE = Op(
    "ndhwc_to_ncdhw",
    {"x": "Tensor"},
    checks.ndhwc_to_ncdhw,
    reference.ndhwc_to_ncdhw,
    moves.ndhwc_to_ncdhw,
    batch=_VIDEOS,
)


@_register(samples.ndhwc, reference.ndhwc_to_ncdhw)
def ndhwc_to_ncdhw(x: Tensor, out: Tensor | None = None) -> Tensor:
    """Copies a video from channels-last to channels-first.

    Args:
        x: `(B, T, H, W, C)` in fp16, bf16 or fp32, with any strides.
        out: Receives the result, if given.

    Returns:
        `out`, or a new contiguous tensor: `(B, C, T, H, W)` in `x`'s dtype.

    Raises:
        TypeError: For another dtype.
        ValueError: For another shape or device, or an `out` that overlaps an input.
        RuntimeError: For `out` while a gradient is needed.
    """
    call = _TRANSPOSE.traced if is_dynamo_compiling() else _TRANSPOSE.eager
    return call(out, x)


_TRANSPOSE_BIAS = AutocastOp(
    "ndhwc_to_ncdhw_bias",
    {"x": "Tensor", "bias": "Tensor"},
    checks.ndhwc_to_ncdhw_bias,
    reference.ndhwc_to_ncdhw_bias,
    moves.ndhwc_to_ncdhw_bias,
    batch=_VIDEOS,
)


@_register(samples.ndhwc_and_bias, reference.ndhwc_to_ncdhw_bias)
def ndhwc_to_ncdhw_bias(x: Tensor, bias: Tensor, out: Tensor | None = None) -> Tensor:
    """Copies a video from channels-last to channels-first, and adds a bias to each channel.

    The sum is taken in fp32 and rounded once.

    Args:
        x: `(B, T, H, W, C)` in fp16, bf16 or fp32, with any strides.
        bias: `(C,)` in `x`'s dtype. Under autocast it may have any of the three.
        out: Receives the result, if given.

    Returns:
        `out`, or a new contiguous tensor: `(B, C, T, H, W)` in `x`'s dtype.

    Raises:
        TypeError: For another dtype.
        ValueError: For another shape or device, or an `out` that overlaps an input.
        RuntimeError: For `out` while a gradient is needed.
    """
    call = _TRANSPOSE_BIAS.traced if is_dynamo_compiling() else _TRANSPOSE_BIAS.eager
    return call(out, x, bias)


_TRANSPOSE_ADD = AutocastOp(
    "ndhwc_to_ncdhw_add",
    {"x": "Tensor", "residual": "Tensor"},
    checks.ndhwc_to_ncdhw_add,
    reference.ndhwc_to_ncdhw_add,
    moves.ndhwc_to_ncdhw_add,
    out_may_be="residual",
    batch=Batch(("x", "residual"), core_ndim=4),
)


@_register(samples.ndhwc_and_residual, reference.ndhwc_to_ncdhw_add)
def ndhwc_to_ncdhw_add(x: Tensor, residual: Tensor, out: Tensor | None = None) -> Tensor:
    """Adds a channels-last video to a channels-first one.

    The sum is taken in fp32 and rounded once.

    Args:
        x: `(B, T, H, W, C)` in fp16, bf16 or fp32, with any strides.
        residual: `(B, C, T, H, W)` in `x`'s dtype. Under autocast it may have any of the three.
        out: Receives the result, if given. It may be `residual`.

    Returns:
        `out`, or a new contiguous tensor: `(B, C, T, H, W)` in the inputs' dtype, or in fp32 if
        they differ.

    Raises:
        TypeError: For another dtype.
        ValueError: For another shape or device, or an `out` that overlaps an input and is not
            `residual` itself.
        RuntimeError: For `out` while a gradient is needed.
    """
    call = _TRANSPOSE_ADD.traced if is_dynamo_compiling() else _TRANSPOSE_ADD.eager
    return call(out, x, residual)


class _AddBiasOp(AutocastOp):
    def traced(self, out: Tensor | None, *inputs: Any) -> Any:
        # vmap's tensors do not show `add_bias_ncdhw` whether they need a gradient.
        if out is not None and are_transforms_active() and torch.is_grad_enabled():
            x, bias = inputs
            return out.copy_(super().traced(None, x.clone(), bias))
        return super().traced(out, *inputs)


_ADD_BIAS = _AddBiasOp(
    "add_bias_ncdhw",
    {"x": "Tensor", "bias": "Tensor"},
    checks.add_bias_ncdhw,
    reference.add_bias_ncdhw,
    moves.add_bias_ncdhw,
    out_may_be="x",
    batch=_VIDEOS,
)


@_register(samples.ncdhw_and_bias, reference.add_bias_ncdhw, other_sizes=[_MISALIGNED_ROWS])
def add_bias_ncdhw(x: Tensor, bias: Tensor) -> Tensor:
    """Adds a bias to each channel of a video, in place.

    The sum is taken in fp32 and rounded once.

    Args:
        x: `(B, C, T, H, W)` in fp16, bf16 or fp32, with any strides.
        bias: `(C,)` in `x`'s dtype. Under autocast it may have any of the three.

    Returns:
        `x`.

    Raises:
        TypeError: For another dtype.
        ValueError: For another shape or device, or an `x` that overlaps `bias` or itself.
    """
    call = _ADD_BIAS.traced if is_dynamo_compiling() else _ADD_BIAS.eager
    needs_gradient = getattr(x, "requires_grad", False) or getattr(bias, "requires_grad", False)
    if needs_gradient and torch.is_grad_enabled():
        # The backward pass keeps its inputs, so it must not be given the tensor that changes.
        return x.copy_(call(None, x.clone(), bias))
    return call(x, x, bias)


_TO_TOKENS = Op(
    "ncdhw_to_blc",
    {"x": "Tensor"},
    checks.ncdhw_to_blc,
    reference.ncdhw_to_blc,
    moves.ncdhw_to_blc,
    batch=_VIDEOS,
)


@_register(samples.ncdhw, reference.ncdhw_to_blc)
def ncdhw_to_blc(x: Tensor, out: Tensor | None = None) -> Tensor:
    """Turns a channels-first video into a sequence of tokens, one for each pixel of each frame.

    Args:
        x: `(B, C, T, H, W)` in fp16, bf16 or fp32, with any strides.
        out: Receives the result, if given.

    Returns:
        `out`, or a new contiguous tensor: `(B, T * H * W, C)` in `x`'s dtype.

    Raises:
        TypeError: For another dtype.
        ValueError: For another shape or device, or an `out` that overlaps an input.
        RuntimeError: For `out` while a gradient is needed.
    """
    call = _TO_TOKENS.traced if is_dynamo_compiling() else _TO_TOKENS.eager
    return call(out, x)


_QUANTIZE = Op(
    "ncdhw_quantize_fp8_static_ndhwc",
    {"x": "Tensor", "scale": "SymFloat"},
    checks.ncdhw_quantize_fp8_static_ndhwc,
    reference.ncdhw_quantize_fp8_static_ndhwc,
    moves.ncdhw_quantize_fp8_static_ndhwc,
    batch=_VIDEOS,
)


@_register(samples.ncdhw_and_scale, reference.ncdhw_quantize_fp8_static_ndhwc)
def ncdhw_quantize_fp8_static_ndhwc(x: Tensor, scale: float, out: Tensor | None = None) -> Tensor:
    """Quantises `x / scale` to fp8, from channels-first to channels-last.

    It multiplies by the fp32 reciprocal of `scale` and rounds once, ties to even. Overflow gives
    ±448, and NaN stays NaN.

    Args:
        x: `(B, C, T, H, W)` in fp16, bf16 or fp32, with any strides.
        scale: A Python number. Both it and its reciprocal must be positive and finite in fp32.
        out: Receives the result, if given.

    Returns:
        `out`, or a new contiguous tensor: `(B, T, H, W, C)` in `float8_e4m3fn`.

    Raises:
        TypeError: For another dtype, or a `scale` that is no number.
        ValueError: For another shape, device or `scale`, or an `out` that overlaps `x`.
        RuntimeError: For `out` while a gradient is needed.
    """
    call = _QUANTIZE.traced if is_dynamo_compiling() else _QUANTIZE.eager
    return call(out, x, scale)


_UPSAMPLE = Op(
    "upsample2x_quantize_fp8_static_nhwc",
    {"x": "Tensor", "scale": "SymFloat"},
    checks.upsample2x_quantize_fp8_static_nhwc,
    reference.upsample2x_quantize_fp8_static_nhwc,
    moves.upsample2x_quantize_fp8_static_nhwc,
    batch=Batch(("x",), core_ndim=3),
)


@_register(
    samples.nchw_and_scale,
    reference.upsample2x_quantize_fp8_static_nhwc,
    max_sizes=_MAX_SIZES | {"batch": 8},
)
def upsample2x_quantize_fp8_static_nhwc(
    x: Tensor, scale: float, out: Tensor | None = None
) -> Tensor:
    """Quantises `x / scale` to channels-last fp8, and repeats each pixel 2 by 2 times.

    It multiplies by the fp32 reciprocal of `scale` and rounds once, ties to even. Overflow gives
    ±448, and NaN stays NaN.

    Args:
        x: `(N, C, H, W)` in fp16, bf16 or fp32, with any strides.
        scale: A Python number. Both it and its reciprocal must be positive and finite in fp32.
        out: Receives the result, if given.

    Returns:
        `out`, or a new contiguous tensor: `(N, 2 * H, 2 * W, C)` in `float8_e4m3fn`.

    Raises:
        TypeError: For another dtype, or a `scale` that is no number.
        ValueError: For another shape, device or `scale`, or an `out` that overlaps `x`.
        RuntimeError: For `out` while a gradient is needed.
    """
    call = _UPSAMPLE.traced if is_dynamo_compiling() else _UPSAMPLE.eager
    return call(out, x, scale)


_PACK = AutocastOp(
    "pack_causal_cache3_nhwc",
    {"previous": "Tensor", "current": "Tensor"},
    checks.pack_causal_cache3_nhwc,
    reference.pack_causal_cache3_nhwc,
    moves.pack_causal_cache3_nhwc,
    batch=Batch(("previous", "current"), core_ndim=4),
)


@_register(samples.cache_and_frame, reference.pack_causal_cache3_nhwc)
def pack_causal_cache3_nhwc(previous: Tensor, current: Tensor, out: Tensor | None = None) -> Tensor:
    """Stacks two cached frames and a new one along the channels, for a 2-D convolution.

    `out[b, h, w, f * C + c]` is channel `c` of frame `f`, the oldest frame first.

    Args:
        previous: `(B, C, 2, H, W)` in fp16, bf16 or fp32, with any strides.
        current: `(B, C, 1, H, W)` in the same dtype. Under autocast it may have any of the three.
        out: Receives the result, if given.

    Returns:
        `out`, or a new contiguous tensor: `(B, H, W, 3 * C)` in the inputs' dtype, or in fp32 if
        they differ.

    Raises:
        TypeError: For another dtype.
        ValueError: For another shape or device, or an `out` that overlaps an input.
        RuntimeError: For `out` while a gradient is needed.
    """
    call = _PACK.traced if is_dynamo_compiling() else _PACK.eager
    return call(out, previous, current)


_UPDATE_CACHE = AutocastOp(
    "update_cache2_ncdhw",
    {"cur": "Tensor", "prev": "Tensor"},
    checks.update_cache2_ncdhw,
    reference.update_cache2_ncdhw,
    moves.update_cache2_ncdhw,
    batch=Batch(("cur", "prev"), core_ndim=4),
)


@_register(samples.frames_and_cache, reference.update_cache2_ncdhw)
def update_cache2_ncdhw(cur: Tensor, prev: Tensor, out: Tensor | None = None) -> Tensor:
    """Appends new frames to a causal convolution's two cached ones, and keeps the last two.

    Args:
        cur: The new frames, `(B, C, T, H, W)` in fp16, bf16 or fp32, with any strides.
        prev: The cache, `(B, C, 2, H, W)` in the same dtype. Under autocast it may have any of the
            three.
        out: Receives the result, if given.

    Returns:
        `out`, or a new contiguous tensor: `(B, C, 2, H, W)` in the inputs' dtype, or in fp32 if
        they differ.

    Raises:
        TypeError: For another dtype.
        ValueError: For another shape or device, or an `out` that overlaps an input.
        RuntimeError: For `out` while a gradient is needed.
    """
    call = _UPDATE_CACHE.traced if is_dynamo_compiling() else _UPDATE_CACHE.eager
    return call(out, cur, prev)


_UNSHUFFLE = Op(
    "time_unshuffle2",
    {"x": "Tensor"},
    checks.time_unshuffle2,
    reference.time_unshuffle2,
    moves.time_unshuffle2,
    batch=_VIDEOS,
)


@_register(
    samples.even_channels, reference.time_unshuffle2, max_sizes=_MAX_SIZES | {"channels": 48}
)
def time_unshuffle2(x: Tensor, out: Tensor | None = None) -> Tensor:
    """Doubles a video's frames by alternating the two halves of its channels.

    Channel `g * C + c` of frame `t` becomes channel `c` of frame `2 * t + g`.

    Args:
        x: `(B, 2 * C, T, H, W)` in fp16, bf16 or fp32, with any strides.
        out: Receives the result, if given.

    Returns:
        `out`, or a new contiguous tensor: `(B, C, 2 * T, H, W)` in `x`'s dtype.

    Raises:
        TypeError: For another dtype.
        ValueError: For another shape or device, or an `out` that overlaps an input.
        RuntimeError: For `out` while a gradient is needed.
    """
    call = _UNSHUFFLE.traced if is_dynamo_compiling() else _UNSHUFFLE.eager
    return call(out, x)


_UNFOLD = Op(
    "channel_to_space3d",
    {
        "x": "Tensor",
        "out_channels": "SymInt",
        "temporal_factor": "SymInt",
        "spatial_factor": "SymInt",
        "repeats": "SymInt",
        "first_chunk": "bool",
    },
    checks.channel_to_space3d,
    reference.channel_to_space3d,
    folding.channel_to_space3d,
    batch=_VIDEOS,
)


@_register(
    samples.unfolding,
    reference.channel_to_space3d,
    max_sizes=_MAX_SIZES | {"temporal_factor": 3, "spatial_factor": 3},
)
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

    Args:
        x: `(B, C, T, H, W)` in fp16, bf16 or fp32, with any strides.
        out_channels: `C * repeats` must be at least `out_channels * ft * fs**2`.
        temporal_factor: `ft`, the frames made from each frame.
        spatial_factor: `fs`, by which the height and the width grow.
        repeats: How many times in a row each channel is used.
        first_chunk: Whether to drop the first `ft - 1` frames of the result.
        out: Receives the result, if given.

    Returns:
        `out`, or a new contiguous tensor: `(B, out_channels, T * ft, H * fs, W * fs)` in `x`'s
        dtype, less any dropped frames.

    Raises:
        TypeError: For another dtype, or a count that is no integer.
        ValueError: For another shape or device, a count below 1, too few channels, or an `out` that
            overlaps `x`.
        RuntimeError: For `out` while a gradient is needed.
    """
    call = _UNFOLD.traced if is_dynamo_compiling() else _UNFOLD.eager
    return call(out, x, out_channels, temporal_factor, spatial_factor, repeats, first_chunk)


_POOL = Op(
    "avg_pool3d_channels",
    {
        "x": "Tensor",
        "out_channels": "SymInt",
        "factor_t": "SymInt",
        "factor_s": "SymInt",
        "group_size": "SymInt",
    },
    checks.avg_pool3d_channels,
    reference.avg_pool3d_channels,
    folding.avg_pool3d_channels,
    batch=_VIDEOS,
)


@_register(
    samples.pooling,
    reference.avg_pool3d_channels,
    max_sizes=_MAX_SIZES | {"height": 20, "width": 48},
)
def avg_pool3d_channels(
    x: Tensor,
    out_channels: int,
    factor_t: int,
    factor_s: int,
    group_size: int,
    out: Tensor | None = None,
) -> Tensor:
    """Folds time and space into channels and averages groups of them, as Wan's `AvgDown3D` does.

    Zero frames are put in front to reach a multiple of `factor_t`, and count in the averages. Each
    average is taken in fp32 and rounded once.

    Args:
        x: `(B, C, T, H, W)` in fp16, bf16 or fp32, with any strides.
        out_channels: `out_channels * group_size` must equal `C * factor_t * factor_s**2`.
        factor_t: How many frames are folded into one.
        factor_s: By which the height and the width shrink. It must divide both.
        group_size: How many adjacent folded channels make one average, from 1 to 8.
        out: Receives the result, if given.

    Returns:
        `out`, or a new contiguous tensor in `x`'s dtype:
        `(B, out_channels, ceil(T / factor_t), H / factor_s, W / factor_s)`.

    Raises:
        TypeError: For another dtype, or a count that is no integer.
        ValueError: For another shape or device, counts that do not fit `x`, or an `out` that
            overlaps `x`.
        RuntimeError: For `out` while a gradient is needed.
    """
    call = _POOL.traced if is_dynamo_compiling() else _POOL.eager
    return call(out, x, out_channels, factor_t, factor_s, group_size)


_IM2COL = Op(
    "patch_im2col",
    {"x": "Tensor", "patch_size": "int"},
    checks.patch_im2col,
    reference.patch_im2col,
    moves.patch_im2col,
)


@_register(samples.images, reference.patch_im2col, max_sizes={"height": 42, "width": 56})
def patch_im2col(
    x: Tensor, out: Tensor | None = None, *, patch_size: int = reference.PATCH_SIZE
) -> Tensor:
    """Cuts channels-last images into square patches, one for each row, as a ViT's first layer does.

    Patches follow each other by image, then downwards, then to the right. A row holds its patch as
    `(patch_size, patch_size, C)`.

    Args:
        x: `(N, H, W, C)` in fp16, bf16 or fp32, with any strides.
        out: Receives the result, if given.
        patch_size: A patch's height and width. It must divide `H` and `W`.

    Returns:
        `out`, or a new contiguous tensor: `(N * H * W / patch_size**2, patch_size**2 * C)` in `x`'s
        dtype.

    Raises:
        TypeError: For another dtype, or a `patch_size` that is no integer.
        ValueError: For another shape, device or `patch_size`, or an `out` that overlaps `x`.
        RuntimeError: For `out` while a gradient is needed.
    """
    call = _IM2COL.traced if is_dynamo_compiling() else _IM2COL.eager
    return call(out, x, patch_size)
