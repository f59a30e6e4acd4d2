"""Launches with no plan, for ops on lists of matrices whose sizes change with every call."""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch

from fastkern.runtime import driver, native, program
from fastkern.runtime.plan import MAX_ALIGNMENT, Launch

ENTRY = struct.Struct("4q")
"""A matrix's address, its row stride in bytes, its column stride, and the rows up to its end."""
Table = tuple[int, int, int, bytes]
"""The rows in all, a row's bytes, the widest access that suits every matrix, and their entries."""
Kernel = Callable[[int, bytes], None]
"""Takes the block count and the kernel's `Arguments`, and launches on the current stream."""

_native: ModuleType | None = None
_guards: Any = torch._C._dynamo.guards


def tabulate(matrices: Sequence[torch.Tensor]) -> Table:
    """Of checked matrices with one width and dtype. `direct.h` has its twin."""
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

    Before the first `load`, or without the C++ launcher, this is always None.
    """
    table: Table | None = _native.tabulate(matrices) if _native else None
    return table if table and matrices[0].is_cuda else None


def empty(
    shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, device_index: int
) -> torch.Tensor:
    if torch._C._cuda_getDevice() != device_index:
        return torch.empty_strided(shape, strides, dtype=dtype, device=device_index)
    tensor: torch.Tensor = _guards._empty_strided_cuda(shape, strides, dtype)
    return tensor


def launch_from_python(
    context: int, function: int, threads: int, early: bool, device: int, blocks: int, block: bytes
) -> None:
    stream, values = torch._C._cuda_getCurrentRawStream(device), memoryview(block).cast("q")
    launch = driver.bind_launch(function, (blocks, 1, 1), threads, 0, early, stream, values)
    with driver.inside(context):
        driver.check("a kernel launch", launch())


def load(blueprint: Launch, device_index: int) -> Kernel:
    """Of a CUDA C++ kernel without shared memory. The arguments give only their types."""
    global _native
    _native = native.module()
    kernel, gpu = program.load(blueprint, device_index), program.describe_gpu(device_index)
    fixed = driver.primary_context(device_index), kernel.function, kernel.threads
    launch = _native.launch if _native else launch_from_python
    return functools.partial(launch, *fixed, gpu.overlaps_launches, device_index)
