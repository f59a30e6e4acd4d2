"""What a sequence leaves for its next token."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fastkern.mamba3.layer import State

Rows = int | slice | Sequence[int] | Tensor


@dataclass(eq=False)
class Mamba3Cache:
    """The state of a batch of sequences in one `Mamba3Mixer`, from a prefill or `empty_cache`.

    Iterating over it gives its four tensors, in `mamba-ssm`'s order.

    Attributes:
        angle: fp32 `(batch, heads, angles)`: the rotation so far, in [0, 2π].
        ssm: fp32 `(batch, heads, headdim, d_state)`.
        k: `(batch, rank, heads, d_state)`: the last token's keys, in the mixer's dtype.
        v: `(batch, heads, headdim)`: the last token's values, in the mixer's dtype.
    """

    angle: Tensor
    ssm: Tensor
    k: Tensor
    v: Tensor

    def __iter__(self) -> Iterator[Tensor]:
        """Yields `angle`, `ssm`, `k` and `v`."""
        return iter((self.angle, self.ssm, self.k, self.v))

    def clone(self) -> Mamba3Cache:
        """Returns a cache with contiguous copies of the four tensors."""
        return Mamba3Cache(*(t.clone(memory_format=torch.contiguous_format) for t in self))

    def copy_(self, other: Mamba3Cache) -> None:
        """Overwrites the four tensors in place, so that a CUDA graph that holds them sees it.

        Args:
            other: A cache of the same shapes. Only its values are taken, not its gradients.

        Raises:
            TypeError: If `other` is no `Mamba3Cache`.
            ValueError: If `other` has other shapes.
        """
        self._check_rows(other, len(self.ssm))
        for tensor, values in zip(self, other, strict=True):
            tensor.copy_(values.detach())

    def __getitem__(self, rows: Rows) -> Mamba3Cache:
        """Returns a cache with copies of some batch rows.

        Args:
            rows: An int, a slice, a list of ints, or a tensor of indices or bools.

        Raises:
            IndexError: For a row that does not exist.
        """
        index = self._index(rows)
        return Mamba3Cache(*(tensor[index].contiguous() for tensor in self))

    def __setitem__(self, rows: Rows, other: Mamba3Cache) -> None:
        """Overwrites some batch rows in place.

        Args:
            rows: An int, a slice, a list of ints, or a tensor of indices or bools.
            other: A cache of the same layer sizes, with one row for each of `rows`.

        Raises:
            IndexError: For a row that does not exist.
            TypeError: If `other` is no `Mamba3Cache`.
            ValueError: If `other` has other shapes.
        """
        index = self._index(rows)
        self._check_rows(other, len(index))
        for tensor, values in zip(self, other, strict=True):
            tensor[index] = values.to(tensor, copy=True)

    def _check_rows(self, other: object, count: int) -> None:
        if not isinstance(other, Mamba3Cache):
            raise TypeError(f"the new rows must be a Mamba3Cache, got {type(other).__name__}")
        wanted = [(count, *tensor.shape[1:]) for tensor in self]
        if (found := [tuple(tensor.shape) for tensor in other]) != wanted:
            raise ValueError(f"the new rows must have shapes {wanted}, got {found}")

    def _index(self, rows: Any) -> Tensor:
        # On the CPU, a row that does not exist raises instead of ending the CUDA context.
        chosen = torch.arange(len(self.ssm))[rows.cpu() if isinstance(rows, Tensor) else rows]
        return chosen.reshape(-1)


def state_of(cache: Mamba3Cache) -> State[Tensor]:
    return State(cache.angle, cache.ssm, cache.k, cache.v)


def leave_graph(cache: Mamba3Cache) -> None:
    """Replaces tensors that a prefill's backward pass needs, before they are overwritten."""
    cache.angle, cache.ssm, cache.k, cache.v = [t.detach() for t in state_of(cache.clone())]


torch.export.register_dataclass(Mamba3Cache, serialized_type_name="fastkern.mamba3.Mamba3Cache")
torch.serialization.add_safe_globals([Mamba3Cache])
