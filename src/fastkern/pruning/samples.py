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


def _mask(make: TensorFactory, share: float, *shape: int) -> Tensor:
    return make.place(torch.rand(shape, generator=make.generator) < share)


def rater_attention(
    make: TensorFactory,
    *,
    batch: int = 2,
    tokens: int = 24,
    texts: int = 6,
    key_heads: int = 2,
    group: int = 2,
    width: int = 32,
    positioned: bool = True,
    masked: bool = True,
    causal: bool = True,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None, Tensor | None, bool]:
    """Each key head serves `group` query heads. If `positioned`, text and visual tokens mingle."""
    keys = tokens + texts
    query = make.normal(batch, key_heads * group, texts, width)
    key = make.normal(batch, key_heads, keys, width)
    order = torch.rand(batch, keys, generator=make.generator).argsort()
    query_positions = make.place(order[:, :texts]) if positioned else None
    visual_positions = make.place(order[:, texts:]) if positioned else None
    key_mask = _mask(make, 0.8, batch, keys) if masked else None
    raters = _mask(make, 0.6, batch, texts)
    return query, key, raters, query_positions, visual_positions, key_mask, causal


def prune_visual_tokens(
    make: TensorFactory,
    *,
    batch: int = 2,
    tokens: int = 24,
    texts: int = 6,
    width: int = 32,
    heads: int = 1,
    masked: bool = False,
    budget: bool = False,
    mean: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, list[int] | None, str]:
    """With one head, the attention has no axis for them. With `budget`, `keep` varies by item."""
    logits = torch.randn(batch, heads, texts, tokens, generator=make.generator)
    attention = logits.softmax(-1).squeeze(1).to(make.dtype)
    raters = _mask(make, 0.6, batch, texts)
    visual = make.normal(batch, tokens, width)
    visual_mask = _mask(make, 0.8, batch, tokens) if masked else None
    keep = [max(tokens // (item + 2), 1) for item in range(batch)] if budget else None
    return visual, make.place(attention), raters, visual_mask, keep, "mean" if mean else "sum"
