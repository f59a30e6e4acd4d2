"""A NumPy stand-in for the NKI calls that fastkern makes, with the rules of AWS's documentation.

It checks arithmetic and our reading of those rules. It does not show that a kernel compiles.
A tile counts against its memory for as long as the kernel holds a reference to it.
"""

from __future__ import annotations

import functools
import importlib
import math
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch

HBM, SHARED_HBM, SBUF, PSUM = "hbm", "shared_hbm", "sbuf", "psum"
PARTITIONS, BANK = 128, 512
# Per partition: bytes of the smallest SBUF, and PSUM banks.
CAPACITY = {SBUF: 24 * 2**20 // PARTITIONS, PSUM: 8}
KERNEL_MODULE = "fastkern.mamba3.neuron.kernel"
_Function = Callable[..., Any]

machine = SimpleNamespace(cores=1, core=0, counts=Counter(), used=Counter(), shared=[], taken=0)


class Violation(Exception):
    """The kernel breaks a documented rule."""


def require(holds: bool, rule: str) -> None:
    if not holds:
        raise Violation(rule)


class Tile:
    def __init__(
        self, data: np.ndarray, space: str, is_sum: Any = None, whole: Tile | None = None
    ) -> None:
        self.data, self.space, self.whole = data, space, whole
        self.shape, self.dtype = data.shape, data.dtype
        # Where a matmul wrote last.
        self.is_sum = np.zeros(data.shape, bool) if is_sum is None else is_sum

    def __getitem__(self, index: Any) -> Tile:
        index = index if isinstance(index, tuple) else (index,)
        for part, size in zip(index, self.shape, strict=False):
            start, stop = (
                (part.start or 0, part.stop) if isinstance(part, slice) else (part, part + 1)
            )
            require(0 <= start < (size if stop is None else stop) <= size, "an index out of bounds")
        view = Tile(self.data[index], self.space, self.is_sum[index], self)
        if self.space in CAPACITY:
            require(isinstance(index[0], slice) and view.data.ndim >= 2, "a tile needs two axes")
            step = 128 if view.shape[0] > 64 else 64 if view.shape[0] > 32 else 32
            require((index[0].start or 0) % step == 0, "a misaligned first partition")
        return view

    def write(self, values: np.ndarray, is_sum: bool = False) -> None:
        require(self.space != HBM, "an argument is read-only")
        self.data[...] = values.reshape(self.shape)
        self.is_sum[...] = is_sum

    @property
    def rows(self) -> np.ndarray:
        return self.data.reshape(self.shape[0], -1).astype(np.float32)


def ndarray(shape: Any, dtype: Any, buffer: str) -> Tile:
    require(dtype in (np.float32, np.float16), "an unknown dtype")
    tile = Tile(np.full(shape, np.nan, dtype), buffer)
    if buffer == SHARED_HBM:
        # Every core gets the same tensors, in the order of asking.
        machine.shared += [tile] * (machine.core == 0)
        machine.taken += 1
        return machine.shared[machine.taken - 1]
    require(buffer in CAPACITY, "an unknown memory space")
    require(len(shape) >= 2, "a tile needs two axes")
    require(shape[0] <= PARTITIONS, "more than 128 partitions")
    free = math.prod(shape[1:])
    require(buffer == SBUF or free <= BANK, "more than 512 free elements in PSUM")
    require(buffer == SBUF or dtype == np.float32, "PSUM holds float32")
    size = 1 if buffer == PSUM else free * tile.dtype.itemsize
    machine.used[buffer] += size
    weakref.finalize(tile, machine.used.subtract, {buffer: size})
    require(machine.used[buffer] <= CAPACITY[buffer], f"{buffer.upper()} is full")
    return tile


def _instruction(function: _Function) -> _Function:
    @functools.wraps(function)
    def counted(**arguments: Any) -> None:
        machine.counts[function.__name__] += 1
        function(**arguments)

    return counted


def _check_elementwise(dst: Tile, *inputs: Tile) -> None:
    require(all(t.space in CAPACITY for t in (dst, *inputs)), "only DMA reaches HBM")
    require(sum(t.space == PSUM for t in inputs) <= 1, "two inputs in PSUM")
    require(all(t.rows.shape == dst.rows.shape for t in inputs), "unequal sizes")


@_instruction
def dma_copy(dst: Tile, src: Tile) -> None:
    require(PSUM not in (dst.space, src.space), "DMA does not reach PSUM")
    require(dst.data.size == src.data.size, "unequal sizes")
    dst.write(src.data)


@_instruction
def tensor_copy(dst: Tile, src: Tile) -> None:
    _check_elementwise(dst, src)
    dst.write(src.rows)


@_instruction
def tensor_tensor(dst: Tile, data1: Tile, data2: Tile, op: _Function) -> None:
    _check_elementwise(dst, data1, data2)
    dst.write(op(data1.rows, data2.rows))


@_instruction
def scalar_tensor_tensor(
    dst: Tile, data: Tile, op0: _Function, operand0: Any, op1: _Function, operand1: Tile
) -> None:
    _check_elementwise(dst, data, operand1)
    if isinstance(operand0, Tile):
        require(operand0.space in CAPACITY, "only DMA reaches HBM")
        is_column = operand0.shape == (data.shape[0], 1) and operand0.dtype == np.float32
        require(is_column, "an operand must be a float32 column")
        operand0 = operand0.rows
    dst.write(op1(op0(data.rows, operand0), operand1.rows))


@_instruction
def nc_matmul(dst: Tile, stationary: Tile, moving: Tile, accumulate: bool | None = None) -> None:
    spaces = stationary.space, moving.space, dst.space
    require(spaces == (SBUF, SBUF, PSUM), "a matmul goes from SBUF to PSUM")
    require(
        (stationary.dtype == np.float32) == (moving.dtype == np.float32), "float32 with another"
    )
    (depth, rows), (other_depth, columns) = stationary.rows.shape, moving.rows.shape
    require(rows <= PARTITIONS and columns <= BANK, "an operand is too wide")
    require(depth == other_depth and dst.rows.shape == (rows, columns), "unequal sizes")
    adds = not np.isnan(dst.data).all() if accumulate is None else accumulate
    require(not adds or dst.is_sum.all(), "accumulating onto what no matmul wrote")
    dst.write(stationary.rows.T @ moving.rows + (dst.rows if adds else 0), is_sum=True)


def jit(kernel: _Function) -> _Function:
    def run(*tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        arguments = [Tile(tensor.numpy(force=True), HBM) for tensor in tensors]
        machine.shared = []
        for core in range(machine.cores):
            machine.core, machine.used, machine.taken = core, Counter(), 0
            with np.errstate(all="ignore"):
                results = kernel(*arguments)
        results = results or ()
        require(all(t.space == SHARED_HBM for t in results), "results must be in shared HBM")
        return tuple(torch.from_numpy(tile.data) for tile in results)

    return run


def _module(name: str, **contents: Any) -> ModuleType:
    module = ModuleType(name)
    vars(module).update(contents)
    return module


language = _module(
    "nki.language",
    **{space: space for space in (SHARED_HBM, SBUF, PSUM)},
    **{name: getattr(np, name) for name in ("float32", "float16", "add", "multiply")},
    ndarray=ndarray,
    num_programs=lambda: machine.cores,
    program_id=lambda axis: machine.core,
)
_INSTRUCTIONS = dma_copy, tensor_copy, tensor_tensor, scalar_tensor_tensor, nc_matmul
isa = _module("nki.isa", **{function.__name__: function for function in _INSTRUCTIONS})


_MODULES = {"nki.language": language, "nki.isa": isa}
_MODULES["nki"] = _module("nki", jit=jit, language=language, isa=isa)


@contextmanager
def as_neuron(cores: int = 1) -> Iterator[Counter[str]]:
    """Makes CPU tensors take the Neuron path, over this stand-in. Yields the instruction counts."""
    machine.cores, machine.counts = cores, Counter()
    # `mock.patch.dict` would also forget whatever else is imported meanwhile.
    before = {name: sys.modules.pop(name, None) for name in (*_MODULES, KERNEL_MODULE)}
    sys.modules.update(_MODULES)
    # Imported once, because Dynamo remembers modules by name.
    _MODULES[KERNEL_MODULE] = importlib.import_module(KERNEL_MODULE)
    try:
        with mock.patch("fastkern.mamba3.neuron.mixer.DEVICE_TYPES", ("cpu",)):
            yield machine.counts
    finally:
        for name, module in before.items():
            sys.modules.pop(name, None)
            sys.modules.update({name: module} if module else {})
