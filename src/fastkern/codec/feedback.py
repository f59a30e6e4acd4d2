"""Error feedback: each block of 8 columns makes up for the errors of those encoded before it.

With the Hessian H = L Lᵀ, a layer's loss for a weight error E is |E L|². A block of E L's columns
holds only the errors of that block and later ones, so encoding runs from the last to the first.
Coordinate descent then lets each block also make up for those encoded after it.
"""

from __future__ import annotations

import torch
from torch import Tensor

from fastkern.codec import reference
from fastkern.codec.format import D_SUB, padded_width
from fastkern.codec.search import beam_search
from fastkern.runtime.checks import FLOATS, check_dtype, check_is_tensor, check_shape

# Added to the diagonal: a share of its typical entry, and one of each entry for its rounding.
_DAMPING, _OWN_DAMPING = 0.05, 0.01
# Errors reach the columns outside their panel in one product.
_PANEL = 128
_ROWS_AT_ONCE = 1024
_DESCENT_PASSES, _DESCENT_BEAM = 2, 8
_GAINS, _WEIGHTS_PER_ROW_TRIED = (1.0, -1.0, 1.04, -1.04), 3072


def check_hessian(hessian: Tensor, columns: int) -> None:
    check_is_tensor("hessian", hessian)
    check_dtype("hessian", hessian, [*FLOATS, torch.float64])
    check_shape("hessian", hessian, (columns, columns))
    if hessian.is_meta:
        raise ValueError("hessian must hold values, got a tensor on the meta device")
    if bad := int((~hessian.isfinite()).sum()):
        raise ValueError(f"hessian must be finite, got {bad} NaN or infinite values")
    asymmetry = float((hessian - hessian.T).abs().max())
    if asymmetry > 0.01 * float(hessian.abs().max()):
        raise ValueError(f"hessian must be symmetric, got {asymmetry:.3g} between mirrored entries")


def typical_entry(hessian: Tensor) -> Tensor:
    """Of the diagonal. A few channels can be a million times the others, so the mean is none."""
    diagonal = hessian.diagonal().double()
    return diagonal[diagonal > 0].median().nan_to_num(1.0)


def damped(hessian: Tensor) -> tuple[Tensor, Tensor]:
    """A positive definite float64 copy whose typical diagonal entry is 1, and its divisor."""
    typical = typical_entry(hessian)
    result = hessian.to(torch.float64, copy=True).div_(typical)
    result.diagonal().mul_(1 + _OWN_DAMPING).add_(_DAMPING)
    return result, typical


def cholesky(hessian: Tensor) -> Tensor:
    factor: Tensor
    factor, failed = torch.linalg.cholesky_ex(hessian)
    if failed:
        raise ValueError("hessian must be positive semi-definite, got a negative eigenvalue")
    return factor


def rotated_factor(hessian: Tensor, signs: Tensor) -> Tensor:
    """L in fp32, for rotated and padded rows."""
    columns, width = len(signs), padded_width(len(signs))
    padded = signs.new_zeros(width, width, dtype=torch.float64)
    padded[:columns, :columns] = damped(hessian.detach().to(signs.device))[0]
    # A massive channel, such as an attention sink's, would claim all of each block's bits.
    limits = (2 * columns / padded.diagonal()).clamp(max=1).sqrt()
    padded.mul_(limits).mul_(limits[:, None])
    # No input reaches the padding, so it may take any error.
    padded.diagonal()[columns:] = _DAMPING
    signs = torch.cat([signs, signs.new_ones(width - columns)])
    for rows in (*padded.split(_ROWS_AT_ONCE), *padded.T.split(_ROWS_AT_ONCE)):
        rows.copy_(reference.rotate(rows, signs))
    return cholesky(padded).float()


def _descend(
    indices: Tensor,
    weighted_errors: Tensor,
    scales: Tensor,
    factor: Tensor,
    entries: Tensor,
    beam: int,
) -> None:
    """Searches a panel's blocks again, and keeps each change that lowers its row's loss.

    `indices`, `scales` and the rows of `factor` are the panel's. The first two arguments change.
    """

    def decoded(chosen: Tensor) -> Tensor:
        return reference.sum_entries(entries, chosen.flatten(1)).view(*scales.shape, D_SUB)

    slopes = (weighted_errors @ factor.T).view(*scales.shape, D_SUB)
    hessian = factor.double() @ factor.double().T
    blocks = hessian.view(scales.shape[1], D_SUB, -1, D_SUB).diagonal(0, 0, 2).movedim(-1, 0)
    own = torch.linalg.cholesky_ex(blocks).L
    inverse = torch.linalg.solve_triangular(own, torch.eye(D_SUB).to(own), upper=False)
    hessian, own, inverse = hessian.float(), own.float(), inverse.float()
    # Few blocks change, so all are searched at once, as if the others stayed.
    current, divisors = decoded(indices), scales.where(scales > 0, 1.0)[..., None]
    wanted = current.transpose(0, 1) @ own + (slopes / divisors).transpose(0, 1) @ inverse.mT
    proposed = beam_search(wanted, entries @ own[:, None], beam).movedim(0, -1)
    changes = (decoded(proposed) - current) * scales[..., None]
    costs = (changes.transpose(0, 1) @ own).square().sum(-1) / 2
    for change, slope, cost, reach in zip(
        changes.unbind(1), slopes.unbind(1), costs, hessian.split(D_SUB), strict=True
    ):
        change.mul_((change * slope).sum(1).gt(cost)[:, None])
        slopes.flatten(1).addmm_(change, reach, alpha=-1)
    indices.copy_(proposed.where(changes.any(-1), indices))
    weighted_errors.addmm_(changes.flatten(1), factor, alpha=-1)


def _feed_back(
    rows: Tensor, scales: Tensor, factor: Tensor, entries: Tensor, beam: int
) -> tuple[Tensor, Tensor]:
    """The indices `(stages, count, width / 8)`, and E L."""
    width = rows.shape[1]
    errors = torch.empty_like(rows)
    weighted_errors = torch.zeros_like(rows)
    indices = rows.new_empty(len(entries), len(rows), width // D_SUB, dtype=torch.uint8)
    for first in reversed(range(0, width, _PANEL)):
        panel = slice(first, min(first + _PANEL, width))
        for start in reversed(range(panel.start, panel.stop, D_SUB)):
            block, reached = slice(start, start + D_SUB), slice(first, start + D_SUB)
            own, scale = factor[block, block], scales[:, start // D_SUB, None]
            wanted = torch.addmm(weighted_errors[:, block], rows[:, block], own)
            chosen = beam_search(wanted / scale.where(scale > 0, 1.0), entries @ own, beam)
            indices[..., start // D_SUB] = chosen
            errors[:, block] = rows[:, block] - scale * reference.sum_entries(entries, chosen)
            weighted_errors[:, reached].addmm_(errors[:, block], factor[block, reached])
        weighted_errors[:, :first].addmm_(errors[:, panel], factor[panel, :first])
    return indices, weighted_errors


def row_gains(width: int) -> tuple[float, ...]:
    """A row is encoded at each of these multiples. In a wide one, luck evens out."""
    return _GAINS[: max(_WEIGHTS_PER_ROW_TRIED // width, 1)]


def search(
    rows: Tensor, scales: Tensor, factor: Tensor, codebooks: Tensor, beam: int
) -> tuple[Tensor, Tensor]:
    """Encodes rotated rows `(count, width)` whose RMS is 1 or 0, with a scale for each 8 weights.

    Returns the indices `(stages, count * width / 8)` and the scale that best fits each row.
    """
    entries, (count, width) = codebooks.float(), rows.shape
    gains = rows.new_tensor(row_gains(width))[:, None]
    multiples = (rows * gains[..., None]).flatten(0, 1)
    indices, weighted_errors = _feed_back(
        multiples, scales.repeat(len(gains), 1), factor, entries, beam
    )
    losses = weighted_errors.norm(dim=1).view(-1, count) / gains.abs()
    best = losses.argmin(0) * count + torch.arange(count, device=rows.device)
    indices, weighted_errors = indices[:, best], weighted_errors[best]
    for first in [*range(0, width, _PANEL)] * _DESCENT_PASSES:
        end = first + _PANEL
        own_blocks = slice(first // D_SUB, end // D_SUB)
        _descend(
            indices[..., own_blocks],
            weighted_errors[:, :end],
            scales[:, own_blocks],
            factor[first:end, :end],
            entries,
            min(beam, _DESCENT_BEAM),
        )
    wanted = rows @ factor
    found = wanted * gains[best // count] - weighted_errors
    fits = (wanted * found).sum(1) / found.square().sum(1)
    return indices.flatten(1), fits.nan_to_num(0.0, 0.0, 0.0)
