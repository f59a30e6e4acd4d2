"""Finds the indices whose entries sum closest to each vector."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from fastkern.codec import native_search
from fastkern.codec.format import D_SUB, ENTRIES
from fastkern.runtime import autocast

DEFAULT_BEAM = 32
# Candidates scored at once: 256 MB on a GPU, and what a CPU's cache holds.
_CANDIDATES = {"cpu": 2**19}
_ACCELERATOR_CANDIDATES = 2**26


def _with_norms(vectors: Tensor, norm_first: bool) -> Tensor:
    norms = vectors.square().sum(-1, keepdim=True)
    ones = torch.ones_like(norms)
    return torch.cat([vectors, norms, ones] if norm_first else [-2 * vectors, ones, norms], -1)


def _search(vectors: Tensor, codebooks: Tensor, targets: Tensor, beam: int) -> Tensor:
    residuals = vectors[:, None]
    choices = []
    for stage, (entries, target) in enumerate(zip(codebooks, targets, strict=True), start=1):
        distances = _with_norms(residuals, norm_first=True) @ target
        # Each entry continues only its best path. Choosing among 256 is far quicker than among
        # all pairs, and what it drops are mostly near-copies of paths that stay.
        keep = 1 if stage == len(codebooks) else beam
        codes = distances.amin(1).topk(keep, largest=False, sorted=False).indices
        parents = distances.gather(2, codes[:, None].expand(-1, residuals.shape[1], -1)).argmin(1)
        residuals = residuals.gather(1, parents[..., None].expand(-1, -1, D_SUB)) - entries[codes]
        choices.append((codes, parents))
    path = torch.zeros_like(choices[-1][0])
    found = []
    for codes, parents in reversed(choices):
        found.append(codes.gather(1, path))
        path = parents.gather(1, path)
    return torch.cat(found[::-1], 1).T.to(torch.uint8)


def portable_search(vectors: Tensor, codebooks: Tensor, beam: int) -> Tensor:
    codebooks = codebooks.float()
    # One product of [r, |r|², 1] with [-2c, 1, |c|²] gives the squared distance.
    targets = _with_norms(codebooks, norm_first=False).mT.contiguous()
    budget = _CANDIDATES.get(vectors.device.type, _ACCELERATOR_CANDIDATES)
    # A narrow beam has few candidates, but as many other temporaries.
    count = max(budget // (max(beam, 8) * ENTRIES * vectors.shape[:-2].numel()), 1)
    search = partial(_search, beam=beam)
    each = torch.vmap(search) if vectors.ndim == 3 else search
    with autocast.suspended(vectors.device):
        return torch.cat(
            [each(chunk, codebooks, targets) for chunk in vectors.split(count, -2)], -1
        )


def beam_search(vectors: Tensor, codebooks: Tensor, beam: int) -> Tensor:
    """Indices `(stages, count)` for fp32 vectors `(count, 8)`. A beam of 1 is greedy.

    Both arguments, and then the result, may have a batch axis in front.
    """
    if not (vectors.is_cpu and (built := native_search.library())):
        return portable_search(vectors, codebooks, beam)
    search = partial(native_search.beam_search, built, beam=beam)
    if vectors.ndim == 3:
        return torch.stack(list(map(search, vectors, codebooks)))
    return search(vectors, codebooks)
