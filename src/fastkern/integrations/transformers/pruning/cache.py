"""A key-value cache whose later layers hold fewer tokens than its first."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer


class PrunedLayer(DynamicLayer):
    """The cache of the layer after a pruning step. It describes those up to the next step too.

    Attributes:
        is_real: bool `(batch, N)`: which of the first N keys are no padding. They reach to the last
            visual token; the keys after them are the first layer's last ones.
        dropped: How many keys fewer than the first layer it holds.
        is_padded: Whether any of the keys is padding, known without a wait for the GPU.
    """

    def __init__(self, is_real: Tensor, dropped: int, is_padded: bool) -> None:
        super().__init__()
        self.is_real, self.dropped, self.is_padded = is_real, dropped, is_padded

    def reorder_cache(self, beam_idx: Tensor) -> None:
        super().reorder_cache(beam_idx)
        self.is_real = self.is_real[beam_idx.to(self.is_real.device)]

    def batch_repeat_interleave(self, repeats: int) -> None:
        super().batch_repeat_interleave(repeats)
        self.is_real = self.is_real.repeat_interleave(repeats, dim=0)

    def batch_select_indices(self, indices: Tensor) -> None:
        super().batch_select_indices(indices)
        self.is_real = self.is_real[indices]

    def key_mask(self, attention_mask: Tensor) -> Tensor:
        """Turns the first layer's mask of real keys into this layer's."""
        later = attention_mask[:, self.is_real.shape[1] + self.dropped :]
        return torch.cat([self.is_real.to(later.device), later], dim=1)


def cache_argument(arguments: dict[str, Any]) -> Any:
    """The cache of a forward call, which transformers has renamed since 5.17."""
    cache = arguments.get("cache")
    return arguments.get("past_key_values") if cache is None else cache


def _pruned_layers(cache: Any) -> dict[int, PrunedLayer]:
    layers = enumerate(getattr(cache, "layers", ()))
    return {index: layer for index, layer in layers if isinstance(layer, PrunedLayer)}


def is_pruned(cache: Any) -> bool:
    """Whether pruning made the cache, or the tensors that it was rebuilt from."""
    if not isinstance(cache, DynamicCache):
        return False
    is_shortened = cache.layers[-1].get_seq_length() < cache.get_seq_length()
    return is_shortened or bool(_pruned_layers(cache))


def forget_pruning(cache: Any) -> None:
    """Readies an emptied cache for another prompt."""
    for index in _pruned_layers(cache):
        cache.layers[index] = DynamicLayer()


def replace_layer(cache: Any, index: int, layer: PrunedLayer) -> None:
    """Puts `layer` in the cache, with the keys and values of the one that was there."""
    # A cache made without a config gets each layer when that is first written to.
    if index == len(cache.layers):
        cache.layers.append(layer)
        return
    old, cache.layers[index] = cache.layers[index], layer
    if old.get_seq_length():
        layer.update(old.keys, old.values)


def check_cache(cache: Any, steps: Collection[int]) -> None:
    """Checks that a decoder which prunes after the layers `steps` can continue `cache`."""
    if not isinstance(cache, DynamicCache):
        raise TypeError(f"token pruning needs a DynamicCache, got {type(cache).__name__}")
    if cache.offloading:
        raise ValueError(
            "token pruning needs a cache that stays on its device, got an offloaded one"
        )
    pruned = _pruned_layers(cache)
    if pruned and [*pruned] != [step + 1 for step in steps]:
        raise ValueError(
            f"the cache was pruned after layers {[index - 1 for index in pruned]}, but the model "
            f"prunes after {[*steps]}; start a new cache"
        )
    length, dropped = cache.get_seq_length(), 0
    for index, layer in enumerate(cache.layers):
        if type(layer) not in (DynamicLayer, PrunedLayer):
            raise TypeError(
                f"token pruning needs a cache of DynamicLayer, got {type(layer).__name__}"
            )
        if index in pruned:
            dropped = layer.dropped
            if length < layer.is_real.shape[1] + dropped:
                raise ValueError(
                    f"the cache was cropped to {length} tokens, but pruning has rearranged its "
                    f"first {layer.is_real.shape[1] + dropped}; start a new cache"
                )
        if layer.get_seq_length() != length - dropped:
            raise ValueError(
                f"the cache's layer {index} must hold {length - dropped} tokens, got "
                f"{layer.get_seq_length()}; pass a pruned cache on as the model returned it"
            )
