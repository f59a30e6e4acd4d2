"""Plans the copies between a pool's slots and a prefill's own rows."""

from __future__ import annotations

import math

import torch

from fastkern.mamba3.layer import SlotInputs, State
from fastkern.mamba3.planning.arguments import launch, state_pointers
from fastkern.runtime.indexing import cdiv
from fastkern.runtime.plan import Gpu, Operand, Plan, Pointer, Wide

_BLOCK, _WARPS = 1024, 4


def slot_arguments(
    slots: Operand | None, padding_slot: int, pool: State[Operand]
) -> dict[str, Pointer | int | None]:
    """Slots are given in 32-bit words, so that int32 and int64 share their machine code."""
    words = 0 if slots is None else slots.dtype.itemsize // 4
    return {
        "slots": None if slots is None else slots._replace(dtype=torch.int32).pointer(),
        "slot_words": words,
        "slot_stride": Wide(0 if slots is None else slots.strides[0] * words),
        "padding_slot": Wide(padding_slot),
        "pool_rows": Wide(pool.ssm.shape[0]),
    }


def _copy(
    gpu: Gpu, written: Pointer | None, own: State[Operand], inputs: SlotInputs[Operand]
) -> Plan:
    from fastkern.mamba3.kernels.slots import copy_slots_kernel

    sizes = State(*[math.prod(operand.shape[1:]) for operand in own])
    blocks = cdiv(max(sizes), _BLOCK)
    values = slot_arguments(inputs.slots, inputs.padding_slot, inputs.pool)
    values |= {f"{name}_ptr": each for name, each in state_pointers(inputs.pool).items()}
    values |= {f"own_{name}_ptr": each for name, each in state_pointers(own).items()}
    values |= {"slots_ptr": values["slots"], "written_ptr": written}
    constants = {"SIZES": sizes, "BLOCK": _BLOCK, "BLOCKS": blocks, "ARCH": gpu.arch}
    return Plan([launch(copy_slots_kernel, own.ssm.shape[0] * blocks, _WARPS, values | constants)])


def read(gpu: Gpu, out: State[Operand], inputs: SlotInputs[Operand]) -> Plan:
    return _copy(gpu, None, out, inputs)


def write(gpu: Gpu, out: Operand, inputs: SlotInputs[Operand]) -> Plan:
    assert inputs.new is not None
    return _copy(gpu, out.pointer(), inputs.new, inputs)
