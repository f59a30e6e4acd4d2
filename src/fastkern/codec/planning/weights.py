"""How the kernels take a packed weight."""

from __future__ import annotations

import math
from pathlib import Path
from typing import NamedTuple

from fastkern.codec.format import D_SUB, ENTRIES, padded_width
from fastkern.runtime.plan import Gpu, Operand, Pointer

KERNELS = Path(__file__).parents[1] / "kernels"
_BANK_COPIES = 8


class SharedCodebooks(NamedTuple):
    """The codebooks in shared memory, as `codebooks.cuh` lays them out."""

    stages: int
    copies: int

    @classmethod
    def fitting(cls, gpu: Gpu, stages: int, other_bytes: int = 0) -> SharedCodebooks:
        """Enough copies to avoid bank conflicts if they fit beside `other_bytes`, or else one."""
        copied = cls(stages, _BANK_COPIES)
        return copied if copied.nbytes + other_bytes <= gpu.shared_bytes else cls(stages, 1)

    @property
    def nbytes(self) -> int:
        return self.copies * (self.stages + self.stages % 2) * ENTRIES * D_SUB * 2

    @property
    def constants(self) -> dict[str, int]:
        return {"STAGES": self.stages, "COPIES": self.copies}


class Weight(NamedTuple):
    """A `PackedWeight` as a planner sees it."""

    codebooks: Operand
    indices: Operand
    scales: Operand
    row_scales: Operand
    signs: Operand

    @property
    def stages(self) -> int:
        return self.codebooks.shape[0]

    @property
    def rows(self) -> int:
        return self.row_scales.shape[0]

    @property
    def width(self) -> int:
        return self.signs.shape[0]

    @property
    def padded_width(self) -> int:
        return padded_width(self.width)

    def arguments(self) -> dict[str, Pointer | int]:
        """What `PackedRows` in `format.cuh` and the kernels around it read."""
        operands = self._asdict()
        for name, operand in operands.items():
            if offset := operand.misalignment:
                raise ValueError(
                    f"{name} must start at a multiple of 16 bytes, got {offset} past one"
                )
        return {name: operand.pointer() for name, operand in operands.items()} | {
            "stage_stride": self.indices.shape[1],
            "rows": self.rows,
            "width": self.width,
            "padded_width": self.padded_width,
        }


class Product(NamedTuple):
    out: Operand
    x: Operand
    weight: Weight
    bias: Operand | None

    @property
    def tokens(self) -> int:
        return math.prod(self.x.shape[:-1])

    def arguments(self) -> dict[str, Pointer | int | None]:
        return {
            **self.weight.arguments(),
            "out": self.out.pointer(),
            "x": self.x.pointer(),
            "bias": self.bias.pointer() if self.bias else None,
            "out_stride": self.out.strides[-1],
            "x_stride": self.x.strides[-1],
            "bias_stride": self.bias.strides[0] if self.bias else 0,
        }
