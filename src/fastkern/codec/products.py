"""Plans a few tokens' product with a packed weight: by lookup for one, by gather for more."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch

from fastkern.codec.format import D_SUB, ROW_MULTIPLE, padded_width
from fastkern.codec.planning import KERNELS, shared_codebooks, weight_arguments
from fastkern.runtime import indexing
from fastkern.runtime.indexing import cdiv
from fastkern.runtime.plan import Gpu, Launch, Operand, Plan, scratch

# These mirror the kernels, which assert that their shared memory fits.
_SLICE, _CHUNK = 1024, 128
_ROTATION_WARPS, _ROTATION_BYTES = 4, 5 * 1024
_LOOKUP_BYTES, _LOOKUP_ROWS = 168 * 1024, 4096
_BUILDERS, _READERS, _LARGEST_CLUSTER = 4, 12, 8
_GATHER_WARPS, _TOKEN_TILES = 8, (1, 2, 4)


class GatherTile(NamedTuple):
    row_tiles: int
    """Of 16 rows."""
    words: int
    """Of indices, per load."""


def gather_tile(gpu: Gpu, rows: int) -> GatherTile:
    """A taller tile reads the tokens less often, but makes fewer blocks."""
    return GatherTile(2, 2) if rows > 16 * gpu.multiprocessors else GatherTile(1, 4)


def _lookup(gpu: Gpu, arguments: dict[str, Any], constants: dict[str, Any]) -> Launch:
    rows, width = arguments["rows"], arguments["padded_width"]
    units = cdiv(width, _SLICE) * constants["STAGES"]
    cluster = min(_LARGEST_CLUSTER, 1 << units.bit_length() - 1)
    shape = {"WHOLE": width % _CHUNK == 0, "STRADDLES": width % _SLICE != 0, "BUILDERS": _BUILDERS}
    return Launch(
        KERNELS / "lookup_product.cu",
        (cluster * min(cdiv(rows, 32), gpu.multiprocessors), 1, 1),
        _BUILDERS + _READERS,
        arguments,
        constants | shape,
        shared_bytes=_LOOKUP_BYTES,
        cluster=cluster,
        min_blocks=cluster * cdiv(rows, _LOOKUP_ROWS),
    )


def _gather(
    gpu: Gpu, tile: GatherTile, token_tiles: int, arguments: dict[str, Any], x: Operand, stages: int
) -> Launch:
    rows, tokens = 16 * tile.row_tiles, 8 * token_tiles
    layout, codebook_bytes = shared_codebooks(gpu, stages)
    shape = {"ROW_TILES": tile.row_tiles, "TOKEN_TILES": token_tiles, "WORDS": tile.words}
    return Launch(
        KERNELS / "gather_product.cu",
        (cdiv(arguments["rows"], rows) * cdiv(arguments["tokens"], tokens), 1, 1),
        _GATHER_WARPS,
        arguments,
        {"Real": x.dtype, **layout, **shape},
        shared_bytes=max(codebook_bytes, 4 * _GATHER_WARPS * tokens * (rows + 4)),
    )


def packed_linear(gpu: Gpu, out: Operand, x: Operand, *inputs: Operand) -> Plan:
    *packed, bias = inputs
    stages, tokens = packed[0].shape[0], math.prod(x.shape[:-1])
    arguments = weight_arguments(packed) | {
        "out": out.pointer(),
        "x": x.pointer(),
        "bias": bias and bias.pointer(),
        "out_step": out.strides[-1],
        "x_step": x.strides[-1],
        "bias_step": bias.strides[0] if bias else 0,
    }
    constants = {"Real": x.dtype, "DENSE": x.widest_run() == D_SUB}
    width = padded_width(x.shape[-1])

    tile = gather_tile(gpu, out.shape[-1])
    tile = tile._replace(words=math.gcd(tile.words, width // ROW_MULTIPLE))
    token_tiles = next((n for n in _TOKEN_TILES if 8 * n >= tokens), _TOKEN_TILES[-1])
    padded_tokens = tokens + -tokens % (8 * token_tiles)
    rotated_bytes = 2 * padded_tokens * (width + -width % (_CHUNK * tile.words))
    axes = indexing.leading_axes(x.shape, out.strides, x.strides)
    batched = arguments | {
        "rotated": scratch(torch.float16),
        "factors": scratch(torch.float32, rotated_bytes),
        "tokens": tokens,
        **indexing.axis_arguments(axes, "out", "x"),
    }
    rotation = Launch(
        KERNELS / "rotate_input.cu",
        (padded_tokens * cdiv(width, _SLICE), 1, 1),
        _ROTATION_WARPS,
        batched,
        constants | {"WORDS": tile.words},
        shared_bytes=_ROTATION_BYTES,
    )
    gathers = {n: _gather(gpu, tile, n, batched, x, stages) for n in _TOKEN_TILES}
    can_look_up = gpu.has_clusters and gpu.shared_bytes >= _LOOKUP_BYTES
    lookups = [_lookup(gpu, arguments, constants | {"STAGES": stages})] if can_look_up else []
    everything = [*lookups, rotation, *gathers.values()]
    if tokens == 1 and lookups:
        return Plan(lookups, everything)
    return Plan([rotation, gathers[token_tiles]], everything, rotated_bytes + 4 * padded_tokens)
