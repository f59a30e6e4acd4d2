"""Finds the layers of a model that can be quantised, and puts their replacements in place."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import chain, combinations
from typing import Any

import torch
from torch import Tensor, nn

from fastkern.codec import handover, pretrained
from fastkern.codec.encoder import PackedWeight
from fastkern.codec.experts import QuantizedExperts, stock
from fastkern.codec.modules import QuantizedLinear
from fastkern.runtime import memory
from fastkern.runtime.torch_compat import has_hooks


@dataclass(frozen=True)
class Target(ABC):
    """A dense layer that a quantised one can replace. Each kind of layer is a subclass.

    Attributes:
        name: Its full name in the model.
        module: The layer, which may be on the meta device.
    """

    name: str
    module: Any

    @property
    def size(self) -> int:
        """How many weights it has."""
        return sum(weight.numel() for weight in self.weights)

    @staticmethod
    @abstractmethod
    def matches(module: nn.Module) -> bool:
        """Whether the module is of this kind, even if it must stay dense."""

    @abstractmethod
    def obstacle(self) -> str | None:
        """Why a replacement would work differently from this module, if it would."""

    @property
    @abstractmethod
    def weights(self) -> list[Tensor]:
        """Views of the matrices to encode, each `(out_features, in_features)`."""

    @abstractmethod
    def replacement(self, packed: Sequence[PackedWeight]) -> nn.Module:
        """The module that takes its place, given the packed form of each of `weights`."""

    @abstractmethod
    def inputs(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
        """What each of `weights` multiplies in this call of the module: `(tokens, in_features)`."""


class LinearTarget(Target):
    @staticmethod
    def matches(module: nn.Module) -> bool:
        return isinstance(module, nn.Linear)

    def obstacle(self) -> str | None:
        if type(self.module) is nn.Linear:
            return None
        return f"{type(self.module).__name__} is a subclass, which may work differently"

    @property
    def weights(self) -> list[Tensor]:
        return [self.module.weight]

    def replacement(self, packed: Sequence[PackedWeight]) -> nn.Module:
        (weight,) = packed
        return QuantizedLinear(weight, self.module.bias, self.module.weight.dtype)

    def inputs(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
        (x,) = (*args, *kwargs.values())
        return [x.reshape(-1, x.shape[-1])]


class Conv1DTarget(LinearTarget):
    """GPT-2's linear layer, which stores its weight transposed."""

    @staticmethod
    def matches(module: nn.Module) -> bool:
        kind = type(module)
        return kind.__name__ == "Conv1D" and kind.__module__.startswith("transformers.")

    def obstacle(self) -> str | None:
        if self.name.endswith(".base_layer"):
            return "its adapter expects a transposed weight; attach adapters after quantising"
        return None

    @property
    def weights(self) -> list[Tensor]:
        return [self.module.weight.T]


class ExpertsTarget(Target):
    """transformers' experts: each one's up projection, and then each one's down projection.

    All must be encoded with the same codebooks and seed. An expert may get no tokens.
    """

    @staticmethod
    def matches(module: nn.Module) -> bool:
        return stock.is_experts(module)

    def obstacle(self) -> str | None:
        return stock.obstacle(self.module)

    @property
    def weights(self) -> list[Tensor]:
        return [weight for each in stock.projections(self.module) for weight in each.weight]

    def replacement(self, packed: Sequence[PackedWeight]) -> nn.Module:
        count = len(packed) // 2
        return QuantizedExperts(self.module, packed[:count], packed[count:])

    def inputs(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
        return stock.inputs(self.module, args, kwargs)


KINDS: tuple[type[Target], ...] = (LinearTarget, Conv1DTarget, ExpertsTarget)
QUANTIZED: tuple[type[nn.Module], ...] = (QuantizedLinear, QuantizedExperts)
"""The classes of their replacements."""
KEPT_IN_FP32 = "the model keeps it in fp32"


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")


def as_target(name: str, module: nn.Module) -> Target | None:
    """None if the module is quantised already, or of no known kind."""
    if isinstance(module, QUANTIZED):
        return None
    return next((kind(name, module) for kind in KINDS if kind.matches(module)), None)


def find_targets(model: nn.Module, skip: Iterable[str] = ()) -> tuple[list[Target], dict[str, str]]:
    """Chooses the layers to quantise. No two of them share a weight.

    Args:
        model: On any devices, meta among them.
        skip: Modules to leave, with all that they hold. Each is a full name or, if no module has
            that, the end of a name (`down_proj`, `mlp.down_proj`) or a pattern (`layers.0.*_proj`).

    Returns:
        The targets in the model's order, and a map from each other layer's name to why it stays.

    Raises:
        TypeError: `model` is no module.
        ValueError: An entry of `skip` matches no module.
    """
    check_model(model)
    modules = dict(model.named_modules(remove_duplicate=False))
    excluded = dict.fromkeys(_adapters(modules), "part of an adapter")
    excluded |= dict.fromkeys(_kept_in_fp32(model, modules), KEPT_IN_FP32)
    excluded |= dict.fromkeys(_skipped(modules, skip), "named in skip")
    ties, targets, left = _ties(model), [], {}
    for name, module in modules.items():
        if isinstance(module, QUANTIZED):
            left[name] = "already quantised"
        elif target := as_target(name, module):
            if reason := _reason_to_leave(target, excluded, ties):
                left[name] = reason
            else:
                targets.append(target)
    return targets, left


def replace_layers(model: nn.Module, layers: Mapping[str, nn.Module]) -> None:
    for name, layer in layers.items():
        parent, _, child = name.rpartition(".")
        setattr(model.get_submodule(parent), child, layer.train(model.get_submodule(name).training))
    link_siblings(model)
    pretrained.enable_save_pretrained(model)


def link_siblings(model: nn.Module) -> None:
    """Lets layers such as `q_proj` and `k_proj` share launches in eager code. They need values."""
    handover.link(model, QuantizedLinear)


def matching(names: Collection[str], entry: str) -> list[str]:
    """The name that `entry` is or, failing that, those that end in it, read as a pattern."""
    if not entry or not isinstance(entry, str):
        return []
    if entry in names:
        return [entry]
    return [name for name in names if name and fnmatchcase(f".{name}", f"*.{entry}")]


def _skipped(names: Collection[str], skip: Iterable[str]) -> list[str]:
    entries = [skip] if isinstance(skip, str) else list(skip)
    found = [matching(names, entry) for entry in entries]
    if unknown := [entry for entry, matches in zip(entries, found, strict=True) if not matches]:
        raise ValueError(f"skip must name modules of the model, got {unknown}")
    return list(chain.from_iterable(found))


def _kept_in_fp32(model: nn.Module, modules: Mapping[str, nn.Module]) -> list[str]:
    """Those of a 16-bit model, such as T5's `wo`. Quantised, they could not run on a GPU."""

    def is_fp32(module: nn.Module) -> bool:
        return all(parameter.dtype == torch.float32 for parameter in module.parameters())

    named = (name for entry in pretrained.fp32_names(model) for name in matching(modules, entry))
    return [] if is_fp32(model) else [name for name in named if is_fp32(modules[name])]


def _adapters(modules: Mapping[str, nn.Module]) -> list[str]:
    """The names of the modules in which PEFT keeps what it trains."""
    found = []
    for name, module in modules.items():
        children = list(getattr(type(module), "adapter_layer_names", ()))
        if type(module).__module__.startswith("peft."):
            children.append("prompt_encoder")
        found += [f"{name}.{child}".removeprefix(".") for child in children]
    return found


def _ties(model: nn.Module) -> dict[str, str]:
    """Maps the name of each tensor that shares memory to that of another that holds it."""
    by_storage: dict[int, list[tuple[str, Tensor]]] = defaultdict(list)
    for name, tensor in chain(
        model.named_parameters(remove_duplicate=False), model.named_buffers(remove_duplicate=False)
    ):
        if not (tensor.is_sparse or nn.parameter.is_lazy(tensor)):
            address = id(tensor) if tensor.is_meta else tensor.untyped_storage().data_ptr()
            by_storage[address].append((name, tensor))
    ties: dict[str, str] = {}
    for tensors in by_storage.values():
        for (name, tensor), (other_name, other) in combinations(tensors, 2):
            if tensor.is_meta or memory.overlap(tensor, other):
                ties |= {name: other_name, other_name: name}
    return ties


def _reason_to_leave(target: Target, excluded: dict[str, str], ties: dict[str, str]) -> str | None:
    holder = target.name
    while holder:
        if holder in excluded:
            return excluded[holder]
        holder = holder.rpartition(".")[0]
    for name, _ in target.module.named_parameters(target.name, recurse=False):
        if name in ties:
            return f"tied to {ties[name]}"
    if obstacle := target.obstacle():
        return obstacle
    if has_hooks(target.module):
        return "it has hooks, which its replacement would lose"
    return None if any(weight.numel() for weight in target.weights) else "it has no weights"
