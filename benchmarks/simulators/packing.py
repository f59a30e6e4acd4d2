"""Runs the packing kernel in the emulator. It has no plan, so the interpreter cannot reach it."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from benchmarks.simulators import emulator
from fastkern.pruning import packing
from fastkern.runtime import direct
from fastkern.runtime.plan import SCRATCH_SLOT


def emulated(token_list: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    table, first = direct.tabulate(token_list), token_list[0]
    # Both in one buffer, because the emulator lets a kernel write to one tensor.
    size = table[0] * table[1]
    buffer = torch.full((size + -size % 4 + 4 * len(token_list) + 4,), 99, dtype=torch.uint8)
    packed, offsets = buffer[:size], buffer[size + -size % 4 :].view(torch.int32)
    for capacity, blocks, parameters in packing.launches(table, packed, offsets):
        launch = dataclasses.replace(packing.blueprint(table[2], capacity), grid=(blocks, 1, 1))
        slots = {0: buffer} | dict(enumerate(token_list, SCRATCH_SLOT + 1))
        emulator.launch(launch, 90, slots, False, parameters)
    return packed.view(first.dtype).view(table[0], first.shape[1]), offsets
