"""What several of the planners hand to their kernels."""

from __future__ import annotations

from pathlib import Path
from typing import Any, NamedTuple

import torch

from fastkern.runtime.indexing import cdiv
from fastkern.runtime.plan import Launch, Operand, Pointer, Wide, scratch

KERNELS = Path(__file__).parents[1] / "kernels"
# These mirror the kernels, which assert that their shared memory fits.
_GRAM_WARPS, _GRAM_TILE, _GRAM_BYTES = 8, 16, 16 * 1024
_WORKSPACE_VECTORS = 6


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

    def gram(self, kernel: Path, dtype: torch.dtype, arguments: dict[str, Any]) -> Launch:
        """The launch of a kernel that fills the matrices through `gram.cuh`."""
        return Launch(
            kernel,
            grid=(self.batch * cdiv(self.side, _GRAM_TILE) ** 2, 1, 1),
            warps=_GRAM_WARPS,
            arguments={**self.arguments(), **arguments},
            constants={"Real": dtype},
            shared_bytes=_GRAM_BYTES,
        )
