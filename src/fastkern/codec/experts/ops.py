"""The grouped product: each of a token's experts multiplies it by its own packed weight."""

from __future__ import annotations

import torch
from torch import Tensor

from fastkern.codec.experts import checks, planning, reference
from fastkern.runtime.op import Op
from fastkern.runtime.precision import upcast


def _backward(
    gradient: Tensor,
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
) -> tuple[Tensor, Tensor | None]:
    packed = codebooks, indices, scales, row_scales, signs
    by_pair = GROUPED_LINEAR(gradient, None, index, *packed, rows, 1, not transposed)
    x_gradient = by_pair.unflatten(0, (x.shape[0], repeats)).sum(1, dtype=x.dtype)
    if bias is None or not bias.requires_grad:
        return x_gradient, None
    # One more row collects the pairs that have no expert.
    count, wide = bias.shape[0], upcast(gradient)
    row = torch.where((index >= 0) & (index < count), index, count)
    sums = wide.new_zeros(count + 1, bias.shape[1]).index_add(0, row, wide)
    # The reference gives the packed tensors' gradients, if any is needed.
    return x_gradient, sums[:count].to(bias.dtype)


GROUPED_LINEAR = Op(
    "grouped_linear",
    {
        "x": "Tensor",
        "bias": "Tensor?",
        "index": "Tensor",
        **dict.fromkeys(("codebooks", "indices", "scales", "row_scales", "signs"), "Tensor"),
        "rows": "int",
        "repeats": "int",
        "transposed": "bool",
    },
    checks.grouped_linear,
    reference.grouped_linear,
    planning.grouped_linear,
    backward=_backward,
)
