"""The op that mixes one token per sequence."""

from __future__ import annotations

from fastkern.mamba3 import reference
from fastkern.mamba3.checks import step as checks
from fastkern.mamba3.layer import LAYER_SCHEMA, State, StepInputs
from fastkern.mamba3.planning import step as planning
from fastkern.runtime.op import Batch, Op

STEP = Op(
    "mamba3_step",
    LAYER_SCHEMA
    | {"token": "Tensor", "in_weight": "Tensor?", "out_weight": "Tensor?"}
    | dict.fromkeys(State._fields, "Tensor!"),
    check=lambda *flat: checks.step(StepInputs.unflatten(flat)),
    reference=lambda *flat: reference.step(StepInputs.unflatten(flat)),
    plan=lambda gpu, out, *flat: planning.step(gpu, out, StepInputs.unflatten(flat)),
    batch=Batch((*State._fields, "token"), core_ndim=2),
)
