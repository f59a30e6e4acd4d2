"""From a dense weight to a packed one: scale rows, rotate, scale groups, search, refit."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm.auto import tqdm

from fastkern.codec import reference, shapes
from fastkern.codec.codebooks import default_codebooks
from fastkern.codec.format import D_SUB, ENTRIES, GROUP, ROW_MULTIPLE, padded_width, stages_for
from fastkern.codec.search import DEFAULT_BEAM, beam_search
from fastkern.runtime import checks

# This many padded rows always end at the end of a group.
_ROW_UNIT = GROUP // ROW_MULTIPLE
_CPU_WEIGHTS_AT_ONCE, _WEIGHTS_AT_ONCE = 2**18, 2**22
_QUIET_SECONDS = 1


class PackedWeight(NamedTuple):
    """A weight `(rows, columns)`. `decode` of the first three gives its padded, rotated rows."""

    codebooks: Tensor
    indices: Tensor
    scales: Tensor
    row_scales: Tensor
    """fp32 `(rows,)`: multiplies each decoded row."""
    signs: Tensor
    """int8 `(columns,)`: the rotation's."""


def _ratio(numerator: Tensor, denominator: Tensor) -> Tensor:
    return torch.where(denominator != 0, numerator / denominator, 0)


def _row_pieces(weight: Tensor) -> tuple[Tensor, ...]:
    at_once = _CPU_WEIGHTS_AT_ONCE if weight.is_cpu else _WEIGHTS_AT_ONCE
    units = max(at_once // (_ROW_UNIT * padded_width(weight.shape[1])), 1)
    return torch.split(weight.detach(), units * _ROW_UNIT)


def check_weight(name: str, weight: Tensor) -> None:
    checks.check_is_tensor(name, weight)
    checks.check_dtype(name, weight, checks.FLOATS)
    if weight.ndim != 2:
        raise ValueError(f"{name} must have shape (rows, columns), got {tuple(weight.shape)}")
    shapes.check_features(name, *weight.shape)
    if weight.is_meta:
        raise ValueError(f"{name} must hold values, got a tensor on the meta device")
    if bad := sum(int((~rows.isfinite()).sum()) for rows in _row_pieces(weight)):
        raise ValueError(f"{name} must be finite, got {bad} NaN or infinite values")


def progress_bar(weights: int, shown: bool) -> tqdm:
    style = {"desc": "Encoding", "unit": " weights", "unit_scale": True, "delay": _QUIET_SECONDS}
    return tqdm(total=weights, disable=not shown, **style)


class Encoder:
    """Checked settings, for any number of weights."""

    def __init__(self, bits: int, codebooks: Tensor | None, beam: int, seed: int) -> None:
        stages = stages_for(bits)
        self.codebooks = default_codebooks(bits) if codebooks is None else codebooks
        checks.check_is_tensor("codebooks", self.codebooks)
        checks.check_dtype("codebooks", self.codebooks, [torch.float16])
        checks.check_shape("codebooks", self.codebooks, (stages, ENTRIES, D_SUB))
        check_weight("codebooks", self.codebooks.flatten(1))
        self.beam = checks.as_count("beam", beam, min=1, max=ENTRIES)
        self.seed = checks.as_count("seed", seed, min=0)

    def encode(self, weight: Tensor, advance: Callable[[int], object]) -> PackedWeight:
        """Takes a checked weight. `advance` is told each number of weights done."""
        generator = torch.Generator().manual_seed(self.seed)
        bits = torch.randint(2, weight.shape[1:], generator=generator, device="cpu")
        signs = (2 * bits - 1).to(weight.device, torch.int8)
        codebooks = self.codebooks.detach().to(weight.device).contiguous()
        pieces = []
        for rows in _row_pieces(weight):
            pieces.append(self._encode_rows(rows.float(), signs, codebooks))
            advance(rows.numel())
        indices, scales, row_scales = zip(*pieces, strict=True)
        joined = torch.cat(indices, 1), torch.cat(scales), torch.cat(row_scales)
        return PackedWeight(codebooks, *joined, signs)

    def _encode_rows(
        self, rows: Tensor, signs: Tensor, codebooks: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        # Groups span rows, so rows are first made equally large. Dividing by the peak keeps the
        # squares within fp32's range.
        peaks = rows.abs().amax(1, keepdim=True)
        rotated = reference.rotate(_ratio(rows, peaks), signs)
        sizes = rotated.square().mean(1, keepdim=True).sqrt()

        def in_groups(values: Tensor) -> Tensor:
            return F.pad(values.flatten(), (0, -values.numel() % GROUP)).view(-1, GROUP)

        groups = in_groups(_ratio(rotated, sizes))
        # Rows of zeros and the last group's padding must not pull a shared scale down.
        counts = in_groups((peaks > 0).float().expand_as(rotated))
        scales = _ratio(groups.square().sum(1), counts.sum(1)).sqrt().half()[:, None]
        indices = beam_search(_ratio(groups, scales).view(-1, D_SUB), codebooks, self.beam)
        found = reference.sum_entries(codebooks, indices).view(-1, GROUP) * counts
        refitted = _ratio((groups * found).sum(1), found.square().sum(1))
        largest = torch.finfo(torch.float16).max
        return indices, refitted.clamp(-largest, largest).half()[:, None], (peaks * sizes)[:, 0]


def encode(
    weight: Tensor,
    bits: int,
    *,
    codebooks: Tensor | None = None,
    beam: int = DEFAULT_BEAM,
    seed: int = 0,
    progress: bool = True,
) -> PackedWeight:
    """Packs a weight `(rows, columns)` at 2, 3 or 4 bits, on its own device.

    Args:
        codebooks: fp16 `(bits, 256, 8)`; by default the shipped ones.
        beam: Paths kept per vector, from 1 to 256. Wider is slower and more accurate.
        seed: Chooses the rotation's signs. The global random state is not touched.
        progress: Shows a bar on stderr once a second has passed.
    """
    encoder = Encoder(bits, codebooks, beam, seed)
    check_weight("weight", weight)
    with progress_bar(weight.numel(), progress) as bar:
        return encoder.encode(weight, bar.update)
