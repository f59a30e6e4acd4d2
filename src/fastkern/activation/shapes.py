"""Each activation's check: it refuses bad input and describes the output."""

from __future__ import annotations

import torch

from fastkern.activation.reference import FP8
from fastkern.runtime import checks
from fastkern.runtime.checks import Output


def gelu_quick(x: torch.Tensor) -> Output:
    checks.check_dtype("x", x, checks.FLOATS)
    return Output(tuple(x.shape), x.dtype, x.device)


def _gated(x: torch.Tensor) -> Output:
    checks.check_dtype("x", x, checks.FLOATS)
    if x.ndim == 0 or x.shape[-1] % 2 != 0:
        raise ValueError(f"x must have an even last dimension, got shape {tuple(x.shape)}")
    return Output((*x.shape[:-1], x.shape[-1] // 2), x.dtype, x.device)


silu_and_mul = gelu_and_mul = gelu_tanh_and_mul = _gated


def silu_and_mul_quant(x: torch.Tensor, scale: torch.Tensor) -> Output:
    product = _gated(x)
    checks.check_dtype("scale", scale, [torch.float32])
    checks.check_device("scale", scale, x.device)
    if scale.numel() != 1:
        raise ValueError(f"scale must have one element, got shape {tuple(scale.shape)}")
    return product._replace(dtype=FP8)
