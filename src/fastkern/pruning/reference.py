"""The rank, the scores, the attention and packing in plain PyTorch."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from fastkern.runtime import autocast, torch_compat

NO_RANK = -1
"""The rank of a matrix that holds NaN or inf."""
_EPSILON = 2.0**-23
SMALL_SIDE = 128
"""The rank of a matrix with a side this short is quick, whichever of its rows are real."""


def matrix_rank(A: Tensor, rtol: float, real_rows: Tensor | None) -> Tensor:
    """Rows that are not `real_rows` must be zero. They do not count towards the default `rtol`."""
    rows, columns = A.shape[-2:]
    if real_rows is not None and min(rows, columns) > SMALL_SIDE:
        masks = real_rows.reshape(-1, rows)
        every_column = masks.new_ones(len(masks), columns)
        ranks = masked_rank(A.reshape(-1, rows, columns), rtol, masks, every_column)
        return ranks.view(A.shape[:-2])
    wide = A.double() if rows <= columns else A.double().mT
    gram = wide @ wide.mT
    is_bad = ~gram.diagonal(dim1=-2, dim2=-1).sum(-1).isfinite()
    longer: Tensor | int = max(rows, columns)
    if real_rows is not None:
        longer = real_rows.sum(-1, keepdim=True).clamp(min=columns).double()
        is_bad |= ~real_rows.any(-1)
    squares = torch.linalg.eigvalsh(gram.nan_to_num_(0, 0, 0))
    counts: Tensor = (squares > (rtol or longer * _EPSILON) ** 2 * squares[..., -1:]).sum(-1)
    return counts.masked_fill_(is_bad, NO_RANK)


def masked_rank(A: Tensor, rtol: float, real_rows: Tensor, real_columns: Tensor) -> Tensor:
    """The rank of each matrix's real rows and columns, or `NO_RANK` if no row is real."""
    ranks = torch.full(A.shape[:1], NO_RANK, device=A.device)
    for item, (rows, columns) in enumerate(zip(real_rows, real_columns, strict=True)):
        if rows.any():
            ranks[item] = matrix_rank(A[item, rows][:, columns], rtol, None)
    return ranks


def sketch_rank(A: Tensor) -> Tensor:
    return matrix_rank(A, 0.0, None)


def prune_counts(ranks: Tensor, tokens: int) -> Tensor:
    return ((tokens - ranks) // 2).clamp(min=0).masked_fill(ranks == NO_RANK, 0).int()


def estimate_prune_counts(P: Tensor, n_vis_tokens: int) -> Tensor:
    return prune_counts(sketch_rank(P), n_vis_tokens)


def sparse_vision_attn(patch_tokens: Tensor, text_embeds: Tensor, kept_indices: Tensor) -> Tensor:
    batch, patches, width = patch_tokens.shape
    is_outside = (kept_indices < 0) | (kept_indices >= patches)
    # Tracing a backward pass does not count as compiling in torch 2.11, but passes subclasses.
    has_values = not torch.compiler.is_compiling() and type(kept_indices) is Tensor
    has_values = has_values and not torch_compat.are_transforms_active()
    if kept_indices.is_cpu and has_values and is_outside.any():
        found = int(kept_indices[is_outside][0])
        raise IndexError(f"kept_indices must lie in [0, {patches}), got {found}")
    rows = patch_tokens if patches else F.pad(patch_tokens, (0, 0, 0, 1))
    items = torch.arange(batch, device=rows.device)[:, None]
    kept = rows[items, kept_indices.masked_fill(is_outside, 0)]
    # Elsewhere, fp32 products follow settings such as TF32.
    wide = torch.promote_types(kept.dtype, torch.float32) if kept.is_cpu else torch.float64
    with autocast.suspended(kept.device):
        scores = kept.to(wide) @ text_embeds.to(wide).mT * width**-0.5
    result: Tensor = scores.masked_fill(is_outside[..., None], torch.nan).to(kept.dtype)
    return result


def rater_attention(
    query: Tensor,
    key: Tensor,
    raters: Tensor,
    query_positions: Tensor | None = None,
    visual_positions: Tensor | None = None,
    key_mask: Tensor | None = None,
    causal: bool = True,
    scale: float | None = None,
) -> Tensor:
    """Each item is computed without its padding, which so cannot change a bit of it."""
    (batch, heads, texts, width), (_, key_heads, keys, _) = query.shape, key.shape
    index = torch.arange(keys, device=key.device).expand(batch, keys)
    if query_positions is None:
        query_positions = torch.arange(keys - texts, keys, device=key.device).expand(batch, texts)
    visual_positions = index if visual_positions is None else visual_positions
    key_mask = index >= 0 if key_mask is None else key_mask
    scale = width**-0.5 if scale is None else scale
    if key.is_cpu and (visual_positions >= keys).any():
        found = int(visual_positions.max())
        raise IndexError(f"visual_positions must be below {keys}, got {found}")

    shape = batch, texts, visual_positions.shape[1]
    out = query.new_zeros(shape, dtype=torch.promote_types(query.dtype, torch.float32))
    for item in range(batch):
        rows, real = raters[item].nonzero()[:, 0], key_mask[item].nonzero()[:, 0]
        is_hidden = (real > query_positions[item, rows, None]) & causal
        total = query.new_zeros(is_hidden.shape, dtype=torch.float64)
        for head, queries in enumerate(query[item, :, rows].double()):
            logits = queries @ key[item, head * key_heads // heads, real].double().T * scale
            total = total + logits.masked_fill(is_hidden, -torch.inf).softmax(1)
        # The first column stands for padding, and the last for positions past the end.
        by_key = out.new_zeros(len(rows), keys + 2)
        by_key[:, real + 1] = (total / heads).masked_fill(is_hidden, 0).to(out.dtype)
        by_key[:, -1] = torch.nan
        out[item, rows] = by_key[:, visual_positions[item].clamp(-1, keys) + 1]
    return out


def pack_varlen_batch(token_list: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    offsets = list(accumulate((tokens.shape[0] for tokens in token_list), initial=0))
    packed = torch.cat(list(token_list))
    return packed, torch.tensor(offsets, dtype=torch.int32, device=packed.device)
