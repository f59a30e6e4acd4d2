"""Replaces a whole model's linear layers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import chain, combinations

from torch import Tensor, nn

from fastkern.codec import shapes
from fastkern.codec.encoder import Encoder, check_weight, progress_bar
from fastkern.codec.layer import QuantizedLinear
from fastkern.codec.search import DEFAULT_BEAM
from fastkern.runtime import memory


@dataclass(frozen=True)
class Report:
    quantized: list[str]
    left: dict[str, str]
    """Each linear layer that stays as it was, with the reason."""

    def __str__(self) -> str:
        lines = (f"Left {name}: {reason}" for name, reason in self.left.items())
        return "\n".join([f"Quantised {len(self.quantized)} linear layers", *lines])


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")


def replace_layers(model: nn.Module, layers: Mapping[str, nn.Module]) -> None:
    for name, layer in layers.items():
        parent, _, child = name.rpartition(".")
        setattr(model.get_submodule(parent), child, layer.train(model.get_submodule(name).training))


def _ties(model: nn.Module) -> dict[str, str]:
    """For each tensor that shares memory with another, that other's name."""
    by_storage: dict[int, list[tuple[str, Tensor]]] = defaultdict(list)
    for name, tensor in chain(
        model.named_parameters(remove_duplicate=False), model.named_buffers(remove_duplicate=False)
    ):
        if not (tensor.is_sparse or tensor.is_meta or nn.parameter.is_lazy(tensor)):
            by_storage[tensor.untyped_storage().data_ptr()].append((name, tensor))
    ties: dict[str, str] = {}
    for tensors in by_storage.values():
        for (name, tensor), (other_name, other) in combinations(tensors, 2):
            if memory.overlap(tensor, other):
                ties |= {name: other_name, other_name: name}
    return ties


def _reason_to_leave(
    name: str, layer: nn.Module, skip: list[str], ties: dict[str, str]
) -> str | None:
    if isinstance(layer, QuantizedLinear):
        return "already quantised"
    if any(f"{name}.".startswith(f"{prefix}.") for prefix in skip):
        return "named in skip"
    if other := ties.get(f"{name}.weight") or ties.get(f"{name}.bias"):
        return f"tied to {other}"
    if type(layer) is not nn.Linear:
        return f"{type(layer).__name__} is a subclass, which may work differently"
    if layer._forward_hooks or layer._forward_pre_hooks or "forward" in vars(layer):
        return "it has hooks, which its replacement would lose"
    return None if layer.weight.numel() else "it has no weights"


def quantize_model(
    model: nn.Module,
    bits: int,
    skip: Iterable[str] = (),
    *,
    codebooks: Tensor | None = None,
    beam: int = DEFAULT_BEAM,
    seed: int = 0,
    progress: bool = True,
) -> Report:
    """Replaces `model`'s linear layers in place. After an error or interruption it is unchanged.

    `skip` names modules to leave, with all that they hold. The other options are `encode`'s.
    """
    check_model(model)
    if isinstance(model, nn.Linear):
        raise TypeError("model must hold linear layers, got one; use QuantizedLinear.from_linear")
    encoder = Encoder(bits, codebooks, beam, seed)
    modules = dict(model.named_modules(remove_duplicate=False))
    skip = [skip] if isinstance(skip, str) else list(skip)
    if unknown := [name for name in skip if not name or name not in modules]:
        raise ValueError(f"skip must name modules of the model, got {unknown}")

    ties, chosen, left = _ties(model), {}, {}
    for name, layer in modules.items():
        if not isinstance(layer, nn.Linear | QuantizedLinear):
            continue
        if reason := _reason_to_leave(name, layer, skip, ties):
            left[name] = reason
        else:
            shapes.check_layer_dtype(f"{name}.weight", layer.weight)
            check_weight(f"{name}.weight", layer.weight)
            chosen[name] = layer.weight, layer.bias

    with progress_bar(sum(weight.numel() for weight, _ in chosen.values()), progress) as bar:
        layers = {
            name: QuantizedLinear(encoder.encode(weight, bar.update), bias, weight.dtype)
            for name, (weight, bias) in chosen.items()
        }
    replace_layers(model, layers)
    return Report(list(layers), left)
