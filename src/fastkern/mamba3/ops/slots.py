"""The ops that fetch a prefill's states from a pool, and put the new ones back."""

from __future__ import annotations

from fastkern.mamba3 import reference
from fastkern.mamba3.checks import slots as checks
from fastkern.mamba3.layer import SlotInputs, State
from fastkern.mamba3.planning import slots as planning
from fastkern.runtime.op import Gradient, Op

_SLOTS = {"slots": "Tensor", "padding_slot": "int"}

READ_SLOTS = Op(
    "mamba3_read_slots",
    _SLOTS | dict.fromkeys(State._fields, "Tensor"),
    check=lambda *flat: checks.read(SlotInputs.unflatten(flat)),
    reference=lambda *flat: tuple(reference.read_slots(SlotInputs.unflatten(flat))),
    plan=lambda gpu, out, *flat: planning.read(gpu, State(*out), SlotInputs.unflatten(flat)),
    outputs=len(State._fields),
    backward=Gradient.NONE,
)

WRITE_SLOTS = Op(
    "mamba3_write_slots",
    _SLOTS
    | dict.fromkeys(State._fields, "Tensor!")
    | {f"new_{name}": "Tensor" for name in State._fields},
    check=lambda *flat: checks.write(SlotInputs.unflatten(flat)),
    reference=lambda *flat: reference.write_slots(SlotInputs.unflatten(flat)),
    plan=lambda gpu, out, *flat: planning.write(gpu, out, SlotInputs.unflatten(flat)),
)
