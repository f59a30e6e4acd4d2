"""One layer's pruning, as SparseVLM's paper (arXiv 2410.04417) describes it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastkern.pruning import checks, planning, samples, step_reference
from fastkern.pruning.ops import matrix_rank
from fastkern.pruning.packing import pack_varlen_batch
from fastkern.runtime.checks import as_count
from fastkern.runtime.op import Batch, Op
from fastkern.runtime.registry import register


class PrunedTokens(NamedTuple):
    """What `prune_visual_tokens` keeps of a batch, packed as FlashAttention takes it.

    Attributes:
        tokens: `(total, width)`: each item's tokens in their original order.
        cu_seqlens: int32 `(batch + 1,)`: where each item's tokens start, and their total.
        positions: int64 `(total,)`: each token's index in its item. A cluster has its centre's.
            Where `keep` asks for more tokens than an item has, its last rows are zeros at -1.
    """

    tokens: Tensor
    cu_seqlens: Tensor
    positions: Tensor


def select_raters(
    visual: Tensor,
    text: Tensor,
    visual_mask: Tensor | None = None,
    text_mask: Tensor | None = None,
) -> Tensor:
    """Marks the text tokens that the image attends to at least on average.

    Args:
        visual: Embeddings `(batch, V, width)` in fp16, bf16 or fp32.
        text: Embeddings `(batch, T, width)` in the same dtype; under autocast, in any of the three.
        visual_mask: bool `(batch, V)`, False for padding, which may lie anywhere and hold anything.
        text_mask: bool `(batch, T)`, likewise. Padding is never a rater.

    Returns:
        bool `(batch, T)`. Each item with real text has a rater. In one with NaN or inf, or with no
        real visual token, every real text token is one.

    Raises:
        TypeError: An argument is no tensor, or has another dtype.
        ValueError: The shapes or devices do not match, or T is 0.
    """
    checks.select_raters(visual, text, visual_mask, text_mask)
    # The logits are unscaled, so they are large, and the softmax magnifies their rounding.
    logits = visual.detach().double() @ text.detach().double().mT
    if text_mask is not None:
        logits = logits.where(text_mask[:, None], -torch.inf)
    shares = logits.softmax(2)
    if visual_mask is None:
        relevance = shares.mean(1)
    else:
        total = shares.where(visual_mask[..., None], 0).sum(1)
        relevance = total / visual_mask.sum(1, keepdim=True)
    # The mean is 1 / T, and equal values may round to just below it.
    if text_mask is None:
        return ~(relevance < (1 - 1e-12) / text.shape[1])
    return text_mask & ~(relevance < (1 - 1e-12) / text_mask.sum(1, True, dtype=torch.float64))


_OPTIONS = {
    **dict.fromkeys(("prune_fraction", "recycle_fraction", "center_fraction"), "SymFloat"),
    "neighbors": "SymInt",
}
ASSIGN_TOKENS = Op(
    "assign_tokens",
    dict.fromkeys(("visual", "attention", "ranks"), "Tensor") | _OPTIONS,
    checks.assign_tokens,
    step_reference.assign_tokens,
    planning.assign_tokens,
    batch=Batch(("visual", "attention", "ranks"), core_ndim=2),
)
ASSIGN_MASKED_TOKENS = Op(
    "assign_masked_tokens",
    {
        **dict.fromkeys(("visual", "attention", "raters"), "Tensor"),
        **dict.fromkeys(("visual_mask", "ranks", "cu_seqlens"), "Tensor?"),
        "min_keep": "SymInt",
        **_OPTIONS,
    },
    checks.assign_masked_tokens,
    step_reference.assign_masked_tokens,
    planning.assign_masked_tokens,
)
KEPT_POSITIONS = Op(
    "kept_positions",
    {"targets": "Tensor", "cu_seqlens": "Tensor", "total": "SymInt"},
    checks.kept_positions,
    step_reference.kept_positions,
    planning.kept_positions,
    outputs=2,
)
MERGE_TOKENS = Op(
    "merge_tokens",
    {"visual": "Tensor", "targets": "Tensor"},
    checks.merge_tokens,
    step_reference.merge_tokens,
    planning.merge_tokens,
    batch=Batch(("visual", "targets"), core_ndim=2),
)
MERGE_KEPT_TOKENS = Op(
    "merge_kept_tokens",
    {**dict.fromkeys(("visual", "targets", "items", "positions"), "Tensor"), "mean": "bool"},
    checks.merge_kept_tokens,
    step_reference.merge_kept_tokens,
    planning.merge_kept_tokens,
)


class _Options(NamedTuple):
    prune_fraction: float
    recycle_fraction: float
    center_fraction: float
    neighbors: int


def _prune_by_rank(
    visual: Tensor,
    attention: Tensor,
    raters: Tensor,
    visual_mask: Tensor | None,
    mean: bool,
    options: _Options,
    rtol: float | None,
) -> PrunedTokens:
    if visual_mask is None:
        rated = attention.where(raters[..., None], 0)
        ranks = matrix_rank(rated, rtol, raters)
        targets = ASSIGN_TOKENS(visual.detach(), rated, ranks, *options)
    else:
        rated = attention.where(raters[..., None] & visual_mask[:, None], 0)
        ranks = matrix_rank(rated, rtol, raters, visual_mask)
        inputs = visual.detach(), rated, raters, visual_mask
        targets = ASSIGN_MASKED_TOKENS(*inputs, ranks, None, 0, *options)
    # Sums are under way while the host waits to learn which tokens stay.
    sums = None if mean else MERGE_TOKENS(visual, targets)
    batch, tokens, _ = visual.shape
    count = torch.arange(tokens + batch + 1, device=visual.device)
    items, positions = (targets == count[:tokens]).nonzero().T.contiguous()
    cu_seqlens = torch.searchsorted(items, count[: batch + 1], out_int32=True)
    if sums is None:
        means = MERGE_KEPT_TOKENS(visual, targets, items, positions, True)
        return PrunedTokens(means, cu_seqlens, positions)
    # Indexing by two tensors would move single elements, at a quarter of the speed.
    rows = torch.add(positions, items, alpha=tokens)
    return PrunedTokens(sums.flatten(0, 1).index_select(0, rows), cu_seqlens, positions)


def _prune_to_budget(
    visual: Tensor,
    attention: Tensor,
    raters: Tensor,
    visual_mask: Tensor | None,
    mean: bool,
    options: _Options,
    keep: int | list[int],
) -> PrunedTokens:
    if isinstance(keep, list) and keep:
        # Packing carries the counts in its launch. A copy would wait, and no graph could hold it.
        _, cu_seqlens = pack_varlen_batch([raters.new_empty(count, 0) for count in keep])
        total, min_keep = sum(keep), min([count for count in keep if count > 1] or [0])
    else:
        batch, min_keep = visual.shape[0], 0 if isinstance(keep, list) else keep
        cu_seqlens = torch.arange(batch + 1, dtype=torch.int32, device=visual.device) * min_keep
        total = batch * min_keep
    inputs = visual.detach(), attention, raters, visual_mask
    targets = ASSIGN_MASKED_TOKENS(*inputs, None, cu_seqlens, min_keep, *options)
    items, positions = KEPT_POSITIONS(targets, cu_seqlens, total)
    tokens = MERGE_KEPT_TOKENS(visual, targets, items, positions, mean)
    return PrunedTokens(tokens, cu_seqlens, positions)


@register(
    samples.prune_visual_tokens,
    step_reference.prune_visual_tokens,
    max_sizes={"batch": 2, "tokens": 60, "texts": 20, "width": 50},
    other_sizes=(
        {"masked": True, "budget": True, "mean": True},
        {"batch": 1, "tokens": 1030, "texts": 129, "width": 8},
    ),
)
def prune_visual_tokens(
    visual: Tensor,
    attention: Tensor,
    raters: Tensor,
    visual_mask: Tensor | None = None,
    keep: int | Sequence[int] | None = None,
    merge: str = "sum",
    *,
    prune_fraction: float = 0.5,
    recycle_fraction: float = 0.5,
    center_fraction: float = 0.5,
    neighbors: int = 5,
    rtol: float | None = None,
) -> PrunedTokens:
    """Drops the visual tokens that the raters attend to least, and recycles the best as clusters.

    Without `keep`, the rank of the raters' attention decides how many stay, and the call waits for
    the GPU once. An item then stays whole if it has no rater, or if NaN or inf is in its raters'
    attention or in the tokens to recycle.

    With `keep`, nothing waits, and a CUDA graph can hold the call. A score of NaN then counts as 0,
    and an item with NaN or inf in the tokens to recycle keeps its best tokens with no clusters.

    Args:
        visual: `(batch, V, width)` in fp16, bf16 or fp32. Gradients reach it.
        attention: Probabilities from text queries to visual keys, `(batch, T, V)`, or
            `(batch, heads, T, V)` to be averaged, in any of those dtypes or fp64.
        raters: bool `(batch, T)`, from `select_raters`.
        visual_mask: bool `(batch, V)`, False for padding, which may lie anywhere and hold anything.
            An item gives what it gives without its padding, at positions that count the padding.
        keep: How many tokens come out, clusters included: an int from 0 to V, or a list or tuple
            with one for each item. Clusters take at most half of them.
        merge: Whether a cluster becomes the `"sum"` or the `"mean"` of its tokens.
        prune_fraction: The share of `V - rank` that is dropped: the paper's λ. `keep` replaces it.
        recycle_fraction: The share of the dropped tokens that is recycled: τ.
        center_fraction: The share of the recycled tokens that become centres: θ.
        neighbors: How many nearest tokens decide a density: k.
        rtol: The rank of the raters' attention counts singular values above this times the
            largest. At least 1e-7 and below 1; by default `max(raters, V) * 2**-23`.

    Returns:
        The packed tokens in `visual`'s dtype, with each item's offset and each token's position.

    Raises:
        TypeError: An argument has another type or dtype.
        ValueError: The shapes or devices do not match, a fraction lies outside `[0, 1]`,
            `neighbors` is below 1, `merge` is unknown, or `keep` or `rtol` is out of range.
    """
    checks.prune_visual_tokens(visual, attention, raters, visual_mask, merge)
    options = _Options(
        checks.as_fraction("prune_fraction", prune_fraction),
        checks.as_fraction("recycle_fraction", recycle_fraction),
        checks.as_fraction("center_fraction", center_fraction),
        as_count("neighbors", neighbors, min=1),
    )
    checks.as_rtol(rtol)
    counts = None if keep is None else checks.as_keep(keep, *visual.shape[:2])
    attention = attention.detach()
    if attention.ndim == 4:
        attention = attention.mean(1, dtype=torch.promote_types(attention.dtype, torch.float32))
    visual_mask = None if visual_mask is None else visual_mask.contiguous()
    inputs = visual, attention, raters.contiguous(), visual_mask, merge == "mean", options
    return _prune_by_rank(*inputs, rtol) if counts is None else _prune_to_budget(*inputs, counts)
