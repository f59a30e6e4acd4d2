"""One layer's pruning, as SparseVLM's paper (arXiv 2410.04417) describes it."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fastkern.pruning import checks as shapes
from fastkern.pruning.ops import ASSIGN, MERGE, ranks_of
from fastkern.runtime import checks


class PrunedTokens(NamedTuple):
    tokens: Tensor
    """`(total, width)`: each item's tokens in their original order."""
    cu_seqlens: Tensor
    """int32 `(batch + 1,)`: where each item's tokens start, and their total."""
    positions: Tensor
    """int64 `(total,)`: each token's index in its item. A cluster has that of its centre."""


def select_raters(visual: Tensor, text: Tensor) -> Tensor:
    """A bool mask `(batch, T)` of the text tokens that the image attends to at least on average.

    It takes embeddings `(batch, V, width)` and `(batch, T, width)`. Each item has a rater, and
    one with NaN or inf has nothing else.
    """
    checks.check_is_tensor("visual", visual)
    checks.check_is_tensor("text", text)
    shapes.check_pair("visual", visual, "text", text)
    if text.shape[1] == 0:
        raise ValueError(f"text must have at least one token, got shape {tuple(text.shape)}")
    # The logits are unscaled, so they are large, and the softmax magnifies their rounding.
    relevance = (visual.detach().double() @ text.detach().double().mT).softmax(2).mean(1)
    # The mean is 1 / T, and equal values may round to just below it.
    return ~(relevance < (1 - 1e-12) / text.shape[1])


def _check(visual: Tensor, attention: Tensor, raters: Tensor) -> None:
    for name, tensor in (("visual", visual), ("attention", attention), ("raters", raters)):
        checks.check_is_tensor(name, tensor)
        checks.check_device(name, tensor, visual.device)
    shapes.check_tokens("visual", visual)
    batch, tokens, _ = visual.shape
    heads = {"heads": None} if attention.ndim == 4 else {}
    checks.check_dtype("attention", attention, shapes.MATRIX_DTYPES)
    shapes.check_axes("attention", attention, batch=batch, **heads, text=None, visual=tokens)
    checks.check_dtype("raters", raters, [torch.bool])
    shapes.check_axes("raters", raters, batch=batch, text=attention.shape[-2])


def prune_visual_tokens(
    visual: Tensor,
    attention: Tensor,
    raters: Tensor,
    *,
    prune_fraction: float = 0.5,
    recycle_fraction: float = 0.5,
    center_fraction: float = 0.5,
    neighbors: int = 5,
    rtol: float | None = None,
) -> PrunedTokens:
    """Drops the visual tokens that the raters attend to least, and recycles the best as clusters.

    It waits for the GPU once. An item stays whole if it has no rater, or if NaN or inf is in its
    raters' attention or in the tokens to recycle.

    Args:
        visual: `(batch, V, width)`.
        attention: Probabilities from text queries to visual keys, `(batch, T, V)`, or
            `(batch, heads, T, V)` to be averaged.
        raters: bool `(batch, T)`, from `select_raters`.
        prune_fraction: The share of `V - rank` that is dropped: the paper's λ.
        recycle_fraction: The share of the dropped tokens that is recycled: τ.
        center_fraction: The share of the recycled tokens that become centres: θ.
        neighbors: How many nearest tokens decide a density: k.
        rtol: As for `sketch_rank`.
    """
    _check(visual, attention, raters)
    options = (
        shapes.as_fraction("prune_fraction", prune_fraction),
        shapes.as_fraction("recycle_fraction", recycle_fraction),
        shapes.as_fraction("center_fraction", center_fraction),
        checks.as_count("neighbors", neighbors, min=1),
    )
    tolerance, attention = shapes.as_rtol(rtol), attention.detach()
    if attention.ndim == 4:
        attention = attention.mean(1, dtype=torch.promote_types(attention.dtype, torch.float32))
    rated = attention.where(raters[..., None], 0)
    ranks = ranks_of(rated, tolerance, raters.contiguous())

    assign, merge = (op.traced if is_dynamo_compiling() else op.eager for op in (ASSIGN, MERGE))
    targets = assign(None, visual.detach(), rated, ranks, *options)
    merged = merge(None, visual, targets)
    batch, tokens, _ = visual.shape
    count = torch.arange(max(tokens, batch + 1), device=visual.device)
    items, positions = (targets == count[:tokens]).nonzero().T.contiguous()
    cu_seqlens = torch.searchsorted(items, count[: batch + 1], out_int32=True)
    return PrunedTokens(merged[items, positions], cu_seqlens, positions)
