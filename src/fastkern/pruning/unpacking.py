"""From packed sequences back to a list or a padded batch. Each call waits once for the offsets."""

from __future__ import annotations

import torch
from torch import Tensor

from fastkern.pruning import checks
from fastkern.runtime.checks import check_is_tensor, sequence_lengths


def _lengths(packed: Tensor, cu_seqlens: Tensor) -> list[int]:
    check_is_tensor("packed", packed)
    checks.check_axes("packed", packed, rows=None, width=None)
    return sequence_lengths("cu_seqlens", cu_seqlens, len(packed), packed.device)


def packed_to_padded(packed: Tensor, cu_seqlens: Tensor) -> tuple[Tensor, Tensor]:
    """Pads packed sequences with zeros to the length of the longest.

    It waits for the GPU once, to check the offsets.

    Args:
        packed: `(total, width)` in any dtype.
        cu_seqlens: int32 or int64 `(batch + 1,)`: where each sequence starts, and `total`.

    Returns:
        The batch `(batch, longest, width)`, and a bool mask `(batch, longest)` of its real rows.

    Raises:
        TypeError: An argument is no tensor, or `cu_seqlens` has another dtype.
        ValueError: A shape or device is wrong, or the offsets do not rise from 0 to `total`.
    """
    longest = max(_lengths(packed, cu_seqlens), default=0)
    rows = cu_seqlens[:-1, None] + torch.arange(longest, device=packed.device)
    is_real = rows < cu_seqlens[1:, None]
    return packed[rows * is_real].where(is_real[..., None], packed.new_zeros(())), is_real


def unpack_varlen_batch(
    packed: Tensor, cu_seqlens: Tensor, pad_to_max: bool = False
) -> list[Tensor] | Tensor:
    """Splits packed sequences apart.

    It waits for the GPU once, to check the offsets.

    Args:
        packed: `(total, width)` in any dtype.
        cu_seqlens: int32 or int64 `(batch + 1,)`: where each sequence starts, and `total`.
        pad_to_max: Whether to return one padded tensor in place of a list.

    Returns:
        A view `(length, width)` of each sequence, or `(batch, longest, width)` padded with zeros.

    Raises:
        TypeError: An argument is no tensor, or `cu_seqlens` has another dtype.
        ValueError: A shape or device is wrong, or the offsets do not rise from 0 to `total`.
    """
    if pad_to_max:
        return packed_to_padded(packed, cu_seqlens)[0]
    lengths = _lengths(packed, cu_seqlens)
    return list(packed.split_with_sizes(lengths))
