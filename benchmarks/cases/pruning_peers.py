"""The pruning ops as a PyTorch user would write them, and the `sparsevlm` package."""

from __future__ import annotations

import importlib
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from benchmarks.cases import pruning_truth
from benchmarks.harness import peers
from benchmarks.harness.case import COMPILED, Calls, Inputs


def _rank(inputs: Inputs) -> Calls:
    return Calls(lambda: torch.linalg.matrix_rank(*inputs), waits=True)


def _pack(inputs: Inputs) -> Calls:
    def call() -> tuple[Tensor, Tensor]:
        offsets = list(accumulate((tokens.shape[0] for tokens in inputs), initial=0))
        return torch.cat(inputs), torch.tensor(offsets, dtype=torch.int32, device=inputs[0].device)

    return Calls(call, waits=True)


def padded(inputs: Inputs) -> Calls:
    token_list = list(inputs)
    return Calls(lambda: pad_sequence(token_list, batch_first=True))


def _product(rows: Tensor, text: Tensor) -> Tensor:
    # With `alpha`, the scale costs no kernel of its own.
    return torch.baddbmm(rows.new_empty(()), rows, text.mT, beta=0, alpha=rows.shape[2] ** -0.5)


def _gathered_product(patches: Tensor, text: Tensor, kept: Tensor) -> Tensor:
    return _product(patches.gather(1, kept[..., None].expand(-1, -1, patches.shape[2])), text)


def dense(inputs: Inputs) -> Calls:
    """Every patch's scores."""
    patches, text = inputs[0], inputs[1].mT
    return Calls(lambda: torch.bmm(patches, text))


def _compiled_scores(inputs: Inputs) -> Calls:
    function = peers.compiled(_gathered_product, inputs)
    return Calls(lambda: function(*inputs))


def step(inputs: Inputs, keep: int | None) -> Calls:
    def one(visual: Tensor, attention: Tensor, raters: Tensor) -> Tensor:
        rated, rank_of = attention[raters], torch.linalg.matrix_rank
        return pruning_truth.prune_many(visual, rated, keep, torch.float32, rank_of)[0]

    return Calls(lambda: torch.cat(list(map(one, *inputs))).to(inputs[0].dtype), waits=True)


def top_k(inputs: Inputs, keep: int) -> Calls:
    """Dropping with no recycling."""
    visual, attention, raters = inputs

    def call() -> Tensor:
        scores = raters[:, None].to(attention.dtype) @ attention
        return visual.take_along_dim(scores.mT.topk(keep, 1, sorted=False).indices.sort(1)[0], 1)

    return Calls(call)


def _attention(query: Tensor, key: Tensor, query_positions: Tensor, positions: Tensor) -> Tensor:
    """Each group of query heads meets its key head in one product, so no key is copied."""
    batch, heads, texts, width = query.shape
    logits = query.reshape(batch, key.shape[1], -1, width) @ key.mT * width**-0.5
    is_later = torch.arange(key.shape[2], device=key.device) > query_positions[:, None, :, None]
    logits = logits.view(batch, heads, texts, -1).masked_fill(is_later, -torch.inf)
    return logits.softmax(3, torch.float32).mean(1).take_along_dim(positions[:, None], 2)


def all_text(query: Tensor, key: Tensor, raters: Tensor, positions: Tensor) -> Tensor:
    query_positions = torch.arange(positions.shape[1], key.shape[2], device=key.device)[None]
    return _attention(query, key, query_positions, positions) * raters[..., None]


def _raters_alone(query: Tensor, key: Tensor, rows: Tensor, positions: Tensor) -> Tensor:
    chosen, visual = query.take_along_dim(rows[:, None, :, None], 2), positions.shape[1]
    found = _attention(chosen, key, rows + visual, positions)
    out = found.new_zeros(len(query), query.shape[2], visual)
    return out.scatter_(1, rows[..., None].expand_as(found), found)


def _with_listed_raters(inputs: Inputs, compile: bool) -> Calls:
    """The raters are the same in every layer, so listing them is not timed."""
    query, key, raters, positions = inputs
    listed = query, key, raters.nonzero()[:, 1].view(len(query), -1), positions
    function = peers.compiled(_raters_alone, listed) if compile else _raters_alone
    return Calls(lambda: function(*listed))


def sparsevlm(op: str, inputs: Inputs) -> Calls:
    # It installs these as the top-level package `kernels`, a name that others use too.
    importlib.import_module("kernels.rank_estimator")
    function = getattr(importlib.import_module("kernels"), op)
    if op == "sparse_vision_attn":
        # Its Triton path compiles at none of these sizes.
        return Calls(lambda: function(*inputs, use_triton=False))
    argument = inputs[0] if op == "sketch_rank" else list(inputs)
    return Calls(lambda: function(argument), waits=True)


EAGER = {
    "sketch_rank": _rank,
    "pack_varlen_batch": _pack,
    "sparse_vision_attn": lambda inputs: Calls(lambda: _gathered_product(*inputs)),
}
SCORES = {COMPILED: _compiled_scores}
ATTENTIONS = {
    "raters alone": lambda inputs: _with_listed_raters(inputs, compile=False),
    COMPILED: lambda inputs: _with_listed_raters(inputs, compile=True),
}
