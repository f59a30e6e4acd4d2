"""The rank and the scores, under the names that the `sparsevlm` package gives them."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fastkern.pruning import checks, planning, reference, samples
from fastkern.runtime import autocast, batching
from fastkern.runtime.checks import FLOATS, as_count, check_is_tensor
from fastkern.runtime.op import Batch, Op
from fastkern.runtime.registry import register
from fastkern.runtime.torch_compat import is_any_autocast_enabled

MATRIX_RANK = Op(
    "matrix_rank",
    {"A": "Tensor", "rtol": "SymFloat", "real_rows": "Tensor?"},
    checks.matrix_rank,
    reference.matrix_rank,
    planning.matrix_rank,
    batch=Batch(("A", "real_rows"), core_ndim=2),
)
MASKED_RANK = Op(
    "masked_rank",
    {"A": "Tensor", "rtol": "SymFloat", "real_rows": "Tensor", "real_columns": "Tensor"},
    checks.masked_rank,
    reference.masked_rank,
    planning.masked_rank,
    batch=Batch(("A", "real_rows", "real_columns"), core_ndim=2),
)


def matrix_rank(
    matrices: Tensor,
    rtol: float | None,
    real_rows: Tensor | None = None,
    real_columns: Tensor | None = None,
) -> Tensor:
    """The rank that the public functions share. It takes checked matrices."""
    tolerance = checks.as_rtol(rtol)
    matrices = matrices.detach() if matrices.requires_grad else matrices
    if matrices.dtype == torch.float64 and matrices.numel():
        # Only these can leave fp64's range when they are squared.
        peaks = matrices.abs().amax((-2, -1), keepdim=True)
        matrices = matrices / peaks.where(peaks != 0, 1)
    if real_columns is not None:
        ranks: Tensor = MASKED_RANK(matrices, tolerance, real_rows, real_columns)
        return ranks
    call = MATRIX_RANK.traced if is_dynamo_compiling() else MATRIX_RANK.eager
    result: Tensor = call(None, matrices, tolerance, real_rows)
    return result


@register(
    samples.sketch_rank,
    reference.sketch_rank,
    exact=True,
    max_sizes={"batch": 3, "rows": 50, "columns": 50, "rank": 30},
    other_sizes=({"batch": 1, "rows": 129, "columns": 129},),
)
def sketch_rank(
    A: Tensor, n_iter: int = 4, oversample: int = 10, rtol: float | None = None
) -> Tensor:
    """Counts each matrix's singular values above `rtol` times its largest, as a float64 SVD does.

    Args:
        A: `(..., M, N)` in fp16, bf16, fp32 or fp64.
        n_iter: Has no effect, as nothing is sketched. `sparsevlm` takes it.
        oversample: Has no effect either.
        rtol: At least 1e-7 and below 1; by default `max(M, N) * 2**-23`.

    Returns:
        int64 `(...)`. A matrix with NaN or inf gets `NO_RANK`, which is -1.

    Raises:
        TypeError: `A` is no tensor or has another dtype, or `rtol` is no number.
        ValueError: `A` has fewer than two axes, or `rtol` is out of range.
    """
    checks.check_matrices("A", A)
    return matrix_rank(A, rtol)


@register(samples.estimate_prune_counts, reference.estimate_prune_counts, exact=True)
def estimate_prune_counts(P: Tensor, n_vis_tokens: int, rtol: float | None = None) -> Tensor:
    """Computes how many visual tokens to drop: `max((n_vis_tokens - rank(P)) // 2, 0)`.

    Args:
        P: Attention from text to visual tokens, `(..., T, V)` in fp16, bf16, fp32 or fp64.
        n_vis_tokens: How many visual tokens there are.
        rtol: The rank counts singular values above this times the largest. At least 1e-7 and below
            1; by default `max(T, V) * 2**-23`.

    Returns:
        int32 `(...)`. A matrix with NaN or inf gets 0.

    Raises:
        TypeError: `P` is no tensor or has another dtype, or a scalar has another type.
        ValueError: `P` has fewer than two axes, or a scalar is out of range.
    """
    checks.check_matrices("P", P)
    tokens = as_count("n_vis_tokens", n_vis_tokens, min=0, max=checks.MAX_ROWS)
    ranks = matrix_rank(P, rtol)
    return reference.prune_counts(ranks, tokens)


SPARSE_VISION_ATTN = Op(
    "sparse_vision_attn",
    dict.fromkeys(("patch_tokens", "text_embeds", "kept_indices"), "Tensor"),
    checks.sparse_vision_attn,
    reference.sparse_vision_attn,
    planning.sparse_vision_attn,
    batch=Batch(("patch_tokens", "text_embeds", "kept_indices"), core_ndim=2),
)


def _follow_autocast(patch_tokens: Tensor, text_embeds: Tensor) -> tuple[Tensor, Tensor]:
    """Casts a pair of different dtypes as `bmm` does."""
    check_is_tensor("patch_tokens", patch_tokens)
    check_is_tensor("text_embeds", text_embeds)
    first, second, device = patch_tokens.dtype, text_embeds.dtype, patch_tokens.device
    if first == second or not (
        first in FLOATS and second in FLOATS and autocast.is_enabled(device)
    ):
        return patch_tokens, text_embeds
    dtype = torch.get_autocast_dtype(device.type)
    return patch_tokens.to(dtype), text_embeds.to(dtype)


@register(
    samples.sparse_vision_attn,
    reference.sparse_vision_attn,
    max_sizes={"batch": 3, "patches": 30, "kept": 12, "texts": 12, "width": 400},
)
def sparse_vision_attn(
    patch_tokens: Tensor, text_embeds: Tensor, kept_indices: Tensor, use_triton: bool = True
) -> Tensor:
    """Scores the kept patches against the text, with no softmax.

    `out[b, k, t] = patch_tokens[b, kept_indices[b, k]] @ text_embeds[b, t] / sqrt(D)`

    Args:
        patch_tokens: `(batch, V, D)` in fp16, bf16 or fp32.
        text_embeds: `(batch, T, D)` in the same dtype. Under autocast it may have another of the
            three, and both are then cast to autocast's.
        kept_indices: int64 or int32 `(batch, K)`, in any order and with repeats. On a GPU, an index
            outside `[0, V)` gives a row of NaN.
        use_triton: If false, the portable path runs on a GPU too.

    Returns:
        `(batch, K, T)` in the tokens' dtype.

    Raises:
        TypeError: An argument is no tensor, or has another dtype.
        ValueError: The shapes or devices do not match.
        IndexError: On the CPU, an index lies outside `[0, V)`.
    """
    if is_any_autocast_enabled():
        patch_tokens, text_embeds = _follow_autocast(patch_tokens, text_embeds)
    if use_triton:
        call = SPARSE_VISION_ATTN.traced if is_dynamo_compiling() else SPARSE_VISION_ATTN.eager
        result: Tensor = call(None, patch_tokens, text_embeds, kept_indices)
        return result
    check_is_tensor("patch_tokens", patch_tokens)
    check_is_tensor("text_embeds", text_embeds)
    check_is_tensor("kept_indices", kept_indices)
    inputs = patch_tokens, text_embeds, kept_indices
    checks.sparse_vision_attn(*inputs)
    if batching.is_distributed(inputs):
        scores: Tensor = batching.on_shards(
            SPARSE_VISION_ATTN, reference.sparse_vision_attn, inputs
        )
        return scores
    return reference.sparse_vision_attn(*inputs)
