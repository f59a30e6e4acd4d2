"""Siblings in eager code: the first computes all results, and the others collect theirs."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from fastkern.codec.siblings import SIBLING_LINEAR
from fastkern.runtime.torch_compat import (
    buffers_of,
    has_global_hooks,
    has_hooks,
    modules_of,
    parameters_of,
    version_of,
)

if TYPE_CHECKING:
    from fastkern.codec.modules import QuantizedLinear

# Eager code cannot look ahead, so names suggest the siblings, in the order of their calls.
_NAMES = ("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"), ("q", "k", "v"), ("wi_0", "wi_1")


class Handover:
    """What a layer's first sibling left for it. A copy is empty."""

    def __init__(self) -> None:
        self.offer: tuple[weakref.ref[Tensor], list[Any], Tensor | None] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Handover, ()

    def collect(self, layer: QuantizedLinear, x: Tensor) -> Tensor | None:
        """None unless it was computed from the same `x` and weight."""
        offer = self.offer
        if offer is None or offer[0]() is not x or offer[1] != _stamp(layer, x):
            return None
        self.offer = None
        return offer[2]


def link(model: nn.Module, kind: type[QuantizedLinear]) -> None:
    """Tells each first sibling of the others."""
    for parent in model.modules():
        for names in _NAMES:
            layers = [each for each in map(modules_of(parent).get, names) if type(each) is kind]
            for layer in layers:
                layer._followers, layer._handover = (), None
            while layers:
                first, *others = layers
                first._followers = tuple(each for each in others if _are_alike(first, each))
                layers = [each for each in others if each not in first._followers]
                for follower in first._followers:
                    follower._handover = Handover()


def lead(first: QuantizedLinear, x: Tensor) -> Tensor | None:
    """The first sibling's result, or None if it must compute that alone."""
    followers: Any = first._followers
    if x.is_inference() or has_global_hooks() or not all(_can_follow(first, f) for f in followers):
        return None
    results: Any = [None] * (1 + len(followers))
    # An offer that is still there was in vain, as in cross-attention. An empty one costs nothing,
    # and shows when that changes.
    if not any(follower._handover.offer for follower in followers):
        layers = (tensor for layer in (first, *followers) for tensor in _tensors(layer))
        results = SIBLING_LINEAR[len(results)].eager(None, x, buffers_of(first)["signs"], *layers)
    for follower, result in zip(followers, results[1:], strict=True):
        follower._handover.offer = weakref.ref(x), _stamp(follower, x), result
    own: Tensor | None = results[0]
    return own


def _are_alike(first: QuantizedLinear, other: QuantizedLinear) -> bool:
    has_bias = parameters_of(first)["bias"] is not None
    is_same_kind = first._kind == other._kind != ""
    return is_same_kind and has_bias == (parameters_of(other)["bias"] is not None)


def _can_follow(first: QuantizedLinear, other: QuantizedLinear) -> bool:
    """A hook may be what brings the weight to the device."""
    like, own = buffers_of(first)["_like"], buffers_of(other)["_like"]
    is_beside = own.dtype == like.dtype and own.device == like.device
    return is_beside and _are_alike(first, other) and not has_hooks(other)


def _tensors(layer: QuantizedLinear) -> tuple[Any, ...]:
    held, parameters = buffers_of(layer), parameters_of(layer)
    indices = held["indices"] if "indices" in held else parameters["indices"]
    return held["codebooks"], indices, held["scales"], held["row_scales"], parameters["bias"]


def _stamp(layer: QuantizedLinear, x: Tensor) -> list[Any]:
    """Changes when a tensor is written or replaced. Those from inference mode count no writes."""
    tensors = x, buffers_of(layer)["signs"], *_tensors(layer)
    return [(id(t), t is None or t.is_inference() or version_of(t)) for t in tensors]
