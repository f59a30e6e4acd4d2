"""Language models with random weights, and copies of them on other layers.

Encoding 8B weights takes minutes. So the packed weights are drawn at random, and the dense model
holds the weights that they stand for. fastkern's error is then that of its kernels alone.
"""

from __future__ import annotations

import copy
import importlib
import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.cases import codec_truth
from benchmarks.harness.case import Unsupported, find_op

LLAMA_3_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
}
TINY_LLAMA = LLAMA_3_8B | {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 256,
}
QWEN3_30B_A3B = {
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
}
TINY_QWEN3_MOE = {
    "hidden_size": 128,
    "moe_intermediate_size": 64,
    "num_experts": 8,
    "num_experts_per_tok": 2,
}
_HUMMING_GROUP, _HUMMING_MAX_ERROR = 128, {2: 0.7, 3: 0.35, 4: 0.2}


def llama(sizes: Mapping[str, int], dtype: torch.dtype, device: torch.device) -> Any:
    import transformers

    config = transformers.LlamaConfig(**sizes, initializer_range=sizes["hidden_size"] ** -0.5)
    with torch.random.fork_rng([device] if device.type == "cuda" else []), device:
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    return model.eval().requires_grad_(False)


def qwen3_experts(sizes: Mapping[str, int], dtype: torch.dtype, device: torch.device) -> Any:
    """Its weights are not initialised."""
    from transformers.models.qwen3_moe import modeling_qwen3_moe as qwen3

    with torch.device("meta"):
        experts = qwen3.Qwen3MoeExperts(qwen3.Qwen3MoeConfig(**sizes))
    return experts.to(dtype).to_empty(device=device).requires_grad_(False)


def with_implementation(experts: nn.Module, name: str) -> nn.Module:
    """The same experts on another of transformers' paths."""
    other = copy.copy(experts)
    other.config = copy.deepcopy(experts.config)
    other.config._experts_implementation = name
    return other


def draw_packed(weights: list[Tensor], bits: int) -> list[Any]:
    """Overwrites each dense matrix with a random packed one, as the encoder would leave it."""
    device, packed_weight = weights[0].device, find_op("codec", "PackedWeight")
    codebooks = find_op("codec", "default_codebooks")(bits).to(device)
    generator, signs_by_width, drawn = torch.Generator(device).manual_seed(0), {}, []
    for weight in weights:
        rows, columns = weight.shape
        _, indices, scales, row_scales, signs = codec_truth.random_packed(
            rows, columns, bits, generator
        )
        signs = signs_by_width.setdefault(columns, signs)
        packed = codebooks, indices, torch.ones_like(scales), row_scales * columns**-0.5, signs
        weight.copy_(codec_truth.weight(*packed))
        drawn.append(packed_weight(*packed))
    return drawn


def projections(model: Any) -> list[nn.Linear]:
    """All linear layers but the output head, which stays dense."""
    return [each for each in model.model.modules() if isinstance(each, nn.Linear)]


def with_layers(model: nn.Module, layers: list[nn.Module]) -> nn.Module:
    """A copy that has `layers` for its projections, and shares the other parameters."""
    replaced = {id(old): new for old, new in zip(projections(model), layers, strict=True)}
    return copy.deepcopy(model, replaced | {id(each): each for each in model.parameters()})


class _Widened(nn.Module):
    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.narrow = weight.data

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.linear(x, self.narrow.float())


def in_fp32(model: nn.Module) -> nn.Module:
    """A copy that casts each projection's weight only for its call, to need little memory."""
    replaced = {id(each): _Widened(each.weight) for each in projections(model)}
    return copy.deepcopy(model, replaced).float()


class HummingLinear(nn.Module):
    """Humming's layer, with groups of 128 and perhaps its rotation in blocks of 128."""

    def __init__(self, weight: Tensor, bits: int, rotates: bool) -> None:
        super().__init__()
        humming = importlib.import_module("humming.layer")
        if not weight.is_cuda:
            raise Unsupported
        self.block = _HUMMING_GROUP if rotates else 0
        config = {"dtype": f"uint{bits}", "group_size": _HUMMING_GROUP}
        self.layer = humming.HummingLayer(
            shape_n=weight.shape[0],
            shape_k=weight.shape[1],
            weight_config=config | {"hadamard_block_size": self.block},
            # Its narrowest tile is wider than a tiny model's layers.
            pad_n_to_multiple=256,
            torch_dtype=weight.dtype,
        ).to(weight.device)
        self.layer.load_from_unquantized(weight.detach().clone())
        self.layer.transform()
        self.key, self.rows = id(self), weight.shape[0]
        _humming_layers[self.key] = self
        # It rounds the weights anew. Through many layers that could hide a wrong result.
        x = weight[:8].detach()
        wanted = nn.functional.linear(x, weight).float()
        error = ((self(x) - wanted).norm() / wanted.norm()).item()
        if not error <= _HUMMING_MAX_ERROR[bits]:
            raise RuntimeError(f"a layer's relative error is {error:.3g}")

    def forward(self, x: Tensor) -> Tensor:
        return _humming(x.flatten(0, -2), self.key, self.rows).unflatten(0, x.shape[:-1])


_humming_layers: weakref.WeakValueDictionary[int, HummingLinear] = weakref.WeakValueDictionary()


@torch.library.custom_op("benchmarks::humming", mutates_args=())
def _humming(x: Tensor, key: int, rows: int) -> Tensor:
    """Traced, Humming's call makes a CPU tensor, on which "reduce-overhead" fails in torch 2.11."""
    own = _humming_layers[key]
    return own.layer(x, hadamard_block_size=own.block)


_humming.register_fake(lambda x, key, rows: x.new_empty(x.shape[0], rows))
