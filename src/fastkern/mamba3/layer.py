"""A layer and a call of it as plain data. `T` is `Tensor`, or `Operand` for a planner."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import torch

NORM_EPSILON = 1e-5
T = TypeVar("T")


class State(NamedTuple, Generic[T]):
    """The tensors of a `Mamba3Cache`, or one fact about each."""

    angle: T
    ssm: T
    k: T
    v: T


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

    def cache_shapes(self, batch: int) -> State[tuple[int, ...]]:
        return State(
            angle=(batch, self.heads, self.angles),
            ssm=(batch, self.heads, self.headdim, self.d_state),
            k=(batch, self.rank, self.heads, self.d_state),
            v=(batch, self.heads, self.headdim),
        )


def cache_dtypes(dtype: torch.dtype) -> State[torch.dtype]:
    wide = torch.promote_types(dtype, torch.float32)
    return State(angle=wide, ssm=wide, k=dtype, v=dtype)


class Layer(NamedTuple, Generic[T]):
    """The parameters and settings between the two projections: both ops' first arguments."""

    dt_bias: T
    D: T
    B_bias: T
    C_bias: T
    mimo_x: T | None
    mimo_z: T | None
    mimo_o: T | None
    B_norm: T
    C_norm: T
    norm: T | None
    headdim: int
    groups: int
    angles: int
    chunk_size: int
    A_floor: float
    softplus: bool

    @property
    def sizes(self: Layer[Any]) -> Sizes:
        heads, rank, d_state = self.B_bias.shape
        is_mimo = self.mimo_x is not None
        return Sizes(heads, self.headdim, d_state, self.groups, rank, self.angles, is_mimo)


_LAYER_FIELDS = len(Layer._fields)
LAYER_SCHEMA = {
    **dict.fromkeys(("dt_bias", "D", "B_bias", "C_bias"), "Tensor"),
    **dict.fromkeys(("mimo_x", "mimo_z", "mimo_o"), "Tensor?"),
    **{"B_norm": "Tensor", "C_norm": "Tensor", "norm": "Tensor?"},
    **dict.fromkeys(("headdim", "groups", "angles", "chunk_size"), "int"),
    **{"A_floor": "SymFloat", "softplus": "bool"},
}


class PrefillInputs(NamedTuple, Generic[T]):
    layer: Layer[T]
    projected: T
    """`(batch, length, sizes.width)`."""
    cu_seqlens: T | None
    state: State[T] | None

    @classmethod
    def unflatten(cls, values: Sequence[Any]) -> PrefillInputs[Any]:
        """Groups the op's flat arguments."""
        projected, cu_seqlens, *state = values[_LAYER_FIELDS:]
        given = State(*state) if any(each is not None for each in state) else None
        return cls(Layer(*values[:_LAYER_FIELDS]), projected, cu_seqlens, given)

    def differentiable(self) -> dict[str, T | None]:
        """The inputs that `DIFFERENTIABLE` names."""
        state = self.state or (None,) * len(State._fields)
        values = *[getattr(self.layer, name) for name in PARAMETERS], self.projected, *state
        return dict(zip(DIFFERENTIABLE, values, strict=True))


class PrefillOutputs(NamedTuple, Generic[T]):
    y: T
    """`(batch, length, sizes.inner)`. The others are the new state."""
    angle: T
    ssm: T
    k: T
    v: T


class BackwardInputs(NamedTuple, Generic[T]):
    gradients: PrefillOutputs[T]
    prefill: PrefillInputs[T]

    @classmethod
    def unflatten(cls, values: Sequence[Any]) -> BackwardInputs[Any]:
        """Groups the op's flat arguments."""
        count = len(PrefillOutputs._fields)
        return cls(PrefillOutputs(*values[:count]), PrefillInputs.unflatten(values[count:]))


PARAMETERS = tuple(name for name, kind in LAYER_SCHEMA.items() if kind.startswith("Tensor"))
DIFFERENTIABLE = (*PARAMETERS, "projected", *State._fields)
"""The inputs of a prefill whose gradients the backward op returns. An absent one's is empty."""


class StepInputs(NamedTuple, Generic[T]):
    layer: Layer[T]
    token: T
    """Already projected if there are no weights. Then the result is left unprojected too."""
    in_weight: T | None
    out_weight: T | None
    state: State[T]
    slots: T | None = None
    """Each token's row of `state`, which is then a pool of any size."""
    padding_slot: int = -1

    @classmethod
    def unflatten(cls, values: Sequence[Any]) -> StepInputs[Any]:
        """Groups the op's flat arguments."""
        token, in_weight, out_weight, angle, ssm, k, v, *indexing = values[_LAYER_FIELDS:]
        layer, state = Layer(*values[:_LAYER_FIELDS]), State(angle, ssm, k, v)
        return cls(layer, token, in_weight, out_weight, state, *indexing)


class SlotInputs(NamedTuple, Generic[T]):
    slots: T
    padding_slot: int
    pool: State[T]
    new: State[T] | None
    """What to write, with a row for each slot."""

    @classmethod
    def unflatten(cls, values: Sequence[Any]) -> SlotInputs[Any]:
        """Groups the op's flat arguments."""
        slots, padding_slot, angle, ssm, k, v, *new = values
        return cls(slots, padding_slot, State(angle, ssm, k, v), State(*new) if new else None)
