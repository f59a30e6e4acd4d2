"""Trains codebooks for unit Gaussian vectors, which is what rotated, scaled weights resemble."""

from __future__ import annotations

import torch
from torch import Tensor
from tqdm.auto import trange

from fastkern.codec.format import D_SUB, ENTRIES, stages_for
from fastkern.codec.grid import round_to_grid
from fastkern.codec.reference import sum_entries
from fastkern.codec.search import DEFAULT_BEAM, beam_search
from fastkern.runtime.checks import as_count

_KMEANS_ROUNDS = 20


def _refine(codebooks: Tensor, vectors: Tensor, beam: int) -> Tensor:
    """Assigns the vectors, then moves all stages' entries by one least-squares step."""
    indices = beam_search(vectors, codebooks, beam)
    errors = (vectors - sum_entries(codebooks, indices)).cpu().double()
    # On the CPU, because a GPU's `index_add_` sums in no fixed order.
    stages, unknowns = len(codebooks), len(codebooks) * ENTRIES
    used = indices.cpu().long() + ENTRIES * torch.arange(stages)[:, None]
    pairs = (used[:, None] * unknowns + used).flatten()
    gram = pairs.bincount(minlength=unknowns**2).view(unknowns, unknowns)
    error_sums = errors.new_zeros(unknowns, D_SUB).index_add_(
        0, used.flatten(), errors.repeat(stages, 1)
    )
    # A constant can move freely between stages, so the system needs a ridge.
    update: Tensor = torch.linalg.solve(gram + torch.eye(unknowns, dtype=torch.float64), error_sums)
    return codebooks + update.view_as(codebooks).to(codebooks)


def _kmeans_by_stage(vectors: Tensor, stages: int) -> Tensor:
    found = []
    for stage in range(stages):
        codebook = vectors[None, stage * ENTRIES : (stage + 1) * ENTRIES]
        for _ in range(_KMEANS_ROUNDS):
            codebook = _refine(codebook, vectors, beam=1)
        vectors = vectors - sum_entries(codebook, beam_search(vectors, codebook, beam=1))
        found.append(codebook)
    return torch.cat(found)


def train_codebooks(
    bits: int,
    *,
    rounds: int = 60,
    samples: int = 2**16,
    seed: int = 0,
    device: torch.device | str = "cpu",
    progress: bool = True,
) -> Tensor:
    """Trains codebooks on unit Gaussians: k-means stage by stage, then all stages jointly.

    The entries are rounded to multiples of 1/16, which the quickest product needs.

    Args:
        bits: Per weight: 2, 3 or 4.
        rounds: Of joint refinement.
        samples: Fresh vectors per round, at least `256 * bits`.
        seed: Chooses the vectors. The global random state is not touched.
        device: Where the search runs.
        progress: Shows a bar on stderr.

    Returns:
        fp16 `(bits, 256, 8)` on `device`, for the `codebooks` argument of `encode`.

    Raises:
        TypeError: A count is no integer.
        ValueError: An option is out of range.
    """
    stages = stages_for(bits)
    rounds = as_count("rounds", rounds, min=0)
    samples = as_count("samples", samples, min=stages * ENTRIES)
    generator = torch.Generator().manual_seed(as_count("seed", seed, min=0))

    def draw() -> Tensor:
        return torch.randn(samples, D_SUB, generator=generator, dtype=torch.float32).to(device)

    codebooks = _kmeans_by_stage(draw(), stages)
    for _ in trange(rounds, desc=f"Training {bits}-bit codebooks", disable=not progress):
        codebooks = _refine(codebooks, draw(), DEFAULT_BEAM)
    return round_to_grid(codebooks.half())
