"""The activations in plain PyTorch: computed in fp32, or in fp64 for fp64, and rounded once.

Each `<op>_backward` takes the output's gradient and the op's inputs, and returns that of `x`.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from fastkern.runtime.precision import upcast

FP8 = torch.float8_e4m3fn
_SQRT_8_OVER_PI = math.sqrt(8 / math.pi)


def _halves(x: Tensor) -> tuple[Tensor, Tensor]:
    x, width = upcast(x), x.shape[-1] // 2
    return x[..., :width], x[..., width:]


def _sigmoid_gating(gate: Tensor, logit: Tensor, slope: Tensor | float) -> tuple[Tensor, Tensor]:
    """gate * sigmoid(logit) and its derivative, given `slope`, the logit's derivative."""
    sigmoid = torch.sigmoid(logit)
    # sigmoid(-logit) is 1 - sigmoid(logit), which would cancel.
    return gate * sigmoid, sigmoid + gate * (slope * sigmoid * torch.sigmoid(-logit))


def _product_backward(grad: Tensor, up: Tensor, activation: Tensor, derivative: Tensor) -> Tensor:
    return torch.cat([upcast(grad) * up * derivative, upcast(grad) * activation], dim=-1)


def silu_and_mul(x: Tensor) -> Tensor:
    gate, up = _halves(x)
    return (F.silu(gate) * up).to(x.dtype)


def silu_and_mul_backward(grad: Tensor, x: Tensor) -> Tensor:
    gate, up = _halves(x)
    return _product_backward(grad, up, *_sigmoid_gating(gate, gate, 1.0)).to(x.dtype)


def gelu_and_mul(x: Tensor) -> Tensor:
    gate, up = _halves(x)
    # 1 + erf, which F.gelu uses, cancels for negative gates.
    return (0.5 * gate * torch.erfc(gate * -math.sqrt(0.5)) * up).to(x.dtype)


def gelu_and_mul_backward(grad: Tensor, x: Tensor) -> Tensor:
    gate, up = _halves(x)
    cdf = 0.5 * torch.erfc(gate * -math.sqrt(0.5))
    pdf = torch.exp(-0.5 * gate * gate) / math.sqrt(2 * math.pi)
    return _product_backward(grad, up, gate * cdf, cdf + gate * pdf).to(x.dtype)


def _tanh_logit(gate: Tensor) -> Tensor:
    """2z, as (1 + tanh z) / 2 is sigmoid(2z), which does not cancel."""
    # The sigmoid is flat beyond the clamp, and a cube that overflowed would make the gradient NaN.
    gate = gate.clamp(-100, 100)
    return _SQRT_8_OVER_PI * (gate + 0.044715 * gate * gate * gate)


def gelu_tanh_and_mul(x: Tensor) -> Tensor:
    gate, up = _halves(x)
    return (gate * torch.sigmoid(_tanh_logit(gate)) * up).to(x.dtype)


def gelu_tanh_and_mul_backward(grad: Tensor, x: Tensor) -> Tensor:
    gate, up = _halves(x)
    slope = _SQRT_8_OVER_PI * (1 + 3 * 0.044715 * gate.clamp(-100, 100).square())
    return _product_backward(grad, up, *_sigmoid_gating(gate, _tanh_logit(gate), slope)).to(x.dtype)


def gelu_quick(x: Tensor) -> Tensor:
    wide = upcast(x)
    return (wide * torch.sigmoid(1.702 * wide)).to(x.dtype)


def gelu_quick_backward(grad: Tensor, x: Tensor) -> Tensor:
    wide = upcast(x)
    _, derivative = _sigmoid_gating(wide, 1.702 * wide, 1.702)
    return (upcast(grad) * derivative).to(x.dtype)


def silu_and_mul_quant(x: Tensor, scale: Tensor) -> Tensor:
    # Before PyTorch 2.12 the cast turns overflow into NaN.
    limit = torch.finfo(FP8).max
    return (silu_and_mul(upcast(x)) / scale.reshape(())).clamp(-limit, limit).to(FP8)


def mul_and_silu(x: Tensor) -> Tensor:
    up, gate = _halves(x)
    return (F.silu(gate) * up).to(x.dtype)


def mul_and_silu_backward(grad: Tensor, x: Tensor) -> Tensor:
    (up, gate), grad = _halves(x), upcast(grad)
    activation, derivative = _sigmoid_gating(gate, gate, 1.0)
    return torch.cat([grad * activation, grad * up * derivative], dim=-1).to(x.dtype)


def fatrelu_and_mul(x: Tensor, threshold: float) -> Tensor:
    gate, up = _halves(x)
    return (torch.where(gate <= threshold, 0, gate) * up).to(x.dtype)


def fatrelu_and_mul_backward(grad: Tensor, x: Tensor, threshold: float) -> Tensor:
    (gate, up), grad = _halves(x), upcast(grad)
    is_off = gate <= threshold
    gradients = torch.where(is_off, 0, grad * up), grad * torch.where(is_off, 0, gate)
    return torch.cat(gradients, dim=-1).to(x.dtype)


def _clamped_pairs(x: Tensor, limit: float) -> tuple[Tensor, Tensor]:
    wide = upcast(x)
    return wide[..., ::2].clamp(max=limit), wide[..., 1::2].clamp(-limit, limit)


def swigluoai_and_mul(x: Tensor, alpha: float = 1.702, limit: float = 7.0) -> Tensor:
    gate, up = _clamped_pairs(x, limit)
    return (gate * torch.sigmoid(alpha * gate) * (up + 1)).to(x.dtype)


def swigluoai_and_mul_backward(grad: Tensor, x: Tensor, alpha: float, limit: float) -> Tensor:
    (gate, up), wide, grad = _clamped_pairs(x, limit), upcast(x), upcast(grad)
    activation, derivative = _sigmoid_gating(gate, alpha * gate, alpha)
    grad_gate = torch.where(wide[..., ::2] > limit, 0, grad * (up + 1) * derivative)
    grad_up = torch.where(wide[..., 1::2].abs() > limit, 0, grad * activation)
    return torch.stack([grad_gate, grad_up], dim=-1).flatten(-2).to(x.dtype)
