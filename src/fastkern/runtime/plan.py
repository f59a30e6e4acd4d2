"""What a family's planner sees and what it returns. Plain data: none of it needs a GPU."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import InitVar, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch

MAX_ALIGNMENT = 16
"""The widest access in bytes. Plans are reused between addresses that agree modulo this."""
SCRATCH_SLOT = 32
"""Follows the slots of the longest possible call. Outputs after the first follow it in turn."""
MAX_OUTPUTS = 16


def output_slot(position: int) -> int:
    return SCRATCH_SLOT + position if position else 0


class Gpu(NamedTuple):
    arch: int
    """Compute capability without the dot: 90 for an H100."""
    multiprocessors: int
    l2_bytes: int
    shared_bytes: int
    """The maximum for one block."""

    @property
    def overlaps_launches(self) -> bool:
        """Whether kernels start early, by programmatic dependent launch."""
        return self.arch >= 90

    @property
    def has_clusters(self) -> bool:
        return self.arch >= 90

    @property
    def has_warpgroups(self) -> bool:
        """Whether it has `wgmma`, which later GPUs dropped."""
        return self.arch == 90


class Pointer(NamedTuple):
    """A kernel argument that points into one of the call's tensors."""

    slot: int
    dtype: torch.dtype
    byte_offset: int
    alignment: int


def scratch(dtype: torch.dtype, byte_offset: int = 0) -> Pointer:
    """Points into the call's `Plan.scratch_bytes`."""
    return Pointer(SCRATCH_SLOT, dtype, byte_offset, math.gcd(byte_offset, MAX_ALIGNMENT))


class Wide(int):
    """A kernel argument that is passed as int64."""


class Double(float):
    """An argument of a CUDA C++ kernel that is passed as float64."""


class Operand(NamedTuple):
    """All that a plan may know about a tensor. Slot 0 is the first output; inputs follow."""

    slot: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    misalignment: int = 0

    @classmethod
    def of(cls, slot: int, tensor: torch.Tensor) -> Operand:
        misalignment = tensor.data_ptr() % MAX_ALIGNMENT
        return cls(slot, tuple(tensor.shape), tensor.stride(), tensor.dtype, misalignment)

    @classmethod
    def fresh_output(cls, shape: tuple[int, ...], dtype: torch.dtype, slot: int = 0) -> Operand:
        strides = tuple(
            math.prod(max(size, 1) for size in shape[axis + 1 :]) for axis in range(len(shape))
        )
        return cls(slot, shape, strides, dtype)

    def alignment(self, offset: int = 0) -> int:
        """The power of two, in elements, that divides the address of element `offset`."""
        address = self.misalignment + offset * self.dtype.itemsize
        return math.gcd(address, MAX_ALIGNMENT) // self.dtype.itemsize

    def is_contiguous(self) -> bool:
        dense = Operand.fresh_output(self.shape, self.dtype).strides
        return all(
            n == 1 or a == b for n, a, b in zip(self.shape, self.strides, dense, strict=True)
        )

    def max_vector_width(self) -> int:
        """How many elements one access along the last axis can take."""
        if self.strides[-1] != 1:
            return 1
        outer = zip(self.shape[:-1], self.strides, strict=False)
        return math.gcd(self.alignment(), self.shape[-1], *(stride for n, stride in outer if n > 1))

    def widest_run(self) -> int:
        """The released name of `max_vector_width`."""
        return self.max_vector_width()

    def pointer(self, offset: int = 0, vector: int = 1) -> Pointer:
        """Points at element `offset`, which must start an aligned run of `vector` elements."""
        size = self.dtype.itemsize
        return Pointer(self.slot, self.dtype, offset * size, vector * size)


def as_operands(inputs: Sequence[Any]) -> list[Any]:
    """A call's inputs as its planner takes them."""
    return [
        Operand.of(slot, value) if isinstance(value, torch.Tensor) else value
        for slot, value in enumerate(inputs, start=1)
    ]


@dataclass(frozen=True)
class Launch:
    """One launch of a Triton kernel, or of the CUDA C++ kernel named like its file.

    `arguments` holds pointers, and ints, floats and tuples of them; their values never cause a
    compile. An absent one is None. `constants` holds what is fixed at compile time. The
    kernel must call `wait_for_predecessor` before it touches memory.
    """

    kernel: Any
    grid: tuple[int, int, int]
    warps: int
    arguments: dict[str, Any]
    constants: dict[str, Any]
    shared_bytes: int = 0
    """This and the following are for CUDA C++ alone."""
    cluster: int = 1
    min_blocks: int | None = None
    """If given, the grid is cut to what the GPU holds at once, but not below this."""
    min_blocks_per_sm: int = 1
    """The compiler leaves a multiprocessor the registers for this many blocks."""
    fewest_blocks: InitVar[int | None] = None
    together: InitVar[int | None] = None
    parts: tuple[Launch, ...] = ()
    """The launches that `merging.merge` made this one of."""

    def __post_init__(self, fewest_blocks: int | None, together: int | None) -> None:
        # The released names of these two fields.
        object.__setattr__(self, "min_blocks", fewest_blocks or self.min_blocks)
        object.__setattr__(self, "min_blocks_per_sm", together or self.min_blocks_per_sm)

    @property
    def is_cuda_cpp(self) -> bool:
        return isinstance(self.kernel, Path)


@dataclass(frozen=True)
class Plan:
    launches: list[Launch]
    alternatives: list[Launch] = field(default_factory=list)
    """What other token counts would launch. They are compiled now, so that none compiles later."""
    scratch_bytes: int = 0
    """Uninitialised memory that lasts for one call."""
