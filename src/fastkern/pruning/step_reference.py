"""The pruning step's ops in plain PyTorch."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastkern.pruning.reference import masked_rank
from fastkern.runtime.precision import upcast

DROPPED = -1


class Counts(NamedTuple):
    dropped: int
    recycled: int
    centers: int


def counts(tokens: int, rank: int, prune: float, recycle: float, center: float) -> Counts:
    """How many tokens are dropped, how many of those recycled, and how many of those centres."""
    dropped = 0 if rank < 0 else max(min(int(prune * (tokens - rank)), tokens - 1), 0)
    recycled = int(recycle * dropped) if center else 0
    return Counts(dropped, recycled, min(max(int(center * recycled), 1), recycled))


def budget_counts(tokens: int, keep: int, recycle: float, center: float) -> Counts:
    """The counts that leave `keep` tokens. Each centre takes the place of one more dropped one."""
    surplus = max(tokens - keep, 0)
    recyclable = int(recycle * surplus) if center else 0
    centers = min(max(int(center * recyclable), 1), recyclable, keep // 2)
    dropped = surplus + centers
    return Counts(dropped, int(recycle * dropped) if centers else 0, centers)


def _centers_of(tokens: Tensor, centers: int, neighbors: int) -> Tensor:
    """For each of the fp64 tokens, the index of its cluster's centre."""
    count = len(tokens)
    index = torch.arange(count, device=tokens.device)
    is_before = index[None] < index[:, None]
    # Unlike a product, this gives equal tokens exactly equal distances.
    squares = tokens.new_zeros(count, count).masked_scatter_(is_before.T, F.pdist(tokens).square())
    squares = squares + squares.T
    nearest = min(neighbors, count - 1)
    # As logarithms: the density itself underflows even in fp64.
    density = -squares.topk(nearest + 1, largest=False).values.sum(1) / max(nearest, 1)
    is_denser = torch.where(is_before, density >= density[:, None], density > density[:, None])
    apart = torch.where(is_denser, squares, squares.amax(1, keepdim=True)).amin(1)
    merit = density + apart.log() / 2
    chosen = merit.argsort(descending=True, stable=True)[:centers].sort().values
    norms = tokens.square().sum(1)
    lengths = (norms[:, None] * norms[chosen]).sqrt()
    cosines = (norms[:, None] + norms[chosen] - squares[:, chosen]) / (2 * lengths)
    return chosen[cosines.where(lengths > 0, 0).argmax(1)].index_copy_(0, chosen, chosen)


def _targets(visual: Tensor, order: Tensor, sizes: Counts, neighbors: int, spared: int) -> Tensor:
    """One item's targets, given its real tokens from the best score to the worst.

    If the tokens to recycle are not finite, the best `spared` of the dropped ones stay instead.
    """
    targets = order.new_full(visual.shape[:1], DROPPED)
    staying = len(order) - sizes.dropped
    positions = order[staying:][: sizes.recycled].sort().values
    vectors = visual[positions].double()
    if not vectors.isfinite().all():
        staying += spared
    elif sizes.recycled:
        targets[positions] = positions[_centers_of(vectors, sizes.centers, neighbors)]
    return targets.index_copy_(0, order[:staying], order[:staying])


def assign_masked_tokens(
    visual: Tensor,
    attention: Tensor,
    raters: Tensor,
    visual_mask: Tensor | None,
    ranks: Tensor | None,
    cu_seqlens: Tensor | None,
    min_keep: int,
    prune: float,
    recycle: float,
    center: float,
    neighbors: int,
) -> Tensor:
    """Where each token ends up: at its own position, at its cluster's centre, or `DROPPED`.

    A token's score is the sum of the raters' attention to it. Either `ranks` or `cu_seqlens` says
    how many stay. `min_keep` is the least count above 1 in `cu_seqlens`: it sizes the kernels'
    scratch memory.
    """
    batch, tokens, _ = visual.shape
    index = torch.arange(tokens, device=visual.device)
    targets = index.new_empty(batch, tokens)
    for item in range(batch):
        real = index if visual_mask is None else index[visual_mask[item]]
        scores = attention[item, raters[item]][:, real].sum(0, dtype=torch.float64)
        order = real[scores.nan_to_num(0).argsort(descending=True, stable=True)]
        if ranks is not None:
            sizes = counts(len(real), int(ranks[item]), prune, recycle, center)
            spared = sizes.dropped
        else:
            assert cu_seqlens is not None
            keep = int(cu_seqlens[item + 1] - cu_seqlens[item])
            sizes = budget_counts(len(real), keep, recycle, center)
            spared = sizes.centers
        targets[item] = _targets(visual[item], order, sizes, neighbors, spared)
    return targets


def assign_tokens(
    visual: Tensor,
    attention: Tensor,
    ranks: Tensor,
    prune: float,
    recycle: float,
    center: float,
    neighbors: int,
) -> Tensor:
    """`assign_masked_tokens` by rank and with no padding, where every row of `attention` rates."""
    raters = attention.new_ones(attention.shape[:2], dtype=torch.bool)
    options = prune, recycle, center, neighbors
    return assign_masked_tokens(visual, attention, raters, None, ranks, None, 0, *options)


def kept_positions(targets: Tensor, cu_seqlens: Tensor, total: int) -> tuple[Tensor, Tensor]:
    """Each packed row's item and position. Rows that an item has no token for get `DROPPED`."""
    items, positions = (targets.new_full((total,), DROPPED) for _ in range(2))
    index = torch.arange(targets.shape[1], device=targets.device)
    for item, (start, end) in enumerate(pairwise(cu_seqlens.tolist())):
        kept = index[targets[item] == index][: end - start]
        items[start:end], positions[start : start + len(kept)] = item, kept
    return items, positions


def _sums(values: Tensor, targets: Tensor) -> Tensor:
    batch, tokens, width = values.shape
    starts = (tokens + 1) * torch.arange(batch, device=values.device)[:, None]
    # Each item's first row takes what is dropped.
    rows = upcast(values.flatten(0, 1))
    sums = rows.new_full((batch * (tokens + 1), width), -0.0)
    sums.index_add_(0, (starts + targets - DROPPED).flatten(), rows)
    return sums.view(batch, tokens + 1, width)[:, 1:]


def merge_tokens(visual: Tensor, targets: Tensor) -> Tensor:
    """At each position, the sum of the tokens that end up there."""
    return _sums(visual, targets).to(visual.dtype)


def merge_kept_tokens(
    visual: Tensor, targets: Tensor, items: Tensor, positions: Tensor, mean: bool
) -> Tensor:
    """For each item and position, the sum or mean of what ends up there; zeros for `DROPPED`."""
    merged = _sums(visual, targets)[items, positions]
    if mean:
        sizes = _sums(torch.ones_like(visual[..., :1]), targets)[items, positions]
        merged = merged / sizes.clamp(min=1)
    return merged.where(positions[:, None] != DROPPED, 0).to(visual.dtype)


def prune_visual_tokens(
    visual: Tensor,
    attention: Tensor,
    raters: Tensor,
    visual_mask: Tensor | None = None,
    keep: Sequence[int] | None = None,
    merge: str = "sum",
) -> Tensor:
    """The packed tokens that stay under the default fractions."""
    attention = attention.mean(1) if attention.ndim == 4 else attention
    index = torch.arange(visual.shape[1], device=visual.device).expand(visual.shape[:2])
    visual_mask = index >= 0 if visual_mask is None else visual_mask
    inputs, options = (visual, attention, raters, visual_mask), (0.5, 0.5, 0.5, 5)
    if keep is None:
        ranks = masked_rank(attention, 0.0, raters, visual_mask)
        targets = assign_masked_tokens(*inputs, ranks, None, 0, *options)
        items, positions = (targets == index).nonzero().T
    else:
        cu_seqlens = torch.tensor(list(accumulate(keep, initial=0)))
        targets = assign_masked_tokens(*inputs, None, cu_seqlens, 0, *options)
        items, positions = kept_positions(targets, cu_seqlens, sum(keep))
    return merge_kept_tokens(visual, targets, items, positions, merge == "mean")
