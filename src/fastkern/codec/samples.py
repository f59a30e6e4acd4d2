"""Valid inputs of any size for the codec's ops."""

from __future__ import annotations

import torch
from torch import Tensor

from fastkern.codec.checks import MAX_TRANSFORM_WIDTH
from fastkern.codec.encoder import PackedWeight
from fastkern.codec.format import D_SUB, ENTRIES, GROUP, STAGES, group_count, padded_width
from fastkern.runtime.indexing import next_power_of_2
from fastkern.runtime.registry import TensorFactory


def _stored(generator: torch.Generator, groups: int, bits: int) -> tuple[Tensor, Tensor, Tensor]:
    stages = min(max(bits, STAGES[0]), STAGES[-1])
    # As in trained codebooks, each stage is about half as large as the last.
    sizes = 0.5 ** torch.arange(stages)[:, None, None]
    codebooks = torch.randn(stages, ENTRIES, D_SUB, generator=generator) * sizes
    shape = stages, groups * GROUP // D_SUB
    indices = torch.randint(ENTRIES, shape, generator=generator, dtype=torch.uint8)
    return codebooks.half(), indices, torch.randn(groups, 1, generator=generator).half()


def decode(make: TensorFactory, *, groups: int = 2, bits: int = 4) -> tuple[Tensor, ...]:
    """A group is 2048 weights."""
    return tuple(map(make.place, _stored(make.generator, groups, bits)))


def fwht(
    make: TensorFactory, *, batch: int = 2, rows: int = 2, width: int = 256
) -> tuple[Tensor, float]:
    width = min(next_power_of_2(width), MAX_TRANSFORM_WIDTH)
    return make.normal(batch, rows, width), width**-0.5


def packed_weight(make: TensorFactory, rows: int, columns: int, bits: int) -> PackedWeight:
    stored = _stored(make.generator, group_count(rows * padded_width(columns)), bits)
    row_scales = (0.5 + torch.rand(rows, generator=make.generator)) * columns**-0.5
    signs = 2 * torch.randint(2, (columns,), generator=make.generator, dtype=torch.int8) - 1
    return PackedWeight(*(tensor.to(make.device) for tensor in (*stored, row_scales, signs)))
