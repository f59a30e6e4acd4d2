"""The layout ops as a PyTorch user would write them, and FlashRT."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F

from benchmarks.harness import peers
from benchmarks.harness.case import COMPILED, Calls, Inputs, Unsupported

IN_PLACE = "add_bias_ncdhw"
FLASHRT = "flashrt/flashrt-spatiotemporal-layout"


def _quantize(x: torch.Tensor, scale: float) -> torch.Tensor:
    """Float64 stays unrounded, to serve as the truth."""
    if x.dtype == torch.float64:
        return (x / scale).clamp(-448, 448)
    return (x.float() * (1 / scale)).clamp(-448, 448).to(torch.float8_e4m3fn).contiguous()


def _upsample(x: torch.Tensor, scale: float) -> torch.Tensor:
    return _quantize(F.interpolate(x, scale_factor=2).permute(0, 2, 3, 1), scale)


def _update_cache(cur: torch.Tensor, prev: torch.Tensor) -> torch.Tensor:
    if cur.shape[2] > 1:
        return cur[:, :, -2:].clone(memory_format=torch.contiguous_format)
    return torch.cat([prev[:, :, 1:], cur], 2)


def _unfold(
    x: torch.Tensor, channels: int, ft: int, fs: int, repeats: int, first_chunk: bool
) -> torch.Tensor:
    b, _, t, h, w = x.shape
    repeated = x.repeat_interleave(repeats, 1) if repeats > 1 else x
    blocks = repeated.view(b, channels, ft, fs, fs, t, h, w).permute(0, 1, 5, 2, 6, 3, 7, 4)
    video = blocks.reshape(b, channels, t * ft, h * fs, w * fs)
    return video[:, :, ft - 1 :].contiguous() if first_chunk else video


def pool_groups(x: torch.Tensor, channels: int, ft: int, fs: int, group: int) -> torch.Tensor:
    """The values that `avg_pool3d_channels` averages, along axis 2."""
    padded = F.pad(x, (0, 0, 0, 0, ft - x.shape[2] % ft, 0)) if x.shape[2] % ft else x
    b, c, t, h, w = padded.shape
    blocks = padded.view(b, c, t // ft, ft, h // fs, fs, w // fs, fs).permute(
        0, 1, 3, 5, 7, 2, 4, 6
    )
    return blocks.reshape(b, channels, group, t // ft, h // fs, w // fs)


def _pool_channels_last(x: torch.Tensor, *counts: int) -> torch.Tensor:
    return pool_groups(x.movedim(4, 1), *counts).mean(2).movedim(1, 4).contiguous()


def _patches(x: torch.Tensor, size: int = 14) -> torch.Tensor:
    windows = x.unfold(1, size, size).unfold(2, size, size)
    return windows.movedim(3, 5).reshape(-1, size * size * x.shape[3])


EAGER: dict[str, Callable[..., torch.Tensor]] = {
    "ndhwc_to_ncdhw": lambda x: x.movedim(4, 1).contiguous(),
    "ndhwc_to_ncdhw_bias": lambda x, bias: (x + bias).movedim(4, 1).contiguous(),
    "ndhwc_to_ncdhw_add": lambda x, residual: (residual + x.movedim(4, 1)).contiguous(),
    "ncdhw_quantize_fp8_static_ndhwc": lambda x, scale: _quantize(x.movedim(1, 4), scale),
    "pack_causal_cache3_nhwc": lambda previous, current: (
        torch.cat([previous, current], 2).permute(0, 3, 4, 2, 1).flatten(3)
    ),
    "channel_to_space3d": _unfold,
    "ncdhw_to_blc": lambda x: x.flatten(2).transpose(1, 2).contiguous(),
    "time_unshuffle2": lambda x: torch.stack(x.chunk(2, 1), 3).flatten(2, 3),
    IN_PLACE: lambda x, bias: x.add_(bias.view(-1, 1, 1, 1)),
    "update_cache2_ncdhw": _update_cache,
    "avg_pool3d_channels": lambda *inputs: pool_groups(*inputs).mean(2),
    "upsample2x_quantize_fp8_static_nhwc": _upsample,
    "patch_im2col": _patches,
    "avg_pool3d_channels_ndhwc": _pool_channels_last,
}


def private(op: str, inputs: Inputs) -> Inputs:
    """The op that works in place gets a tensor of its own."""
    return (inputs[0].clone(), *inputs[1:]) if op == IN_PLACE else inputs


def bind(function: Any, op: str, inputs: Inputs, takes_out: bool) -> Calls:
    own = private(op, inputs)
    if not takes_out or op == IN_PLACE:
        return Calls(lambda: function(*own))
    return peers.with_out(function, *own)


def _compile(op: str, inputs: Inputs) -> Calls:
    return bind(peers.compiled(EAGER[op], inputs), op, inputs, takes_out=False)


@functools.cache
def _flashrt_ops() -> ModuleType | str:
    """FlashRT's module from the Hugging Face Hub, or why there is none. The Hub is asked once."""
    try:
        get_kernel = importlib.import_module("kernels").get_kernel
        return get_kernel(FLASHRT, version=1, trust_remote_code=True)
    except Exception as error:
        # No package, no network, or no build for this torch: each has an error of its own.
        return f"{type(error).__name__}: {error}"


def _flashrt_takes(op: str, x: torch.Tensor) -> bool:
    refuses_channels = "quantize" in op and (x.shape[1] % 4 != 0 or x.shape[1] > 3164)
    refuses_images = op == "patch_im2col" and x.shape[1:] != (224, 224, 3)
    return x.is_cuda and x.dtype == torch.bfloat16 and not refuses_channels and not refuses_images


def _flashrt(op: str, inputs: Inputs) -> Calls:
    if not _flashrt_takes(op, inputs[0]):
        raise Unsupported
    if isinstance(module := _flashrt_ops(), str):
        raise ImportError(f"kernels could not load {FLASHRT}; {module}")
    if not hasattr(module, f"{op}_bf16"):
        raise Unsupported
    return bind(getattr(module, f"{op}_bf16"), op, inputs, takes_out=True)


PEERS: dict[str, Callable[[str, Inputs], Calls]] = {COMPILED: _compile, "FlashRT": _flashrt}
