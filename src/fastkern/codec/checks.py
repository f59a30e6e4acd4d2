"""Each codec op's check: it refuses bad input and describes the output."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fastkern.codec.format import D_SUB, ENTRIES, GROUP, STAGES, group_count, padded_width
from fastkern.runtime import checks
from fastkern.runtime.checks import Output

MAX_TRANSFORM_WIDTH = 32768
MAX_FEATURES = 2**24


def check_codebooks(codebooks: Tensor) -> None:
    checks.check_dtype("codebooks", codebooks, [torch.float16])
    if tuple(codebooks.shape) not in [(stages, ENTRIES, D_SUB) for stages in STAGES]:
        raise ValueError(
            f"codebooks must have shape (2, 3 or 4, {ENTRIES}, {D_SUB}), "
            f"got {tuple(codebooks.shape)}"
        )


def check_features(name: str, rows: int, columns: int) -> None:
    if not (1 <= rows <= MAX_FEATURES and 1 <= columns <= MAX_FEATURES):
        raise ValueError(
            f"{name} must have 1 to {MAX_FEATURES} rows and columns, got ({rows}, {columns})"
        )


def check_input(x: Tensor, width: int) -> None:
    checks.check_dtype("x", x, checks.FLOATS)
    if x.dtype == torch.float32 and x.is_cuda:
        raise TypeError(
            "x must have dtype torch.float16 or torch.bfloat16 on a GPU, got torch.float32; "
            "cast the model, or run it under torch.autocast"
        )
    if x.ndim == 0 or x.shape[-1] != width:
        raise ValueError(f"x must have shape (..., {width}), got {tuple(x.shape)}")


def decode(codebooks: Tensor, indices: Tensor, scales: Tensor) -> Output:
    check_codebooks(codebooks)
    stages, device, per_group = codebooks.shape[0], codebooks.device, GROUP // D_SUB
    if indices.ndim != 2 or indices.shape[0] != stages or indices.shape[1] % per_group:
        raise ValueError(
            f"indices must have shape ({stages}, a multiple of {per_group}), "
            f"got {tuple(indices.shape)}"
        )
    checks.check_matches("indices", indices, Output(tuple(indices.shape), torch.uint8, device))
    groups = indices.shape[1] // per_group
    shape = (groups,) if scales.ndim == 1 else (groups, 1)
    checks.check_matches("scales", scales, Output(shape, torch.float16, device))
    return Output((indices.shape[1] * D_SUB,), torch.float16, device)


def fwht(x: Tensor, scale: float | None) -> Output:
    checks.check_dtype("x", x, checks.FLOATS)
    widths = (1 << power for power in range(MAX_TRANSFORM_WIDTH.bit_length()))
    if x.ndim == 0 or not any(x.shape[-1] == width for width in widths):
        raise ValueError(
            f"x must end in an axis whose size is a power of two up to {MAX_TRANSFORM_WIDTH}, "
            f"got shape {tuple(x.shape)}"
        )
    if scale is not None and not abs(scale) <= torch.finfo(torch.float32).max:
        raise ValueError(f"scale must be finite in fp32, got {scale}")
    return Output(tuple(x.shape), x.dtype, x.device)


def check_packed(
    codebooks: Tensor, indices: Tensor, scales: Tensor, row_scales: Tensor, signs: Tensor
) -> tuple[int, int]:
    """Returns the shape of the weight that the tensors stand for."""
    check_codebooks(codebooks)
    rows, columns = row_scales.numel(), signs.numel()
    check_features("the packed weight", rows, columns)
    groups = group_count(rows * padded_width(columns))
    for name, tensor, shape, dtype in (
        ("codebooks", codebooks, tuple(codebooks.shape), torch.float16),
        ("indices", indices, (codebooks.shape[0], groups * (GROUP // D_SUB)), torch.uint8),
        ("scales", scales, (groups, 1), torch.float16),
        ("row_scales", row_scales, (rows,), torch.float32),
        ("signs", signs, (columns,), torch.int8),
    ):
        checks.check_matches(name, tensor, Output(shape, dtype, codebooks.device))
        checks.check_contiguous(name, tensor)
    return rows, columns


def dequantize(
    codebooks: Tensor,
    indices: Tensor,
    scales: Tensor,
    row_scales: Tensor,
    signs: Tensor,
    like: Tensor,
) -> Output:
    checks.check_dtype("like", like, checks.FLOATS)
    checks.check_device("like", like, codebooks.device)
    shape = check_packed(codebooks, indices, scales, row_scales, signs)
    return Output(shape, like.dtype, like.device)


def dequantize_rows(*inputs: Any) -> Output:
    *others, first_row, rows = inputs
    (total, columns), dtype, device = dequantize(*others)
    if not 0 <= first_row < first_row + rows <= total:
        raise ValueError(
            f"first_row and rows must name some of the weight's {total} rows, "
            f"got {first_row} and {rows}"
        )
    return Output((rows, columns), dtype, device)


def packed_linear(
    x: Tensor,
    codebooks: Tensor,
    indices: Tensor,
    scales: Tensor,
    row_scales: Tensor,
    signs: Tensor,
    bias: Tensor | None,
) -> Output:
    rows, columns = check_packed(codebooks, indices, scales, row_scales, signs)
    checks.check_device("x", x, codebooks.device)
    check_input(x, columns)
    if bias is not None:
        checks.check_matches("bias", bias, Output((rows,), x.dtype, x.device))
    return Output((*x.shape[:-1], rows), x.dtype, x.device)
