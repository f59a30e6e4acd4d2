"""Error feedback: each block of 8 columns makes up for the errors of those encoded before it.

With the Hessian H = L Lᵀ, a layer's loss for a weight error E is |E L|². A block of E L's columns
holds only the errors of that block and later ones, so encoding runs from the last to the first.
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


def search(
    rows: Tensor, scales: Tensor, factor: Tensor, codebooks: Tensor, beam: int
) -> tuple[Tensor, Tensor]:
    """Encodes rotated rows `(count, width)` whose RMS is 1 or 0, with a scale for each 8 weights.

    Returns the indices `(stages, count * width / 8)` and the scale that best fits each row.
    """
    entries, width = codebooks.float(), rows.shape[1]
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
    wanted = rows @ factor
    found = wanted - weighted_errors
    fits = (wanted * found).sum(1) / found.square().sum(1)
    return indices.flatten(1), fits.nan_to_num(0.0, 0.0, 0.0)
