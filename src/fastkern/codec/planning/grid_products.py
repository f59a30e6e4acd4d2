"""Plans the product with a weight on the byte grid: rotate, multiply, and add up any splits."""

from __future__ import annotations

import math

import torch

from fastkern.codec.format import ROW_MULTIPLE
from fastkern.codec.planning import tiling
from fastkern.codec.planning.products import SLICE, Product, Rotated, lookups, rotation
from fastkern.codec.planning.tiling import STEP, Cut, Shape
from fastkern.codec.planning.weights import KERNELS, Weight
from fastkern.runtime import indexing
from fastkern.runtime.indexing import cdiv
from fastkern.runtime.plan import Gpu, Launch, Operand, Plan, scratch

_SUM_WARPS, _SUM_BATCH = 8, 4
_WIDE_ROTATION_SLICES = 4


def _output_arguments(product: Product, rotated: Rotated, splits: int) -> dict[str, object]:
    out = product.out
    return {
        "partials": scratch(torch.float32, rotated.nbytes),
        "splits": splits,
        "tokens": product.tokens,
        **indexing.axis_arguments(indexing.leading_axes(out.shape, out.strides), "out"),
    }


def _product(product: Product, rotated: Rotated, shape: Shape, cut: Cut) -> Launch:
    return Launch(
        KERNELS / "grid_product.cu",
        grid=(cut.blocks(shape, product.tokens), 1, 1),
        warps=cut.tile.warps,
        arguments={
            **product.arguments(),
            **rotated.arguments(),
            **_output_arguments(product, rotated, cut.splits(shape)),
            "block_rows": cut.block_rows,
            "split_steps": cut.split_steps,
        },
        constants={
            "Real": product.out.dtype,
            "STAGES": shape.stages,
            "COPY_WORDS": math.gcd(4, product.weight.padded_width // ROW_MULTIPLE),
            **cut.tile.constants,
        },
        shared_bytes=cut.tile.shared_bytes(shape.stages),
        min_blocks_per_sm=2 if cut.tile.can_spare_registers else 1,
    )


def _sum(product: Product, rotated: Rotated, splits: int) -> Launch:
    parts = cdiv(product.weight.rows, 32 * _SUM_WARPS * _SUM_BATCH)
    return Launch(
        KERNELS / "sum_splits.cu",
        grid=(product.tokens * parts, 1, 1),
        warps=_SUM_WARPS,
        arguments=product.arguments() | _output_arguments(product, rotated, splits),
        constants={"Real": product.out.dtype, "BATCH": _SUM_BATCH, "MAX_SPLITS": tiling.MAX_SPLITS},
    )


def rotation_slices(gpu: Gpu, rotated: Rotated) -> int:
    """Each block reads its whole token, so once the GPU is full, fewer and wider ones read less."""
    slices = cdiv(rotated.padded_width, SLICE)
    is_full = rotated.padded_tokens * slices > 2 * gpu.multiprocessors
    return _WIDE_ROTATION_SLICES if is_full and slices > 2 else 1


def grid_linear(
    gpu: Gpu,
    out: Operand,
    x: Operand,
    codebooks: Operand,
    indices: Operand,
    scales: Operand,
    row_scales: Operand,
    signs: Operand,
    bias: Operand | None,
) -> Plan:
    weight = Weight(codebooks, indices, scales, row_scales, signs)
    product = Product(out, x, weight, bias)
    tokens = product.tokens
    shape = Shape(weight.rows, cdiv(weight.padded_width, STEP), weight.stages)
    cut = tiling.choose(gpu, shape, tokens)
    rotated = Rotated(tokens + -tokens % 8, shape.steps * STEP)

    rotations = {n: rotation(product, rotated, 1, n) for n in (1, _WIDE_ROTATION_SLICES)}
    summation = _sum(product, rotated, cut.splits(shape))
    others = (cut._replace(tile=tile) for tile in tiling.tiles_for(gpu, shape))
    products = [_product(product, rotated, shape, other) for other in others]
    by_lookup = lookups(gpu, product)
    alternatives = [*by_lookup, *rotations.values(), *products, summation]
    if tokens == 1 and by_lookup:
        return Plan(by_lookup, alternatives)
    launches = [rotations[rotation_slices(gpu, rotated)], _product(product, rotated, shape, cut)]
    if cut.splits(shape) > 1:
        launches.append(summation)
    return Plan(launches, alternatives, rotated.nbytes + cut.partial_bytes(shape, tokens))
