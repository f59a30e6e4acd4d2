"""From a dense weight to a packed one: scale rows, rotate, scale groups, search, refit."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm.auto import tqdm

from fastkern.codec import checks, reference
from fastkern.codec.codebooks import default_codebooks
from fastkern.codec.format import D_SUB, ENTRIES, GROUP, ROW_MULTIPLE, padded_width, stages_for
from fastkern.codec.search import DEFAULT_BEAM, beam_search
from fastkern.runtime import autocast
from fastkern.runtime.checks import FLOATS, as_count, check_dtype, check_is_tensor, check_shape

# This many padded rows always end at the end of a group.
_ROW_UNIT = GROUP // ROW_MULTIPLE
_CPU_WEIGHTS_AT_ONCE, _WEIGHTS_AT_ONCE = 2**18, 2**22
_QUIET_SECONDS = 1


class PackedWeight(NamedTuple):
    """A weight `(rows, columns)` at S bits. `decode` of the first three gives its rotated rows.

    Rows are padded to a multiple of 32 columns, and all of them to N weights, which 2048 divides.

    Attributes:
        codebooks: fp16 `(S, 256, 8)`.
        indices: uint8 `(S, N / 8)`: each stage's entry for each 8 weights.
        scales: fp16 `(N / 2048, 1)`: multiplies each 2048 weights.
        row_scales: fp32 `(rows,)`: multiplies each decoded row.
        signs: int8 `(columns,)`: the rotation's, each 1 or -1.
    """

    codebooks: Tensor
    indices: Tensor
    scales: Tensor
    row_scales: Tensor
    signs: Tensor


def _ratio(numerator: Tensor, denominator: Tensor) -> Tensor:
    return torch.where(denominator != 0, numerator / denominator, 0)


def _row_chunks(weight: Tensor) -> tuple[Tensor, ...]:
    at_once = _CPU_WEIGHTS_AT_ONCE if weight.is_cpu else _WEIGHTS_AT_ONCE
    units = max(at_once // (_ROW_UNIT * padded_width(weight.shape[1])), 1)
    return torch.split(weight.detach(), units * _ROW_UNIT)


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


def progress_bar(weights: int, shown: bool) -> tqdm:
    style = {"desc": "Encoding", "unit": " weights", "unit_scale": True, "delay": _QUIET_SECONDS}
    return tqdm(total=weights, disable=not shown, **style)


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

    def encode(self, weight: Tensor, advance: Callable[[int], object]) -> PackedWeight:
        """Takes a checked weight. `advance` is told each number of weights done."""
        generator = torch.Generator().manual_seed(self.seed)
        bits = torch.randint(2, weight.shape[1:], generator=generator, device="cpu")
        signs = (2 * bits - 1).to(weight.device, torch.int8)
        codebooks = self.codebooks.detach().to(weight.device).contiguous()
        chunks = []
        for rows in _row_chunks(weight):
            chunks.append(self._encode_rows(rows.float(), signs, codebooks))
            advance(rows.numel())
        indices, scales, row_scales = zip(*chunks, strict=True)
        # Under bf16 autocast, the CPU's `cat` refuses fp16.
        with autocast.suspended(weight.device):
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
    """Packs a dense weight by residual vector quantisation, with no calibration data.

    Args:
        weight: `(rows, columns)` in fp16, bf16 or fp32, with 1 to 2**24 of each.
        bits: Per weight: 2, 3 or 4.
        codebooks: fp16 `(bits, 256, 8)`; by default the shipped ones.
        beam: Paths kept per vector, from 1 to 256. Wider is slower and more accurate.
        seed: Chooses the rotation's signs. The global random state is not touched.
        progress: Shows a bar on stderr once a second has passed.

    Returns:
        The packed weight, on `weight`'s device.

    Raises:
        TypeError: `weight` or `codebooks` is no tensor, or has another dtype.
        ValueError: Either has another shape or is not finite, or an option is out of range.
    """
    encoder = Encoder(bits, codebooks, beam, seed)
    check_weight("weight", weight)
    with progress_bar(weight.numel(), progress) as bar:
        return encoder.encode(weight, bar.update)
