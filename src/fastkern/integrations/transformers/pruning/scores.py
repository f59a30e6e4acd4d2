"""Which visual tokens are worth keeping."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from fastkern.runtime import autocast


def distance_from_mean(visual: Tensor, visual_mask: Tensor) -> Tensor:
    """Each token's cosine distance from the mean direction of its item's: fp32 `(batch, V)`."""
    with autocast.suspended(visual.device):
        # Scaling the products, and not the tokens, spares passes over those.
        tokens = visual.where(visual_mask[..., None], 0).float()
        scales: Tensor = 1 / torch.linalg.vector_norm(tokens, dim=2).clamp(min=1e-12)
        mean = F.normalize(scales[:, None] @ tokens, dim=2)
        return (1 - scales * (tokens @ mean.mT)[..., 0]).clamp(min=0)


@torch.no_grad()
def token_scores(
    visual: Tensor, visual_mask: Tensor, attention: Tensor | None, weight: float
) -> Tensor:
    """The geometric mean of distance and attention in which attention has `weight`: `(batch, V)`.

    Attention alone favours the last tokens and the image's corners, whatever they show.
    """
    distance = distance_from_mean(visual, visual_mask)
    return distance if attention is None else distance ** (1 - weight) * attention.sum(1) ** weight
