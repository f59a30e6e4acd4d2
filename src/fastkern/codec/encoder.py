"""From a dense weight to a packed one: scale rows, rotate, search, refit."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm.auto import tqdm

from fastkern.codec import checks, feedback, reference
from fastkern.codec.codebooks import default_codebooks
from fastkern.codec.format import D_SUB, ENTRIES, GROUP, ROW_MULTIPLE, padded_width, stages_for
from fastkern.codec.search import DEFAULT_BEAM, beam_search
from fastkern.runtime import autocast
from fastkern.runtime.checks import FLOATS, as_count, check_dtype, check_is_tensor, check_shape
from fastkern.runtime.indexing import cdiv

# This many padded rows always end at the end of a group.
_ROW_UNIT = GROUP // ROW_MULTIPLE
_CPU_WEIGHTS_AT_ONCE, _WEIGHTS_AT_ONCE = 2**18, 2**22
# Error feedback takes 8 columns at a time, so only many rows keep a device busy.
_FEEDBACK_WEIGHTS_AT_ONCE = 2**26
_QUIET_SECONDS = 1
# Up to this variance of their RMS, groups lose about 1% in error by sharing their row's scale.
_MAX_GROUP_VARIANCE = 0.001


class PackedWeight(NamedTuple):
    """A weight `(rows, columns)` at S bits. `decode` of the first three gives its rotated rows.

    Rows are padded to a multiple of 32 columns, and all of them to N weights, which 2048 divides.

    Attributes:
        codebooks: fp16 `(S, 256, 8)`.
        indices: uint8 `(S, N / 8)`: each stage's entry for each 8 weights.
        scales: fp16 `(N / 2048, 1)`: multiplies each 2048 weights.
        row_scales: fp32 `(rows,)`: multiplies each decoded row, and has either sign.
        signs: int8 `(columns,)`: the rotation's, each 1 or -1.
    """

    codebooks: Tensor
    indices: Tensor
    scales: Tensor
    row_scales: Tensor
    signs: Tensor

    def to(self, device: torch.device | str) -> PackedWeight:
        """Returns the same weight with its tensors on `device`."""
        return PackedWeight(*(tensor.to(device) for tensor in self))


def _ratio(numerator: Tensor, denominator: Tensor) -> Tensor:
    return torch.where(denominator != 0, numerator / denominator, 0)


def _row_chunks(weight: Tensor, at_once: int | None = None) -> tuple[Tensor, ...]:
    at_once = at_once or (_CPU_WEIGHTS_AT_ONCE if weight.is_cpu else _WEIGHTS_AT_ONCE)
    units = max(at_once // (_ROW_UNIT * padded_width(weight.shape[1])), 1)
    return torch.split(weight.detach(), units * _ROW_UNIT)


def _normalized(rows: Tensor, signs: Tensor) -> tuple[Tensor, Tensor]:
    """The rotated rows over their RMS, and that RMS."""
    # Dividing by the peak keeps the squares within fp32's range.
    peaks = rows.abs().amax(1, keepdim=True).float()
    rotated = reference.rotate(_ratio(rows.float(), peaks), signs)
    sizes = rotated.square().mean(1, keepdim=True).sqrt()
    return _ratio(rotated, sizes), (peaks * sizes)[:, 0]


def _group_scales(weight: Tensor, signs: Tensor) -> Tensor:
    """All 1, which the quickest kernels need, unless the groups of a row differ in size."""

    def group_sums(values: Tensor) -> Tensor:
        return F.pad(values.flatten(), (0, -values.numel() % GROUP)).view(-1, GROUP).sum(1)

    squares, counts = [], []
    for chunk in _row_chunks(weight):
        rows, sizes = _normalized(chunk, signs)
        squares.append(group_sums(rows.square()))
        # Rows of zeros and the last group's padding must not pull a shared scale down.
        counts.append(group_sums((sizes > 0).float()[:, None].expand_as(rows)))
    count = torch.cat(counts)
    scales = _ratio(torch.cat(squares), count).sqrt()
    is_uneven = (count * (scales - 1).square()).sum() > _MAX_GROUP_VARIANCE * count.sum()
    return torch.where(is_uneven, scales, 1.0).half()[:, None]


def _per_vector(scales: Tensor, rows: Tensor) -> Tensor:
    """The group scale of each 8 weights, as `(rows, width / 8)`."""
    repeated = scales.float().expand(-1, GROUP // D_SUB).flatten()
    return repeated[: rows.numel() // D_SUB].view(len(rows), -1)


def _nearest(rows: Tensor, scales: Tensor, codebooks: Tensor, beam: int) -> tuple[Tensor, Tensor]:
    """The indices of the nearest sums, and the scale that best fits each row to them."""
    scales = scales.reshape(-1, 1)
    indices = beam_search(_ratio(rows.view(-1, D_SUB), scales), codebooks, beam)
    found = (reference.sum_entries(codebooks, indices) * scales).view_as(rows)
    return indices, _ratio((rows * found).sum(1), found.square().sum(1))


def check_weight(name: str, weight: Tensor) -> None:
    check_is_tensor(name, weight)
    check_dtype(name, weight, FLOATS)
    if weight.ndim != 2:
        raise ValueError(f"{name} must have shape (rows, columns), got {tuple(weight.shape)}")
    checks.check_features(name, *weight.shape)
    if weight.is_meta:
        raise ValueError(f"{name} must hold values, got a tensor on the meta device")
    if bad := sum(int((~rows.isfinite()).sum()) for rows in _row_chunks(weight)):
        raise ValueError(f"{name} must be finite, got {bad} NaN or infinite values")


def progress_bar(total: int, shown: bool, step: str = "Encoding", unit: str = "weights") -> tqdm:
    style = {"unit": f" {unit}", "unit_scale": total >= 1000, "delay": _QUIET_SECONDS}
    return tqdm(desc=step, total=total, disable=not shown, **style)


class Encoder:
    """Checked settings, for any number of weights."""

    def __init__(self, bits: int, codebooks: Tensor | None, beam: int, seed: int) -> None:
        stages = stages_for(bits)
        self.codebooks = default_codebooks(bits) if codebooks is None else codebooks
        check_is_tensor("codebooks", self.codebooks)
        check_dtype("codebooks", self.codebooks, [torch.float16])
        check_shape("codebooks", self.codebooks, (stages, ENTRIES, D_SUB))
        check_weight("codebooks", self.codebooks.flatten(1))
        self.beam = as_count("beam", beam, min=1, max=ENTRIES)
        self.seed = as_count("seed", seed, min=0)

    def encode(
        self, weight: Tensor, advance: Callable[[int], object], hessian: Tensor | None = None
    ) -> PackedWeight:
        """Takes a checked weight and Hessian. `advance` is told each number of weights done."""
        generator = torch.Generator().manual_seed(self.seed)
        bits = torch.randint(2, weight.shape[1:], generator=generator, device="cpu")
        signs = (2 * bits - 1).to(weight.device, torch.int8)
        codebooks = self.codebooks.detach().to(weight.device).contiguous()
        indices, row_scales = [], []
        with autocast.suspended(weight.device):
            scales = _group_scales(weight, signs)
            factor = None if hessian is None else feedback.rotated_factor(hessian, signs)
            at_once = _FEEDBACK_WEIGHTS_AT_ONCE // len(feedback.row_gains(len(signs)))
            chunks = _row_chunks(weight, None if factor is None else at_once)
            groups_per_chunk = cdiv(len(chunks[0]) * padded_width(len(signs)), GROUP)
            for chunk, own_scales in zip(chunks, scales.split(groups_per_chunk), strict=True):
                rows, sizes = _normalized(chunk, signs)
                per_vector = _per_vector(own_scales, rows)
                if factor is None:
                    found, fits = _nearest(rows, per_vector, codebooks, self.beam)
                else:
                    found, fits = feedback.search(rows, per_vector, factor, codebooks, self.beam)
                indices.append(found)
                row_scales.append((sizes * fits).nan_to_num())
                advance(chunk.numel())
        joined = torch.cat(indices, 1)
        padded = F.pad(joined, (0, -joined.shape[1] % (GROUP // D_SUB)))
        return PackedWeight(codebooks, padded, scales, torch.cat(row_scales), signs)


def encode(
    weight: Tensor,
    bits: int,
    *,
    hessian: Tensor | None = None,
    codebooks: Tensor | None = None,
    beam: int = DEFAULT_BEAM,
    seed: int = 0,
    progress: bool = True,
) -> PackedWeight:
    """Packs a dense weight by residual vector quantisation.

    Args:
        weight: `(rows, columns)` in fp16, bf16 or fp32, with 1 to 2**24 of each.
        bits: Per weight: 2, 3 or 4.
        hessian: `(columns, columns)` on any device: the sum or mean of `x[:, None] * x` over
            typical inputs `x`. With it, the error of the layer's outputs is made small, by error
            feedback; without it, that of the weights. It may be singular.
        codebooks: fp16 `(bits, 256, 8)`; by default the shipped ones.
        beam: Paths kept per vector, from 1 to 256. Wider is slower and more accurate.
        seed: Chooses the rotation's signs. The global random state is not touched.
        progress: Shows a bar on stderr once a second has passed.

    Returns:
        The packed weight, on `weight`'s device.

    Raises:
        TypeError: `weight`, `hessian` or `codebooks` is no tensor, or has another dtype.
        ValueError: One of them has another shape or is not finite, `hessian` is not symmetric and
            positive semi-definite, or an option is out of range.
    """
    encoder = Encoder(bits, codebooks, beam, seed)
    check_weight("weight", weight)
    if hessian is not None:
        feedback.check_hessian(hessian, weight.shape[1])
    with progress_bar(weight.numel(), progress) as bar:
        return encoder.encode(weight, bar.update, hessian)
