"""What all cases of one Mamba-3 layer share."""

from __future__ import annotations

import copy
import functools
import importlib
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.cases import mamba3_truth
from benchmarks.harness import peers
from benchmarks.harness.case import (
    Case,
    Inputs,
    Unsupported,
    find_op,
)
from benchmarks.harness.errors import Errors, Truth

KINDS = {"SISO": {"chunk_size": 64}, "MIMO": {"is_mimo": True, "mimo_rank": 4, "chunk_size": 16}}
LAYER = {"d_model": 1024, "d_state": 128, "headdim": 64}
MAX_ERROR = {torch.bfloat16: 6e-3, torch.float32: 1e-5}
"""Relative L2. In bf16, rounding the projections' results alone costs more than half of this."""
_WIDTHS = {"narrow": 64, "small": 256, "wide": 2048}


class LayerCase(Case):
    """Its variant is SISO or MIMO, and then perhaps a word of `_WIDTHS`."""

    family = "mamba3"
    default_dtype = torch.bfloat16
    has_latency = True

    @property
    def width(self) -> int:
        return next((n for word, n in _WIDTHS.items() if word in self.variant), LAYER["d_model"])

    def layer(self, device: torch.device, name: str = "Mamba3Mixer") -> nn.Module:
        kind = find_op(self.family, "NeuronMamba3Mixer" if device.type == "neuron" else name)
        options = LAYER | KINDS[self.variant[:4]] | {"d_model": self.width, "dtype": self.dtype}
        return copy.deepcopy(_randomized(kind, device, a_activation="heavy_tail", **options))

    def upstream_layer(self, u: Tensor, mixer: nn.Module) -> nn.Module:
        """`mamba-ssm`'s, with the mixer's weights, and ready to tune itself for `u`."""
        kind = importlib.import_module("mamba_ssm.modules.mamba3").Mamba3
        # Its MIMO needs TileLang, and it computes in bf16 whatever the dtype.
        if "SISO" not in self.variant or not u.is_cuda or self.dtype != torch.bfloat16:
            raise Unsupported
        options = LAYER | {"d_model": self.width}
        layer = kind(**options, device=u.device, dtype=self.dtype).requires_grad_(False)
        layer.load_state_dict(mixer.state_dict())
        peers.autotune_for("mamba_ssm", u.shape)
        return layer

    def tokens(self, device: torch.device, length: int) -> Tensor:
        return self.normal(_with_float64(device), self.size[0], length, self.width).to(device)

    def comparable(self, result: Any) -> Tensor:
        y = result[0] if isinstance(result, tuple) else result
        return y.to(_with_float64(y.device))

    def exact(self, mixer: nn.Module, u: Tensor) -> Truth:
        device = _with_float64(u.device)
        weights = {name: weight.to(device) for name, weight in mixer.state_dict().items()}
        values = mamba3_truth.recurrence(weights, u.to(device))[0][:, -self.size[1] :]
        # Every output sums many terms, so a small one has the error of a typical one.
        typical = values.square().mean().sqrt().item()
        return Truth(values, self.dtype, typical * torch.finfo(self.dtype).eps)

    def metrics(self, result: Any, errors: Errors) -> dict[str, float]:
        return {"relative L2": errors.relative_l2}

    @property
    def tolerance(self) -> str:
        return f"relative L2 of {MAX_ERROR[self.dtype]:g}"

    def tolerance_used(self, errors: Errors, inputs: Inputs, truth: Truth) -> float:
        return errors.relative_l2 / MAX_ERROR[self.dtype]

    def cold_copies(self, inputs: Inputs, device: torch.device) -> list[Inputs]:
        return [self.inputs(device) for _ in range(12)]

    @property
    def weight_bytes(self) -> int:
        inner, rank = 2 * self.width, KINDS[self.variant[:4]].get("mimo_rank", 1)
        d_state, heads = LAYER["d_state"], inner // LAYER["headdim"]
        projected = 2 * inner + 2 * rank * d_state + 3 * heads + d_state // 4
        return self.width * (inner + projected) * self.dtype.itemsize


@functools.cache
def _randomized(kind: type[nn.Module], device: torch.device, **options: Any) -> nn.Module:
    return mamba3_truth.randomize(kind(**options)).requires_grad_(False).to(device)


def _with_float64(device: torch.device) -> torch.device:
    return torch.device("cpu") if device.type == "neuron" else device
