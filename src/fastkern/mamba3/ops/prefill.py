"""The op that mixes whole sequences."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fastkern.mamba3 import reference
from fastkern.mamba3.checks import prefill as checks
from fastkern.mamba3.layer import LAYER_SCHEMA, PrefillInputs, PrefillOutputs, State
from fastkern.mamba3.planning import prefill as planning
from fastkern.runtime.op import Batch, Gradient, Op


class _ContiguousOp(Op):
    """Makes its inputs contiguous first: Inductor may pad the rows that it passes."""

    def execute(self, out: Tensor | None, *inputs: Any) -> Any:
        dense = [value.contiguous() if isinstance(value, Tensor) else value for value in inputs]
        return super().execute(out, *dense)


PREFILL = _ContiguousOp(
    "mamba3_prefill",
    LAYER_SCHEMA
    | {"projected": "Tensor", "cu_seqlens": "Tensor?"}
    | dict.fromkeys(State._fields, "Tensor?"),
    check=lambda *flat: checks.prefill(PrefillInputs.unflatten(flat)),
    reference=lambda *flat: tuple(reference.prefill(PrefillInputs.unflatten(flat))),
    plan=lambda gpu, out, *flat: planning.prefill(
        gpu, PrefillOutputs(*out), PrefillInputs.unflatten(flat)
    ),
    outputs=len(PrefillOutputs._fields),
    backward=Gradient.OPAQUE_REFERENCE,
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


_ALIAS_PARAMETERS = [
    *(f"{kind.replace('SymFloat', 'float')} {name}" for name, kind in PREFILL.parameters.items()),
    *(f"Tensor(new_{name}!) new_{name}" for name in State._fields),
]
torch.library.define("fastkern::mamba3_prefill_into", f"({', '.join(_ALIAS_PARAMETERS)}) -> Tensor")
torch.library.impl("fastkern::mamba3_prefill_into", "CompositeImplicitAutograd", _prefill_into)
