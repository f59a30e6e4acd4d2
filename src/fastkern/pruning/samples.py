"""Valid inputs of any size for the pruning ops."""

from __future__ import annotations

import torch
from torch import Tensor

from fastkern.runtime.registry import TensorFactory


def sketch_rank(
    make: TensorFactory, *, batch: int = 2, rows: int = 6, columns: int = 40, rank: int = 4
) -> tuple[Tensor]:
    """Products of small integers, so that rounding leaves their rank as it is."""
    left, right = (
        torch.randint(-2, 3, (batch, size, rank), generator=make.generator).float()
        for size in (rows, columns)
    )
    return (make.place((left @ right.mT).to(make.dtype)),)


def estimate_prune_counts(
    make: TensorFactory, *, batch: int = 2, texts: int = 6, tokens: int = 40
) -> tuple[Tensor, int]:
    return *sketch_rank(make, batch=batch, rows=texts, columns=tokens), tokens


def sparse_vision_attn(
    make: TensorFactory,
    *,
    batch: int = 2,
    patches: int = 40,
    kept: int = 9,
    texts: int = 6,
    width: int = 32,
) -> tuple[Tensor, Tensor, Tensor]:
    patch_tokens, text_embeds = make.normal(batch, patches, width), make.normal(batch, texts, width)
    return patch_tokens, text_embeds, make.integers(patches, batch, kept)


def prune_visual_tokens(
    make: TensorFactory,
    *,
    batch: int = 2,
    tokens: int = 24,
    texts: int = 6,
    width: int = 32,
    heads: int = 1,
) -> tuple[Tensor, Tensor, Tensor]:
    """With one head, the attention has no axis for them."""
    logits = torch.randn(batch, heads, texts, tokens, generator=make.generator)
    attention = logits.softmax(-1).squeeze(1).to(make.dtype)
    raters = torch.rand(batch, texts, generator=make.generator) < 0.6
    return make.normal(batch, tokens, width), make.place(attention), make.place(raters)
