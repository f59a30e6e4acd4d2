"""The weight codec: its cases.

A case is named by its op and its size. That of a product is tokens x inputs x outputs.
With `grid`, its weight lies on the byte grid, as the encoder's do.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from benchmarks.cases import codec_peers, codec_truth
from benchmarks.harness import peers
from benchmarks.harness.case import (
    COMPILED,
    FLOOR,
    Binder,
    Calls,
    Case,
    Inputs,
    Unsupported,
    choose,
    find_op,
)
from benchmarks.harness.errors import Errors, Truth

OPS = ("decode", "fwht", "QuantizedLinear", "encode")
BITS = (2, 3, 4)
MAX_MSE = {2: 0.094, 3: 0.026, 4: 0.0073}
# What fp32 sums may add to the last rounding, as a share of a value's typical size.
_FP32_NOISE = 4e-6

GPU_KERNELS = (
    *(f"decode 16777216 {bits}bit" for bits in BITS),
    *(f"fwht 1x{width} fp32" for width in (2048, 4096, 8192)),
    *(f"fwht 4096x{size}" for size in ("4096 fp16", "8192 bf16", "8192 fp32")),
)
GPU_PRODUCTS = tuple(
    f"QuantizedLinear {tokens}x8192x{outputs} {bits}bit"
    for outputs in (2048, 8192)
    for tokens in (1, 32, 2048)
    for bits in BITS
)
_GRID_PRODUCT = "QuantizedLinear {}x{} {}bit grid bf16"
_GRID_LAYERS = ("4096x14336", "14336x4096", "4096x4096", "4096x1024", "11008x5000")
_GRID_TOKENS = (1, 2, 8, 16, 32, 64, 128, 256, 2048)
GRID_PRODUCTS = tuple(
    _GRID_PRODUCT.format(tokens, layer, bits)
    for layer in _GRID_LAYERS
    for bits in BITS
    for tokens in _GRID_TOKENS
)
# The smallest and the largest tile, split columns, many tokens, and a weight in slabs.
TRACKED_GRID_PRODUCTS = tuple(
    _GRID_PRODUCT.format(tokens, layer, 4)
    for tokens, layer in [
        (8, "4096x14336"),
        (64, "4096x14336"),
        (16, "14336x4096"),
        (256, "14336x4096"),
        (2048, "4096x14336"),
    ]
)
GPU_ENCODINGS = tuple(f"encode 1024x2048 {bits}bit" for bits in BITS)
CPU_KERNELS = (
    *(f"decode 32768 {bits}bit" for bits in BITS),
    "fwht 4x2048 fp32",
    *(f"QuantizedLinear {tokens}x2048x16 4bit" for tokens in (1, 32)),
)
CPU_ENCODINGS = tuple(f"encode 128x2048 {bits}bit" for bits in BITS)
_ON_AMPERE = _GRID_PRODUCT.format(4, "16384x16", 4) + " sm80"
# One token takes the lookup, a few the gather, and many the dense weight.
SIMULATED = (
    *CPU_KERNELS[:4],
    *(f"QuantizedLinear {tokens}x2048x16 4bit" for tokens in (1, 32, 128)),
    _GRID_PRODUCT.format(13, "2048x16", 4),
    _GRID_PRODUCT.format(25, "16384x2", 2),
    _ON_AMPERE,
)
COMPILED_CASES = (
    *CPU_KERNELS[:3],
    *GPU_KERNELS[3:],
    *(name for name in GPU_PRODUCTS if " 1x" in name),
    *(f"QuantizedLinear 128x8192x16 {bits}bit" for bits in BITS),
    TRACKED_GRID_PRODUCTS[0],
    _ON_AMPERE,
)


class _Codec(Case):
    family = "codec"
    default_dtype = torch.float16

    @property
    def bits(self) -> int:
        return int(self.variant.split()[0].removesuffix("bit"))

    def packed(self, device: torch.device, rows: int, columns: int) -> Inputs:
        generator = torch.Generator(device).manual_seed(0)
        return codec_truth.random_packed(rows, columns, self.bits, generator)


class _Kernel(_Codec):
    def eager(self, inputs: Inputs) -> Calls:
        return codec_peers.plain(self.op, inputs)

    def peers(self) -> dict[str, Binder]:
        return {COMPILED: functools.partial(codec_peers.plain, self.op, compiled=True)}


class Decoding(_Kernel):
    @property
    def _packed_bytes(self) -> int:
        return self.size[0] * self.bits // 8 + self.size[0] // codec_truth.GROUP * 2

    @property
    def bytes_moved(self) -> int:
        return 2 * self.size[0] + self._packed_bytes

    @property
    def rates(self) -> dict[str, float]:
        billions = self.size[0] / 1e9
        packed = self._packed_bytes / 1e9
        return {"Gweights/s": billions, "fp16 GB/s": 2 * billions, "packed GB/s": packed}

    def inputs(self, device: torch.device) -> Inputs:
        return self.packed(device, self.size[0] // codec_truth.GROUP, codec_truth.GROUP)[:3]

    def truth(self, inputs: Inputs) -> Truth:
        return Truth(codec_truth.decode(*inputs), torch.float16, _FP32_NOISE)

    def ours(self, inputs: Inputs) -> Calls:
        return peers.with_out(find_op(self.family, self.op), *inputs)

    def yardsticks(self) -> dict[str, Binder]:
        return {FLOOR: self._fill}

    def _fill(self, inputs: Inputs) -> Calls:
        like, count = inputs[0], self.bytes_moved // 2
        out = like.new_empty(count)
        return Calls(lambda: like.new_ones(count), lambda: out.fill_(1))


class Transform(_Kernel):
    @property
    def bytes_moved(self) -> int:
        return 2 * math.prod(self.size) * self.dtype.itemsize

    def inputs(self, device: torch.device) -> Inputs:
        return self.normal(device, *self.size), self.size[-1] ** -0.5

    def truth(self, inputs: Inputs) -> Truth:
        return Truth(codec_truth.hadamard(inputs[0]), self.dtype, _FP32_NOISE)

    def ours(self, inputs: Inputs) -> Calls:
        return peers.with_out(find_op(self.family, self.op), *inputs)

    def peers(self) -> dict[str, Binder]:
        return super().peers() | {codec_peers.FAST_HADAMARD: codec_peers.fast_hadamard}


class Product(_Kernel):
    is_cold = True

    @property
    def bytes_moved(self) -> int:
        tokens, columns, rows = self.size
        return 2 * tokens * (columns + rows) + rows * columns * self.bits // 8

    @property
    def flops(self) -> int:
        return 2 * math.prod(self.size)

    def inputs(self, device: torch.device) -> Inputs:
        tokens, columns, rows = self.size
        return self.normal(device, tokens, columns), *self.packed(device, rows, columns)

    def truth(self, inputs: Inputs) -> Truth:
        x, *packed = inputs
        exact, sizes = codec_truth.product(x, codec_truth.weight(*packed), None)
        return Truth(exact, self.dtype, codec_truth.PRODUCT_NOISE * sizes)

    def ours(self, inputs: Inputs) -> Calls:
        x, *packed = inputs
        weight = find_op(self.family, "PackedWeight")(*packed)
        layer = find_op(self.family, self.op)(weight, None, x.dtype)
        return Calls(lambda: layer(x))

    def peers(self) -> dict[str, Binder]:
        return super().peers() | {codec_peers.DENSE: codec_peers.dense}


class GridProduct(Product):
    """Beside what a user would pick instead: dense weights, or another low-bit kernel."""

    def __init__(self, *key: str) -> None:
        super().__init__(*key)
        self.is_for_ampere = self.variant.endswith("sm80")

    def packed(self, device: torch.device, rows: int, columns: int) -> Inputs:
        return codec_truth.on_grid(super().packed(device, rows, columns))

    def eager(self, inputs: Inputs) -> Calls:
        raise Unsupported

    def peers(self) -> dict[str, Binder]:
        return {
            codec_peers.DENSE: codec_peers.dense,
            codec_peers.HUMMING: functools.partial(codec_peers.humming, rotates=False),
            codec_peers.HUMMING_ROTATED: functools.partial(codec_peers.humming, rotates=True),
            codec_peers.INT4: codec_peers.int4,
        }


class Encoding(_Codec):
    """Of unit Gaussian weights. PyTorch has no counterpart."""

    @property
    def bytes_moved(self) -> int:
        return math.prod(self.size) * (16 + self.bits) // 8

    @property
    def rates(self) -> dict[str, float]:
        return {"Mweights/s": math.prod(self.size) / 1e6}

    def inputs(self, device: torch.device) -> Inputs:
        return (self.normal(device, *self.size),)

    def truth(self, inputs: Inputs) -> Truth:
        return Truth(inputs[0].double(), torch.float32, least_unit=1.0)

    def comparable(self, result: Any) -> torch.Tensor:
        return codec_truth.weight(*result).float()

    def metrics(self, result: Any, errors: Errors) -> dict[str, float]:
        return {"MSE": errors.relative_l2**2}

    @property
    def tolerance(self) -> str:
        return f"MSE of {MAX_MSE[self.bits]}"

    def tolerance_used(self, errors: Errors, inputs: Inputs, truth: Truth) -> float:
        return errors.relative_l2**2 / MAX_MSE[self.bits]

    def ours(self, inputs: Inputs) -> Calls:
        encode = find_op(self.family, self.op)
        return Calls(lambda: encode(*inputs, self.bits, progress=False), waits=True)

    def yardsticks(self) -> dict[str, Binder]:
        return {}


def named(name: str) -> Case:
    if "grid" in name.split():
        return GridProduct(name)
    return (Decoding, Transform, Product, Encoding)[OPS.index(name.split()[0])](name)


def compare_cases(full: bool, on_gpu: bool, *filters: Any) -> Sequence[Case]:
    if not on_gpu:
        return choose(map(named, CPU_KERNELS + CPU_ENCODINGS), *filters)
    on_grid = [name for name in GRID_PRODUCTS if full or f"x{_GRID_LAYERS[0]} 4bit" in name]
    names = [*GPU_KERNELS, *GPU_PRODUCTS, *on_grid, *GPU_ENCODINGS]
    return choose(map(named, names + ["encode 8192x8192 4bit"] * full), *filters)
