"""One layer's pruning, as SparseVLM's paper (arXiv 2410.04417) describes it."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fastkern.pruning import checks, planning, reference, samples
from fastkern.pruning.ops import matrix_rank
from fastkern.runtime.checks import as_count
from fastkern.runtime.op import Batch, Op
from fastkern.runtime.registry import register


class PrunedTokens(NamedTuple):
    """What `prune_visual_tokens` keeps of a batch, packed as FlashAttention takes it.

    Attributes:
        tokens: `(total, width)`: each item's tokens in their original order.
        cu_seqlens: int32 `(batch + 1,)`: where each item's tokens start, and their total.
        positions: int64 `(total,)`: each token's index in its item. A cluster has its centre's.
    """

    tokens: Tensor
    cu_seqlens: Tensor
    positions: Tensor


def select_raters(visual: Tensor, text: Tensor) -> Tensor:
    """Marks the text tokens that the image attends to at least on average.

    Args:
        visual: Embeddings `(batch, V, width)` in fp16, bf16 or fp32.
        text: Embeddings `(batch, T, width)` in the same dtype; under autocast, in any of the three.

    Returns:
        bool `(batch, T)`. Each item has a rater, and in one with NaN or inf every token is one.

    Raises:
        TypeError: An argument is no tensor, or has another dtype.
        ValueError: The shapes or devices do not match, or T is 0.
    """
    checks.select_raters(visual, text)
    # The logits are unscaled, so they are large, and the softmax magnifies their rounding.
    relevance = (visual.detach().double() @ text.detach().double().mT).softmax(2).mean(1)
    # The mean is 1 / T, and equal values may round to just below it.
    return ~(relevance < (1 - 1e-12) / text.shape[1])


ASSIGN_TOKENS = Op(
    "assign_tokens",
    {
        **dict.fromkeys(("visual", "attention", "ranks"), "Tensor"),
        **dict.fromkeys(("prune_fraction", "recycle_fraction", "center_fraction"), "SymFloat"),
        "neighbors": "SymInt",
    },
    checks.assign_tokens,
    reference.assign_tokens,
    planning.assign_tokens,
    batch=Batch(("visual", "attention", "ranks"), core_ndim=2),
)
MERGE_TOKENS = Op(
    "merge_tokens",
    {"visual": "Tensor", "targets": "Tensor"},
    checks.merge_tokens,
    reference.merge_tokens,
    planning.merge_tokens,
    batch=Batch(("visual", "targets"), core_ndim=2),
)


@register(
    samples.prune_visual_tokens,
    reference.prune_visual_tokens,
    max_sizes={"batch": 2, "tokens": 60, "texts": 20, "width": 50},
)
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
        visual: `(batch, V, width)` in fp16, bf16 or fp32. Gradients reach it.
        attention: Probabilities from text queries to visual keys, `(batch, T, V)`, or
            `(batch, heads, T, V)` to be averaged, in any of those dtypes or fp64.
        raters: bool `(batch, T)`, from `select_raters`.
        prune_fraction: The share of `V - rank` that is dropped: the paper's λ.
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
            `neighbors` is below 1, or `rtol` is out of range.
    """
    checks.prune_visual_tokens(visual, attention, raters)
    options = (
        checks.as_fraction("prune_fraction", prune_fraction),
        checks.as_fraction("recycle_fraction", recycle_fraction),
        checks.as_fraction("center_fraction", center_fraction),
        as_count("neighbors", neighbors, min=1),
    )
    attention = attention.detach()
    if attention.ndim == 4:
        attention = attention.mean(1, dtype=torch.promote_types(attention.dtype, torch.float32))
    rated = attention.where(raters[..., None], 0)
    ranks = matrix_rank(rated, rtol, raters.contiguous())

    assign = ASSIGN_TOKENS.traced if is_dynamo_compiling() else ASSIGN_TOKENS.eager
    targets = assign(None, visual.detach(), rated, ranks, *options)
    merge = MERGE_TOKENS.traced if is_dynamo_compiling() else MERGE_TOKENS.eager
    merged = merge(None, visual, targets)
    batch, tokens, _ = visual.shape
    count = torch.arange(tokens + batch + 1, device=visual.device)
    items, positions = (targets == count[:tokens]).nonzero().T.contiguous()
    cu_seqlens = torch.searchsorted(items, count[: batch + 1], out_int32=True)
    return PrunedTokens(merged[items, positions], cu_seqlens, positions)
