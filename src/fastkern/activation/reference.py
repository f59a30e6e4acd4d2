"""The activations in plain PyTorch: computed in fp32, or in fp64 for fp64, and rounded once."""

import math

import torch
import torch.nn.functional as F

from fastkern.runtime.precision import upcast

FP8 = torch.float8_e4m3fn


def _halves(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    x, width = upcast(x), x.shape[-1] // 2
    return x[..., :width], x[..., width:]


def silu_and_mul(x: torch.Tensor) -> torch.Tensor:
    gate, up = _halves(x)
    return (F.silu(gate) * up).to(x.dtype)


def gelu_and_mul(x: torch.Tensor) -> torch.Tensor:
    gate, up = _halves(x)
    # 1 + erf, which F.gelu uses, cancels for negative gates.
    return (0.5 * gate * torch.erfc(gate * -math.sqrt(0.5)) * up).to(x.dtype)


def gelu_tanh_and_mul(x: torch.Tensor) -> torch.Tensor:
    gate, up = _halves(x)
    # (1 + tanh z) / 2 is sigmoid(2z), which does not cancel. The sigmoid is flat beyond the
    # clamp, and a cube that overflowed would make the gradient NaN.
    tame = gate.clamp(-100, 100)
    twice_z = math.sqrt(8 / math.pi) * (tame + 0.044715 * tame * tame * tame)
    return (gate * torch.sigmoid(twice_z) * up).to(x.dtype)


def gelu_quick(x: torch.Tensor) -> torch.Tensor:
    wide = upcast(x)
    return (wide * torch.sigmoid(1.702 * wide)).to(x.dtype)


def silu_and_mul_quant(x: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    # Before PyTorch 2.12 the cast turns overflow into NaN.
    limit = torch.finfo(FP8).max
    return (silu_and_mul(upcast(x)) / scale.reshape(())).clamp(-limit, limit).to(FP8)
