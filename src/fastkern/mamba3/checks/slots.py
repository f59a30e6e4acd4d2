"""Refuses bad slots, and describes what the copies from and to a pool return."""

from __future__ import annotations

import torch
from torch import Tensor

from fastkern.mamba3.layer import SlotInputs, State
from fastkern.runtime import checks
from fastkern.runtime.checks import Output

_DTYPES = (*checks.FLOATS, torch.float64)


def check_slots(slots: Tensor, padding_slot: int, rows: int, device: torch.device) -> None:
    """Their values are never read on the host, and the kernels stay in bounds for any."""
    checks.check_is_tensor("slots", slots)
    checks.check_dtype("slots", slots, [torch.int32, torch.int64])
    checks.check_device("slots", slots, device)
    checks.check_shape("slots", slots, (rows,))
    checks.as_count("padding_slot", padding_slot, min=-(2**63))


def pool_rows(pool: State[Tensor]) -> int:
    checks.check_is_tensor("cache.ssm", pool.ssm)
    return pool.ssm.shape[0] if pool.ssm.ndim else 0


def read(inputs: SlotInputs[Tensor]) -> State[Output]:
    pool, rows, device = inputs.pool, inputs.slots.numel(), inputs.pool.ssm.device
    check_slots(inputs.slots, inputs.padding_slot, rows, device)
    for name, tensor in pool._asdict().items():
        checks.check_dtype(f"cache.{name}", tensor, _DTYPES)
        checks.check_device(f"cache.{name}", tensor, device)
        checks.check_shape(f"cache.{name}", tensor, (pool_rows(pool), *tensor.shape[1:]))
        checks.check_contiguous(f"cache.{name}", tensor)
    return State(*[Output((rows, *tensor.shape[1:]), tensor.dtype, device) for tensor in pool])


def write(inputs: SlotInputs[Tensor]) -> Output:
    assert inputs.new is not None
    for name, tensor, expected in zip(State._fields, inputs.new, read(inputs), strict=True):
        checks.check_matches(f"new_{name}", tensor, expected)
        checks.check_contiguous(f"new_{name}", tensor)
    return Output(tuple(inputs.slots.shape), torch.int32, inputs.slots.device)
