"""Error against float64, in units in the last place (ULP) of the result's dtype."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

WORST = 1e6
"""Where errors are capped. asv ignores NaN, and one inf makes `asv publish` run for ever."""
_CHUNK = 2**24


class Truth(NamedTuple):
    values: torch.Tensor
    """In float64."""
    dtype: torch.dtype
    """The dtype that the result must have."""
    least_unit: torch.Tensor | float = 0.0
    """An absolute error that counts as one ULP wherever the ULP is smaller."""
    rounded: torch.Tensor | None = None
    """The result itself, for ops that define it exactly."""


class Errors(NamedTuple):
    max_ulp: float
    mean_ulp: float
    p99_ulp: float
    relative_l2: float
    cosine: float
    ulp_from_rounded: float | None = None


NO_RESULT = Errors(WORST, WORST, WORST, WORST, 0.0, WORST)


def share(found: float, allowed: float) -> float:
    """Above 1 exactly when `found` is above `allowed`, which may be zero."""
    if found and not allowed:
        return 2 + found
    return found and found / allowed


def ulp(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The spacing of `dtype` around float64 `values`."""
    limits = torch.finfo(dtype)
    size = values.abs().clamp(limits.tiny, limits.max)
    power_of_two = (size.view(torch.int64) & (0x7FF << 52)).view(torch.float64)
    return power_of_two * limits.eps


def _comparable(
    result: torch.Tensor, exact: torch.Tensor, dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor]:
    """Both in float64, with infinity one step past the largest number and shared NaNs as zero."""
    overflow = 2.0 ** math.frexp(torch.finfo(dtype).max)[1]
    got, wanted = (t.double().clamp(-overflow, overflow) for t in (result, exact))
    both_nan = got.isnan() & wanted.isnan()
    return got.masked_fill_(both_nan, 0), wanted.masked_fill_(both_nan, 0)


def _capped(value: torch.Tensor) -> torch.Tensor:
    return value.nan_to_num(WORST).clamp(max=WORST)


def _chunks(*tensors: torch.Tensor) -> Iterator[tuple[torch.Tensor, ...]]:
    """Corresponding pieces, small enough for a dozen float64 temporaries."""
    return zip(*(tensor.reshape(-1).split(_CHUNK) for tensor in tensors), strict=True)


def _worst_ulps_apart(result: torch.Tensor, other: torch.Tensor) -> float:
    pairs = (_comparable(*pieces, result.dtype) for pieces in _chunks(result, other))
    return max(_capped((a - b).abs() / ulp(b, result.dtype)).max().item() for a, b in pairs)


@torch.no_grad()
def measure(result: object, truth: Truth) -> Errors:
    """Always finite. A stray NaN, or a wrong type or shape, gives `WORST`."""
    if not isinstance(result, torch.Tensor):
        return NO_RESULT
    if (result.shape, result.dtype) != (truth.values.shape, truth.dtype):
        return NO_RESULT
    least_unit = torch.as_tensor(truth.least_unit, dtype=torch.float64, device=result.device)
    ulps = truth.values.new_empty(result.numel())
    products = truth.values.new_zeros(4)
    for found, exact, smallest, target in _chunks(
        result, truth.values, least_unit.expand(result.shape), ulps
    ):
        got, wanted = _comparable(found, exact, truth.dtype)
        difference = (got - wanted).abs()
        target.copy_(_capped(difference / torch.fmax(ulp(wanted, truth.dtype), smallest)))
        pairs = (difference, difference), (got, got), (wanted, wanted), (got, wanted)
        products += torch.stack([(a * b).sum() for a, b in pairs])
    difference_norm, got_norm, wanted_norm = products[:3].sqrt()
    tiny = torch.finfo(torch.float64).tiny
    return Errors(
        max_ulp=ulps.max().item(),
        mean_ulp=ulps.mean().item(),
        p99_ulp=ulps.topk(math.ceil(ulps.numel() / 100), sorted=False).values.min().item(),
        relative_l2=_capped(difference_norm / wanted_norm.clamp(min=tiny)).item(),
        cosine=(products[3] / (got_norm * wanted_norm)).nan_to_num(0.0).item(),
        ulp_from_rounded=None
        if truth.rounded is None
        else _worst_ulps_apart(result, truth.rounded),
    )
