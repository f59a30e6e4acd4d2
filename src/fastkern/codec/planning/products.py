"""Plans a few tokens' product with a packed weight: by lookup for one, by gather for more."""

from __future__ import annotations

import math
from typing import NamedTuple

from fastkern.codec.format import D_SUB, ROW_MULTIPLE
from fastkern.codec.planning.rotations import SLICE, Rotated, rotation
from fastkern.codec.planning.weights import KERNELS, Product, SharedCodebooks, Weight
from fastkern.runtime import indexing
from fastkern.runtime.indexing import cdiv
from fastkern.runtime.plan import Gpu, Launch, Operand, Plan

# These mirror the kernels, which assert that their shared memory fits.
_CHUNK = 128
_LOOKUP_BYTES, _LOOKUP_ROWS = 168 * 1024, 4096
_BUILDERS, _READERS, _MAX_CLUSTER = 4, 12, 8
_GATHER_WARPS, _TOKEN_TILES = 8, (1, 2, 4)


class GatherTile(NamedTuple):
    row_tiles: int
    """Of 16 rows."""
    words: int
    """Of indices, per load."""


def gather_tile(gpu: Gpu, rows: int) -> GatherTile:
    """A taller tile reads the tokens less often, but makes fewer blocks."""
    return GatherTile(2, 2) if rows > 16 * gpu.multiprocessors else GatherTile(1, 4)


def _lookup(gpu: Gpu, product: Product) -> Launch:
    weight = product.weight
    units = cdiv(weight.padded_width, SLICE) * weight.stages
    cluster = min(_MAX_CLUSTER, 1 << units.bit_length() - 1)
    return Launch(
        KERNELS / "lookup_product.cu",
        grid=(cluster * min(cdiv(weight.rows, 32), gpu.multiprocessors), 1, 1),
        warps=_BUILDERS + _READERS,
        arguments=product.arguments(),
        constants={
            "Real": product.x.dtype,
            "DENSE": product.x.max_vector_width() == D_SUB,
            "STAGES": weight.stages,
            "WHOLE": weight.padded_width % _CHUNK == 0,
            "STRADDLES": weight.padded_width % SLICE != 0,
            "BUILDERS": _BUILDERS,
        },
        shared_bytes=_LOOKUP_BYTES,
        cluster=cluster,
        min_blocks=cluster * cdiv(weight.rows, _LOOKUP_ROWS),
    )


def lookups(gpu: Gpu, product: Product) -> list[Launch]:
    """The launch for one token, if the GPU can run it."""
    can_look_up = gpu.has_clusters and gpu.shared_bytes >= _LOOKUP_BYTES
    return [_lookup(gpu, product)] if can_look_up else []


def _gather(
    gpu: Gpu, product: Product, rotated: Rotated, tile: GatherTile, token_tiles: int
) -> Launch:
    out, rows, tokens = product.out, 16 * tile.row_tiles, 8 * token_tiles
    shared = SharedCodebooks.fitting(gpu, product.weight.stages)
    return Launch(
        KERNELS / "gather_product.cu",
        grid=(cdiv(product.weight.rows, rows) * cdiv(product.tokens, tokens), 1, 1),
        warps=_GATHER_WARPS,
        arguments={
            **product.arguments(),
            **rotated.arguments(),
            "tokens": product.tokens,
            # The output's axes alone, so that the input's layout compiles nothing here.
            **indexing.axis_arguments(indexing.leading_axes(out.shape, out.strides), "out"),
        },
        constants={
            "Real": out.dtype,
            **shared.constants,
            "ROW_TILES": tile.row_tiles,
            "TOKEN_TILES": token_tiles,
            "WORDS": tile.words,
        },
        shared_bytes=max(shared.nbytes, 4 * _GATHER_WARPS * tokens * (rows + 4)),
    )


def packed_linear(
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
    tokens, width = product.tokens, weight.padded_width

    tile = gather_tile(gpu, weight.rows)
    tile = tile._replace(words=math.gcd(tile.words, width // ROW_MULTIPLE))
    token_tiles = next((n for n in _TOKEN_TILES if 8 * n >= tokens), _TOKEN_TILES[-1])
    rotated = Rotated(tokens + -tokens % (8 * token_tiles), width + -width % (_CHUNK * tile.words))
    rotate = rotation(product, rotated, tile.words)
    gathers = {n: _gather(gpu, product, rotated, tile, n) for n in _TOKEN_TILES}
    by_lookup = lookups(gpu, product)
    alternatives = [*by_lookup, rotate, *gathers.values()]
    if tokens == 1 and by_lookup:
        return Plan(by_lookup, alternatives)
    return Plan([rotate, gathers[token_tiles]], alternatives, rotated.nbytes)
