"""Pruning at the sizes of vision-language models, with a given number of raters among the text."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable
from typing import Any

import torch

from benchmarks.cases import pruning_peers, pruning_truth
from benchmarks.harness.case import Binder, Calls, Case, Inputs, Unsupported, find_op
from benchmarks.harness.errors import Errors, Truth

# Batch x visual x text x raters x width.
BUDGETS = tuple(
    f"prune_visual_tokens {size} bf16 keep half"
    for size in ("8x576x64x25x4096", "1x16000x64x25x4096")
)
VIDEOS = tuple(
    f"prune_visual_tokens {size} bf16 by rank"
    for size in ("1x16000x64x25x4096", "1x16000x2000x25x4096")
)
NEW_SIZES = ("prune_visual_tokens 1x16000x2000x25x4096 bf16 new sizes",)
MANY_RATERS = ("prune_visual_tokens 1x16000x2000x900x4096 bf16 by rank",)
# Batch x visual x text x raters x heads x key heads x width: LLaVA-1.5-7B's and Qwen2.5-VL-7B's.
ATTENTIONS = tuple(
    f"rater_attention {size} bf16"
    for size in ("8x576x64x25x32x32x128", "1x16000x64x25x28x4x128", "1x16000x2000x25x28x4x128")
)
SIMULATED = (
    "prune_visual_tokens 2x60x9x4x48 fp32 keep half",
    "prune_visual_tokens 1x1030x129x20x8 fp32 by rank",
    "rater_attention 1x70x9x4x4x2x64 bf16",
)


class _WithRaters(Case):
    family = "pruning"

    def raters(self, device: torch.device) -> torch.Tensor:
        batch, _, text, raters = self.size[:4]
        return self.normal(device, batch, text, seed=2).argsort(stable=True) < raters


class Step(_WithRaters):
    """`prune_visual_tokens` alone. With "new sizes", no timed call has an earlier one's size."""

    @property
    def keep(self) -> int | None:
        return self.size[1] // 2 if self.variant == "keep half" else None

    @property
    def bytes_moved(self) -> int:
        batch, visual, _, raters, width = self.size
        # About 6/8 of the tokens are read and 5/8 written.
        return batch * visual * (width * self.dtype.itemsize * 11 // 8 + 4 * raters)

    def inputs(self, device: torch.device) -> Inputs:
        batch, visual, text, _, width = self.size
        attention = self.normal(device, batch, text, visual, seed=3).float().softmax(2)
        return self.normal(device, batch, visual, width), attention, self.raters(device)

    def truth(self, inputs: Inputs) -> Truth:
        tokens = [
            pruning_truth.prune_many(visual, attention[raters], self.keep)[0]
            for visual, attention, raters in zip(*inputs, strict=True)
        ]
        return Truth(torch.cat(tokens), self.dtype, pruning_truth.FP32_NOISE)

    def ours(self, inputs: Inputs) -> Calls:
        prune = find_op(self.family, self.op)
        if self.variant == "new sizes":
            call = _at_new_sizes(prune, inputs)
            return Calls(call, waits=True, verified=lambda: prune(*inputs)[0])
        if self.keep is None:
            return Calls(lambda: prune(*inputs)[0], waits=True)
        if "keep" not in inspect.signature(prune).parameters:
            raise Unsupported("this commit has no keep")
        keep = self.keep
        return Calls(lambda: prune(*inputs, keep=keep)[0])

    def yardsticks(self) -> dict[str, Binder]:
        """In fp32, near ties go either way, so PyTorch's step cannot be verified."""
        return super().yardsticks() | {
            "torch in fp32": lambda inputs: pruning_peers.step(inputs, self.keep),
            "top-k alone": lambda inputs: pruning_peers.top_k(inputs, self.size[1] // 2),
        }


_sizes_used = itertools.count(1)


def _at_new_sizes(prune: Callable[..., Any], inputs: Inputs) -> Callable[[], torch.Tensor]:
    visual, attention, raters = inputs

    def call() -> torch.Tensor:
        # So few tokens change the work little. The cycle is longer than the runtime's cache.
        fewer_texts, fewer_tokens = divmod(next(_sizes_used) % 2**13, 2**7)
        texts, tokens = raters.shape[1] - fewer_texts, visual.shape[1] - fewer_tokens
        return prune(visual[:, :tokens], attention[:, :texts, :tokens], raters[:, :texts])[0]

    return call


class Attention(_WithRaters):
    """A causal layer whose text follows the image."""

    _RELATIVE_ERROR = 2e-5

    @property
    def bytes_moved(self) -> int:
        batch, visual, text, raters, heads, key_heads, width = self.size
        vectors = raters * heads + (visual + text) * key_heads
        return batch * (vectors * width * self.dtype.itemsize + 4 * text * visual)

    @property
    def tolerance(self) -> str:
        return f"{self._RELATIVE_ERROR} of each probability"

    def inputs(self, device: torch.device) -> Inputs:
        batch, visual, text, _, heads, key_heads, width = self.size
        query = self.normal(device, batch, text, heads, width).transpose(1, 2)
        key = self.normal(device, batch, visual + text, key_heads, width, seed=3).transpose(1, 2)
        return query, key, self.raters(device), torch.arange(visual, device=device).repeat(batch, 1)

    def truth(self, inputs: Inputs) -> Truth:
        query, key, raters, _ = inputs
        index, visual = torch.arange(key.shape[2], device=key.device), self.size[1]
        is_seen = (index <= index[visual:, None]) & raters[..., None]
        values = pruning_truth.text_attention(query, key, is_seen)[..., :visual]
        return Truth(values, torch.float32, self._RELATIVE_ERROR * values)

    def accepts_peer(self, errors: Errors, truth: Truth) -> bool:
        # PyTorch rounds the logits to the queries' dtype.
        return errors.relative_l2 <= 2 * torch.finfo(self.dtype).eps

    def ours(self, inputs: Inputs) -> Calls:
        attend, (query, key, raters, positions) = find_op(self.family, self.op), inputs
        return Calls(lambda: attend(query, key, raters, None, positions))

    def eager(self, inputs: Inputs) -> Calls:
        return Calls(lambda: pruning_peers.all_text(*inputs))

    def peers(self) -> dict[str, Binder]:
        return pruning_peers.ATTENTIONS
