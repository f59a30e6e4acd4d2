"""The raters' attention from queries and keys, for models whose own attention shows none."""

from __future__ import annotations

import torch
from torch import Tensor

from fastkern.pruning import checks, planning, reference, samples
from fastkern.runtime import autocast
from fastkern.runtime.checks import FLOATS
from fastkern.runtime.op import Batch, Gradient, Op
from fastkern.runtime.registry import register

_OPTIONAL = ("query_positions", "visual_positions", "key_mask")

RATER_ATTENTION = Op(
    "rater_attention",
    {
        **dict.fromkeys(("query", "key", "raters"), "Tensor"),
        **dict.fromkeys(_OPTIONAL, "Tensor?"),
        "causal": "bool",
        "scale": "SymFloat",
    },
    checks.rater_attention,
    reference.rater_attention,
    planning.rater_attention,
    backward=Gradient.OPAQUE_REFERENCE,
    batch=Batch(("query", "key", "raters", *_OPTIONAL), core_ndim=3),
)


@register(
    samples.rater_attention,
    reference.rater_attention,
    max_sizes={"batch": 2, "tokens": 100, "texts": 40, "key_heads": 2, "group": 3, "width": 80},
)
def rater_attention(
    query: Tensor,
    key: Tensor,
    raters: Tensor,
    query_positions: Tensor | None = None,
    visual_positions: Tensor | None = None,
    key_mask: Tensor | None = None,
    causal: bool = True,
    scale: float | None = None,
) -> Tensor:
    """Computes the raters' attention to the visual tokens, averaged over the heads.

    Each softmax runs over all the keys that its query sees, as the layer's own does. Only the
    raters' rows are computed, no head's matrix is stored, and nothing waits for the GPU.

    Args:
        query: The text's queries `(batch, heads, T, width)` in fp16, bf16 or fp32, after any
            rotary embedding.
        key: The whole sequence's keys `(batch, key_heads, S, width)` in the same dtype. Under
            autocast it may have another of the three, and both are then cast to autocast's. Each
            key head serves `heads // key_heads` neighbouring query heads.
        raters: bool `(batch, T)`, from `select_raters`.
        query_positions: int64 `(batch, T)`: each query's index among the keys, for `causal`. By
            default the queries are the last T.
        visual_positions: int64 `(batch, V)`: each visual token's index among the keys, or -1 for
            padding. By default every key is one. On a GPU, S or more gives the raters NaN.
        key_mask: bool `(batch, S)`, False for padding.
        causal: Whether a query sees only the keys up to its own position.
        scale: The factor of the logits, by default `width ** -0.5`.

    Returns:
        fp32 `(batch, T, V)`, as `prune_visual_tokens` takes it. It is 0 in the rows of text that is
        no rater, and for padding and other tokens that a rater does not see.

    Raises:
        TypeError: An argument has another type or dtype.
        ValueError: The shapes or devices do not match, or the key heads do not divide the heads.
        IndexError: On the CPU, a visual position is S or more.
    """
    checks.check_heads(query, key)
    if query.dtype != key.dtype and key.dtype in FLOATS and autocast.is_enabled(query.device):
        dtype = torch.get_autocast_dtype(query.device.type)
        query, key = query.to(dtype), key.to(dtype)
    per_token = raters, query_positions, visual_positions, key_mask
    dense = [each.contiguous() if isinstance(each, Tensor) else each for each in per_token]
    scale = query.shape[3] ** -0.5 if scale is None else scale
    attention: Tensor = RATER_ATTENTION(query, key, *dense, causal, scale)
    return attention
