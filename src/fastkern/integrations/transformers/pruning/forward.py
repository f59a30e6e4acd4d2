"""One forward call of a decoder that prunes."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastkern.integrations.transformers.pruning import models
from fastkern.integrations.transformers.pruning.cache import (
    PrunedLayer,
    cache_argument,
    replace_layer,
)
from fastkern.integrations.transformers.pruning.prompt import PADDING, Prompt, take
from fastkern.integrations.transformers.pruning.schedule import Share, token_count
from fastkern.integrations.transformers.pruning.scores import token_scores
from fastkern.pruning import prune_visual_tokens, rater_attention, select_raters


class Options(NamedTuple):
    """`step` holds keyword arguments of `prune_visual_tokens`."""

    attention_weight: float
    step: dict[str, Any]


def _causal_mask(layer: Any, key_mask: Tensor, hidden: Tensor) -> Tensor:
    """The mask of queries that are the last keys. transformers' own builder waits for the GPU."""
    queries, keys = hidden.shape[1], key_mask.shape[1]
    visible = key_mask[:, None, None].expand(-1, 1, queries, -1).tril(keys - queries)
    if _is_sdpa(layer):
        return visible
    additive = torch.zeros_like(visible, dtype=hidden.dtype)
    return additive.masked_fill_(~visible, torch.finfo(hidden.dtype).min)


def _is_sdpa(layer: Any) -> bool:
    return bool(layer.self_attn.config._attn_implementation == "sdpa")


class Decoding:
    """A call without images that continues a pruned cache. Only the masks differ from stock.

    Attributes:
        attention_mask: bool `(batch, past + S)`: the first layer's real keys.
        overrides: The arguments that replace the decoder's in the layers to come.
    """

    def __init__(self, attention_mask: Tensor) -> None:
        self.attention_mask = attention_mask
        self.overrides: dict[str, Any] = {}

    def step(self, layer: Any, arguments: dict[str, Any], output: Tensor) -> None:
        """Sets the mask of the layers after `layer`, which has just run on `arguments`."""
        cached = cache_argument(arguments).layers[layer.self_attn.layer_idx + 1]
        if cached.is_padded or arguments["attention_mask"] is not None:
            key_mask = cached.key_mask(self.attention_mask)
            self.overrides["attention_mask"] = _causal_mask(layer, key_mask, output)


class Prefill:
    """A call with images.

    Attributes:
        overrides: The arguments that replace the decoder's in the layers to come.
        kept: For each step so far, the visual tokens that it left: bool `(batch, S)`.
        embeds: The decoder's input, if the raters are still to be chosen from it. The first step
            does that, because by then the GPU is busy while the host launches the work.
    """

    def __init__(self, prompt: Prompt, attention_mask: Tensor, options: Options) -> None:
        self.prompt = prompt
        self.overrides: dict[str, Any] = {}
        self.kept: dict[int, Tensor] = {}
        self._options = options
        self._past_mask = attention_mask[:, : -prompt.roles.shape[1]]
        self._key_mask = attention_mask
        self.embeds: Tensor | None = None

    def _choose_raters(self, embeds: Tensor) -> None:
        (visual, visual_mask), (text, text_mask) = self.prompt.visual(), self.prompt.question()
        self._raters = select_raters(
            take(embeds, visual),
            take(embeds, text),
            visual_mask=visual_mask.to(embeds.device),
            text_mask=text_mask.to(embeds.device),
        )

    def step(
        self, layer: Any, hidden: Tensor, arguments: dict[str, Any], output: Tensor, share: Share
    ) -> Tensor:
        """Prunes the `output` that `layer` has just made of `hidden` and `arguments`."""
        prompt, counts = self.prompt, None
        if share != "rank":
            pairs = zip(prompt.original_counts, prompt.visual_counts, strict=True)
            counts = [min(token_count(share, original), left) for original, left in pairs]
        if any(prompt.visual_counts) and counts != prompt.visual_counts:
            output = self._prune(layer, hidden, arguments, output, counts)
        self._mask_later_layers(layer, cache_argument(arguments), output)
        self.kept[layer.self_attn.layer_idx] = prompt.kept()
        return output

    def _prune(
        self,
        layer: Any,
        hidden: Tensor,
        arguments: dict[str, Any],
        output: Tensor,
        counts: list[int] | None,
    ) -> Tensor:
        if self.embeds is not None:
            self._choose_raters(self.embeds)
            self.embeds = None
        visual, visual_mask = self.prompt.visual()
        tokens, mask = take(output, visual), visual_mask.to(output.device)
        (weight, options), attention = self._options, None
        if weight or counts is None:
            attention = self._attention(
                layer, hidden.to(output.device), arguments, visual, visual_mask
            )
            if counts is None:
                raters = self._raters.to(output.device)
                by_rank = prune_visual_tokens(tokens, attention, raters, mask, **options)
                counts = by_rank.cu_seqlens.diff().tolist()
        # The scores stand in for the attention of a single rater.
        scores = token_scores(tokens, mask, attention, weight)[:, None]
        pruned = prune_visual_tokens(
            tokens, scores, mask.new_ones(len(mask), 1), mask, counts, **options
        )
        has_clusters = options["recycle_fraction"] > 0
        output, index = self.prompt.shorten(output, visual, pruned, counts, has_clusters)
        cos, sin = arguments["position_embeddings"]
        self.overrides["position_embeddings"] = (take(cos, index), take(sin, index))
        if arguments["position_ids"] is not None:
            self.overrides["position_ids"] = take(arguments["position_ids"], index)
        return output

    @torch.no_grad()
    def _attention(
        self,
        layer: Any,
        hidden: Tensor,
        arguments: dict[str, Any],
        visual: Tensor,
        visual_mask: Tensor,
    ) -> Tensor:
        """The raters' attention to the visual tokens in `layer`: `(batch, T, V)`."""
        attention, cache, device = layer.self_attn, cache_argument(arguments), hidden.device
        cos, sin = (table.to(device) for table in arguments["position_embeddings"])
        text, _ = self.prompt.question()
        # The layer does not hand out its queries, and the question's few are cheap to make again.
        rotary = (take(cos, text), take(sin, text))
        query = models.project(layer, attention.q_proj, take(hidden, text), rotary)
        if cache is None:
            key = models.project(layer, attention.k_proj, hidden, (cos, sin))
        else:
            key = cache.layers[attention.layer_idx].keys
        past = key.shape[2] - hidden.shape[1]
        return rater_attention(
            query,
            key,
            self._raters.to(device),
            query_positions=(text + past).to(device),
            visual_positions=(visual + past).where(visual_mask, -1).to(device),
            key_mask=self._key_mask.to(device),
            scale=attention.scaling,
        )

    def _mask_later_layers(self, layer: Any, cache: Any, output: Tensor) -> None:
        """Sets the mask of the layers after `layer`, and leaves it in the cache for later calls."""
        prompt, index, past = self.prompt, layer.self_attn.layer_idx + 1, self._past_mask
        is_padded = prompt.is_padded or prompt.has_padded_past
        if past.shape[1] and isinstance(cache.layers[index], PrunedLayer):
            is_padded |= cache.layers[index].is_padded
            past = cache.layers[index].key_mask(past)
        self._key_mask = torch.cat([past, prompt.roles != PADDING], dim=1)
        # Without a mask, SDPA may take its fastest kernels.
        if _is_sdpa(layer) and not is_padded and not past.shape[1]:
            self.overrides["attention_mask"] = None
        else:
            self.overrides["attention_mask"] = _causal_mask(layer, self._key_mask, output)
        if cache is not None:
            keys = self._key_mask.shape[1]
            dropped = self._past_mask.shape[1] + prompt.is_visual.shape[1] - keys
            is_real = self._key_mask[:, : keys - prompt.common_text]
            replace_layer(cache, index, PrunedLayer(is_real, dropped, is_padded))
