"""Compiles ahead of time, so that no call stalls while serving."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable
from numbers import Number
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from fastkern.runtime import checks, registry

MAX_CALLS = 2**17
_MODULE_SIZES = ("batch", "length")


class _Blanks(registry.TensorFactory):
    """No kernel's choice depends on values, and zeros are made on the device at once."""

    def normal(self, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=self.dtype, device=self.device)


def _choices(name: str, given: Any, is_count: bool) -> list[Any]:
    if not isinstance(given, Number | Iterable) or isinstance(given, str):
        raise TypeError(f"{name} must be a number or an iterable of them, got {given!r}")
    values = (
        list(itertools.islice(given, MAX_CALLS + 1)) if isinstance(given, Iterable) else [given]
    )
    if not 1 <= len(values) <= MAX_CALLS:
        found = "more" if values else "none"
        raise ValueError(f"{name} must have 1 to {MAX_CALLS} values, got {found}")
    return sorted({checks.as_count(name, value, min=1) for value in values}) if is_count else values


def _check_names(sizes: Iterable[str], known: Iterable[str], target: str) -> None:
    if unknown := sorted(set(sizes) - set(known)):
        raise TypeError(f"the sizes of {target} are {', '.join(known)}, got {', '.join(unknown)}")


def _warm_module(model: nn.Module, sizes: dict[str, Any], progress: bool) -> None:
    _check_names(sizes, _MODULE_SIZES, "a model")
    choices = {name: _choices(name, sizes.get(name, 1), True) for name in _MODULE_SIZES}
    layers: list[Any] = [
        layer
        for layer in model.modules()
        if getattr(getattr(layer, "warmup", None), "__module__", "").startswith("fastkern.")
    ]
    if not layers:
        raise ValueError(f"target must hold a fastkern layer, got {type(model).__name__} with none")
    for layer in tqdm(layers, "warming up", unit="layer", disable=None if progress else True):
        layer.warmup(**choices)


def _warm_calls(call: Callable[..., Any], choices: dict[str, list[Any]], progress: bool) -> None:
    if (count := math.prod(map(len, choices.values()))) > MAX_CALLS:
        raise ValueError(f"the sizes must have at most {MAX_CALLS} combinations, got {count}")
    combinations = itertools.product(*choices.values())
    for values in tqdm(combinations, "warming up", count, disable=None if progress else True):
        call(**dict(zip(choices, values, strict=True)))


def warmup(
    target: Callable[..., Any],
    /,
    *,
    dtype: torch.dtype = torch.bfloat16,
    device: torch.device | str | None = None,
    progress: bool = False,
    **sizes: Any,
) -> None:
    """Compiles and loads every kernel that `target` needs within the given sizes.

    Afterwards no such call compiles. Other strides, alignments or dtypes may still do so; to cover
    them, pass a function of your own that makes the real call.

    Args:
        target: One of three things. A model: each `QuantizedLinear` and `Mamba3Mixer` in it is
            prepared for the sizes `batch` and `length`, in its own dtype and on its own device.
            A fastkern function: it is called on contiguous tensors, with the sizes that the API
            reference lists for it. Any other function: it is called with the sizes as keywords.
        dtype: That of a fastkern function's inputs.
        device: That of a fastkern function's inputs: by default the current GPU, or else the CPU.
        progress: Whether to show a progress bar on a terminal.
        **sizes: Each is a number or an iterable, such as `range(1, 65)`. All combinations count.

    Raises:
        TypeError: For a target that cannot be called, or a size that it does not have.
        ValueError: For a size below 1, more than 131,072 combinations, or a model with no
            fastkern layer.
    """
    if not callable(target):
        raise TypeError(f"target must be a model or a function, got {type(target).__name__}")
    entry = next((each for each in registry.entries() if each.function is target), None)
    if isinstance(target, nn.Module):
        _warm_module(target, sizes, progress)
    elif entry is None:
        _warm_calls(target, {n: _choices(n, given, False) for n, given in sizes.items()}, progress)
    else:
        _check_names(sizes, entry.sizes, entry.name)
        make = _Blanks(dtype, device or ("cuda" if torch.cuda.is_available() else "cpu"))
        choices = {n: _choices(n, given, type(entry.sizes[n]) is int) for n, given in sizes.items()}
        _warm_calls(lambda **own: target(*entry.arguments(make, **own)), choices, progress)
