"""From packed sequences back to a list or a padded batch. Each call waits once for the offsets."""

from __future__ import annotations

import torch
from torch import Tensor

from fastkern.pruning import checks as shapes
from fastkern.runtime import checks


def _lengths(packed: Tensor, cu_seqlens: Tensor) -> list[int]:
    checks.check_is_tensor("packed", packed)
    shapes.check_axes("packed", packed, rows=None, width=None)
    return checks.sequence_lengths("cu_seqlens", cu_seqlens, len(packed), packed.device)


def packed_to_padded(packed: Tensor, cu_seqlens: Tensor) -> tuple[Tensor, Tensor]:
    """The sequences padded with zeros to `(batch, longest, width)`, and a mask of the real rows."""
    longest = max(_lengths(packed, cu_seqlens), default=0)
    rows = cu_seqlens[:-1, None] + torch.arange(longest, device=packed.device)
    is_real = rows < cu_seqlens[1:, None]
    return packed[rows * is_real].where(is_real[..., None], packed.new_zeros(())), is_real


def unpack_varlen_batch(
    packed: Tensor, cu_seqlens: Tensor, pad_to_max: bool = False
) -> list[Tensor] | Tensor:
    """A view of each sequence, or with `pad_to_max` the tensor of `packed_to_padded`."""
    if pad_to_max:
        return packed_to_padded(packed, cu_seqlens)[0]
    lengths = _lengths(packed, cu_seqlens)
    return list(packed.split_with_sizes(lengths))
