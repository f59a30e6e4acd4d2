"""The grouped product in plain PyTorch. It computes in fp32 and rounds once."""

from __future__ import annotations

import torch
from torch import Tensor

from fastkern.codec import reference
from fastkern.codec.encoder import PackedWeight
from fastkern.codec.experts.stacking import padded_rows, unstack
from fastkern.runtime import autocast
from fastkern.runtime.precision import upcast


def grouped_linear(
    x: Tensor,
    bias: Tensor | None,
    index: Tensor,
    codebooks: Tensor,
    indices: Tensor,
    scales: Tensor,
    row_scales: Tensor,
    signs: Tensor,
    rows: int,
    repeats: int,
    transposed: bool,
) -> Tensor:
    """`out[p] = weight[index[p]] @ x[p // repeats] + bias[index[p]]`, or 0 for no such expert."""
    stacked = PackedWeight(codebooks, indices, scales, row_scales, signs)
    count = len(row_scales) // padded_rows(rows)
    out = x.new_zeros(len(index), len(signs) if transposed else rows)
    for expert in index[(index >= 0) & (index < count)].unique().tolist():
        pairs = torch.nonzero(index == expert)[:, 0]
        tokens, weight = upcast(x[pairs // repeats]), unstack(stacked, expert, rows)
        if transposed:
            with autocast.suspended(x.device):
                result = tokens @ reference.dequantize(*weight, tokens)
        else:
            result = reference.packed_linear(tokens, *weight, None)
        out[pairs] = (result if bias is None else result + bias[expert]).to(x.dtype)
    return out
