"""Quantises a dense checkpoint while it loads, so that one dense layer is in memory at a time."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import ConversionOps
from transformers.quantizers.base import get_keys_to_not_convert

from fastkern.codec.bits import bits_by_name
from fastkern.codec.encoder import Encoder, check_weight
from fastkern.codec.offloading import allow_offloading
from fastkern.codec.pretrained import fp32_names
from fastkern.codec.targets import Target, find_targets, matching
from fastkern.integrations.transformers.quantization.config import FastkernConfig


def head_names(model: Any) -> list[str]:
    modules = dict(model.named_modules())
    names = (name.removesuffix(".bias") for name in get_keys_to_not_convert(model))
    return sorted(name for name in names if name and name in modules)


def _sensitive_names(model: Any, modules: Collection[str]) -> list[str]:
    """On the meta device, neither ties nor fp32 layers show yet."""
    tied = [name for pair in model.all_tied_weights_keys.items() for name in pair]
    entries = [*fp32_names(model), *(name.rpartition(".")[0] for name in tied)]
    return [name for entry in entries for name in matching(modules, entry)]


class Quantize(ConversionOps):  # type: ignore[misc, unused-ignore]
    """Collects each layer's parameters, and replaces the layer when the last has come.

    Attributes:
        bits: By the name of each layer that has not been replaced yet.
        device: Where weights are encoded; by default, where each was loaded to.
    """

    def __init__(self, model: Any, config: FastkernConfig) -> None:
        modules = dict(model.named_modules(remove_duplicate=False))
        skip = [*config.skip, *_sensitive_names(model, modules)]
        targets, _ = find_targets(model, skip if config.quantize_head else skip + head_names(model))
        self.bits = bits_by_name(config.bits, [target.name for target in targets], modules)
        self.device: torch.device | None = None
        self._config = config
        self._owners = {
            name: target
            for target in targets
            for name, _ in target.module.named_parameters(target.name)
        }

    def bits_of(self, parameter: str) -> int | None:
        target = self._owners.get(parameter)
        return self.bits[target.name] if target else None

    def convert(
        self, input_dict: dict[str, Any], model: Any, missing_keys: set[str], **_: Any
    ) -> dict[str, Tensor]:
        """Returns the tensors that transformers should place or offload."""
        placed = {}
        for name, values in input_dict.items():
            value = values[0] if isinstance(values, list) else values
            if (target := self._owners.get(name)) is None:
                placed[name] = value
                continue
            _receive(model, name, value)
            missing_keys.discard(name)
            if not any(parameter.is_meta for parameter in target.module.parameters()):
                placed |= self._replace(model, target)
        return placed

    def _replace(self, model: Any, target: Target) -> dict[str, Tensor]:
        encoder = Encoder(self.bits.pop(target.name), None, self._config.beam, self._config.seed)
        packed = []
        for weight in target.weights:
            check_weight(f"{target.name}.weight", weight)
            packed.append(encoder.encode(weight.to(self.device), lambda _: None).to(weight.device))
        layer = target.replacement(packed)
        allow_offloading(layer)
        model.set_submodule(target.name, layer)
        for name, _ in target.module.named_parameters(target.name):
            del self._owners[name]
        parameters = dict(layer.named_parameters(target.name))
        for name, parameter in parameters.items():
            _set(model, name, nn.Parameter(parameter.to("meta"), requires_grad=False))
        return dict(parameters)


def _receive(model: Any, name: str, value: Tensor) -> None:
    if value.shape != (wanted := model.get_parameter(name).shape):
        raise ValueError(f"{name} must have shape {tuple(wanted)}, got {tuple(value.shape)}")
    parameter = nn.Parameter(value)
    # If the checkpoint lacks the layer's other parameters, it stays dense and they are initialised.
    parameter._is_hf_initialized = True  # type: ignore[attr-defined]
    _set(model, name, parameter)


def _set(model: nn.Module, name: str, parameter: nn.Parameter) -> None:
    owner, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(owner), attribute, parameter)
