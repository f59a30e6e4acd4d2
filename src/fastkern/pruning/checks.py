"""Each pruning op's check: it refuses bad input and describes the output."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from fastkern.runtime import autocast, checks
from fastkern.runtime.checks import Output

MIN_RTOL = 1e-7
"""A Gram matrix in fp64 resolves no smaller singular value."""
MATRIX_DTYPES = (*checks.FLOATS, torch.float64)
INDEX_DTYPES = (torch.int64, torch.int32)
MAX_ROWS = 2**31 - 1


def check_axes(name: str, tensor: Tensor, **axes: int | None) -> None:
    """`axes` names each axis, with its size if that is fixed."""
    sizes = zip(tensor.shape, axes.values(), strict=False)
    if tensor.ndim != len(axes) or any(b is not None and a != b for a, b in sizes):
        listed = ", ".join(axis if n is None else f"{axis}={n}" for axis, n in axes.items())
        raise ValueError(f"{name} must have shape ({listed}), got {tuple(tensor.shape)}")


def check_tokens(name: str, tokens: Tensor) -> None:
    checks.check_dtype(name, tokens, checks.FLOATS)
    check_axes(name, tokens, batch=None, tokens=None, width=None)
    if tokens.shape[2] == 0:
        raise ValueError(f"{name} must have a width of at least 1, got {tuple(tokens.shape)}")


def _check_pair(name: str, visual: Tensor, text_name: str, text: Tensor) -> None:
    check_tokens(name, visual)
    checks.check_device(text_name, text, visual.device)
    check_axes(text_name, text, batch=visual.shape[0], tokens=None, width=visual.shape[2])


def check_matrices(name: str, matrices: Tensor) -> None:
    checks.check_is_tensor(name, matrices)
    checks.check_dtype(name, matrices, MATRIX_DTYPES)
    if matrices.ndim < 2:
        raise ValueError(
            f"{name} must have shape (..., rows, columns), got {tuple(matrices.shape)}"
        )


def as_rtol(rtol: float | None) -> float:
    """`rtol` as the op takes it, with 0 for the default."""
    if rtol is not None and not MIN_RTOL <= checks.as_scalar("rtol", "float", rtol) < 1:
        raise ValueError(f"rtol must be at least {MIN_RTOL} and below 1, got {rtol}")
    return float(rtol or 0)


def as_fraction(name: str, value: float) -> float:
    if not 0 <= checks.as_scalar(name, "float", value) <= 1:
        raise ValueError(f"{name} must be between 0 and 1, got {value}")
    return float(value)


def _check_dense(name: str, tensor: Tensor, expected: Output) -> None:
    checks.check_matches(name, tensor, expected)
    checks.check_contiguous(name, tensor)


def matrix_rank(A: Tensor, rtol: float | None, real_rows: Tensor | None) -> Output:
    check_matrices("A", A)
    as_rtol(rtol or None)
    if real_rows is not None:
        _check_dense("real_rows", real_rows, Output(tuple(A.shape[:-1]), torch.bool, A.device))
    return Output(tuple(A.shape[:-2]), torch.int64, A.device)


def sparse_vision_attn(patch_tokens: Tensor, text_embeds: Tensor, kept_indices: Tensor) -> Output:
    _check_pair("patch_tokens", patch_tokens, "text_embeds", text_embeds)
    checks.check_dtype("text_embeds", text_embeds, [patch_tokens.dtype])
    checks.check_dtype("kept_indices", kept_indices, INDEX_DTYPES)
    checks.check_device("kept_indices", kept_indices, patch_tokens.device)
    check_axes("kept_indices", kept_indices, batch=patch_tokens.shape[0], kept=None)
    shape = (*kept_indices.shape, text_embeds.shape[1])
    return Output(shape, patch_tokens.dtype, patch_tokens.device)


def select_raters(visual: Tensor, text: Tensor) -> None:
    checks.check_is_tensor("visual", visual)
    checks.check_is_tensor("text", text)
    _check_pair("visual", visual, "text", text)
    dtypes = checks.FLOATS if autocast.is_enabled(visual.device) else [visual.dtype]
    checks.check_dtype("text", text, dtypes)
    if text.shape[1] == 0:
        raise ValueError(f"text must have at least one token, got shape {tuple(text.shape)}")


def prune_visual_tokens(visual: Tensor, attention: Tensor, raters: Tensor) -> None:
    for name, tensor in (("visual", visual), ("attention", attention), ("raters", raters)):
        checks.check_is_tensor(name, tensor)
        checks.check_device(name, tensor, visual.device)
    check_tokens("visual", visual)
    batch, tokens, _ = visual.shape
    heads = {"heads": None} if attention.ndim == 4 else {}
    checks.check_dtype("attention", attention, MATRIX_DTYPES)
    check_axes("attention", attention, batch=batch, **heads, text=None, visual=tokens)
    checks.check_dtype("raters", raters, [torch.bool])
    check_axes("raters", raters, batch=batch, text=attention.shape[-2])


def assign_tokens(
    visual: Tensor,
    attention: Tensor,
    ranks: Tensor,
    prune: float | None,
    recycle: float | None,
    center: float | None,
    neighbors: int,
) -> Output:
    check_tokens("visual", visual)
    shape, device = tuple(visual.shape[:2]), visual.device
    checks.check_dtype("attention", attention, MATRIX_DTYPES)
    checks.check_device("attention", attention, device)
    check_axes("attention", attention, batch=shape[0], text=None, visual=shape[1])
    _check_dense("ranks", ranks, Output(shape[:1], torch.int64, device))
    for name, fraction in (("prune", prune), ("recycle", recycle), ("center", center)):
        if fraction is not None:
            as_fraction(f"{name}_fraction", fraction)
    checks.as_count("neighbors", neighbors, min=1)
    return Output(shape, torch.int64, device)


def merge_tokens(visual: Tensor, targets: Tensor) -> Output:
    check_tokens("visual", visual)
    _check_dense("targets", targets, Output(tuple(visual.shape[:2]), torch.int64, visual.device))
    return Output(tuple(visual.shape), visual.dtype, visual.device)


def pack_varlen_batch(token_list: Sequence[Tensor]) -> Output:
    if not isinstance(token_list, list | tuple):
        raise TypeError(f"token_list must be a list of tensors, got {type(token_list).__name__}")
    if not token_list:
        raise ValueError("token_list must hold at least one tensor, got none")
    first = token_list[0]
    for i, tokens in enumerate(token_list):
        name = f"token_list[{i}]"
        checks.check_is_tensor(name, tokens)
        check_axes(name, tokens, length=None, width=first.shape[1] if i else None)
        checks.check_dtype(name, tokens, [first.dtype])
        checks.check_device(name, tokens, first.device)
    if (rows := sum(tokens.shape[0] for tokens in token_list)) > MAX_ROWS:
        raise ValueError(f"token_list must hold at most {MAX_ROWS} rows in all, got {rows}")
    return Output((rows, first.shape[1]), first.dtype, first.device)
