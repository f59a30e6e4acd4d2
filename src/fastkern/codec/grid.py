"""The byte grid: codebooks whose entries add up within one byte for each weight.

It is a subset of format 1, on which a product moves half as many bytes through shared memory.
`kernels/grid.cuh` holds the same numbers.
"""

from __future__ import annotations

import torch
from torch import Tensor

STEP = 1 / 16
"""Entries are whole multiples of this."""
LIMITS = (48, 36, 24, 19)
"""Each stage's largest size, in steps. They add up to 127."""


def round_to_grid(codebooks: Tensor) -> Tensor:
    """Returns the nearest fp16 codebooks on the grid, for codebooks `(stages, 256, 8)`."""
    limits = torch.tensor(LIMITS[: len(codebooks)], device=codebooks.device).view(-1, 1, 1)
    steps = (codebooks.float() / STEP).round().clamp(-limits, limits)
    return (steps * STEP).half()


def is_on_grid(codebooks: Tensor, scales: Tensor) -> bool:
    """Whether the codebooks lie on the grid and every group's scale is 1. It reads the values."""
    if codebooks.ndim != 3 or len(codebooks) > len(LIMITS):
        return False
    return torch.equal(codebooks, round_to_grid(codebooks)) and bool((scales == 1).all())
