"""The grouped product's check: it refuses bad input and describes the output."""

from __future__ import annotations

import torch
from torch import Tensor

from fastkern.codec.checks import check_input, check_packed
from fastkern.codec.experts.stacking import padded_rows
from fastkern.runtime import checks
from fastkern.runtime.checks import Output

MAX_EXPERTS = 4096
MAX_PAIRS = 2**30
INDEX_DTYPES = (torch.int32, torch.int64)


def count_experts(stacked_rows: int, rows: int) -> int:
    if rows < 1 or stacked_rows % padded_rows(rows):
        raise ValueError(
            f"the packed weight must stack whole experts of {rows} rows, got {stacked_rows} rows"
        )
    if (count := stacked_rows // padded_rows(rows)) > MAX_EXPERTS:
        raise ValueError(f"there must be at most {MAX_EXPERTS} experts, got {count}")
    return count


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
) -> Output:
    stacked_rows, columns = check_packed(codebooks, indices, scales, row_scales, signs)
    count, device = count_experts(stacked_rows, rows), codebooks.device
    in_features, out_features = (rows, columns) if transposed else (columns, rows)
    checks.check_device("x", x, device)
    check_input(x, in_features)
    if x.ndim != 2:
        raise ValueError(f"x must have shape (tokens, {in_features}), got {tuple(x.shape)}")
    pairs = x.shape[0] * repeats
    if repeats < 1 or pairs > MAX_PAIRS:
        raise ValueError(
            f"each token must go to an expert or more, and all to at most {MAX_PAIRS}, "
            f"got {x.shape[0]} tokens with {repeats} each"
        )
    checks.check_dtype("index", index, INDEX_DTYPES)
    checks.check_matches("index", index, Output((pairs,), index.dtype, device))
    if bias is not None:
        checks.check_matches("bias", bias, Output((count, out_features), x.dtype, device))
    return Output((pairs, out_features), x.dtype, device)
