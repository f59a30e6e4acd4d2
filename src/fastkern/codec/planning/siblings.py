"""Plans the products of one input with several weights on the byte grid, as one of each launch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from fastkern.codec.planning import grid_products, tiling
from fastkern.codec.planning.products import Product, Rotated, lookups, rotation
from fastkern.codec.planning.tiling import STEP, Cut, Shape
from fastkern.codec.planning.weights import Weight
from fastkern.runtime.indexing import cdiv
from fastkern.runtime.merging import merge
from fastkern.runtime.plan import Gpu, Launch, Operand, Plan


def _lookups(gpu: Gpu, products: Sequence[Product]) -> list[Launch]:
    """Grids that grow with the rows give each weight its share of the GPU."""
    parts = [
        replace(launch, grid=(launch.cluster * cdiv(product.weight.rows, 32), 1, 1))
        for product in products
        for launch in lookups(gpu, product)
    ]
    return [merge(parts)] if parts else []


def _products(
    products: Sequence[Product], rotated: Rotated, shape: Shape, cut: Cut
) -> tuple[Launch, Launch]:
    """The product, and the sum of its splits."""
    multiplying, summing, offset = [], [], rotated.nbytes
    for product in products:
        own = shape._replace(rows=product.weight.rows)
        launches = (
            grid_products._product(product, rotated, own, cut),
            grid_products._sum(product, rotated, cut.splits(own)),
        )
        for found, launch in zip((multiplying, summing), launches, strict=True):
            partials = launch.arguments["partials"]._replace(byte_offset=offset)
            found.append(replace(launch, arguments=launch.arguments | {"partials": partials}))
        offset += cut.partial_bytes(own, product.tokens)
    return merge(multiplying), merge(summing)


def sibling_linear(
    gpu: Gpu, outs: Sequence[Operand], x: Operand, signs: Operand, *layers: Any
) -> Plan:
    products = [
        Product(out, x, Weight(*layers[5 * i : 5 * i + 4], signs), layers[5 * i + 4])
        for i, out in enumerate(outs)
    ]
    first, tokens = products[0], products[0].tokens
    rows = sum(product.weight.rows for product in products)
    shape = Shape(rows, cdiv(first.weight.padded_width, STEP), first.weight.stages)
    cut = tiling.choose(gpu, shape, tokens)
    rotated = Rotated(tokens + -tokens % 8, shape.steps * STEP)

    rotations = {n: rotation(first, rotated, 1, n) for n in (1, 4)}
    product, summation = _products(products, rotated, shape, cut)
    others = (cut._replace(tile=tile) for tile in tiling.tiles_for(gpu, shape))
    by_lookup = _lookups(gpu, products)
    alternatives = [*by_lookup, *rotations.values(), summation]
    alternatives += [_products(products, rotated, shape, other)[0] for other in others]
    if tokens == 1 and by_lookup:
        return Plan(by_lookup, alternatives)
    launches = [rotations[grid_products.rotation_slices(gpu, rotated)], product]
    if cut.splits(shape) > 1:
        launches.append(summation)
    return Plan(launches, alternatives, rotated.nbytes + cut.partial_bytes(shape, tokens))
