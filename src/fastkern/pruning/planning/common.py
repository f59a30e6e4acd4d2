"""What several of the planners hand to their kernels."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fastkern.runtime.indexing import cdiv
from fastkern.runtime.plan import Launch, Operand, Plan, Pointer, Wide, scratch

# These mirror the kernels, which assert that their shared memory fits.
_GRAM_WARPS, _GRAM_TILE, _GRAM_BYTES = 8, 16, 16 * 1024
_WORKSPACE_VECTORS = 6
PARTITION_WARPS, PARTITION_BYTES = 32, 128


@functools.cache
def source(name: str) -> Path:
    """The file of a CUDA C++ kernel. Making and hashing a path anew would slow every plan."""
    return Path(__file__).parents[1] / "kernels" / f"{name}.cu"


def pointer_to(operand: Operand | None) -> Pointer | None:
    return None if operand is None else operand.pointer()


def chosen(plan: Plan, over: Plan) -> Plan:
    """`plan`, which also compiles what another size would launch in its place."""
    alternatives = [*plan.alternatives, *over.launches, *over.alternatives]
    return Plan(plan.launches, alternatives, plan.scratch_bytes)


class Scratch:
    """Hands out consecutive parts of a call's scratch memory."""

    def __init__(self, nbytes: int = 0) -> None:
        self.nbytes = nbytes

    def take(self, dtype: torch.dtype, count: int) -> Pointer:
        # A wider alignment would depend on the sizes, and so compile anew.
        start = scratch(dtype, self.nbytes)._replace(alignment=dtype.itemsize)
        self.nbytes += 8 * cdiv(count * dtype.itemsize, 8)
        return start


class Strides(NamedTuple):
    """Of a batch of matrices."""

    batch: Wide
    row: Wide
    column: Wide

    @classmethod
    def of(cls, operand: Operand, vector_width: int = 1) -> Strides:
        """Counted in vectors of `vector_width` elements."""
        return cls(*(Wide(stride // vector_width) for stride in operand.strides))


class Workspace(NamedTuple):
    """The start of a call's scratch memory, as `workspace.cuh` lays it out."""

    batch: int
    side: int

    @property
    def nbytes(self) -> int:
        return 8 * self.batch * self.side * (self.side + _WORKSPACE_VECTORS)

    def arguments(self) -> dict[str, Pointer | int]:
        return {"workspace": scratch(torch.float64), "side": self.side}

    def gram(self, kernel: Path, constants: dict[str, Any], arguments: dict[str, Any]) -> Launch:
        """The launch of a kernel that fills the matrices through `gram.cuh`."""
        return Launch(
            kernel,
            grid=(self.batch * cdiv(self.side, _GRAM_TILE) ** 2, 1, 1),
            warps=_GRAM_WARPS,
            arguments={**self.arguments(), **arguments},
            constants=constants,
            shared_bytes=_GRAM_BYTES,
        )


def list_real(
    memory: Scratch, shape: tuple[int, int, int], real_rows: Operand, real_columns: Operand | None
) -> Launch:
    """Lists each item's real rows and columns, in `row_list`, `column_list` and `counts`."""
    batch, rows, columns = shape
    return Launch(
        source("list_real"),
        grid=(2 * batch, 1, 1),
        warps=PARTITION_WARPS,
        arguments={
            "counts": memory.take(torch.int32, 2 * batch),
            "row_list": memory.take(torch.int32, batch * rows),
            "column_list": memory.take(torch.int32, batch * columns),
            "real_rows": real_rows.pointer(),
            "real_columns": pointer_to(real_columns),
            "rows": rows,
            "columns": columns,
        },
        constants={},
        shared_bytes=PARTITION_BYTES,
    )
