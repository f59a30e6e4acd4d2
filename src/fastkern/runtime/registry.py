"""Every public op with a way to make its inputs.

`python -m fastkern`, the property tests, `warmup` and the API reference all read this one list.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from fastkern.runtime import checks

_Function = TypeVar("_Function", bound=Callable[..., Any])


class TensorFactory:
    """Makes a sample's tensors, from a seed of its own."""

    def __init__(self, dtype: torch.dtype, device: torch.device | str, seed: int = 0) -> None:
        self.dtype, self.device = dtype, torch.device(device)
        self.generator = torch.Generator().manual_seed(seed)

    def place(self, tensor: Tensor) -> Tensor:
        """Moves a CPU tensor to the device. A subclass may give it any strides."""
        return tensor.to(self.device)

    def normal(self, *shape: int) -> Tensor:
        return self.place(torch.randn(shape, generator=self.generator).to(self.dtype))

    def integers(self, high: int, *shape: int) -> Tensor:
        """int64 values from 0 to `high - 1`."""
        return self.place(torch.randint(high, shape, generator=self.generator))


@dataclass(frozen=True)
class Entry:
    """A registered function. The fields are the arguments of `register`."""

    name: str
    """With its family: `activation.silu_and_mul`."""
    function: Callable[..., Any]
    sample: Callable[..., Sequence[Any]]
    reference: Callable[..., Any]
    dtypes: Sequence[torch.dtype]
    exact: bool
    max_sizes: Mapping[str, int]
    other_sizes: Sequence[Mapping[str, Any]]

    @property
    def sizes(self) -> dict[str, Any]:
        """The sample's keywords, with their defaults."""
        _, *keywords = inspect.signature(self.sample).parameters.values()
        return {keyword.name: keyword.default for keyword in keywords}

    def arguments(self, make: TensorFactory, **sizes: Any) -> tuple[Any, ...]:
        """The positional arguments of one valid call. PyTorch's own seed stays as it is."""
        with torch.random.fork_rng(devices=[make.device] if make.device.type == "cuda" else []):
            torch.default_generator.manual_seed(make.generator.initial_seed())
            return tuple(self.sample(make, **sizes))


_entries: dict[str, Entry] = {}


def entries() -> list[Entry]:
    """Returns every registered function, by family and then in the order of definition."""
    return sorted(_entries.values(), key=lambda entry: entry.name.partition(".")[0])


def register(
    sample: Callable[..., Sequence[Any]],
    reference: Callable[..., Any],
    *,
    name: str | None = None,
    dtypes: Sequence[torch.dtype] = checks.FLOATS,
    exact: bool = False,
    max_sizes: Mapping[str, int] | None = None,
    other_sizes: Sequence[Mapping[str, Any]] = (),
) -> Callable[[_Function], _Function]:
    """Returns a decorator that registers a function of `fastkern.<family>`, and leaves it as it is.

    Args:
        sample: Takes a `TensorFactory` and named sizes with small defaults. For any positive
            sizes, it returns the positional arguments of a valid call.
        reference: Takes the same arguments in float64, and computes in plain PyTorch.
        name: The function's own, by default.
        dtypes: Those that its kernels take.
        exact: Whether the kernels equal the portable path bit for bit.
        max_sizes: The largest that the property tests draw; otherwise twice the default.
        other_sizes: Those of calls that reach kernels which the defaults do not.
    """

    def add(function: _Function) -> _Function:
        full_name = f"{function.__module__.split('.')[1]}.{name or function.__name__}"
        options = dtypes, exact, max_sizes or {}, other_sizes
        _entries[full_name] = Entry(full_name, function, sample, reference, *options)
        return function

    return add
