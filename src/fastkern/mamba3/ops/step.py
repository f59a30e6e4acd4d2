"""The ops that mix one token per sequence."""

from __future__ import annotations

from functools import partial

from fastkern.mamba3 import reference
from fastkern.mamba3.checks import step as checks
from fastkern.mamba3.layer import LAYER_SCHEMA, State, StepInputs
from fastkern.mamba3.planning import step as planning
from fastkern.runtime.op import Batch, Op

_SCHEMA = (
    LAYER_SCHEMA
    | {"token": "Tensor", "in_weight": "Tensor?", "out_weight": "Tensor?"}
    | dict.fromkeys(State._fields, "Tensor!")
)
_step_op = partial(
    Op,
    check=lambda *flat: checks.step(StepInputs.unflatten(flat)),
    reference=lambda *flat: reference.step(StepInputs.unflatten(flat)),
    plan=lambda gpu, out, *flat: planning.step(gpu, out, StepInputs.unflatten(flat)),
)

STEP = _step_op("mamba3_step", _SCHEMA, batch=Batch((*State._fields, "token"), core_ndim=2))
STEP_SLOTS = _step_op("mamba3_step_slots", _SCHEMA | {"slots": "Tensor", "padding_slot": "int"})
