"""Plans the launch that rotates a product's tokens, and lays them out for the tensor cores."""

from __future__ import annotations

from typing import NamedTuple

import torch

from fastkern.codec.format import D_SUB, GROUP
from fastkern.codec.planning.weights import KERNELS, Product
from fastkern.runtime import indexing
from fastkern.runtime.indexing import cdiv
from fastkern.runtime.plan import Gpu, Launch, Pointer, scratch

# These mirror the kernels, which assert that their shared memory fits.
SLICE = 1024
_ROTATION_WARPS, _ROTATION_BYTES, _WIDE_SLICES = 4, 7 * 1024, 4
_MAX_MANY_WARPS, _MANY_BYTES_PER_WARP = 8, 8720


class Rotated(NamedTuple):
    """The scratch memory that `rotate_input` fills: fp16 tokens, then an fp32 factor for each."""

    padded_tokens: int
    padded_width: int
    tile_tokens: int = 0
    """If given, the layout is that of `warpgroup_product` with such tiles."""

    @property
    def factors_offset(self) -> int:
        return 2 * self.padded_tokens * self.padded_width

    @property
    def nbytes(self) -> int:
        return self.factors_offset + 4 * self.padded_tokens

    def arguments(self) -> dict[str, Pointer]:
        factors = scratch(torch.float32, self.factors_offset)
        return {"rotated": scratch(torch.float16), "factors": factors}


def _rotation_arguments(product: Product, rotated: Rotated) -> dict[str, object]:
    x, weight = product.x, product.weight
    return {
        "signs": weight.signs.pointer(),
        "width": weight.width,
        "padded_width": weight.padded_width,
        "x": x.pointer(),
        "x_stride": x.strides[-1],
        **rotated.arguments(),
        "tokens": product.tokens,
        "tile_tokens": rotated.tile_tokens,
        **indexing.axis_arguments(indexing.leading_axes(x.shape, x.strides), "x"),
    }


def rotation(product: Product, rotated: Rotated, words: int, slices: int = 1) -> Launch:
    """For a product whose lanes load `words` of indices at once. A block takes `slices`."""
    x = product.x
    tokens = product.tokens if rotated.tile_tokens else rotated.padded_tokens
    return Launch(
        KERNELS / "rotate_input.cu",
        grid=(tokens * cdiv(product.weight.padded_width, slices * SLICE), 1, 1),
        warps=slices * _ROTATION_WARPS,
        arguments=_rotation_arguments(product, rotated),
        constants={
            "Real": x.dtype,
            "DENSE": x.max_vector_width() == D_SUB,
            "WORDS": words,
            "FOR_WARPGROUPS": rotated.tile_tokens > 0,
        },
        shared_bytes=slices * _ROTATION_BYTES,
    )


def _rotation_of_many(product: Product, rotated: Rotated) -> Launch:
    warps = min(cdiv(product.weight.padded_width, GROUP), _MAX_MANY_WARPS)
    return Launch(
        KERNELS / "rotate_many.cu",
        grid=(product.tokens, 1, 1),
        warps=warps,
        arguments=_rotation_arguments(product, rotated),
        constants={"Real": product.x.dtype, "DENSE": product.x.max_vector_width() == D_SUB},
        shared_bytes=warps * _MANY_BYTES_PER_WARP,
    )


def is_busy(gpu: Gpu, product: Product) -> bool:
    """Whether the work counts for more than the latency."""
    return product.tokens * cdiv(product.weight.padded_width, SLICE) > 3 * gpu.multiprocessors


def for_warps(gpu: Gpu, product: Product, rotated: Rotated) -> list[Launch]:
    """Both forms, the quicker first. Each block reads its whole token, so wider ones read less."""
    both = [rotation(product, rotated, 1, slices) for slices in (1, _WIDE_SLICES)]
    return both[::-1] if is_busy(gpu, product) and product.weight.width > 2 * SLICE else both


def for_warpgroups(gpu: Gpu, product: Product, rotated: Rotated) -> list[Launch]:
    """Both forms, the quicker first."""
    both = [rotation(product, rotated, 4), _rotation_of_many(product, rotated)]
    return both[::-1] if is_busy(gpu, product) else both
