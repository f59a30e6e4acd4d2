"""One projection of all experts as a single packed weight: their rows, one expert after another."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fastkern.codec.checks import check_packed
from fastkern.codec.encoder import PackedWeight
from fastkern.codec.format import D_SUB, GROUP, ROW_MULTIPLE, padded_width
from fastkern.runtime import autocast

EXPERT_ROW_MULTIPLE = GROUP // ROW_MULTIPLE
"""Each expert gets rows of zeros up to a multiple of this, so that no scale spans two experts."""


def padded_rows(rows: int) -> int:
    return rows + -rows % EXPERT_ROW_MULTIPLE


def stack(name: str, weights: Sequence[PackedWeight], shape: tuple[int, int, int]) -> PackedWeight:
    """Joins the experts' weights into new tensors. `shape` is `(experts, rows, columns)`."""
    count, rows, columns = shape
    if len(weights) != count:
        raise ValueError(f"{name} must hold {count} packed weights, got {len(weights)}")
    first = weights[0]
    for expert, weight in enumerate(weights):
        if (found := check_packed(*weight)) != (rows, columns):
            raise ValueError(f"{name}[{expert}] must have shape {(rows, columns)}, got {found}")
        for field in ("codebooks", "signs"):
            own = getattr(weight, field)
            if not own.is_meta and not torch.equal(own, getattr(first, field)):
                raise ValueError(f"{name}[{expert}] must have the {field} of {name}[0], got others")

    def joined(field: str, axis: int, length: int) -> Tensor:
        parts = torch.stack([getattr(weight, field).detach() for weight in weights], axis)
        return F.pad(parts, (0, length - parts.shape[-1])).flatten(axis)

    size = padded_rows(rows) * padded_width(columns)
    weights = [weight._replace(scales=weight.scales[:, 0]) for weight in weights]
    # Under bf16 autocast, the CPU's `stack` refuses fp16.
    with autocast.suspended(first.codebooks.device):
        return PackedWeight(
            first.codebooks.detach().clone(),
            joined("indices", 1, size // D_SUB),
            joined("scales", 0, size // GROUP).view(-1, 1),
            joined("row_scales", 0, padded_rows(rows)),
            first.signs.clone(),
        )


def unstack(stacked: PackedWeight, expert: int, rows: int) -> PackedWeight:
    """Views of one expert's part. Its indices are not contiguous."""
    height = padded_rows(rows)
    size = height * padded_width(len(stacked.signs))
    return stacked._replace(
        indices=stacked.indices.narrow(1, expert * size // D_SUB, size // D_SUB),
        scales=stacked.scales.narrow(0, expert * size // GROUP, size // GROUP),
        row_scales=stacked.row_scales.narrow(0, expert * height, rows),
    )
