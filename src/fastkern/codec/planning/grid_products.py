"""Plans products with weights on the byte grid: rotate, multiply, and add up any splits.

Weights that share their input and signs share each of these launches.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from fastkern.codec.format import ROW_MULTIPLE
from fastkern.codec.planning import rotations, tiling, warpgroup_tiling
from fastkern.codec.planning.products import lookups
from fastkern.codec.planning.rotations import Rotated
from fastkern.codec.planning.tiling import Shape
from fastkern.codec.planning.weights import KERNELS, Product, Weight
from fastkern.runtime import indexing
from fastkern.runtime.indexing import cdiv
from fastkern.runtime.merging import merge
from fastkern.runtime.plan import Gpu, Launch, Operand, Plan, scratch

_SUM_WARPS, _SUM_BATCH = 8, 4
Arguments = dict[str, Any]


def _arguments(products: Sequence[Product], rotated: Rotated, splits: int) -> list[Arguments]:
    """For each product. Its partial sums follow the rotated tokens and the earlier products'."""
    found, offset = [], rotated.nbytes
    for product in products:
        out = product.out
        found.append(
            {
                **product.arguments(),
                **rotated.arguments(),
                "partials": scratch(torch.float32, offset),
                "splits": splits,
                "tokens": product.tokens,
                **indexing.axis_arguments(indexing.leading_axes(out.shape, out.strides), "out"),
            }
        )
        offset += tiling.partial_bytes(splits, product.tokens, product.weight.rows)
    return found


def _constants(product: Product) -> dict[str, Any]:
    words = math.gcd(4, product.weight.padded_width // ROW_MULTIPLE)
    return {"Real": product.out.dtype, "STAGES": product.weight.stages, "COPY_WORDS": words}


def _sum(products: Sequence[Product], rotated: Rotated, splits: int) -> Launch:
    dtype = products[0].out.dtype
    parts = [
        Launch(
            KERNELS / "sum_splits.cu",
            grid=(own["tokens"] * cdiv(own["rows"], 32 * _SUM_WARPS * _SUM_BATCH), 1, 1),
            warps=_SUM_WARPS,
            arguments=own,
            constants={"Real": dtype, "BATCH": _SUM_BATCH, "MAX_SPLITS": tiling.MAX_SPLITS},
        )
        for own in _arguments(products, rotated, splits)
    ]
    return merge(parts)


def _warp_product(
    products: Sequence[Product], rotated: Rotated, shape: Shape, cut: tiling.Cut
) -> Launch:
    parts = [
        Launch(
            KERNELS / "grid_product.cu",
            grid=(cut.blocks(shape._replace(rows=own["rows"]), own["tokens"]), 1, 1),
            warps=cut.tile.warps,
            arguments=own | {"block_rows": cut.block_rows, "split_steps": cut.split_steps},
            constants=_constants(products[0]) | cut.tile.constants,
            shared_bytes=cut.tile.shared_bytes(shape.stages),
            min_blocks_per_sm=2 if cut.tile.can_spare_registers else 1,
        )
        for own in _arguments(products, rotated, cut.splits(shape))
    ]
    return merge(parts)


def _by_warps(gpu: Gpu, products: Sequence[Product]) -> Plan:
    first, rows = products[0], sum(product.weight.rows for product in products)
    tokens = first.tokens
    shape = Shape(rows, cdiv(first.weight.padded_width, tiling.STEP), first.weight.stages)
    cut = tiling.choose(gpu, shape, tokens)
    splits, rotated = cut.splits(shape), Rotated(tokens + -tokens % 8, shape.steps * tiling.STEP)
    rotating = rotations.for_warps(gpu, first, rotated)
    summation = _sum(products, rotated, splits)
    cuts = [cut, *(cut._replace(tile=tile) for tile in tiling.tiles_for(gpu, shape))]
    own, *others = (_warp_product(products, rotated, shape, each) for each in cuts)
    return Plan(
        [rotating[0], own, *[summation] * (splits > 1)],
        [*rotating, *others, summation],
        rotated.nbytes + tiling.partial_bytes(splits, tokens, rows),
    )


def _warpgroup_product(
    gpu: Gpu,
    products: Sequence[Product],
    rotated: Rotated,
    shape: warpgroup_tiling.Shape,
    tile: warpgroup_tiling.Tile,
) -> Launch:
    tokens = products[0].tokens
    constants = _constants(products[0]) | tile.constants
    constants["PAIRS"] = all(product.out.max_vector_width() > 1 for product in products)
    each = _arguments(products, rotated, tile.splits), tile.blocks(gpu, shape, tokens)
    parts = [
        Launch(
            KERNELS / "warpgroup_product.cu",
            grid=(blocks, 1, 1),
            warps=tile.warps,
            arguments=own
            | {
                "tiles": tile.count_for(own["rows"], tokens),
                "token_tiles": cdiv(tokens, tile.tokens),
            },
            constants=constants,
            shared_bytes=tile.shared_bytes(shape.stages),
            cluster=tile.cluster,
        )
        for own, blocks in zip(*each, strict=True)
    ]
    return merge(parts)


def _by_warpgroups(gpu: Gpu, products: Sequence[Product]) -> Plan:
    first, rows = products[0], tuple(product.weight.rows for product in products)
    tokens, steps = first.tokens, cdiv(first.weight.padded_width, warpgroup_tiling.STEP)
    shape = warpgroup_tiling.Shape(rows, steps, first.weight.stages)
    tile = warpgroup_tiling.choose(gpu, shape, tokens)
    rotated = Rotated(tokens + -tokens % tile.tokens, steps * warpgroup_tiling.STEP, tile.tokens)
    rotating = rotations.for_warpgroups(gpu, first, rotated)
    tiles = [tile, *warpgroup_tiling.tiles_for(gpu, shape)]
    own, *others = (_warpgroup_product(gpu, products, rotated, shape, each) for each in tiles)
    summation = [_sum(products, rotated, tile.splits)] * any(each.splits > 1 for each in tiles)
    return Plan(
        [rotating[0], own, *summation * (tile.splits > 1)],
        [*rotating, *others, *summation],
        tile.scratch_bytes(shape, tokens),
    )


def _lookups(gpu: Gpu, products: Sequence[Product]) -> list[Launch]:
    if len(products) == 1:
        return lookups(gpu, products[0])
    # Grids that grow with the rows give each weight its share of the GPU.
    parts = [
        replace(launch, grid=(launch.cluster * cdiv(product.weight.rows, 32), 1, 1))
        for product in products
        for launch in lookups(gpu, product)
    ]
    return [merge(parts)] if parts else []


def _plan(gpu: Gpu, products: Sequence[Product]) -> Plan:
    plan = (_by_warpgroups if gpu.has_warpgroups else _by_warps)(gpu, products)
    by_lookup = _lookups(gpu, products)
    alternatives = [*by_lookup, *plan.alternatives]
    if by_lookup and products[0].tokens == 1:
        return Plan(by_lookup, alternatives)
    return replace(plan, alternatives=alternatives)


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
    return _plan(gpu, [Product(out, x, weight, bias)])


def sibling_linear(
    gpu: Gpu, outs: Sequence[Operand], x: Operand, signs: Operand, *layers: Any
) -> Plan:
    products = []
    for i, out in enumerate(outs):
        codebooks, indices, scales, row_scales, bias = layers[5 * i : 5 * i + 5]
        weight = Weight(codebooks, indices, scales, row_scales, signs)
        products.append(Product(out, x, weight, bias))
    return _plan(gpu, products)
