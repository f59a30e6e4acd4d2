"""The pruning ops as a PyTorch user would write them, and the `sparsevlm` package."""

from __future__ import annotations

import importlib
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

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
