"""Which visual tokens are worth keeping."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from fastkern.runtime import autocast


def distance_from_mean(visual: Tensor, visual_mask: Tensor) -> Tensor:
    """Each token's cosine distance from the mean direction of its item's: fp32 `(batch, V)`."""
    with autocast.suspended(visual.device):
        directions = F.normalize(visual.where(visual_mask[..., None], 0).float(), dim=2)
        mean = F.normalize(directions.sum(1), dim=1)
        return (1 - directions @ mean[..., None])[..., 0].clamp(min=0)


@torch.no_grad()
def token_scores(
    visual: Tensor, visual_mask: Tensor, attention: Tensor | None, weight: float
) -> Tensor:
    """The geometric mean of distance and attention in which attention has `weight`: `(batch, V)`.

    Attention alone favours the last tokens and the image's corners, whatever they show.
    """
    distance = distance_from_mean(visual, visual_mask)
    return distance if attention is None else distance ** (1 - weight) * attention.sum(1) ** weight
