"""Autocast on any device, including those for which PyTorch's own calls raise."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext

import torch

# Dynamo cannot trace `torch.amp.is_autocast_available` in torch 2.11.
_UNAVAILABLE = ("meta", "lazy", "vulkan")


def is_enabled(device: torch.device) -> bool:
    return device.type not in _UNAVAILABLE and torch.is_autocast_enabled(device.type)


def suspended(device: torch.device) -> AbstractContextManager[object]:
    # Even switching it off raises for a plug-in back end that has no mixed precision.
    return torch.autocast(device.type, enabled=False) if is_enabled(device) else nullcontext()
