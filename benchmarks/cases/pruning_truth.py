"""Test matrices, and pruning as its paper states it: slowly, literally and in float64."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

KINDS = ("uniform", "low-rank", "repeated", "sharp", "flat", "geometric")
# What fp32 sums may add to the last rounding, as a share of a value's typical size.
FP32_NOISE = 4e-6


def matrices(kind: str, batch: int, rows: int, columns: int, seed: int = 0) -> Tensor:
    """In fp32 on the CPU. Only the first kind is of full rank; the others' ranks vary by item."""
    generator = torch.Generator().manual_seed(seed)
    side = min(rows, columns)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float64)

    def one(item: int) -> Tensor:
        share = (item + 1) / (batch + 1)
        rank = math.ceil(share * side)
        if kind == "uniform":
            return F.normalize(torch.special.ndtr(normal(rows, columns)), p=1)
        if kind == "low-rank":
            return normal(rows, rank) @ normal(rank, columns)
        if kind == "repeated":
            return normal(rank, columns)[torch.arange(rows) % rank]
        if kind == "geometric":
            left, right = (torch.linalg.qr(normal(size, side)).Q for size in (rows, columns))
            return left * torch.logspace(0, -5.3 - 5 * share, side, dtype=torch.float64) @ right.T
        head, temperature = 2 + item % 4, {"sharp": 0.05, "flat": 4}[kind]
        return (normal(rows, head) @ normal(head, columns) / temperature).softmax(1)

    return torch.stack([one(item) for item in range(batch)]).float()


def rank(A: Tensor, rtol: float | None = None, margin: float = 1.0) -> Tensor:
    """The singular values above `margin` times the threshold."""
    values = torch.linalg.svdvals(A.cpu().double())
    threshold = (rtol or max(A.shape[-2:]) * 2.0**-23) * values[..., :1]
    return (values > margin * threshold).sum(-1).to(A.device)


def scores(patches: Tensor, text: Tensor, kept: Tensor) -> Tensor:
    rows = torch.take_along_dim(patches.double(), kept.long()[..., None], 1)
    return rows @ text.double().mT / patches.shape[2] ** 0.5


def raters(visual: Tensor, text: Tensor) -> Tensor:
    relevance = (visual.double() @ text.double().mT).softmax(-1).mean(-2)
    return relevance >= relevance.mean(-1, keepdim=True)


def text_attention(
    query: Tensor, key: Tensor, is_seen: Tensor, scale: float | None = None
) -> Tensor:
    """The heads' mean `(batch, T, S)`. `is_seen` is bool and broadcasts to that shape."""
    heads, width = query.shape[1], query.shape[3]
    total = torch.zeros((), dtype=torch.float64, device=query.device)
    for head in range(heads):
        keys = key[:, head // (heads // key.shape[1])].double()
        logits = query[:, head].double() @ keys.mT * (scale or width**-0.5)
        total = total + logits.where(is_seen, -math.inf).softmax(2).where(is_seen, 0)
    return total / heads


def _clusters(tokens: dict[int, Tensor], centers: int, neighbors: int) -> dict[int, list[int]]:
    """Each centre's members. Densities are logarithms, because they underflow even in float64."""
    vectors, density, merit = torch.stack(list(tokens.values())), {}, {}
    distances = {
        i: dict(zip(tokens, (vectors - tokens[i]).norm(dim=1).tolist(), strict=True))
        for i in tokens
    }
    for i in tokens:
        nearest = sorted(distances[i][j] ** 2 for j in tokens if j != i)[:neighbors]
        density[i] = -sum(nearest) / max(len(nearest), 1)
    for i in tokens:
        to_denser = [distances[i][j] for j in tokens if (density[j], -j) > (density[i], -i)]
        apart = min(to_denser, default=max(distances[i].values()))
        merit[i] = density[i] + (math.log(apart) if apart else -math.inf)
    chosen = sorted(sorted(tokens, key=lambda i: (-merit[i], i))[:centers])
    members = {center: [center] for center in chosen}
    others = torch.stack([tokens[center] for center in chosen])
    for i in tokens.keys() - members.keys():
        members[chosen[F.cosine_similarity(tokens[i], others).argmax()]].append(i)
    return members


def _centers(dropped: int, recycle_fraction: float, center_fraction: float) -> int:
    recycled = int(recycle_fraction * dropped)
    return max(int(center_fraction * recycled), 1) if recycled and center_fraction else 0


def prune(
    visual: Tensor,
    attention: Tensor,
    is_rater: Tensor,
    prune_fraction: float = 0.5,
    recycle_fraction: float = 0.5,
    center_fraction: float = 0.5,
    neighbors: int = 5,
    keep: int | None = None,
    merge: str = "sum",
) -> dict[int, Tensor]:
    """One item's tokens by position, in order."""
    tokens, rated = visual.cpu().double(), attention[is_rater].cpu().double()
    score = rated.mean(0).tolist()
    order = sorted(range(len(tokens)), key=lambda i: (-score[i], i))
    if keep is None:
        dropped = min(int(prune_fraction * (len(tokens) - int(rank(rated)))), len(tokens) - 1)
        centers = _centers(dropped, recycle_fraction, center_fraction)
    else:
        centers = min(_centers(len(tokens) - keep, recycle_fraction, center_fraction), keep // 2)
        dropped = len(tokens) - keep + centers
    kept, losers = order[: len(order) - dropped], order[len(order) - dropped :]
    result = {i: tokens[i] for i in kept}
    if centers:
        recycled = {i: tokens[i] for i in losers[: int(recycle_fraction * dropped)]}
        for center, members in _clusters(recycled, centers, neighbors).items():
            result[center] = tokens[members].sum(0) / (len(members) if merge == "mean" else 1)
    return dict(sorted(result.items()))


def prune_many(
    visual: Tensor,
    rated: Tensor,
    keep: int | None = None,
    dtype: torch.dtype = torch.float64,
    rank_of: Callable[[Tensor], Tensor] = rank,
) -> tuple[Tensor, Tensor]:
    """`prune` with its default fractions and in whole matrices, for thousands of tokens.

    `rated` holds the raters' rows alone. Returns the tokens and their positions.
    """
    tokens, order = visual.to(dtype), rated.to(dtype).sum(0).argsort(descending=True, stable=True)
    if keep is None:
        dropped = (len(tokens) - int(rank_of(rated))) // 2
        centers = dropped // 4
    else:
        centers = min((len(tokens) - keep) // 4, keep // 2)
        dropped = len(tokens) - keep + centers
    kept, recycled = order[:-dropped], order[-dropped:][: dropped // 2].sort().values
    vectors = tokens[recycled]
    products = vectors @ vectors.T
    norms = products.diagonal()
    squares = (norms[:, None] + norms - 2 * products).clamp(min=0)
    density = -squares.topk(6, largest=False).values.sum(1) / 5
    apart = squares.where(density > density[:, None], squares.amax(1, keepdim=True)).amin(1)
    chosen = (density + apart.log() / 2).topk(centers).indices
    clusters = (products[:, chosen] * norms[chosen].rsqrt()).argmax(1)
    sums = vectors.new_zeros(centers, vectors.shape[1]).index_add_(0, clusters, vectors)
    positions, rows = torch.cat([kept, recycled[chosen]]).sort()
    return torch.cat([tokens[kept], sums])[rows], positions
