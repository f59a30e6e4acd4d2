"""A layer as plain data: its sizes, and its parameters between the two projections."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

NORM_EPSILON = 1e-5


@dataclass(frozen=True)
class Sizes:
    heads: int
    headdim: int
    d_state: int
    groups: int
    rank: int
    angles: int
    is_mimo: bool

    @property
    def inner(self) -> int:
        return self.heads * self.headdim

    @property
    def pieces(self) -> tuple[int, ...]:
        """The widths of z, x, B, C, dt, a, trap and the angles in a projected token."""
        keys = self.rank * self.groups * self.d_state
        return self.inner, self.inner, keys, keys, self.heads, self.heads, self.heads, self.angles

    @property
    def width(self) -> int:
        return sum(self.pieces)

    def cache_shapes(self, batch: int) -> tuple[tuple[int, ...], ...]:
        return (
            (batch, self.heads, self.angles),
            (batch, self.heads, self.headdim, self.d_state),
            (batch, self.rank, self.heads, self.d_state),
            (batch, self.heads, self.headdim),
        )


def cache_dtypes(dtype: torch.dtype) -> tuple[torch.dtype, ...]:
    wide = torch.promote_types(dtype, torch.float32)
    return wide, wide, dtype, dtype


class Layer(NamedTuple):
    """Ops take these fields as their first arguments. A planner gets an `Operand` per tensor."""

    dt_bias: Any
    D: Any
    B_bias: Any
    C_bias: Any
    mimo_x: Any
    mimo_z: Any
    mimo_o: Any
    B_norm: Any
    C_norm: Any
    norm: Any
    headdim: int
    groups: int
    angles: int
    chunk_size: int
    A_floor: float
    softplus: bool

    @classmethod
    def split(cls, inputs: Sequence[Any]) -> tuple[Layer, Sequence[Any]]:
        """An op's inputs as the layer and the rest."""
        return cls(*inputs[: len(SCHEMA)]), inputs[len(SCHEMA) :]

    @property
    def sizes(self) -> Sizes:
        heads, rank, d_state = self.B_bias.shape
        is_mimo = self.mimo_x is not None
        return Sizes(heads, self.headdim, d_state, self.groups, rank, self.angles, is_mimo)


_KINDS = ["Tensor"] * 4 + ["Tensor?"] * 3 + ["Tensor", "Tensor", "Tensor?"]
SCHEMA = dict(zip(Layer._fields, [*_KINDS, *["int"] * 4, "float", "bool"], strict=True))
