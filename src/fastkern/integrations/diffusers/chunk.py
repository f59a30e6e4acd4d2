"""A few frames on their way through an encoder or a decoder."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fastkern import layout


@dataclass
class Chunk:
    """Its value is `x + bias + residual`, channels-last. The next pass over memory adds them.

    Layers update it in place, so that no caller keeps a large tensor alive.
    """

    x: Tensor
    caches: list[Any] | None
    """diffusers' `feat_cache`, in its own format: a slot for each causal convolution."""
    slot: list[int]
    """diffusers' `feat_idx`: the number of the next slot."""
    is_first: bool = False
    bias: Tensor | None = None
    residual: Tensor | None = None

    def advance(self, **steps: Any) -> layout.ConvInput:
        """Takes one pass with the `steps` of `conv_input_ndhwc`, and leaves its frames in `x`."""
        result = layout.conv_input_ndhwc(self.x, self.bias, self.residual, **steps)
        self.x, self.bias, self.residual = result.frames, None, None
        return result

    def advance_behind_cache(self, history: int = 2, **steps: Any) -> Tensor:
        """The same for a causal convolution, whose slot it reads and updates. Returns the sum."""
        cache = self.cached()
        cache = cache.movedim(1, 4) if isinstance(cache, Tensor) else None
        frames = self.x.shape[1] * (self.x.shape[2] if self.x.ndim == 8 else 1)
        # A video's first frame needs no zeros in front, and is its own cache.
        if cache is None and frames == 1:
            history = 0
        result = self.advance(cache=cache, history=history, **steps)
        self.store((result.cache if history else result.frames).movedim(4, 1))
        return result.sum

    def add(self, residual: Tensor) -> None:
        if self.residual is not None:
            self.advance()
        self.residual = residual

    def cached(self) -> Any:
        return None if self.caches is None else self.caches[self.slot[0]]

    def store(self, cache: Tensor | str) -> None:
        if self.caches is not None:
            self.caches[self.slot[0]] = cache
            self.slot[0] += 1
