"""Decides whether a call may go around PyTorch's dispatcher. `launcher.cpp` mirrors this."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from fastkern.runtime import simulation, torch_compat

PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


def _is_special(tensor: torch.Tensor) -> bool:
    return (
        type(tensor) not in PLAIN_TYPES
        # A simulator may ask for the plan of tensors that are too large to make.
        or (tensor.is_meta and simulation.handler is None)
        or torch_compat.is_wrapped(tensor)
    )


def needs_dispatcher(tensors: Iterable[torch.Tensor]) -> bool:
    return torch_compat.is_observed() or any(map(_is_special, tensors))


def needs_gradient(tensors: Iterable[torch.Tensor]) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
