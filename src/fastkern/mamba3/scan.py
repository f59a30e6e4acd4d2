"""The chunked scan in plain PyTorch. A back end replaces this function and nothing else."""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

Scan = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, int], tuple[Tensor, Tensor]]


def in_chunks(values: Tensor, chunk: int) -> Tensor:
    """`(batch, heads, length, ...)` as `(batch, heads, chunks, chunk, ...)`, padded with zeros."""
    padding = (0, 0) * (values.ndim - 3) + (0, -values.shape[2] % chunk)
    return torch.unflatten(F.pad(values, padding), 2, (-1, chunk))


def chunk_factors(coefficients: Tensor, chunk: int, rank: int) -> tuple[Tensor, Tensor, Tensor]:
    """With a row per token and rank: each key's weight for each query, and two columns.

    Those are the decay from the chunk's start, and each key's weight at its end.
    """
    log_decay, own, later = in_chunks(coefficients, chunk).unbind(-1)
    # Each span is summed by itself: a difference of running sums would lose the small ones.
    spans = log_decay[..., None].expand(*log_decay.shape, chunk).tril(-1).cumsum(-2)
    weights = spans.exp() * later[..., None, :]
    mask = (weights.tril(-1) + own.diag_embed()).repeat_interleave(rank, -1)
    factors = mask, log_decay.cumsum(-1).exp()[..., None], weights[..., -1, :, None]
    mask, from_start, to_end = (each.repeat_interleave(rank, -2) for each in factors)
    return mask, from_start, to_end


def chunked_scan(
    q: Tensor, k: Tensor, v: Tensor, coefficients: Tensor, state: Tensor, chunk: int
) -> tuple[Tensor, Tensor]:
    """With `U = v[t].T @ k[t]` and `(log_decay, own, later) = coefficients[t]`, each token does:

        state = exp(log_decay) * state
        out[t] = q[t] @ (state + own * U).T
        state = state + later * U

    `q` and `k` are `(batch, heads, length, rank, N)`, and `v` and `out` end in P instead.
    `coefficients` is `(batch, heads, length, 3)`, and `state` is `(batch, heads, P, N)`.
    Returns `out` and the state.
    """
    length, rank = q.shape[2:4]
    chunk = min(chunk, length)
    q, k, v = (in_chunks(each, chunk).flatten(3, 4) for each in (q, k, v))
    mask, from_start, to_end = chunk_factors(coefficients, chunk, rank)
    increments, starts = v.mT @ (k * to_end), []
    for increment, decay in zip(
        increments.unbind(2), from_start[..., -1:, :].unbind(2), strict=True
    ):
        starts.append(state)
        state = decay * state + increment
    out = (q @ k.mT * mask) @ v + q @ torch.stack(starts, 2).mT * from_start
    return out.unflatten(3, (chunk, rank)).flatten(2, 3)[:, :, :length], state
