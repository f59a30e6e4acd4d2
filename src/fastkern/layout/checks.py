"""Each layout op's check: it refuses bad input and describes the output.

With `mixed`, an op's two tensors may differ in dtype; see `autocast.py`.
"""

from __future__ import annotations

import math

import torch

from fastkern.layout.reference import FP8, fp32_reciprocal, video_shape
from fastkern.runtime import checks, indexing
from fastkern.runtime.checks import Output

MAX_GROUP_SIZE = 8
MAX_CHANNELS = 8192
"""For the channels-last ops, which keep a pixel in registers."""
MAX_NORMED_OUTPUTS = 256
"""A convolution takes the norm only of pixels that fit one tile of its product."""
MAX_TAPS = 3
HALVES = (torch.bfloat16, torch.float16)


def _sizes(name: str, tensor: torch.Tensor, axes: str) -> tuple[int, ...]:
    checks.check_dtype(name, tensor, checks.FLOATS)
    if tensor.ndim != len(axes):
        raise ValueError(f"{name} must have shape ({', '.join(axes)}), got {tuple(tensor.shape)}")
    return tuple(tensor.shape)


def _like(x: torch.Tensor, *shape: int) -> Output:
    return Output(shape, x.dtype, x.device)


def _check_other(
    name: str, other: torch.Tensor, x: torch.Tensor, shape: tuple[int, ...], mixed: bool
) -> torch.dtype:
    """Checks the tensor that goes with `x`, and returns the dtype that holds both."""
    checks.check_dtype(name, other, checks.FLOATS if mixed else [x.dtype])
    checks.check_device(name, other, x.device)
    checks.check_shape(name, other, shape)
    return torch.promote_types(x.dtype, other.dtype) if mixed else x.dtype


def _check_counts(**counts: int) -> None:
    for name, count in counts.items():
        if not 1 <= count <= indexing.INDEX_LIMIT:
            raise ValueError(f"{name} must be from 1 to {indexing.INDEX_LIMIT}, got {count}")


def _quantized(x: torch.Tensor, scale: float | None, *shape: int) -> Output:
    # A scale that is zero, infinite or NaN in fp32 has no such reciprocal either.
    if scale is not None and not 0 < fp32_reciprocal(scale) < math.inf:
        raise ValueError(f"scale and 1 / scale must be positive and finite in fp32, got {scale}")
    return Output(shape, FP8, x.device)


def ndhwc_to_ncdhw(x: torch.Tensor) -> Output:
    b, t, h, w, c = _sizes("x", x, "BTHWC")
    return _like(x, b, c, t, h, w)


def ndhwc_to_ncdhw_bias(x: torch.Tensor, bias: torch.Tensor, mixed: bool = False) -> Output:
    output = ndhwc_to_ncdhw(x)
    _check_other("bias", bias, x, (x.shape[4],), mixed)
    return output


def ndhwc_to_ncdhw_add(x: torch.Tensor, residual: torch.Tensor, mixed: bool = False) -> Output:
    output = ndhwc_to_ncdhw(x)
    return output._replace(dtype=_check_other("residual", residual, x, output.shape, mixed))


def add_bias_ncdhw(x: torch.Tensor, bias: torch.Tensor, mixed: bool = False) -> Output:
    output = _like(x, *_sizes("x", x, "BCTHW"))
    _check_other("bias", bias, x, (x.shape[1],), mixed)
    return output


def ncdhw_to_blc(x: torch.Tensor) -> Output:
    b, c, t, h, w = _sizes("x", x, "BCTHW")
    return _like(x, b, t * h * w, c)


def ncdhw_quantize_fp8_static_ndhwc(x: torch.Tensor, scale: float | None) -> Output:
    b, c, t, h, w = _sizes("x", x, "BCTHW")
    return _quantized(x, scale, b, t, h, w, c)


def upsample2x_quantize_fp8_static_nhwc(x: torch.Tensor, scale: float | None) -> Output:
    n, c, h, w = _sizes("x", x, "NCHW")
    return _quantized(x, scale, n, 2 * h, 2 * w, c)


def pack_causal_cache3_nhwc(
    previous: torch.Tensor, current: torch.Tensor, mixed: bool = False
) -> Output:
    b, c, _, h, w = _sizes("current", current, "BC1HW")
    checks.check_shape("current", current, (b, c, 1, h, w))
    dtype = _check_other("previous", previous, current, (b, c, 2, h, w), mixed)
    return Output((b, h, w, 3 * c), dtype, current.device)


def update_cache2_ncdhw(cur: torch.Tensor, prev: torch.Tensor, mixed: bool = False) -> Output:
    b, c, _, h, w = _sizes("cur", cur, "BCTHW")
    shape = b, c, 2, h, w
    return Output(shape, _check_other("prev", prev, cur, shape, mixed), cur.device)


def time_unshuffle2(x: torch.Tensor) -> Output:
    b, c, t, h, w = _sizes("x", x, "BCTHW")
    if c % 2 != 0:
        raise ValueError(f"x must have an even number of channels, got shape {tuple(x.shape)}")
    return _like(x, b, c // 2, 2 * t, h, w)


def channel_to_space3d(
    x: torch.Tensor, out_channels: int, ft: int, fs: int, repeats: int, first_chunk: bool
) -> Output:
    b, c, t, h, w = _sizes("x", x, "BCTHW")
    _check_counts(out_channels=out_channels, temporal_factor=ft, spatial_factor=fs, repeats=repeats)
    folded = out_channels * ft * fs * fs
    _check_counts(**{"out_channels * temporal_factor * spatial_factor**2": folded})
    if c * repeats < folded:
        needed = indexing.cdiv(folded, repeats)
        raise ValueError(f"x must have at least {needed} channels for these factors, got {c}")
    frames = t * ft - (ft - 1) if first_chunk and t > 0 else t * ft
    return _like(x, b, out_channels, frames, h * fs, w * fs)


def _pooled_sizes(
    sizes: tuple[int, int, int, int], out_channels: int, ft: int, fs: int, group_size: int
) -> tuple[int, int, int]:
    """The result's frames, height and width, from the channels and those of `x`."""
    c, t, h, w = sizes
    _check_counts(out_channels=out_channels, factor_t=ft, factor_s=fs)
    if not 1 <= group_size <= MAX_GROUP_SIZE:
        raise ValueError(f"group_size must be from 1 to {MAX_GROUP_SIZE}, got {group_size}")
    _check_counts(**{"out_channels * group_size": out_channels * group_size})
    if c * ft * fs * fs != out_channels * group_size:
        raise ValueError(
            f"out_channels * group_size must equal x's channels * factor_t * factor_s**2 = "
            f"{c * ft * fs * fs}, got {out_channels * group_size}"
        )
    if h % fs != 0 or w % fs != 0:
        raise ValueError(f"x's height and width must be multiples of factor_s = {fs}, got {h}x{w}")
    return (t + ft - 1) // ft, h // fs, w // fs


def avg_pool3d_channels(
    x: torch.Tensor, out_channels: int, ft: int, fs: int, group_size: int
) -> Output:
    b, c, t, h, w = _sizes("x", x, "BCTHW")
    return _like(x, b, out_channels, *_pooled_sizes((c, t, h, w), out_channels, ft, fs, group_size))


def patch_im2col(x: torch.Tensor, patch_size: int) -> Output:
    n, h, w, c = _sizes("x", x, "NHWC")
    _check_counts(patch_size=patch_size)
    if h % patch_size != 0 or w % patch_size != 0:
        raise ValueError(
            f"x's height and width must be multiples of patch_size = {patch_size}, got {h}x{w}"
        )
    return _like(x, n * (h // patch_size) * (w // patch_size), patch_size**2 * c)


def _check_channels(x: torch.Tensor) -> None:
    if x.shape[-1] > MAX_CHANNELS:
        raise ValueError(f"x must have at most {MAX_CHANNELS} channels, got shape {tuple(x.shape)}")


def avg_pool3d_channels_ndhwc(
    x: torch.Tensor, out_channels: int, ft: int, fs: int, group_size: int
) -> Output:
    b, t, h, w, c = _sizes("x", x, "BTHWC")
    _check_channels(x)
    return _like(x, b, *_pooled_sizes((c, t, h, w), out_channels, ft, fs, group_size), out_channels)


def _video_sizes(name: str, video: torch.Tensor) -> tuple[int, ...]:
    checks.check_dtype(name, video, checks.FLOATS)
    if video.ndim not in (5, 8):
        raise ValueError(
            f"{name} must have shape (B, T, H, W, C) or (B, T / i, i, H / j, j, W / k, k, C), "
            f"got {tuple(video.shape)}"
        )
    return video_shape(video.shape)


def conv_input_ndhwc(
    x: torch.Tensor,
    bias: torch.Tensor | None,
    residual: torch.Tensor | None,
    norm_weight: torch.Tensor | None,
    silu: bool,
    cache: torch.Tensor | None,
    history: int,
    padding: int,
    keep_sum: bool,
) -> tuple[Output, Output, Output]:
    b, t, h, w, c = shape = _video_sizes("x", x)
    _check_channels(x)
    checks.as_count("history", history, min=0, max=indexing.INDEX_LIMIT)
    checks.as_count("padding", padding, min=0, max=indexing.INDEX_LIMIT)
    for name, parameter in (("bias", bias), ("norm_weight", norm_weight)):
        if parameter is not None:
            _check_other(name, parameter, x, (c,), mixed=True)
    if residual is not None:
        checks.check_device("residual", residual, x.device)
        if _video_sizes("residual", residual) != shape:
            raise ValueError(f"residual must have shape {shape}, got {tuple(residual.shape)}")
    picture = h + padding, w + padding, c
    if cache is not None:
        cached = _sizes("cache", cache, "BTHWC")[1]
        if cached > history:
            raise ValueError(f"cache must have at most history = {history} frames, got {cached}")
        _check_other("cache", cache, x, (b, cached, *picture), mixed=False)
    return (
        _like(x, b, history + t, *picture),
        _like(x, b, history, *picture),
        _like(x, b, t if keep_sum else 0, h, w, c),
    )


def causal_conv3d_ndhwc(
    x: torch.Tensor,
    weight: torch.Tensor,
    cache: torch.Tensor | None,
    bias: torch.Tensor | None,
    residual: torch.Tensor | None,
    norm_weight: torch.Tensor | None,
    silu: bool,
    keep_cache: bool,
    keep_sum: bool,
) -> tuple[Output, Output, Output]:
    checks.check_dtype("x", x, HALVES)
    b, t, h, w, c = _sizes("x", x, "BTHWC")
    _check_channels(x)
    o, _, taps, _, _ = _sizes("weight", weight, "OCTHW")
    _check_other("weight", weight, x, (o, c, taps, 3, 3), mixed=False)
    if t == 0 or c == 0:
        raise ValueError(f"x must have a frame and a channel, got shape {tuple(x.shape)}")
    if not (1 <= o <= MAX_CHANNELS and 1 <= taps <= MAX_TAPS):
        raise ValueError(
            f"weight must have 1 to {MAX_CHANNELS} outputs and 1 to {MAX_TAPS} frames, "
            f"got shape {tuple(weight.shape)}"
        )
    cached = 0
    if cache is not None:
        cached = _sizes("cache", cache, "BTHWC")[1]
        if cached >= taps:
            raise ValueError(f"cache must have fewer frames than weight's {taps}, got {cached}")
        _check_other("cache", cache, x, (b, cached, h, w, c), mixed=False)
    for name, parameter in (("bias", bias), ("norm_weight", norm_weight)):
        if parameter is not None:
            _check_other(name, parameter, x, (o,), mixed=False)
    if norm_weight is not None and o > MAX_NORMED_OUTPUTS:
        raise ValueError(f"norm_weight must have at most {MAX_NORMED_OUTPUTS} channels, got {o}")
    if residual is not None:
        _check_other("residual", residual, x, (b, t, h, w, o), mixed=False)
    return (
        _like(x, b, t, h, w, o),
        _like(x, b, torch.sym_min(taps - 1, cached + t) if keep_cache else 0, h, w, c),
        _like(x, b, t if keep_sum else 0, h, w, o),
    )
