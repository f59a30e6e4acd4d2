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
MERGES = ("sum", "mean")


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


def _check_per_token(
    name: str,
    tensor: Tensor | None,
    dtype: torch.dtype,
    device: torch.device,
    **axes: int | None,
) -> None:
    """For a mask or positions, which may be absent."""
    if tensor is not None:
        checks.check_is_tensor(name, tensor)
        checks.check_dtype(name, tensor, [dtype])
        checks.check_device(name, tensor, device)
        check_axes(name, tensor, **axes)


def _check_mask(name: str, mask: Tensor | None, tokens: Tensor) -> None:
    batch, count, _ = tokens.shape
    _check_per_token(name, mask, torch.bool, tokens.device, batch=batch, tokens=count)


def _check_contiguous(**tensors: Tensor | None) -> None:
    for name, tensor in tensors.items():
        if tensor is not None:
            checks.check_contiguous(name, tensor)


def matrix_rank(A: Tensor, rtol: float | None, real_rows: Tensor | None) -> Output:
    check_matrices("A", A)
    as_rtol(rtol or None)
    if real_rows is not None:
        _check_dense("real_rows", real_rows, Output(tuple(A.shape[:-1]), torch.bool, A.device))
    return Output(tuple(A.shape[:-2]), torch.int64, A.device)


def masked_rank(A: Tensor, rtol: float | None, real_rows: Tensor, real_columns: Tensor) -> Output:
    check_axes("A", A, batch=None, rows=None, columns=None)
    _check_dense("real_columns", real_columns, Output(tuple(A.shape[::2]), torch.bool, A.device))
    return matrix_rank(A, rtol, real_rows)


def sparse_vision_attn(patch_tokens: Tensor, text_embeds: Tensor, kept_indices: Tensor) -> Output:
    _check_pair("patch_tokens", patch_tokens, "text_embeds", text_embeds)
    checks.check_dtype("text_embeds", text_embeds, [patch_tokens.dtype])
    checks.check_dtype("kept_indices", kept_indices, INDEX_DTYPES)
    checks.check_device("kept_indices", kept_indices, patch_tokens.device)
    check_axes("kept_indices", kept_indices, batch=patch_tokens.shape[0], kept=None)
    shape = (*kept_indices.shape, text_embeds.shape[1])
    return Output(shape, patch_tokens.dtype, patch_tokens.device)


def select_raters(
    visual: Tensor, text: Tensor, visual_mask: Tensor | None, text_mask: Tensor | None
) -> None:
    checks.check_is_tensor("visual", visual)
    checks.check_is_tensor("text", text)
    _check_pair("visual", visual, "text", text)
    dtypes = checks.FLOATS if autocast.is_enabled(visual.device) else [visual.dtype]
    checks.check_dtype("text", text, dtypes)
    if text.shape[1] == 0:
        raise ValueError(f"text must have at least one token, got shape {tuple(text.shape)}")
    _check_mask("visual_mask", visual_mask, visual)
    _check_mask("text_mask", text_mask, text)


def check_heads(query: Tensor, key: Tensor) -> None:
    checks.check_is_tensor("query", query)
    checks.check_is_tensor("key", key)
    checks.check_dtype("query", query, checks.FLOATS)
    check_axes("query", query, batch=None, heads=None, text=None, width=None)
    batch, heads, _, width = query.shape
    if heads == 0 or width == 0:
        raise ValueError(f"query must have a head of width 1 or more, got {tuple(query.shape)}")
    checks.check_device("key", key, query.device)
    check_axes("key", key, batch=batch, heads=None, keys=None, width=width)
    if key.shape[1] == 0 or heads % key.shape[1]:
        raise ValueError(
            f"key must have a number of heads that divides query's {heads}, got {key.shape[1]}"
        )


def rater_attention(
    query: Tensor,
    key: Tensor,
    raters: Tensor,
    query_positions: Tensor | None,
    visual_positions: Tensor | None,
    key_mask: Tensor | None,
    causal: bool,
    scale: float | None,
) -> Output:
    check_heads(query, key)
    checks.check_dtype("key", key, [query.dtype])
    (batch, _, texts, _), keys, device = query.shape, key.shape[2], query.device
    _check_per_token("raters", raters, torch.bool, device, batch=batch, text=texts)
    _check_per_token("key_mask", key_mask, torch.bool, device, batch=batch, keys=keys)
    positions = {"query_positions": query_positions, "visual_positions": visual_positions}
    for (name, given), count in zip(positions.items(), (texts, None), strict=True):
        _check_per_token(name, given, torch.int64, device, batch=batch, tokens=count)
    _check_contiguous(raters=raters, key_mask=key_mask, **positions)
    if causal and query_positions is None and texts > keys:
        raise ValueError(f"key must have at least query's {texts} tokens if causal, got {keys}")
    tokens = keys if visual_positions is None else visual_positions.shape[1]
    return Output((batch, texts, tokens), torch.float32, device)


def prune_visual_tokens(
    visual: Tensor, attention: Tensor, raters: Tensor, visual_mask: Tensor | None, merge: str
) -> None:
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
    _check_mask("visual_mask", visual_mask, visual)
    if merge not in MERGES:
        raise ValueError(f"merge must be 'sum' or 'mean', got {merge!r}")


def as_keep(keep: int | Sequence[int], batch: int, tokens: int) -> int | list[int]:
    """One count for all items, or one for each."""
    if not isinstance(keep, list | tuple):
        return checks.as_count("keep", keep, min=0, max=tokens)
    if len(keep) != batch:
        raise ValueError(f"keep must have a count for each of {batch} items, got {len(keep)}")
    return [checks.as_count(f"keep[{i}]", n, min=0, max=tokens) for i, n in enumerate(keep)]


def assign_tokens(
    visual: Tensor,
    attention: Tensor,
    ranks: Tensor | None,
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
    if ranks is not None:
        _check_dense("ranks", ranks, Output(shape[:1], torch.int64, device))
    for name, fraction in (("prune", prune), ("recycle", recycle), ("center", center)):
        if fraction is not None:
            as_fraction(f"{name}_fraction", fraction)
    checks.as_count("neighbors", neighbors, min=1)
    return Output(shape, torch.int64, device)


def assign_masked_tokens(
    visual: Tensor,
    attention: Tensor,
    raters: Tensor,
    visual_mask: Tensor | None,
    ranks: Tensor | None,
    cu_seqlens: Tensor | None,
    min_keep: int,
    prune: float | None,
    recycle: float | None,
    center: float | None,
    neighbors: int,
) -> Output:
    targets = assign_tokens(visual, attention, ranks, prune, recycle, center, neighbors)
    _check_mask("raters", raters, attention)
    _check_mask("visual_mask", visual_mask, visual)
    _check_contiguous(raters=raters, visual_mask=visual_mask)
    if (ranks is None) == (cu_seqlens is None):
        raise ValueError("one of ranks and cu_seqlens must be given, got both or neither")
    if cu_seqlens is not None:
        _check_offsets(cu_seqlens, visual)
    checks.as_count("min_keep", min_keep, min=0)
    return targets


def _check_offsets(cu_seqlens: Tensor, items: Tensor) -> None:
    _check_dense("cu_seqlens", cu_seqlens, Output((items.shape[0] + 1,), torch.int32, items.device))


def kept_positions(targets: Tensor, cu_seqlens: Tensor, total: int) -> tuple[Output, Output]:
    check_axes("targets", targets, batch=None, tokens=None)
    checks.check_dtype("targets", targets, [torch.int64])
    checks.check_contiguous("targets", targets)
    _check_offsets(cu_seqlens, targets)
    checks.as_count("total", total, min=0, max=targets.numel())
    column = Output((total,), torch.int64, targets.device)
    return column, column


def merge_tokens(visual: Tensor, targets: Tensor) -> Output:
    check_tokens("visual", visual)
    _check_dense("targets", targets, Output(tuple(visual.shape[:2]), torch.int64, visual.device))
    return Output(tuple(visual.shape), visual.dtype, visual.device)


def merge_kept_tokens(
    visual: Tensor, targets: Tensor, items: Tensor, positions: Tensor, mean: bool
) -> Output:
    merge_tokens(visual, targets)
    _check_per_token("items", items, torch.int64, visual.device, total=None)
    _check_per_token("positions", positions, torch.int64, visual.device, total=items.shape[0])
    return Output((items.shape[0], visual.shape[2]), visual.dtype, visual.device)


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
