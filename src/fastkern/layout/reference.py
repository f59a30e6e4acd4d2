"""The layout ops in plain PyTorch. Each returns a new tensor, computed in fp32 and rounded once."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F

from fastkern.runtime.precision import upcast

FP8 = torch.float8_e4m3fn
MIN_NORM = 1e-12
"""A pixel is divided by at least this, as in `F.normalize`."""
PATCH_SIZE = 14


def fp32_reciprocal(value: float) -> float:
    with np.errstate(all="ignore"):
        return float(np.float32(1) / np.float32(value))


def _copy(x: torch.Tensor) -> torch.Tensor:
    return x.clone(memory_format=torch.contiguous_format)


def _add(x: torch.Tensor, addend: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return (upcast(x) + upcast(addend)).to(dtype)


def _quantize(x: torch.Tensor, scale: float) -> torch.Tensor:
    # Dividing would round some ties the other way than FlashRT and CUDA PyTorch do. Before
    # PyTorch 2.12 the cast turns overflow into NaN.
    limit = torch.finfo(FP8).max
    return (upcast(x) * fp32_reciprocal(scale)).clamp(-limit, limit).to(FP8)


def ndhwc_to_ncdhw(x: torch.Tensor) -> torch.Tensor:
    return _copy(x.permute(0, 4, 1, 2, 3))


def ndhwc_to_ncdhw_bias(x: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    return add_bias_ncdhw(x.permute(0, 4, 1, 2, 3), bias)


def ndhwc_to_ncdhw_add(x: torch.Tensor, residual: torch.Tensor) -> torch.Tensor:
    return _add(x.permute(0, 4, 1, 2, 3), residual, torch.promote_types(x.dtype, residual.dtype))


def add_bias_ncdhw(x: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    return _add(x, bias[:, None, None, None], x.dtype)


def ncdhw_to_blc(x: torch.Tensor) -> torch.Tensor:
    return _copy(x.permute(0, 2, 3, 4, 1)).flatten(1, 3)


def ncdhw_quantize_fp8_static_ndhwc(x: torch.Tensor, scale: float) -> torch.Tensor:
    return _quantize(x.permute(0, 2, 3, 4, 1), scale)


def upsample2x_quantize_fp8_static_nhwc(x: torch.Tensor, scale: float) -> torch.Tensor:
    doubled = x.permute(0, 2, 3, 1).repeat_interleave(2, 1).repeat_interleave(2, 2)
    return _quantize(doubled, scale)


def pack_causal_cache3_nhwc(previous: torch.Tensor, current: torch.Tensor) -> torch.Tensor:
    return torch.cat([previous, current], 2).permute(0, 3, 4, 2, 1).flatten(3)


def update_cache2_ncdhw(cur: torch.Tensor, prev: torch.Tensor) -> torch.Tensor:
    return _copy(torch.cat([prev, cur[:, :, -2:]], 2)[:, :, -2:])


def time_unshuffle2(x: torch.Tensor) -> torch.Tensor:
    return torch.stack(x.tensor_split(2, dim=1), 3).flatten(2, 3)


def channel_to_space3d(
    x: torch.Tensor, out_channels: int, ft: int, fs: int, repeats: int, first_chunk: bool
) -> torch.Tensor:
    batch, _, frames, height, width = x.shape
    channels = torch.arange(out_channels * ft * fs * fs, device=x.device) // repeats
    blocks = x[:, channels].unflatten(1, (out_channels, ft, fs, fs))
    spread = blocks.permute(0, 1, 5, 2, 6, 3, 7, 4)
    video = spread.reshape(batch, out_channels, frames * ft, height * fs, width * fs)
    return _copy(video[:, :, ft - 1 :]) if first_chunk else video


def avg_pool3d_channels(
    x: torch.Tensor, out_channels: int, ft: int, fs: int, group_size: int
) -> torch.Tensor:
    padded = F.pad(upcast(x), (0, 0, 0, 0, -x.shape[2] % ft, 0))
    batch, channels, frames, height, width = padded.shape
    frames, height, width = frames // ft, height // fs, width // fs
    blocks = padded.reshape(batch, channels, frames, ft, height, fs, width, fs)
    folded = blocks.permute(0, 1, 3, 5, 7, 2, 4, 6)
    groups = folded.reshape(batch, out_channels, group_size, frames, height, width)
    # Summed in the kernel's order: after cancellation, another order can be many ULP away.
    first, *others = groups.unbind(2)
    return (sum(others, first) * fp32_reciprocal(group_size)).to(x.dtype)


def patch_im2col(x: torch.Tensor, patch_size: int = PATCH_SIZE) -> torch.Tensor:
    images, height, width, channels = x.shape
    down, right = height // patch_size, width // patch_size
    patches = x.reshape(images, down, patch_size, right, patch_size, channels).transpose(2, 3)
    return _copy(patches).view(images * down * right, patch_size**2 * channels)


def avg_pool3d_channels_ndhwc(
    x: torch.Tensor, out_channels: int, ft: int, fs: int, group_size: int
) -> torch.Tensor:
    pooled = avg_pool3d_channels(x.movedim(4, 1), out_channels, ft, fs, group_size)
    return _copy(pooled.movedim(1, 4))


def video_shape(shape: Sequence[int]) -> tuple[int, ...]:
    """`(B, T, H, W, C)`, from that or from a shape in which each of T, H and W is two axes."""
    if len(shape) == 5:
        return tuple(shape)
    batch, t, i, h, j, w, k, channels = shape
    return batch, t * i, h * j, w * k, channels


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
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    shape = video_shape(x.shape)
    total = upcast(x).reshape(shape)
    if bias is not None:
        total = total + upcast(bias)
    if residual is not None:
        total = total + upcast(residual).reshape(shape)
    y = total
    if norm_weight is not None:
        y = F.normalize(y, dim=4, eps=MIN_NORM) * (shape[4] ** 0.5 * upcast(norm_weight))
    if silu:
        y = F.silu(y)

    y = F.pad(y.to(x.dtype), (0, 0, 0, padding, 0, padding))
    cached = [] if cache is None else [cache]
    zeros = y.new_zeros(shape[0], history - sum(each.shape[1] for each in cached), *y.shape[2:])
    frames = torch.cat([zeros, *cached, y], 1)
    kept = total if keep_sum else total[:, :0]
    return frames, _copy(frames[:, shape[1] :]), _copy(kept.to(x.dtype))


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
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    history = weight.shape[2] - 1
    known = x if cache is None else torch.cat([cache, x], 1)
    missing = history + x.shape[1] - known.shape[1]
    padded = F.pad(upcast(known).movedim(4, 1), (0, 0, 0, 0, missing, 0))
    y = F.conv3d(padded, upcast(weight), padding=(0, 1, 1)).movedim(1, 4)
    frames, _, total = conv_input_ndhwc(y, bias, residual, norm_weight, silu, None, 0, 0, keep_sum)
    kept = known[:, -history:] if keep_cache and history else known[:, :0]
    return frames.to(x.dtype), _copy(kept), total.to(x.dtype)
