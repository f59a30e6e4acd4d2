"""Plans the product of the kept patches with the text."""

from __future__ import annotations

from typing import NamedTuple

from fastkern.pruning.planning.common import Strides
from fastkern.runtime import indexing
from fastkern.runtime.indexing import cdiv
from fastkern.runtime.plan import Gpu, Launch, Operand, Plan, Wide


class ScoreTile(NamedTuple):
    kept: int
    text: int
    depth: int
    splits: int
    """Warps that share out the width, if the tiles are too few to fill the GPU."""
    warps: int


def score_tiles(gpu: Gpu, shape: tuple[int, ...], itemsize: int) -> list[ScoreTile]:
    """The largest tile that leaves few multiprocessors idle, then the others."""
    batch, kept, text = shape
    depth = 128 // itemsize
    tiles = [ScoreTile(128, 128, depth, splits=1, warps=8)] if itemsize == 2 else []
    tiles.append(ScoreTile(64, 64, depth, splits=1, warps=4))
    tiles.append(ScoreTile(16, 16, depth, splits=4, warps=4))
    if itemsize == 4:
        # With so little work, plain multiplications spread it over more blocks.
        tiles.append(ScoreTile(4, 4, 128, splits=1, warps=1))

    def fills(tile: ScoreTile) -> bool:
        blocks = batch * cdiv(kept, tile.kept) * cdiv(text, tile.text)
        return blocks >= gpu.multiprocessors // (2 if tile.kept > 16 else 4)

    return list(dict.fromkeys([next(filter(fills, tiles), tiles[-1]), *tiles]))


def sparse_vision_attn(
    gpu: Gpu, out: Operand, patch_tokens: Operand, text_embeds: Operand, kept_indices: Operand
) -> Plan:
    from fastkern.pruning.kernels.scores import scores_kernel

    (batch, kept, texts), (_, patches, width) = out.shape, patch_tokens.shape
    vector_width = min(patch_tokens.max_vector_width(), text_embeds.max_vector_width())
    kept_batch_stride, kept_stride = map(Wide, kept_indices.strides)

    def launch(tile: ScoreTile) -> Launch:
        tile_rows, tile_columns = cdiv(kept, tile.kept), cdiv(texts, tile.text)
        return Launch(
            scores_kernel,
            grid=(batch * tile_rows * tile_columns, 1, 1),
            warps=tile.warps,
            arguments={
                "out_ptr": out.pointer(),
                "patch_ptr": patch_tokens.pointer(0, vector_width),
                "text_ptr": text_embeds.pointer(0, vector_width),
                "kept_ptr": kept_indices.pointer(),
                "out_strides": Strides.of(out),
                "patch_strides": Strides.of(patch_tokens, vector_width),
                "text_strides": Strides.of(text_embeds, vector_width),
                "kept_batch_stride": kept_batch_stride,
                "kept_stride": kept_stride,
                "patches": Wide(patches),
                "kept": kept,
                "texts": texts,
                "vectors": width // vector_width,
                "scale": width**-0.5,
                "tile_rows": indexing.divider(tile_rows),
                "tile_columns": indexing.divider(tile_columns),
            },
            constants={
                "TILE": tile,
                "VECTOR_WIDTH": vector_width,
                "STAGES": 3 if gpu.shared_bytes >= 128 * 1024 else 2,
                "ARCH": gpu.arch,
            },
        )

    chosen, *others = map(launch, score_tiles(gpu, out.shape, out.dtype.itemsize))
    return Plan([chosen], others)
