"""Each activation's check: it refuses bad input and describes the output."""

from __future__ import annotations

import math

import torch

from fastkern.activation.reference import FP8
from fastkern.runtime import checks
from fastkern.runtime.checks import Output

_FP32_MAX = torch.finfo(torch.float32).max


def _check_fp32(name: str, value: float | None) -> None:
    """Kernels take scalars in fp32. A value that changes is None while a compiler traces."""
    if value is not None and not (abs(value) <= _FP32_MAX or math.isinf(value)):
        raise ValueError(f"{name} must be a number in the range of fp32, got {value}")


def _gradient(grad: torch.Tensor, x: torch.Tensor, output: Output) -> Output:
    checks.check_matches("grad", grad, output)
    return ungated(x)


def ungated(x: torch.Tensor) -> Output:
    checks.check_dtype("x", x, checks.FLOATS)
    return Output(tuple(x.shape), x.dtype, x.device)


def ungated_backward(grad: torch.Tensor, x: torch.Tensor) -> Output:
    return _gradient(grad, x, ungated(x))


def gated(x: torch.Tensor) -> Output:
    checks.check_dtype("x", x, checks.FLOATS)
    if x.ndim == 0 or x.shape[-1] % 2 != 0:
        raise ValueError(f"x must have an even last dimension, got shape {tuple(x.shape)}")
    return Output((*x.shape[:-1], x.shape[-1] // 2), x.dtype, x.device)


def gated_backward(grad: torch.Tensor, x: torch.Tensor) -> Output:
    return _gradient(grad, x, gated(x))


def silu_and_mul_quant(x: torch.Tensor, scale: torch.Tensor) -> Output:
    product = gated(x)
    checks.check_dtype("scale", scale, [torch.float32])
    checks.check_device("scale", scale, x.device)
    if scale.numel() != 1:
        raise ValueError(f"scale must have one element, got shape {tuple(scale.shape)}")
    return product._replace(dtype=FP8)


def fatrelu_and_mul(x: torch.Tensor, threshold: float | None) -> Output:
    _check_fp32("threshold", threshold)
    return gated(x)


def fatrelu_and_mul_backward(
    grad: torch.Tensor, x: torch.Tensor, threshold: float | None
) -> Output:
    return _gradient(grad, x, fatrelu_and_mul(x, threshold))


def swigluoai_and_mul(x: torch.Tensor, alpha: float | None, limit: float | None) -> Output:
    _check_fp32("alpha", alpha)
    _check_fp32("limit", limit)
    if alpha is not None and math.isinf(alpha):
        raise ValueError(f"alpha must be finite, got {alpha}")
    if limit is not None and limit < 0:
        raise ValueError(f"limit must be at least 0, got {limit}")
    return gated(x)


def swigluoai_and_mul_backward(
    grad: torch.Tensor, x: torch.Tensor, alpha: float | None, limit: float | None
) -> Output:
    return _gradient(grad, x, swigluoai_and_mul(x, alpha, limit))
