"""Turns transformers' padded and flattened batches into the mixer's packed sequences."""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastkern.runtime.checks import check_is_tensor


class Packing(NamedTuple):
    """A batch's real tokens as one row. Padding would otherwise decay a state, or enter it."""

    shape: tuple[int, int]
    indices: Tensor
    """Of the real tokens in the flattened batch."""
    cu_seqlens: Tensor

    def pack(self, padded: Tensor) -> Tensor:
        return padded.flatten(0, 1)[self.indices.to(padded.device)][None]

    def unpack(self, packed: Tensor) -> Tensor:
        """Padding gets zeros."""
        padded = packed.new_zeros(self.shape[0] * self.shape[1], packed.shape[-1])
        return padded.index_copy(0, self.indices.to(packed.device), packed[0]).view(*self.shape, -1)


def real_tokens(attention_mask: Tensor, shape: tuple[int, int]) -> Tensor:
    """The mask's last columns as bools. The earlier ones belong to a cache."""
    check_is_tensor("attention_mask", attention_mask)
    found, (batch, length) = tuple(attention_mask.shape), shape
    if len(found) != 2 or found[0] != batch or found[1] < length:
        raise ValueError(f"attention_mask must have shape ({batch}, {length} or more), got {found}")
    return attention_mask[:, -length:] != 0


def find_packing(
    shape: tuple[int, int], attention_mask: Tensor | None, position_ids: Tensor | None
) -> Packing | None:
    """None if each row is one whole sequence. A position of 0 starts one. It waits for the GPU."""
    if attention_mask is not None:
        is_real = real_tokens(attention_mask, shape)
    elif position_ids is not None:
        is_real = position_ids.new_ones(shape, dtype=torch.bool)
    else:
        return None
    restarts = torch.zeros_like(is_real)
    if position_ids is not None:
        if (found := tuple(position_ids.shape)) not in (shape, (1, shape[1])):
            raise ValueError(f"position_ids must have shape {shape}, got {found}")
        restarts = is_real & (position_ids.to(is_real.device) == 0) & (is_real.cumsum(1) > 1)
    if (is_real & ~restarts).all():
        return None
    indices = is_real.flatten().nonzero()[:, 0]
    rows = F.pad(is_real.sum(1).cumsum(0), (1, 0))
    inner = restarts.flatten()[indices].nonzero()[:, 0]
    return Packing(shape, indices, torch.cat([rows, inner]).sort().values)
