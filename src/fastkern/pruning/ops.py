"""The rank and the scores, under the names that the `sparsevlm` package gives them."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fastkern.pruning import checks as shapes
from fastkern.pruning import planning, reference
from fastkern.runtime import checks
from fastkern.runtime.op import define

_define = partial(define, shapes, reference)
RANK = _define(planning.matrix_rank, A="Tensor", rtol="float", real_rows="Tensor?")
SCORES = _define(
    planning.sparse_vision_attn, patch_tokens="Tensor", text_embeds="Tensor", kept_indices="Tensor"
)
ASSIGN = _define(
    planning.assign_tokens,
    **dict.fromkeys(("visual", "attention", "ranks"), "Tensor"),
    **dict.fromkeys(("prune_fraction", "recycle_fraction", "center_fraction"), "float"),
    neighbors="int",
)
MERGE = _define(planning.merge_tokens, visual="Tensor", targets="Tensor")


def ranks_of(matrices: Tensor, rtol: float, real_rows: Tensor | None = None) -> Tensor:
    matrices = matrices.detach() if matrices.requires_grad else matrices
    if matrices.dtype == torch.float64 and matrices.numel():
        # Only these can leave fp64's range when they are squared.
        peaks = matrices.abs().amax((-2, -1), keepdim=True)
        matrices = matrices / peaks.where(peaks != 0, 1)
    call = RANK.traced if is_dynamo_compiling() else RANK.eager
    return call(None, matrices, rtol, real_rows)


def sketch_rank(
    A: Tensor, n_iter: int = 4, oversample: int = 10, rtol: float | None = None
) -> Tensor:
    """How many singular values of each matrix `(..., M, N)` exceed `rtol` times its largest.

    The int64 result is that of a float64 SVD, and `NO_RANK` for a matrix with NaN or inf. `rtol`
    is `max(M, N) * 2**-23` by default. Nothing is sketched: `n_iter` and `oversample` are unused.
    """
    checks.check_is_tensor("A", A)
    shapes.check_matrices("A", A)
    return ranks_of(A, shapes.as_rtol(rtol))


def estimate_prune_counts(P: Tensor, n_vis_tokens: int, rtol: float | None = None) -> Tensor:
    """Half of what `n_vis_tokens` exceeds each matrix's rank by, as int32. NaN or inf gives 0."""
    checks.check_is_tensor("P", P)
    shapes.check_matrices("P", P)
    tokens = checks.as_count("n_vis_tokens", n_vis_tokens, min=0, max=shapes.MAX_ROWS)
    ranks = ranks_of(P, shapes.as_rtol(rtol))
    return ((tokens - ranks) // 2).clamp(min=0).masked_fill(ranks == reference.NO_RANK, 0).int()


def sparse_vision_attn(
    patch_tokens: Tensor, text_embeds: Tensor, kept_indices: Tensor, use_triton: bool = True
) -> Tensor:
    """`out[b, k, t] = patch_tokens[b, kept_indices[b, k]] @ text_embeds[b, t] / sqrt(D)`.

    An index outside the patches raises on the CPU, and gives a row of NaN on a GPU.
    `use_triton=False` takes the portable path.
    """
    if use_triton:
        call = SCORES.traced if is_dynamo_compiling() else SCORES.eager
        return call(None, patch_tokens, text_embeds, kept_indices)
    inputs = patch_tokens, text_embeds, kept_indices
    for name, tensor in SCORES.tensors(None, inputs).items():
        checks.check_is_tensor(name, tensor)
    SCORES.check(*inputs)
    return SCORES.reference(*inputs)
