"""The pruning ops in plain PyTorch."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastkern.runtime import autocast, torch_compat
from fastkern.runtime.precision import upcast

NO_RANK = -1
"""The rank of a matrix that holds NaN or inf."""
DROPPED = -1
_EPSILON = 2.0**-23


def matrix_rank(A: Tensor, rtol: float, real_rows: Tensor | None) -> Tensor:
    """Rows that are not `real_rows` must be zero. They do not count towards the default `rtol`."""
    rows, columns = A.shape[-2:]
    wide = A.double() if rows <= columns else A.double().mT
    gram = wide @ wide.mT
    is_bad = ~gram.diagonal(dim1=-2, dim2=-1).sum(-1).isfinite()
    longer: Tensor | int = max(rows, columns)
    if real_rows is not None:
        longer = real_rows.sum(-1, keepdim=True).clamp(min=columns).double()
        is_bad |= ~real_rows.any(-1)
    squares = torch.linalg.eigvalsh(gram.nan_to_num_(0, 0, 0))
    counts: Tensor = (squares > (rtol or longer * _EPSILON) ** 2 * squares[..., -1:]).sum(-1)
    return counts.masked_fill_(is_bad, NO_RANK)


def sketch_rank(A: Tensor) -> Tensor:
    return matrix_rank(A, 0.0, None)


def prune_counts(ranks: Tensor, tokens: int) -> Tensor:
    return ((tokens - ranks) // 2).clamp(min=0).masked_fill(ranks == NO_RANK, 0).int()


def estimate_prune_counts(P: Tensor, n_vis_tokens: int) -> Tensor:
    return prune_counts(sketch_rank(P), n_vis_tokens)


def sparse_vision_attn(patch_tokens: Tensor, text_embeds: Tensor, kept_indices: Tensor) -> Tensor:
    batch, patches, width = patch_tokens.shape
    is_outside = (kept_indices < 0) | (kept_indices >= patches)
    # Tracing a backward pass does not count as compiling in torch 2.11, but passes subclasses.
    has_values = not torch.compiler.is_compiling() and type(kept_indices) is Tensor
    has_values = has_values and not torch_compat.are_transforms_active()
    if kept_indices.is_cpu and has_values and is_outside.any():
        found = int(kept_indices[is_outside][0])
        raise IndexError(f"kept_indices must lie in [0, {patches}), got {found}")
    rows = patch_tokens if patches else F.pad(patch_tokens, (0, 0, 0, 1))
    items = torch.arange(batch, device=rows.device)[:, None]
    kept = rows[items, kept_indices.masked_fill(is_outside, 0)]
    # Elsewhere, fp32 products follow settings such as TF32.
    wide = torch.promote_types(kept.dtype, torch.float32) if kept.is_cpu else torch.float64
    with autocast.suspended(kept.device):
        scores = kept.to(wide) @ text_embeds.to(wide).mT * width**-0.5
    result: Tensor = scores.masked_fill(is_outside[..., None], torch.nan).to(kept.dtype)
    return result


class Counts(NamedTuple):
    dropped: int
    recycled: int
    centers: int


def counts(tokens: int, rank: int, prune: float, recycle: float, center: float) -> Counts:
    """How many tokens are dropped, how many of those recycled, and how many of those centres."""
    dropped = 0 if rank < 0 else max(min(int(prune * (tokens - rank)), tokens - 1), 0)
    recycled = int(recycle * dropped) if center else 0
    return Counts(dropped, recycled, min(max(int(center * recycled), 1), recycled))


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


def assign_tokens(
    visual: Tensor,
    attention: Tensor,
    ranks: Tensor,
    prune: float,
    recycle: float,
    center: float,
    neighbors: int,
) -> Tensor:
    """Where each token ends up: at its own position, at its cluster's centre, or `DROPPED`.

    A token's score is the sum of its column of `attention`.
    """
    batch, tokens, _ = visual.shape
    order = attention.sum(1, dtype=torch.float64).argsort(descending=True, stable=True)
    targets = torch.arange(tokens, device=visual.device).repeat(batch, 1)
    for item, rank in enumerate(ranks.tolist()):
        dropped, recycled, centers = counts(tokens, rank, prune, recycle, center)
        worst = order[item, tokens - dropped :]
        positions = worst[:recycled].sort().values
        vectors = visual[item, positions].double()
        if vectors.isfinite().all():
            targets[item, worst] = DROPPED
            if recycled:
                targets[item, positions] = positions[_centers_of(vectors, centers, neighbors)]
    return targets


def merge_tokens(visual: Tensor, targets: Tensor) -> Tensor:
    """At each position, the sum of the tokens that end up there."""
    batch, tokens, width = visual.shape
    starts = (tokens + 1) * torch.arange(batch, device=visual.device)[:, None]
    # Each item's first row takes what is dropped.
    rows = upcast(visual.flatten(0, 1))
    sums = rows.new_full((batch * (tokens + 1), width), -0.0)
    sums.index_add_(0, (starts + targets - DROPPED).flatten(), rows)
    return sums.view(batch, tokens + 1, width)[:, 1:].to(visual.dtype)


def prune_visual_tokens(visual: Tensor, attention: Tensor, raters: Tensor) -> Tensor:
    """The packed tokens that stay under the default options."""
    rated = (attention.mean(1) if attention.ndim == 4 else attention).where(raters[..., None], 0)
    targets = assign_tokens(visual, rated, matrix_rank(rated, 0.0, raters), 0.5, 0.5, 0.5, 5)
    stays = targets == torch.arange(visual.shape[1], device=visual.device)
    return merge_tokens(visual, targets)[stays]


def pack_varlen_batch(token_list: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    offsets = list(accumulate((tokens.shape[0] for tokens in token_list), initial=0))
    packed = torch.cat(list(token_list))
    return packed, torch.tensor(offsets, dtype=torch.int32, device=packed.device)
