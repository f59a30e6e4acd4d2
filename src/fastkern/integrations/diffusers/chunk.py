"""A few frames on their way through an encoder or a decoder."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from fastkern import layout
from fastkern.layout.checks import MAX_NORMED_OUTPUTS


class Convolution(NamedTuple):
    """One that waits for the steps after it, so that `causal_conv3d_ndhwc` can take them too."""

    weight: Tensor
    slot: int


@dataclass
class Chunk:
    """Its value is `x + bias + residual`, channels-last. The next pass over memory adds them.

    If there is a `convolution`, that pass applies it to `x` first. Layers update a chunk in
    place, so that no caller keeps a large tensor alive.
    """

    x: Tensor
    caches: list[Any] | None
    """diffusers' `feat_cache`, in its own format: a slot for each causal convolution."""
    slot: list[int]
    """diffusers' `feat_idx`: the number of the next slot."""
    fuses_convolutions: bool
    doublings: int
    """How many times the pictures' size is doubled from that of the latents."""
    is_first: bool = False
    convolution: Convolution | None = None
    bias: Tensor | None = None
    residual: Tensor | None = None

    def advance(
        self,
        norm_weight: Tensor | None = None,
        silu: bool = False,
        keep_sum: bool = False,
        **framing: Any,
    ) -> layout.ConvInput:
        """Takes these steps of `conv_input_ndhwc`, and leaves its frames in `x`."""
        steps: dict[str, Any] = {"norm_weight": norm_weight, "silu": silu}
        total = None
        if self.convolution is not None:
            if not framing and (
                norm_weight is None
                or (len(norm_weight) <= MAX_NORMED_OUTPUTS and norm_weight.dtype == self.x.dtype)
            ):
                return self._convolve(self.convolution, **steps, keep_sum=keep_sum)
            total, keep_sum = self._convolve(self.convolution).frames, False
        result = layout.conv_input_ndhwc(
            self.x, self.bias, self.residual, **steps, **framing, keep_sum=keep_sum
        )
        self.x, self.bias, self.residual = result.frames, None, None
        return result if total is None else layout.ConvInput(result.frames, result.cache, total)

    def _convolve(self, convolution: Convolution, **steps: Any) -> layout.ConvInput:
        weight, slot = convolution
        cache = None if self.caches is None else self.caches[slot]
        cache = None if cache is None else cache.movedim(1, 4)
        result = layout.causal_conv3d_ndhwc(
            self.x,
            weight,
            cache,
            self.bias,
            self.residual,
            keep_cache=self.caches is not None,
            **steps,
        )
        if self.caches is not None:
            self.caches[slot] = result.cache.movedim(4, 1)
        self.x, self.convolution, self.bias, self.residual = result.frames, None, None, None
        return result

    def defer(self, weight: Tensor, bias: Tensor) -> None:
        """Leaves a causal convolution to the next pass, and sets its slot aside."""
        self.convolution, self.bias = Convolution(weight, self.slot[0]), bias
        self.slot[0] += self.caches is not None

    def copy_parameters(self) -> None:
        """For those that are about to leave the device, and that the next layer still needs."""
        if self.bias is not None:
            self.bias = self.bias.clone()
        if self.convolution is not None:
            self.convolution = Convolution(self.convolution.weight.clone(), self.convolution.slot)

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
