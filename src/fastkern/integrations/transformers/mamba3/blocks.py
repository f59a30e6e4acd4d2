"""One block of a Mamba-3 language model, with the parameter names of `mamba-ssm`'s."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from transformers.modeling_layers import GradientCheckpointingLayer

from fastkern.activation import mul_and_silu
from fastkern.integrations.transformers.mamba3.cache import Mamba3ModelCache
from fastkern.integrations.transformers.mamba3.configuration import Mamba3Config
from fastkern.mamba3 import Mamba3Mixer, ops
from fastkern.mamba3.layer import NORM_EPSILON
from fastkern.mamba3.ops.block import MAX_GATED_WIDTH
from fastkern.mamba3.submodules import plain_weight
from fastkern.runtime.checks import FLOATS
from fastkern.runtime.torch_compat import has_global_hooks, has_hooks, is_any_autocast_enabled

_MLP_MULTIPLE = 128


def make_norm(config: Mamba3Config) -> nn.Module:
    return (nn.RMSNorm if config.rms_norm else nn.LayerNorm)(config.d_model, NORM_EPSILON)


def _is_plain_inference() -> bool:
    """Whether inference kernels may stand in for modules. A compiler fuses those by itself."""
    return not (is_compiling() or torch.is_grad_enabled() or has_global_hooks())


def _is_plain_norm(norm: nn.Module) -> bool:
    return _is_plain_inference() and type(norm) is nn.RMSNorm and not has_hooks(norm)


def add_norm(norm: Any, x: Tensor, residual: Tensor | None, in_fp32: bool) -> tuple[Tensor, Tensor]:
    """Adds a layer's output `x` to the residual stream. Returns the sum's norm, and the sum."""
    if residual is None:
        total = x.float() if in_fp32 else x
    else:
        residual = residual.float() if in_fp32 else residual
        if in_fp32 and _is_plain_norm(norm):
            x, residual = x.contiguous(), residual.contiguous()
            normed, total = ops.ADD_NORM(x, residual, norm.weight, norm.eps)
            return normed, total
        total = residual + x
    return norm(total.to(norm.weight.dtype)), total


def _token_weight(linear: nn.Module, x: Tensor) -> Tensor | None:
    """The layer's weight, if `x` is one token and kernels may stand in for the layer."""
    is_token = _is_plain_inference() and x.shape[:2] == (1, 1) and not is_any_autocast_enabled()
    return plain_weight(linear) if is_token and x.dtype in FLOATS else None


def project(linear: nn.Module, x: Tensor) -> Tensor:
    weight = _token_weight(linear, x)
    result: Tensor = linear(x) if weight is None else ops.PROJECT_TOKEN(x, weight)
    return result


class Mamba3Mlp(nn.Module):
    def __init__(self, config: Mamba3Config) -> None:
        super().__init__()
        width = config.d_intermediate + -config.d_intermediate % _MLP_MULTIPLE
        self.fc1 = nn.Linear(config.d_model, 2 * width, bias=False)
        self.fc2 = nn.Linear(width, config.d_model, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return project(self.fc2, mul_and_silu(project(self.fc1, x)))


class Mamba3Block(GradientCheckpointingLayer):
    """As in `mamba-ssm`, it leaves the addition of its last output to the next norm."""

    def __init__(self, config: Mamba3Config, layer_idx: int) -> None:
        super().__init__()
        self.layer_idx, self.residual_in_fp32 = layer_idx, config.residual_in_fp32
        options: dict[str, Any] = {"a_activation": "heavy_tail"} | (config.ssm_cfg or {})
        options.pop("layer", None)
        self.norm = make_norm(config)
        self.mixer = Mamba3Mixer(config.d_model, **options)
        self.norm2 = make_norm(config) if config.d_intermediate else None
        self.mlp = Mamba3Mlp(config) if config.d_intermediate else None

    def forward(
        self,
        x: Tensor,
        residual: Tensor | None,
        *,
        cache: Mamba3ModelCache | None,
        cu_seqlens: Tensor | None,
        slots: Tensor | None,
        is_step: bool,
    ) -> tuple[Tensor, Tensor]:
        x, residual = add_norm(self.norm, x, residual, self.residual_in_fp32)
        state = None if cache is None else cache.states.get(self.layer_idx)
        if is_step:
            x, _ = self.mixer.step(x, state, slots=slots)
        else:
            x, state = self.mixer(x, state, cu_seqlens)
            if cache is not None:
                cache.store(self.layer_idx, state)
        if self.mlp is None:
            return x, residual
        return self._feed_forward(self.norm2, self.mlp, x, residual)

    def _feed_forward(
        self, norm: Any, mlp: Any, x: Tensor, residual: Tensor
    ) -> tuple[Tensor, Tensor]:
        is_plain = self.residual_in_fp32 and type(mlp) is Mamba3Mlp and _is_plain_norm(norm)
        weight = _token_weight(mlp.fc1, x) if is_plain and not has_hooks(mlp) else None
        if weight is not None and weight.is_contiguous() and weight.shape[1] <= MAX_GATED_WIDTH:
            x, residual = x.contiguous(), residual.contiguous()
            gated, residual = ops.GATED_PROJECTION(x, residual, norm.weight, weight, norm.eps)
            return project(mlp.fc2, gated), residual
        x, residual = add_norm(norm, x, residual, self.residual_in_fp32)
        return mlp(x), residual
