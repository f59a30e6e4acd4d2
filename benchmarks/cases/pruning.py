"""Visual-token pruning: its cases.

A case is named by its op, its size, and its kind of matrix or its dtype.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch

from benchmarks.cases import pruning_models, pruning_peers, pruning_truth
from benchmarks.harness.case import (
    Binder,
    Calls,
    Case,
    Inputs,
    choose,
    find_op,
)
from benchmarks.harness.errors import Errors, Truth, share

OPS = (
    "sketch_rank",
    "pack_varlen_batch",
    "sparse_vision_attn",
    "prune_visual_tokens",
    "rater_attention",
)

# Batch x rows x columns.
RANKS = (
    *(f"sketch_rank {size} uniform" for size in ("1x77x196", "4x77x196")),
    *(f"sketch_rank 8x77x196 {kind}" for kind in pruning_truth.KINDS),
    *(f"sketch_rank 8x128x576 {kind}" for kind in ("uniform", "low-rank", "geometric")),
)
# The width, then each length.
PACKINGS = tuple(
    f"pack_varlen_batch 768x{lengths} fp32"
    for lengths in ("120x80x100x90", "160x80x90x110x140x70x130x100")
)
# Batch x patches x kept x text x width.
SCORES = tuple(
    f"sparse_vision_attn {size} {dtype}"
    for size in (*(f"{batch}x196x80x77x768" for batch in (1, 4, 8)), "8x576x127x77x1024")
    for dtype in ("fp32", "bf16")
)
# Batch x visual x text x width.
STEPS = tuple(f"prune_visual_tokens 8x576x77x1024 {dtype}" for dtype in ("fp32", "bf16"))
SIMULATED = (
    *(f"sketch_rank {size} geometric" for size in ("2x40x60", "1x130x132")),
    *(f"sparse_vision_attn 2x30x20x9x200 {dtype}" for dtype in ("fp32", "bf16")),
    "prune_visual_tokens 2x60x9x48 fp32",
)


class _Pruning(Case):
    family = "pruning"

    def ours(self, inputs: Inputs) -> Calls:
        function = find_op(self.family, self.op)
        return Calls(lambda: function(*inputs))

    def eager(self, inputs: Inputs) -> Calls:
        return pruning_peers.EAGER[self.op](inputs)

    def peers(self) -> dict[str, Binder]:
        return {"sparsevlm": functools.partial(pruning_peers.sparsevlm, self.op)}


class Rank(_Pruning):
    """Its errors count singular values."""

    @property
    def bytes_moved(self) -> int:
        return 4 * math.prod(self.size)

    def inputs(self, device: torch.device) -> Inputs:
        return (pruning_truth.matrices(self.variant, *self.size).to(device),)

    def truth(self, inputs: Inputs) -> Truth:
        return Truth(pruning_truth.rank(*inputs).double(), torch.float32, least_unit=1.0)

    def comparable(self, result: Any) -> torch.Tensor:
        return result.float()

    @property
    def tolerance(self) -> str:
        return "exact"

    def tolerance_used(self, errors: Errors, inputs: Inputs, truth: Truth) -> float:
        return share(errors.max_ulp, 0)

    def accepts_peer(self, errors: Errors, truth: Truth) -> bool:
        return True  # Each has its own threshold, and the table shows how far off it is.


class Packing(_Pruning):
    @property
    def bytes_moved(self) -> int:
        return 8 * self.size[0] * sum(self.size[1:])

    def inputs(self, device: torch.device) -> Inputs:
        width, *lengths = self.size
        return tuple(self.normal(device, n, width, seed=i) for i, n in enumerate(lengths))

    def truth(self, inputs: Inputs) -> Truth:
        offsets = inputs[0].new_tensor([0, *accumulate(self.size[1:])])
        return Truth(self.comparable((torch.cat(inputs), offsets)).double(), self.dtype)

    def comparable(self, result: Any) -> torch.Tensor:
        return torch.cat([tensor.flatten().float() for tensor in result])

    def metrics(self, result: Any, errors: Errors) -> dict[str, float]:
        width, *lengths = self.size
        held = sum(tensor.untyped_storage().nbytes() for tensor in result)
        return {"of padded bytes": held / (4 * width * len(lengths) * max(lengths))}

    @property
    def tolerance(self) -> str:
        return "exact"

    def tolerance_used(self, errors: Errors, inputs: Inputs, truth: Truth) -> float:
        return share(errors.max_ulp, 0)

    def ours(self, inputs: Inputs) -> Calls:
        return super().ours((list(inputs),))

    def yardsticks(self) -> dict[str, Binder]:
        return super().yardsticks() | {"pad_sequence": pruning_peers.padded}


class Scores(_Pruning):
    @property
    def bytes_moved(self) -> int:
        batch, _, kept, text, width = self.size
        return batch * (((kept + text) * width + kept * text) * self.dtype.itemsize + 8 * kept)

    @property
    def flops(self) -> int:
        return 2 * math.prod(self.size) // self.size[1]

    def inputs(self, device: torch.device) -> Inputs:
        batch, patches, kept, text, width = self.size
        order = self.normal(device, batch, patches, seed=3).argsort(stable=True)
        tokens = (self.normal(device, batch, n, width, seed=n) for n in (patches, text))
        return *tokens, order[:, :kept].contiguous()

    def truth(self, inputs: Inputs) -> Truth:
        return Truth(pruning_truth.scores(*inputs), self.dtype, pruning_truth.FP32_NOISE)

    def peers(self) -> dict[str, Binder]:
        return super().peers() | pruning_peers.SCORES

    def yardsticks(self) -> dict[str, Binder]:
        return super().yardsticks() | {"dense bmm": pruning_peers.dense}


class Step(Case):
    """With the choice of raters. PyTorch has no counterpart."""

    family = "pruning"

    @property
    def bytes_moved(self) -> int:
        batch, visual, text, width = self.size
        return batch * ((visual * 13 // 8 + text) * width * self.dtype.itemsize + 4 * text * visual)

    def inputs(self, device: torch.device) -> Inputs:
        batch, visual, text, width = self.size
        tokens = (self.normal(device, batch, n, width, seed=n) for n in (visual, text))
        return *tokens, self.normal(device, batch, text, visual).float().softmax(2)

    def truth(self, inputs: Inputs) -> Truth:
        visual, text, attention = inputs
        items = zip(visual, attention, pruning_truth.raters(visual, text), strict=True)
        tokens = [token for item in items for token in pruning_truth.prune(*item).values()]
        return Truth(torch.stack(tokens).to(visual.device), self.dtype, pruning_truth.FP32_NOISE)

    def ours(self, inputs: Inputs) -> Calls:
        visual, text, attention = inputs
        prune, select = (find_op(self.family, name) for name in (self.op, "select_raters"))
        return Calls(lambda: prune(visual, attention, select(visual, text))[0], waits=True)

    def yardsticks(self) -> dict[str, Binder]:
        return {}


def named(name: str) -> Case:
    kinds = Rank, Packing, Scores, Step, pruning_models.Attention
    case = kinds[OPS.index(name.split()[0])](name)
    return pruning_models.Step(name) if isinstance(case, Step) and case.variant else case


def compare_cases(full: bool, on_gpu: bool, *filters: Any) -> Sequence[Case]:
    large = ("sketch_rank 1x1024x1024 geometric",) * full
    names = RANKS + large + PACKINGS + SCORES + STEPS
    if on_gpu:
        names += pruning_models.BUDGETS + pruning_models.VIDEOS + pruning_models.NEW_SIZES
        names += pruning_models.MANY_RATERS * full + pruning_models.ATTENTIONS
    else:
        names += pruning_models.BUDGETS[:1] + pruning_models.ATTENTIONS[:1]
    return choose(map(named, names), *filters)
