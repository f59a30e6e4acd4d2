"""Which bytes a strided tensor covers."""

from __future__ import annotations

from types import SimpleNamespace

import numpy as np
import torch

# Deciding overlap is NP-hard in general. Views made by slicing take a handful of steps.
_OVERLAP_SEARCH_STEPS = 100_000


def span(tensor: torch.Tensor) -> int:
    """Bytes from the first element to the end of the last."""
    if tensor.numel() == 0:
        return 0
    last = sum(
        (size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return (last + 1) * tensor.element_size()


def bytes_needed(tensor: torch.Tensor) -> int:
    """The minimum size of a storage that holds the tensor."""
    length = span(tensor)
    return length and length + int(tensor.storage_offset()) * tensor.element_size()


def spans_intersect(first: torch.Tensor, second: torch.Tensor) -> bool:
    distance = second.data_ptr() - first.data_ptr()
    return -span(second) < distance < span(first)


def _address_map(tensor: torch.Tensor) -> np.ndarray:
    """An array with the tensor's addresses. It must never be read: they may be a GPU's."""
    size = tensor.element_size()
    interface = {
        "version": 3,
        "data": (tensor.data_ptr(), True),
        "typestr": f"|V{size}",
        "shape": tuple(tensor.shape),
        "strides": tuple(stride * size for stride in tensor.stride()),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether two tensors share a byte. Interleaved slices of one buffer do not."""
    if first.numel() == 0 or second.numel() == 0 or not spans_intersect(first, second):
        return False
    try:
        return bool(
            np.shares_memory(
                _address_map(first),
                _address_map(second),
                max_work=_OVERLAP_SEARCH_STEPS,  # type: ignore[arg-type, unused-ignore]
            )
        )
    except np.exceptions.TooHardError:
        return True


def coincide(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether two tensors of one shape and dtype keep each element at the same address."""
    axes = zip(first.shape, first.stride(), second.stride(), strict=True)
    return first.data_ptr() == second.data_ptr() and all(size == 1 or a == b for size, a, b in axes)


def may_overlap_itself(tensor: torch.Tensor) -> bool:
    """False if each axis steps over all the finer ones, as in any sliced or permuted view."""
    if tensor.numel() == 0:
        return False
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += (size - 1) * stride
    return False
