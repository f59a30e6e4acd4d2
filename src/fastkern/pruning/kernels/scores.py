"""Kept patches times text, with the gather inside the product."""

import triton
import triton.language as tl

from fastkern.runtime.device_functions import divide, release_successor, wait_for_predecessor


@triton.jit
def scores_kernel(
    out_ptr: tl.tensor,
    patch_ptr: tl.tensor,
    text_ptr: tl.tensor,
    kept_ptr: tl.tensor,
    out_strides: tl.tuple,
    patch_strides: tl.tuple,
    text_strides: tl.tuple,
    kept_batch_stride: tl.int64,
    kept_stride: tl.int64,
    patches: tl.int64,
    kept: tl.int32,
    texts: tl.int32,
    vectors: tl.int32,
    scale: tl.float32,
    tile_rows: tl.tuple,
    tile_columns: tl.tuple,
    TILE: tl.constexpr,
    VECTOR_WIDTH: tl.constexpr,
    STAGES: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """`TILE` is a `ScoreTile`. The inputs' strides count vectors of `VECTOR_WIDTH` elements."""
    DEPTH: tl.constexpr = TILE.depth
    SPLITS: tl.constexpr = TILE.splits
    rest, tile_column = divide(tl.program_id(0), tile_columns)
    item, tile_row = divide(rest, tile_rows)
    row = tile_row * TILE.kept + tl.arange(0, TILE.kept)
    column = tile_column * TILE.text + tl.arange(0, TILE.text)
    text_ptr += (item * text_strides.batch + column * text_strides.row) * VECTOR_WIDTH

    wait_for_predecessor(ARCH)
    release_successor(ARCH)
    index = tl.load(kept_ptr + item * kept_batch_stride + row * kept_stride, row < kept, other=-1)
    is_real = (index >= 0) & (index < patches)
    patch = tl.where(is_real, index, 0)
    patch_ptr += (item * patch_strides.batch + patch * patch_strides.row) * VECTOR_WIDTH
    patch_ptr, has_patch = patch_ptr[:, None], is_real[:, None]
    text_ptr, has_text = text_ptr[None, :], (column < texts)[None, :]
    a_depth, b_depth = tl.arange(0, DEPTH)[None, :], tl.arange(0, DEPTH)[:, None]
    sums = tl.zeros((TILE.kept, TILE.text), tl.float32)
    if SPLITS > 1:
        # Triton gives each warp its own part of a batched product.
        starts = (tl.arange(0, SPLITS) * DEPTH)[:, None, None]
        a_depth, b_depth = starts + a_depth[None], starts + b_depth[None]
        patch_ptr, has_patch = patch_ptr[None], has_patch[None]
        text_ptr, has_text = text_ptr[None], has_text[None]
        sums = tl.zeros((SPLITS, TILE.kept, TILE.text), tl.float32)
    patch_stride = 1 if VECTOR_WIDTH > 1 else patch_strides.column
    text_stride = 1 if VECTOR_WIDTH > 1 else text_strides.column

    for start in tl.range(0, vectors * VECTOR_WIDTH, SPLITS * DEPTH, num_stages=STAGES):
        left = vectors * VECTOR_WIDTH - start
        a_ptr = patch_ptr + (start + a_depth) * patch_stride
        a = tl.load(a_ptr, has_patch & (a_depth < left), other=0.0)
        b_ptr = text_ptr + (start + b_depth) * text_stride
        b = tl.load(b_ptr, has_text & (b_depth < left), other=0.0)
        if TILE.kept < 16:
            sums += tl.sum(a[:, None, :] * tl.trans(b)[None, :, :], 2)
        else:
            sums = tl.dot(a, b, sums, input_precision="tf32x3")
    if SPLITS > 1:
        sums = tl.sum(sums, 0)

    out_ptr += item * out_strides.batch + row[:, None] * out_strides.row
    result = tl.where(is_real[:, None], sums * scale, float("nan"))
    inside = (row < kept)[:, None] & (column < texts)[None, :]
    tl.store(out_ptr + column[None, :] * out_strides.column, result, inside)
