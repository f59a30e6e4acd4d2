"""The public activations."""

from __future__ import annotations

from functools import partial

import torch
from torch.compiler import is_dynamo_compiling

from fastkern.activation import planning, reference, shapes
from fastkern.runtime.op import Op


def _define(name: str, formula: str, gated: bool, **others: str) -> Op:
    parameters, plan = {"x": "Tensor", **others}, partial(planning.plan, formula, gated)
    return Op(name, parameters, getattr(shapes, name), getattr(reference, name), plan)


_SILU = _define("silu_and_mul", "silu", gated=True)
_GELU = _define("gelu_and_mul", "gelu", gated=True)
_GELU_TANH = _define("gelu_tanh_and_mul", "gelu_tanh", gated=True)
_GELU_QUICK = _define("gelu_quick", "gelu_quick", gated=False)
_SILU_QUANT = _define("silu_and_mul_quant", "silu", gated=True, scale="Tensor")


def silu_and_mul(x: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
    """SwiGLU: `g * sigmoid(g) * u`, where `g` and `u` are the halves of `x`'s last axis.

    Args:
        x: `[..., 2d]` in fp16, bf16 or fp32, with any strides.
        out: `[..., d]` with `x`'s dtype and device, not overlapping it. Allocated if absent.
    """
    return (_SILU.traced if is_dynamo_compiling() else _SILU.eager)(out, x)


def gelu_and_mul(x: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
    """GeGLU: `g / 2 * (1 + erf(g / sqrt(2))) * u`. Arguments are those of `silu_and_mul`."""
    return (_GELU.traced if is_dynamo_compiling() else _GELU.eager)(out, x)


def gelu_tanh_and_mul(x: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
    """GeGLU by tanh: `g / 2 * (1 + tanh(sqrt(2 / pi) * (g + 0.044715 * g**3))) * u`.

    Arguments are those of `silu_and_mul`.
    """
    return (_GELU_TANH.traced if is_dynamo_compiling() else _GELU_TANH.eager)(out, x)


def gelu_quick(x: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
    """`x * sigmoid(1.702 * x)`, with no gate.

    Args:
        x: Any shape in fp16, bf16 or fp32, with any strides.
        out: `x`'s shape, dtype and device, not overlapping it. Allocated if absent.
    """
    return (_GELU_QUICK.traced if is_dynamo_compiling() else _GELU_QUICK.eager)(out, x)


def silu_and_mul_quant(
    x: torch.Tensor, scale: torch.Tensor, out: torch.Tensor | None = None
) -> torch.Tensor:
    """`silu_and_mul(x) / scale`, rounded once to `float8_e4m3fn` and saturated at 448.

    Args:
        x: `[..., 2d]` in fp16, bf16 or fp32, with any strides.
        scale: One fp32 element on `x`'s device. Its value is not checked, which would mean
            waiting for the GPU: zero saturates and NaN gives NaN, as IEEE division does.
        out: `[..., d]` in `float8_e4m3fn`, overlapping neither input. Allocated if absent.
    """
    return (_SILU_QUANT.traced if is_dynamo_compiling() else _SILU_QUANT.eager)(out, x, scale)
