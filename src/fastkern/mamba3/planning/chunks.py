"""What the plans of a prefill and of its backward pass share: chunks, and their scratch memory."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from fastkern.mamba3.planning.arguments import Config, launch
from fastkern.runtime.indexing import cdiv
from fastkern.runtime.plan import SCRATCH_SLOT, Launch, Operand, Pointer, scratch

BLACKWELL = 100
SCALARS, _LINE_BYTES = 5, 128


class Sequences(NamedTuple):
    """A prefill's batch, as its kernels take it."""

    offsets_ptr: Pointer
    """`cu_seqlens` as int32. Offsets fit 31 bits, so an int64's low word is enough."""
    offset_stride: int
    """In int32s. Without packing it is 0, and `offsets_ptr` is an unread stand-in."""
    sequences: int
    length: int
    """Of each sequence, or of all together if they are packed."""
    window_bits: int = 0
    """Each sequence is cut into `2**window_bits` windows of whole chunks."""
    window: int = 0
    """The one that the kernels see."""

    @classmethod
    def of(cls, projected: Operand, offsets: Operand | None, memory: Scratch) -> Sequences:
        rows, length, _ = projected.shape
        if offsets is None:
            return cls(memory.take(1, torch.int32), 0, rows, length)
        words = offsets._replace(dtype=torch.int32).pointer()
        return cls(words, offsets.dtype.itemsize // 4, offsets.shape[0] - 1, length)

    def slots(self, tokens: int) -> int:
        """How many chunks of this many tokens a window can have."""
        span = tokens << self.window_bits
        if self.offset_stride:
            return self.length // span + self.sequences
        return self.sequences * cdiv(self.length, span)


@dataclass(frozen=True)
class Chunk:
    rows: int
    """Tokens times ranks."""
    tokens: int


class TermLayout(NamedTuple):
    """Of what the gradients of a chunk's scalars are made from."""

    scalars: int
    """The rows of a chunk's `scalars`."""
    parts: int
    """A token's term comes in this many parts, for this many ranks each."""
    ranks: int


class GradientParts(NamedTuple):
    """How the kernels of the chunks leave their sums to the last ones of a backward pass."""

    chunk: Chunk
    terms: TermLayout
    block_heads: int
    """The gradients of B and C have a part for each block of this many heads."""
    rows: Mapping[str, int]
    """The parts of some parameters' gradients. The others have one for each slot."""


class AngleStrides(NamedTuple):
    """Of the chunks' angles, in int32s."""

    job: int
    token: int


class Scratch:
    """Hands out a plan's scratch memory, or a tensor's bytes, in whole cache lines."""

    def __init__(self, slot: int = SCRATCH_SLOT) -> None:
        self.slot, self.bytes = slot, 0

    def take(self, count: int, dtype: torch.dtype = torch.float32) -> Pointer:
        pointer = scratch(dtype, self.bytes)._replace(slot=self.slot)
        self.bytes += _LINE_BYTES * cdiv(max(count, 1) * dtype.itemsize, _LINE_BYTES)
        return pointer


def coefficient_buffers(
    memory: Scratch, config: Config, jobs: int, tokens: int
) -> dict[str, Pointer]:
    """All that `coefficient_launches` write, but for the angles. A job is one head's chunk."""
    return {
        "turns": memory.take(jobs * config.angle_block, torch.int32),
        "starts": memory.take(jobs * config.angle_block, torch.int32),
        "scalars": memory.take(jobs * SCALARS * tokens),
        "decays": memory.take(jobs),
    }


def coefficient_launches(
    config: Config, jobs: int, tokens: int, values: dict[str, Any]
) -> list[Launch]:
    from fastkern.mamba3.kernels import coefficients

    warps = min(max(tokens * config.angle_block // 512, 1), 8)
    return [
        launch(coefficients.coefficients_kernel, jobs, warps, values),
        launch(coefficients.turns_kernel, values["batch"].sequences * config.heads, 4, values),
    ]


def as_arguments(pointers: Mapping[str, Pointer | None]) -> dict[str, Any]:
    """Gives the pointers the names of the kernels' parameters."""
    return {f"{name}_ptr": pointer for name, pointer in pointers.items()}
