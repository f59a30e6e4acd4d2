"""Plans the raters' attention: their list, the softmaxes' denominators, and the probabilities."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

from fastkern.pruning.planning.common import Scratch, Strides, list_real, pointer_to
from fastkern.runtime.indexing import cdiv, next_power_of_2
from fastkern.runtime.plan import Gpu, Launch, Operand, Plan, Wide

_BLOCKS_PER_MULTIPROCESSOR = 8


class HeadStrides(NamedTuple):
    batch: Wide
    head: Wide
    row: Wide
    column: Wide

    @classmethod
    def of(cls, operand: Operand, vector_width: int) -> HeadStrides:
        """Counted in vectors of `vector_width` elements."""
        return cls(*(Wide(stride // vector_width) for stride in operand.strides))


class AttentionTile(NamedTuple):
    """It depends on no count of tokens, so padding changes the order of no sum."""

    depth: int
    steps: int
    """How many times `depth` covers a head's width."""
    warps: int
    raters: int = 32
    keys: int = 64
    stages: int = 3
    max_splits: int = 16
    """Raters are few, so blocks share out the keys as well."""
    min_keys_per_split: int = 512


def attention_tile(width: int, itemsize: int, vector_width: int) -> AttentionTile:
    """Three products for each of fp32's, and narrow loads, both take more registers."""
    is_light = itemsize == 2 and vector_width == 8
    depth = min(max(next_power_of_2(width), 16), 128 if is_light else 32)
    return AttentionTile(depth, cdiv(width, depth), warps=4 if is_light else 8)


def rater_attention(
    gpu: Gpu,
    out: Operand,
    query: Operand,
    key: Operand,
    raters: Operand,
    query_positions: Operand | None,
    visual_positions: Operand | None,
    key_mask: Operand | None,
    causal: bool,
    scale: float,
) -> Plan:
    from fastkern.pruning.kernels.attention import (
        denominator_kernel,
        partial_sum_kernel,
        probability_kernel,
    )

    (batch, heads, texts, width), (_, key_heads, keys, _) = query.shape, key.shape
    vector_width = min(query.max_vector_width(), key.max_vector_width())
    tile, tokens = attention_tile(width, query.dtype.itemsize, vector_width), out.shape[2]
    splits = min(max(cdiv(keys, tile.min_keys_per_split), 1), tile.max_splits)
    memory = Scratch()
    listing = list_real(memory, (batch, texts, keys), raters, key_mask)
    denominators = memory.take(torch.float32, batch * heads * texts)
    parts = {
        "part_ptr": memory.take(torch.float32, batch * heads * texts * splits),
        "splits": splits,
    }
    sizes = {"count_ptr": listing.arguments["counts"], "heads": heads, "texts": texts}
    arguments = {
        **sizes,
        "query_ptr": query.pointer(0, vector_width),
        "key_ptr": key.pointer(0, vector_width),
        "query_position_ptr": pointer_to(query_positions),
        "rater_list_ptr": listing.arguments["row_list"],
        "query_strides": HeadStrides.of(query, vector_width),
        "key_strides": HeadStrides.of(key, vector_width),
        "group": heads // key_heads,
        "keys": keys,
        "vectors": width // vector_width,
        "causal": int(causal),
        "scale": scale * math.log2(math.e),
    }
    constants = {"TILE": tile, "VECTOR_WIDTH": vector_width, "ARCH": gpu.arch}
    tiles, token_tiles = cdiv(texts, tile.raters), cdiv(tokens, tile.keys)
    # Most of a long text is no rater, and a block for each of its tiles would mostly be idle.
    enough = _BLOCKS_PER_MULTIPROCESSOR * gpu.multiprocessors
    summed_tiles = min(tiles, cdiv(enough, max(batch * heads * splits, 1)))
    stored_tiles = min(tiles, cdiv(enough, batch * token_tiles))
    summing = Launch(
        partial_sum_kernel,
        grid=(batch * summed_tiles * heads * splits, 1, 1),
        warps=tile.warps,
        arguments={
            **arguments,
            **parts,
            "key_list_ptr": listing.arguments["column_list"],
            "tiles": summed_tiles,
        },
        constants=constants,
    )
    joining = Launch(
        denominator_kernel,
        grid=(batch * tiles * heads, 1, 1),
        warps=4,
        arguments={**sizes, **parts, "denominator_ptr": denominators},
        constants={"TILE": tile, "ARCH": gpu.arch},
    )
    probabilities = Launch(
        probability_kernel,
        grid=(batch * stored_tiles * token_tiles, 1, 1),
        # With four warps, it spills on sm_80.
        warps=8 if gpu.arch == 80 else tile.warps,
        arguments={
            **arguments,
            "out_ptr": out.pointer(),
            "denominator_ptr": denominators,
            "visual_position_ptr": pointer_to(visual_positions),
            "key_mask_ptr": pointer_to(key_mask),
            "out_strides": Strides.of(out),
            "tokens": tokens,
            "tiles": stored_tiles,
        },
        constants=constants,
    )
    return Plan([listing, summing, joining, probabilities], scratch_bytes=memory.nbytes)
