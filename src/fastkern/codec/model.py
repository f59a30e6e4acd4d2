"""Replaces a whole model's linear layers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import chain, combinations

from torch import Tensor, nn

from fastkern.codec.encoder import Encoder, check_weight, progress_bar
from fastkern.codec.modules import QuantizedLinear
from fastkern.codec.search import DEFAULT_BEAM
from fastkern.runtime import memory
from fastkern.runtime.torch_compat import has_hooks


@dataclass(frozen=True)
class Report:
    """What `quantize_model` did. `print` gives a summary.

    Attributes:
        quantized: The names of the layers that were replaced.
        left: Maps the name of each linear layer that stays as it was to the reason.
    """

    quantized: list[str]
    left: dict[str, str]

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
    """Maps the name of each tensor that shares memory to that of another that holds it."""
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
    if has_hooks(layer):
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
    """Replaces a model's `nn.Linear` layers with `QuantizedLinear`s, in place.

    It leaves layers that are tied, hooked, empty or of a subclass. After an error or interruption
    the model is unchanged.

    Args:
        model: Holds linear layers in fp16, bf16 or fp32, on any devices.
        bits: Per weight: 2, 3 or 4.
        skip: Names of modules to leave, with all that they hold.
        codebooks: fp16 `(bits, 256, 8)`; by default the shipped ones.
        beam: Paths kept per vector, from 1 to 256. Wider is slower and more accurate.
        seed: Chooses the rotation's signs. The global random state is not touched.
        progress: Shows a bar on stderr once a second has passed.

    Returns:
        Which layers were replaced, and why the others were not.

    Raises:
        TypeError: `model` is no module or is itself a linear layer, or a weight has another dtype.
        ValueError: `skip` names no module, a weight is not finite, or an option is out of range.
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
            check_weight(f"{name}.weight", layer.weight)
            chosen[name] = layer.weight, layer.bias

    with progress_bar(sum(weight.numel() for weight, _ in chosen.values()), progress) as bar:
        layers = {
            name: QuantizedLinear(encoder.encode(weight, bar.update), bias, weight.dtype)
            for name, (weight, bias) in chosen.items()
        }
    replace_layers(model, layers)
    return Report(list(layers), left)
