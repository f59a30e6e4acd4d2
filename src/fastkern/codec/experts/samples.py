"""Valid experts of any size, with no need of transformers, and their entry in the registry."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from fastkern.codec import samples
from fastkern.codec.encoder import PackedWeight
from fastkern.codec.experts import planning, reference
from fastkern.codec.experts.modules import QuantizedExperts
from fastkern.runtime.registry import TensorFactory, register


class _DenseExperts(nn.Module):
    """Has the structure of transformers' experts, and no values but its biases."""

    def __init__(
        self, make: TensorFactory, count: int, hidden: int, inner: int, bias: bool
    ) -> None:
        super().__init__()
        self.has_gate, self.has_bias, self.is_transposed = True, bias, False
        shapes = {"gate_up_proj": (2 * inner, hidden), "down_proj": (hidden, inner)}
        for name, shape in shapes.items():
            weight = torch.empty(count, *shape, dtype=make.dtype, device="meta")
            self.register_buffer(name, weight)
            if bias:
                self.register_buffer(f"{name}_bias", make.normal(count, shape[0]))

    def _apply_gate(self, projected: Tensor) -> Tensor:
        gate, up = projected.chunk(2, -1)
        return nn.functional.silu(gate) * up


def _weights(make: TensorFactory, dense: Tensor, bits: int) -> list[PackedWeight]:
    count, rows, columns = dense.shape
    weights = [samples.packed_weight(make, rows, columns, bits) for _ in range(count)]
    shared = {"codebooks": weights[0].codebooks, "signs": weights[0].signs}
    return [weight._replace(**shared) for weight in weights]


def _sample(
    make: TensorFactory,
    *,
    tokens: int = 2,
    top_k: int = 2,
    experts: int = 3,
    hidden_size: int = 64,
    intermediate_size: int = 32,
    bits: int = 4,
    bias: bool = False,
) -> tuple[QuantizedExperts, Tensor, Tensor, Tensor]:
    dense = _DenseExperts(make, experts, hidden_size, intermediate_size, bias)
    up, down = (_weights(make, dense.get_buffer(n), bits) for n in ("gate_up_proj", "down_proj"))
    routing = make.integers(experts, tokens, top_k), make.normal(tokens, top_k)
    return QuantizedExperts(dense, up, down), make.normal(tokens, hidden_size), *routing


def _reference(layer: QuantizedExperts, x: Tensor, index: Tensor, weights: Tensor) -> Tensor:
    def in_float64(x: Tensor, bias: Tensor, pairs: Tensor, codebooks: Tensor, *rest: Any) -> Tensor:
        return reference.grouped_linear(x, bias, pairs, codebooks.double(), *rest)

    return layer._mix(in_float64, x, index, weights)


@register(
    _sample,
    _reference,
    name="QuantizedExperts",
    dtypes=[torch.float16, torch.bfloat16],
    max_sizes={"tokens": 20, "top_k": 3, "experts": 5, "hidden_size": 300, "bits": 4},
    other_sizes=({"tokens": 10}, {"tokens": planning.MAX_PAIRS_PER_EXPERT + 1, "experts": 2}),
)
def _forward(layer: QuantizedExperts, x: Tensor, index: Tensor, weights: Tensor) -> Tensor:
    return layer.forward(x, index, weights)
