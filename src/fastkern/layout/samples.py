"""A valid call of each layout op. The sizes are those of its input video."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor

from fastkern.layout.checks import MAX_GROUP_SIZE, MAX_NORMED_OUTPUTS
from fastkern.layout.reference import PATCH_SIZE
from fastkern.runtime.indexing import cdiv
from fastkern.runtime.registry import TensorFactory

# A few normal values saturate.
_SCALE = 2**-7


def _round_up(size: int, multiple: int) -> int:
    return cdiv(size, multiple) * multiple


def _of_video(inputs: Callable[..., tuple[Any, ...]]) -> Callable[..., tuple[Any, ...]]:
    """Turns `inputs(normal, b, c, t, h, w)` into a sample with named sizes."""

    def sample(
        make: TensorFactory,
        *,
        batch: int = 1,
        channels: int = 8,
        frames: int = 2,
        height: int = 4,
        width: int = 8,
    ) -> tuple[Any, ...]:
        return inputs(make.normal, batch, channels, frames, height, width)

    return sample


ndhwc = _of_video(lambda normal, b, c, *thw: (normal(b, *thw, c),))
ndhwc_and_bias = _of_video(lambda normal, b, c, *thw: (normal(b, *thw, c), normal(c)))
ndhwc_and_residual = _of_video(lambda normal, b, c, *thw: (normal(b, *thw, c), normal(b, c, *thw)))
ncdhw = _of_video(lambda normal, *shape: (normal(*shape),))
ncdhw_and_bias = _of_video(lambda normal, b, c, *thw: (normal(b, c, *thw), normal(c)))
ncdhw_and_scale = _of_video(lambda normal, *shape: (normal(*shape), _SCALE))
frames_and_cache = _of_video(
    lambda normal, b, c, t, *hw: (normal(b, c, t, *hw), normal(b, c, 2, *hw))
)
even_channels = _of_video(lambda normal, b, c, *thw: (normal(b, _round_up(c, 2), *thw),))


def nchw_and_scale(
    make: TensorFactory, *, batch: int = 1, channels: int = 8, height: int = 4, width: int = 8
) -> tuple[Tensor, float]:
    return make.normal(batch, channels, height, width), _SCALE


def cache_and_frame(
    make: TensorFactory, *, batch: int = 1, channels: int = 8, height: int = 4, width: int = 8
) -> tuple[Tensor, Tensor]:
    cache = make.normal(batch, channels, 2, height, width)
    return cache, make.normal(batch, channels, 1, height, width)


def unfolding(
    make: TensorFactory,
    *,
    batch: int = 1,
    channels: int = 8,
    frames: int = 2,
    height: int = 4,
    width: int = 8,
    out_channels: int = 4,
    temporal_factor: int = 2,
    spatial_factor: int = 2,
    repeats: int = 4,
    first_chunk: bool = False,
) -> tuple[Tensor, int, int, int, int, bool]:
    channels = max(channels, cdiv(out_channels * temporal_factor * spatial_factor**2, repeats))
    x = make.normal(batch, channels, frames, height, width)
    return x, out_channels, temporal_factor, spatial_factor, repeats, first_chunk


def _fit_pooling(
    channels: int, height: int, width: int, factor_t: int, factor_s: int, group_size: int
) -> tuple[tuple[int, int, int], tuple[int, int, int, int]]:
    """The nearest valid channels, height and width, and the arguments that follow `x`."""
    group_size, block = min(group_size, MAX_GROUP_SIZE), factor_t * factor_s**2
    channels = _round_up(channels, group_size // math.gcd(group_size, block))
    sizes = channels, _round_up(height, factor_s), _round_up(width, factor_s)
    return sizes, (channels * block // group_size, factor_t, factor_s, group_size)


def pooling(
    make: TensorFactory,
    *,
    batch: int = 1,
    channels: int = 8,
    frames: int = 2,
    height: int = 4,
    width: int = 8,
    factor_t: int = 2,
    factor_s: int = 2,
    group_size: int = 4,
) -> tuple[Tensor, int, int, int, int]:
    (c, h, w), counts = _fit_pooling(channels, height, width, factor_t, factor_s, group_size)
    return make.normal(batch, c, frames, h, w), *counts


def pooling_ndhwc(
    make: TensorFactory,
    *,
    batch: int = 1,
    channels: int = 8,
    frames: int = 2,
    height: int = 4,
    width: int = 8,
    factor_t: int = 2,
    factor_s: int = 2,
    group_size: int = 4,
) -> tuple[Tensor, int, int, int, int]:
    (c, h, w), counts = _fit_pooling(channels, height, width, factor_t, factor_s, group_size)
    return make.normal(batch, frames, h, w, c), *counts


def images(
    make: TensorFactory, *, batch: int = 1, channels: int = 3, height: int = 28, width: int = 28
) -> tuple[Tensor]:
    height, width = _round_up(height, PATCH_SIZE), _round_up(width, PATCH_SIZE)
    return (make.normal(batch, height, width, channels),)


def conv_input(
    make: TensorFactory,
    *,
    batch: int = 1,
    channels: int = 24,
    frames: int = 2,
    height: int = 2,
    width: int = 8,
    history: int = 2,
    padded: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor, bool, Tensor, int, int, bool]:
    x, residual = (make.normal(batch, frames, height, width, channels) for _ in range(2))
    bias, norm_weight, padding = make.normal(channels), make.normal(channels), int(padded)
    cache = make.normal(batch, history, height + padding, width + padding, channels)
    return x, bias, residual, norm_weight, True, cache, history, padding, True


def causal_conv(
    make: TensorFactory,
    *,
    batch: int = 1,
    channels: int = 8,
    frames: int = 1,
    height: int = 2,
    width: int = 8,
    out_channels: int = 8,
    cached: bool = True,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor | None, bool, bool, bool]:
    x, cache = (make.normal(batch, n, height, width, channels) for n in (frames, 2 * cached))
    weight, bias = make.normal(out_channels, channels, 3, 3, 3), make.normal(out_channels)
    residual = make.normal(batch, frames, height, width, out_channels)
    norm_weight = make.normal(out_channels) if out_channels <= MAX_NORMED_OUTPUTS else None
    return x, weight, cache, bias, residual, norm_weight, True, True, True
