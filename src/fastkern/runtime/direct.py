"""Launches with no plan, for ops on lists of matrices whose sizes change with every call."""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch

from fastkern.runtime import driver, native, program, torch_compat
from fastkern.runtime.plan import MAX_ALIGNMENT, Launch

ENTRY = struct.Struct("4q")
"""A matrix's address, its row stride in bytes, its column stride, and the rows up to its end."""
Table = tuple[int, int, int, bytes]
"""The rows in all, a row's bytes, the widest access that suits every matrix, and their entries."""

_native: ModuleType | None = None


class Kernel:
    """A CUDA C++ kernel without shared memory. The blueprint's arguments give only their types."""

    def __init__(self, blueprint: Launch) -> None:
        self.blueprint = blueprint
        self._loaded: dict[int, Callable[[int, bytes], None]] = {}

    def launch(self, device_index: int, blocks: int, parameters: bytes) -> None:
        """Launches on the device's current stream."""
        if device_index not in self._loaded:
            self._loaded[device_index] = _load(self.blueprint, device_index)
        self._loaded[device_index](blocks, parameters)


DirectLaunch = tuple[Kernel, int, bytes]
"""The kernel, its block count and its `Arguments`."""


def tabulate(matrices: Sequence[torch.Tensor]) -> Table:
    """Lists checked matrices of one width and dtype. `direct.h` has its twin."""
    size, width = matrices[0].itemsize, matrices[0].shape[1]
    rows, unit, entries = 0, math.gcd(width * size, MAX_ALIGNMENT), []
    for matrix in matrices:
        down, across = matrix.stride()
        rows += matrix.shape[0]
        entries.append(ENTRY.pack(matrix.data_ptr(), down * size, across, rows))
        unit = math.gcd(unit, matrix.data_ptr(), down * size, 0 if across == 1 else size)
    return rows, width * size, unit, b"".join(entries)


def tabulate_if_plain(matrices: Any) -> Table | None:
    """The table of CUDA matrices that would pass all checks and may skip the dispatcher.

    Before the first launch, or without the C++ launcher, this is always None.
    """
    table: Table | None = _native.tabulate(matrices) if _native else None
    return table if table and matrices[0].is_cuda else None


def empty(
    shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, device_index: int
) -> torch.Tensor:
    if torch_compat.current_device() != device_index:
        return torch.empty_strided(shape, strides, dtype=dtype, device=device_index)
    return torch_compat.empty_on_current_device(shape, strides, dtype)


def launch_from_python(
    context: int, kernel: int, threads: int, early: bool, device: int, blocks: int, block: bytes
) -> None:
    configuration = driver.Configuration(kernel, (blocks, 1, 1), threads, 0, early)
    stream, values = torch_compat.current_stream(device), memoryview(block).cast("q")
    with driver.on_device(device, context):
        driver.check("a kernel launch", driver.bind_launch(configuration, stream, values)())


def _load(blueprint: Launch, device_index: int) -> Callable[[int, bytes], None]:
    global _native
    _native = native.module()
    kernel, gpu = program.load(blueprint, device_index), program.describe_gpu(device_index)
    fixed = driver.primary_context(device_index), kernel.handle, kernel.threads
    launch = _native.launch if _native else launch_from_python
    return functools.partial(launch, *fixed, gpu.overlaps_launches, device_index)
