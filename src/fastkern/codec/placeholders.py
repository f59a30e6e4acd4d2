"""Quantised layers without values, for a loader to fill."""

from __future__ import annotations

import torch
from torch import nn

from fastkern.codec.encoder import PackedWeight
from fastkern.codec.format import D_SUB, ENTRIES, GROUP, group_count, padded_width, stages_for
from fastkern.codec.targets import Target


def placeholder(target: Target, bits: int) -> nn.Module:
    """The target's replacement, with its packed weights on the meta device."""
    shapes = [weight.shape for weight in target.weights]
    empty = {shape: _empty(shape[0], shape[1], stages_for(bits)) for shape in set(shapes)}
    return target.replacement([empty[shape] for shape in shapes])


def packed_names(layer: nn.Module) -> list[list[str]]:
    """For each packed weight of a quantised layer, the names of its five tensors."""
    names = [name for name, _ in layer.named_buffers(recurse=False) if name.endswith("codebooks")]
    return [[name.replace("codebooks", field) for field in PackedWeight._fields] for name in names]


def _empty(rows: int, columns: int, stages: int) -> PackedWeight:
    groups = group_count(rows * padded_width(columns))
    return PackedWeight(
        torch.empty(stages, ENTRIES, D_SUB, dtype=torch.float16, device="meta"),
        torch.empty(stages, groups * GROUP // D_SUB, dtype=torch.uint8, device="meta"),
        torch.empty(groups, 1, dtype=torch.float16, device="meta"),
        torch.empty(rows, dtype=torch.float32, device="meta"),
        torch.empty(columns, dtype=torch.int8, device="meta"),
    )
