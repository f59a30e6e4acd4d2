"""The precision in which the references compute."""

import torch


def widened(x: torch.Tensor) -> torch.Tensor:
    """In fp32, unless it is in float64: given that, a reference measures an op's error."""
    return x if x.dtype == torch.float64 else x.float()
