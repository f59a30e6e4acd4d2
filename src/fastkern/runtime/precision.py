"""The precision in which the references compute."""

import torch


def upcast(x: torch.Tensor) -> torch.Tensor:
    """Casts to fp32; float64 stays as it is."""
    return x if x.dtype == torch.float64 else x.float()
