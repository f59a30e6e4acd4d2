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

# About the RMS that each stage's entries end with.
_SIZES = {2: (0.8, 0.6), 3: (0.84, 0.61, 0.33), 4: (0.89, 0.64, 0.335, 0.17)}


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


def _e8_entries() -> Tensor:
    """The E8 lattice's 240 shortest vectors, with an RMS of 1, and 16 of the next length."""
    axes = torch.cat([torch.eye(D_SUB), -torch.eye(D_SUB)])
    pairs = 2 * axes[torch.combinations(torch.arange(len(axes)))].sum(1)
    signs = torch.cartesian_prod(*[torch.tensor([-1.0, 1.0])] * D_SUB)
    return torch.cat([pairs[pairs.any(1)], signs[signs.prod(1) > 0], 4 * axes]).float()


def _start(stages: int, generator: torch.Generator) -> Tensor:
    """From k-means' less even entries, refinement ends with 1 to 3% more error."""
    noise = torch.randn(stages, D_SUB, D_SUB, generator=generator, dtype=torch.float32)
    rotations: Tensor = torch.linalg.qr(noise).Q
    return _e8_entries() @ rotations * noise.new_tensor(_SIZES[stages]).view(-1, 1, 1)


def train_codebooks(
    bits: int,
    *,
    rounds: int = 60,
    samples: int = 2**16,
    seed: int = 0,
    device: torch.device | str = "cpu",
    progress: bool = True,
) -> Tensor:
    """Trains codebooks on unit Gaussians: all stages jointly, from rotations of the E8 lattice.

    The entries are rounded to multiples of 1/16, which the quickest product needs.

    Args:
        bits: Per weight: 2, 3 or 4.
        rounds: Of joint refinement.
        samples: Fresh vectors per round, at least `256 * bits`.
        seed: Chooses the rotations and the vectors. The global random state is not touched.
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

    codebooks = _start(stages, generator).to(device)
    for _ in trange(rounds, desc=f"Training {bits}-bit codebooks", disable=not progress):
        codebooks = _refine(codebooks, draw(), DEFAULT_BEAM)
    return round_to_grid(codebooks.half())
