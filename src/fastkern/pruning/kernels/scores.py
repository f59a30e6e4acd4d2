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
    kept_strides: tl.tuple,
    patches: tl.int64,
    kept: tl.int32,
    texts: tl.int32,
    runs: tl.int32,
    scale: tl.float32,
    down: tl.tuple,
    across: tl.tuple,
    TILE: tl.constexpr,
    RUN: tl.constexpr,
    STAGES: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """`TILE` is a `planning.ScoreTile`. The inputs' strides count runs of `RUN` elements."""
    DEPTH: tl.constexpr = TILE[2]
    SPLITS: tl.constexpr = TILE[3]
    rest, tile_column = divide(tl.program_id(0), across)
    item, tile_row = divide(rest, down)
    row = tile_row * TILE[0] + tl.arange(0, TILE[0])
    column = tile_column * TILE[1] + tl.arange(0, TILE[1])
    text_ptr += (item * text_strides[0] + column * text_strides[1]) * RUN

    wait_for_predecessor(ARCH)
    release_successor(ARCH)
    index = tl.load(kept_ptr + item * kept_strides[0] + row * kept_strides[1], row < kept, other=-1)
    is_real = (index >= 0) & (index < patches)
    patch_ptr += (item * patch_strides[0] + tl.where(is_real, index, 0) * patch_strides[1]) * RUN
    patch_ptr, has_patch = patch_ptr[:, None], is_real[:, None]
    text_ptr, has_text = text_ptr[None, :], (column < texts)[None, :]
    along, under = tl.arange(0, DEPTH)[None, :], tl.arange(0, DEPTH)[:, None]
    sums = tl.zeros((TILE[0], TILE[1]), tl.float32)
    if SPLITS > 1:
        # Triton gives each warp its own part of a batched product.
        starts = (tl.arange(0, SPLITS) * DEPTH)[:, None, None]
        along, under = starts + along[None], starts + under[None]
        patch_ptr, has_patch = patch_ptr[None], has_patch[None]
        text_ptr, has_text = text_ptr[None], has_text[None]
        sums = tl.zeros((SPLITS, TILE[0], TILE[1]), tl.float32)
    patch_step = 1 if RUN > 1 else patch_strides[2]
    text_step = 1 if RUN > 1 else text_strides[2]

    for start in tl.range(0, runs * RUN, SPLITS * DEPTH, num_stages=STAGES):
        left = runs * RUN - start
        a = tl.load(patch_ptr + (start + along) * patch_step, has_patch & (along < left), other=0.0)
        b = tl.load(text_ptr + (start + under) * text_step, has_text & (under < left), other=0.0)
        if TILE[0] < 16:
            sums += tl.sum(a[:, None, :] * tl.trans(b)[None, :, :], 2)
        else:
            sums = tl.dot(a, b, sums, input_precision="tf32x3")
    if SPLITS > 1:
        sums = tl.sum(sums, 0)

    out_ptr += item * out_strides[0] + row[:, None] * out_strides[1]
    result = tl.where(is_real[:, None], sums * scale, float("nan"))
    inside = (row < kept)[:, None] & (column < texts)[None, :]
    tl.store(out_ptr + column[None, :] * out_strides[2], result, inside)
