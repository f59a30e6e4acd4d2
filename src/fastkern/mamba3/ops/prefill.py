"""The op that mixes whole sequences, and its backward op."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastkern.mamba3 import reference
from fastkern.mamba3.checks import prefill as checks
from fastkern.mamba3.layer import (
    DIFFERENTIABLE,
    LAYER_SCHEMA,
    BackwardInputs,
    PrefillInputs,
    PrefillOutputs,
    State,
)
from fastkern.mamba3.planning import backward as backward_planning
from fastkern.mamba3.planning import prefill as planning
from fastkern.runtime.op import Batch, Gradient, Op


class ContiguousOp(Op):
    """Makes its inputs contiguous first: Inductor may pad the rows that it passes."""

    def execute(self, out: Tensor | None, *inputs: Any) -> Any:
        dense = [value.contiguous() if isinstance(value, Tensor) else value for value in inputs]
        return super().execute(out, *dense)


_SCHEMA = (
    LAYER_SCHEMA
    | {"projected": "Tensor", "cu_seqlens": "Tensor?"}
    | dict.fromkeys(State._fields, "Tensor?")
)

BACKWARD = ContiguousOp(
    "mamba3_prefill_gradients",
    {f"d_out_{name}": "Tensor" for name in PrefillOutputs._fields} | _SCHEMA | {"A_floor": "float"},
    check=lambda *flat: checks.backward(BackwardInputs.unflatten(flat)),
    reference=lambda *flat: reference.backward(BackwardInputs.unflatten(flat)),
    plan=lambda gpu, out, *flat: backward_planning.backward(
        gpu, dict(zip(DIFFERENTIABLE, out, strict=True)), BackwardInputs.unflatten(flat)
    ),
    outputs=len(DIFFERENTIABLE),
    backward=Gradient.NONE,
)


def by_input(gradients: Sequence[Tensor], inputs: Sequence[Any]) -> tuple[Tensor | None, ...]:
    """Puts a backward op's results in the places of a prefill's inputs."""
    found = dict(zip(DIFFERENTIABLE, gradients, strict=True))
    named = zip(_SCHEMA, inputs, strict=True)
    return tuple(None if value is None else found.get(name) for name, value in named)


def _input_gradients(*flat: Any) -> tuple[Tensor | None, ...]:
    """Takes the outputs' gradients and the inputs, and returns a gradient for each input."""
    if torch.is_grad_enabled():
        # A higher derivative may follow, so autograd gets them all from the reference.
        return ()
    return by_input(BACKWARD(*flat), flat[len(PrefillOutputs._fields) :])


PREFILL = ContiguousOp(
    "mamba3_prefill",
    _SCHEMA,
    check=lambda *flat: checks.prefill(PrefillInputs.unflatten(flat)),
    reference=lambda *flat: tuple(reference.prefill(PrefillInputs.unflatten(flat))),
    plan=lambda gpu, out, *flat: planning.prefill(
        gpu, PrefillOutputs(*out), PrefillInputs.unflatten(flat)
    ),
    outputs=len(PrefillOutputs._fields),
    backward=_input_gradients,
    batch=Batch(("projected", *State._fields), core_ndim=2, unless="cu_seqlens"),
    value_checks={"cu_seqlens": lambda *flat: checks.offset_values(PrefillInputs.unflatten(flat))},
)


def _prefill_into(*flat: Any) -> Tensor:
    """`mamba3_prefill` as programs exported by version 0.1.0 call it: it fills the new state."""
    inputs, buffers = flat[: len(PREFILL.parameters)], flat[len(PREFILL.parameters) :]
    y, *state = torch.ops.fastkern.mamba3_prefill(*inputs)
    for buffer, tensor in zip(buffers, state, strict=True):
        buffer.copy_(tensor)
    result: Tensor = y
    return result


def _prefill_backward(gradients: list[Tensor], wanted: list[int], *inputs: Any) -> list[Any]:
    """The backward op as programs compiled by version 0.1.0 call it."""
    with torch.no_grad():
        found = _input_gradients(*gradients, *inputs)
    return [found[position] for position in wanted]


_INPUTS = ", ".join(f"{kind.replace('SymFloat', 'float')} {name}" for name, kind in _SCHEMA.items())
_BUFFERS = ", ".join(f"Tensor(new_{name}!) new_{name}" for name in State._fields)
torch.library.define("fastkern::mamba3_prefill_into", f"({_INPUTS}, {_BUFFERS}) -> Tensor")
torch.library.impl("fastkern::mamba3_prefill_into", "CompositeImplicitAutograd", _prefill_into)
torch.library.define(
    "fastkern::mamba3_prefill_backward",
    f"(Tensor[] gradients, int[] wanted, {_INPUTS}) -> Tensor[]",
)
torch.library.impl(
    "fastkern::mamba3_prefill_backward", "CompositeImplicitAutograd", _prefill_backward
)
