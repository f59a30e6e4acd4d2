"""Turns token pruning on and off, with PyTorch's hooks on one model."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor, nn

from fastkern.integrations.transformers.pruning import cache as caches
from fastkern.integrations.transformers.pruning import models
from fastkern.integrations.transformers.pruning.drawing import draw_kept
from fastkern.integrations.transformers.pruning.forward import Decoding, Options, Prefill
from fastkern.integrations.transformers.pruning.prompt import Prompt
from fastkern.integrations.transformers.pruning.schedule import (
    Schedule,
    Share,
    as_schedule,
)
from fastkern.pruning.checks import as_fraction

if TYPE_CHECKING:
    from PIL.Image import Image

_ATTRIBUTE = "_fastkern_token_pruning"
# transformers hands unknown keywords down to every layer. A call's state travels as one, so that
# threads can share the model and an exception leaves nothing behind.
_CALL = "fastkern_token_pruning"

Args = tuple[Any, ...]
Kwargs = dict[str, Any]


def _key_mask(arguments: Kwargs, tokens: Tensor, past: int) -> Tensor:
    """The call's attention mask as bool `(batch, past + S)`."""
    mask, shape = arguments.get("attention_mask"), (len(tokens), past + tokens.shape[1])
    if mask is None:
        return torch.ones(shape, dtype=torch.bool, device=tokens.device)
    if not isinstance(mask, Tensor) or mask.shape != shape:
        got = tuple(mask.shape) if isinstance(mask, Tensor) else type(mask).__name__
        raise ValueError(f"token pruning needs an attention_mask of shape {shape}, got {got}")
    return mask.to(tokens.device, torch.bool)


def _check_not_packed(arguments: Kwargs) -> None:
    """Without a mask, transformers reads a break in the positions as the start of a sequence."""
    positions = arguments.get("position_ids")
    if positions is None or arguments.get("attention_mask") is not None:
        return
    # Of Qwen's four rows the first counts the tokens. The other three are no sequence.
    if positions.ndim == 3 and len(positions) == 4:
        positions = positions[0]
    if positions.ndim == 2 and (positions.diff() != 1).any():
        raise ValueError(
            "token pruning needs one sequence a row, got position_ids that pack several; pad them "
            "and pass an attention_mask"
        )


class TokenPruning:
    """The pruning of one model, as `enable_token_pruning` returns it.

    That function finds the `model` that holds the `decoder`, and checks `keep` and the `options`,
    so do not make one yourself. Leaving it as a context manager disables it.

    Attributes:
        keep: The schedule: for each layer after which it prunes, the share that stays.
    """

    def __init__(self, model: Any, decoder: Any, keep: Schedule, options: Options) -> None:
        self.keep = keep
        self._model, self._decoder, self._options = model, decoder, options
        self._latest: tuple[Tensor, dict[int, Tensor]] | None = None
        self._hooks = [
            model.register_forward_pre_hook(self._before_model, with_kwargs=True),
            decoder.register_forward_pre_hook(self._before_decoder, with_kwargs=True),
            decoder.register_forward_hook(self._after_decoder, with_kwargs=True),
        ]
        for layer in decoder.layers[min(keep) + 1 :]:
            self._hooks.append(
                layer.register_forward_pre_hook(self._before_layer, with_kwargs=True)
            )
        for index in keep:
            # Ahead of the hook that records hidden states, whenever transformers adds that.
            register = decoder.layers[index].register_forward_hook
            self._hooks.append(register(self._after_layer, with_kwargs=True, prepend=True))
        setattr(model, _ATTRIBUTE, self)

    @property
    def kept(self) -> dict[int, list[Tensor]]:
        """The visual tokens that the latest prompt kept. Reading it waits for the GPU.

        `kept[layer][item]` is a bool tensor on the CPU with an entry for each of the item's
        original visual tokens, in order. A cluster counts as its centre. With beams, each item is
        repeated for each beam. After a prompt without images the dictionary is empty.
        """
        if self._latest is None:
            return {}
        is_visual, kept = self._latest
        counts = is_visual.sum(1).tolist()
        return {layer: [*mask[is_visual].cpu().split(counts)] for layer, mask in kept.items()}

    def draw(
        self,
        images: Image | Sequence[Image],
        processor: Any,
        *,
        item: int = 0,
        layer: int | None = None,
    ) -> Image:
        """Draws an item of the latest prompt, dark where its tokens were dropped.

        Args:
            images: The item's PIL image, or all of them in the prompt's order. Video is not drawn.
            processor: The processor or image processor, set up as it was for the prompt.
            item: The item's index in `kept`.
            layer: One of the layers after which the model prunes; by default the last.

        Returns:
            The images side by side. One that the model reads as an overview and as tiles appears
            twice, in that order.

        Raises:
            TypeError: An image is no PIL image.
            ValueError: The latest prompt had no image, `item` or `layer` is not in `kept`, or the
                images do not make the item's number of tokens.
        """
        kept = self.kept
        if not kept:
            raise ValueError(
                "there is nothing to draw: run the model on a prompt with an image first"
            )
        layer = max(kept) if layer is None else layer
        if layer not in kept:
            raise ValueError(f"layer must be one of {[*kept]}, got {layer!r}")
        if item not in range(len(kept[layer])):
            raise ValueError(f"item must lie in [0, {len(kept[layer])}), got {item!r}")
        return draw_kept(images, kept[layer][item], processor, self._model.config)

    def disable(self) -> None:
        """Restores the stock model. A cache that was pruned cannot be continued without pruning."""
        for hook in self._hooks:
            hook.remove()
        if getattr(self._model, _ATTRIBUTE, None) is self:
            delattr(self._model, _ATTRIBUTE)

    def __enter__(self) -> TokenPruning:
        return self

    def __exit__(self, *_: object) -> None:
        self.disable()

    def _before_model(self, model: Any, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        arguments = kwargs
        if args:
            arguments = kwargs | inspect.signature(model.forward).bind_partial(*args).arguments
        return args, kwargs | {_CALL: self._start_call(arguments)}

    def _start_call(self, arguments: Kwargs) -> Prefill | Decoding | None:
        """Checks a call before anything is computed. Returns None if it is the stock model's."""
        input_ids, embeds = arguments.get("input_ids"), arguments.get("inputs_embeds")
        tokens = embeds if input_ids is None else input_ids
        cache, has_images = caches.cache_argument(arguments), models.has_images(arguments)
        past = 0 if cache is None else cache.get_seq_length()
        if not past:
            self._latest = None
            caches.forget_pruning(cache)
            if embeds is not None and not has_images:
                warnings.warn(
                    "nothing is pruned: visual tokens inside inputs_embeds cannot be told from "
                    "text; pass the images as pixel_values",
                    stacklevel=1,
                )
        is_pruned = past > 0 and caches.is_pruned(cache)
        if tokens is None or not (has_images or is_pruned):
            return None
        models.check_decoder(self._decoder)
        if cache is not None:
            caches.check_cache(cache, self.keep)
        key_mask = _key_mask(arguments, tokens, past)
        if has_images:
            if cache is None:
                _check_not_packed(arguments)
            prompt = Prompt(models.find_visual_tokens(self._model, input_ids, tokens), key_mask)
            if any(prompt.visual_counts):
                return Prefill(prompt, key_mask, self._options)
        return Decoding(key_mask) if is_pruned else None

    def _before_decoder(self, decoder: nn.Module, args: Args, kwargs: Kwargs) -> None:
        needs_raters = self._options.attention_weight or "rank" in self.keep.values()
        if isinstance(call := kwargs.get(_CALL), Prefill) and needs_raters:
            call.embeds = kwargs["inputs_embeds"]

    def _before_layer(self, layer: nn.Module, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        call = kwargs.get(_CALL)
        return args, kwargs if call is None else kwargs | call.overrides

    def _after_layer(self, layer: Any, args: Args, kwargs: Kwargs, output: Tensor) -> Tensor:
        call = kwargs.get(_CALL)
        if isinstance(call, Prefill):
            return call.step(layer, args[0], kwargs, output, self.keep[layer.self_attn.layer_idx])
        if call is not None:
            call.step(layer, kwargs, output)
        return output

    def _after_decoder(self, decoder: nn.Module, args: Args, kwargs: Kwargs, output: Any) -> None:
        if isinstance(call := kwargs.get(_CALL), Prefill):
            self._latest = (call.prompt.is_visual, call.kept)
            if call.prompt.visual_counts != call.prompt.original_counts:
                output.last_hidden_state = call.prompt.restore(output.last_hidden_state)


def enable_token_pruning(
    model: nn.Module,
    keep: float | Mapping[int, Share] = 0.5,
    *,
    attention_weight: float = 0.0,
    recycle_fraction: float = 0.0,
    center_fraction: float = 0.5,
    merge: Literal["mean", "sum"] = "mean",
    prune_fraction: float = 0.5,
) -> TokenPruning:
    """Makes a vision-language model drop the visual tokens that matter least.

    The tokens leave the decoder during the prefill, and never enter its later layers' cache. The
    rest keep their rotary positions. Logits keep their shape, and are 0 at dropped tokens. A
    prefill waits for the GPU once more than the stock model's, and a decoded token no more.

    Each step gives the attention one more sequence length, and cuDNN's SDPA prepares every new one
    slowly. Unless lengths repeat, call `torch.backends.cuda.enable_cudnn_sdp(False)`.

    Args:
        model: A LLaVA, LLaVA-NeXT, Qwen2.5-VL or SmolVLM of transformers, or a module that holds
            one, with SDPA or eager attention. It is changed in place; an earlier call is undone.
        keep: For each decoder layer after which to prune, counted from 0, the share of each item's
            original visual tokens that stays, clusters included. In place of a share, `"rank"`
            takes the count from the rank of the attention, as SparseVLM does; each such step waits
            for the GPU. A single number is the share that the layers hold on average, and gives
            one early and one late step.
        attention_weight: A token's score is `attention ** w * distance ** (1 - w)` for this `w`.
            The attention is that of the raters among the text after the last image, and the
            distance is the cosine distance from the item's mean visual token. 1 is SparseVLM's.
        recycle_fraction: The share of the dropped tokens that is merged into clusters.
        center_fraction: The number of clusters, as a share of those tokens.
        merge: Whether a cluster becomes the `"mean"` or the `"sum"` of its tokens.
        prune_fraction: The share of `tokens - rank` that a `"rank"` step drops.

    Returns:
        The handle that tells which tokens were kept, draws them, and disables the pruning.

    Raises:
        TypeError: The model or its decoder is of another kind, or an argument has another type.
        ValueError: The decoder has a sliding window or other attention, a layer is out of range, a
            share lies outside `[0, 1]` or exceeds an earlier one, or an option is out of range.
    """
    multimodal, decoder = models.find_parts(model)
    models.check_decoder(decoder)
    schedule = as_schedule(keep, len(decoder.layers))
    if merge not in ("mean", "sum"):
        raise ValueError(f"merge must be 'mean' or 'sum', got {merge!r}")
    step = {
        "recycle_fraction": as_fraction("recycle_fraction", recycle_fraction),
        "center_fraction": as_fraction("center_fraction", center_fraction),
        "prune_fraction": as_fraction("prune_fraction", prune_fraction),
        "merge": merge,
    }
    options = Options(as_fraction("attention_weight", attention_weight), step)
    disable_token_pruning(model)
    return TokenPruning(multimodal, decoder, schedule, options)


def disable_token_pruning(model: nn.Module) -> None:
    """Undoes `enable_token_pruning`. A model that does not prune stays as it is.

    Args:
        model: The model that was passed to `enable_token_pruning`, or a copy of it.

    Raises:
        TypeError: It is no model that can be pruned.
    """
    multimodal, _ = models.find_parts(model)
    if hasattr(multimodal, _ATTRIBUTE):
        getattr(multimodal, _ATTRIBUTE).disable()
