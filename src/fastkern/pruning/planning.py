"""Plans the rank, the scores and the step's two ops."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fastkern.pruning.reference import counts
from fastkern.runtime import indexing
from fastkern.runtime.indexing import cdiv
from fastkern.runtime.plan import Double, Gpu, Launch, Operand, Plan, Wide, scratch

_KERNELS = Path(__file__).with_name("kernels")
# These mirror the kernels, which assert that their shared memory fits.
_WARPS, _GRAM_TILE, _GRAM_BYTES = 8, 16, 16 * 1024
_IN_REGISTERS, _RANK_BYTES, _VECTORS = 128, 20 * 1024, 6
_MERGE_BLOCK = 1024


def _gram(kernel: str, batch: int, arguments: dict[str, Any], dtype: torch.dtype) -> Launch:
    grid = (batch * cdiv(arguments["side"], _GRAM_TILE) ** 2, 1, 1)
    return Launch(_KERNELS / kernel, grid, _WARPS, arguments, {"Real": dtype}, _GRAM_BYTES)


def matrix_rank(gpu: Gpu, out: Operand, A: Operand, rtol: float, real_rows: Operand | None) -> Plan:
    (side, row_step), (length, step) = sorted(zip(A.shape[-2:], A.strides[-2:], strict=True))
    batch = math.prod(out.shape)
    axes = indexing.leading_axes(A.shape[:-1], (*out.strides, 0), A.strides[:-1])
    work = {"work": scratch(torch.float64), "side": side}
    arguments = work | {
        "out": out.pointer(),
        "matrices": A.pointer(),
        "real_rows": real_rows and real_rows.pointer(),
        "rtol": Double(rtol),
        "rows": A.shape[-2],
        "columns": A.shape[-1],
        "length": length,
        "row_step": row_step,
        "step": step,
        **indexing.axis_arguments(axes, "out", "matrix"),
    }

    def reflection(pivot: int) -> Launch:
        grid = (batch * cdiv(pivot, _WARPS), 1, 1)
        return Launch(_KERNELS / "reflect.cu", grid, _WARPS, work | {"pivot": pivot}, {})

    launches = [
        *([_gram("gram.cu", batch, arguments, A.dtype)] if side else []),
        *map(reflection, range(side - 1, _IN_REGISTERS - 1, -1)),
        Launch(_KERNELS / "rank.cu", (batch, 1, 1), _WARPS, arguments, {}, _RANK_BYTES),
    ]
    return Plan(launches, [reflection(_IN_REGISTERS)], 8 * batch * side * (side + _VECTORS) + 8)


def _in_runs(operand: Operand, run: int) -> tuple[Wide, ...]:
    return tuple(Wide(stride // run) for stride in operand.strides)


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
    tiles = [ScoreTile(128, 128, depth, 1, 8)] if itemsize == 2 else []
    tiles += [ScoreTile(64, 64, depth, 1, 4), ScoreTile(16, 16, depth, 4, 4)]
    if itemsize == 4:
        # With so little work, plain multiplications spread it over more blocks.
        tiles.append(ScoreTile(4, 4, 128, 1, 1))

    def fills(tile: ScoreTile) -> bool:
        blocks = batch * cdiv(kept, tile.kept) * cdiv(text, tile.text)
        return blocks >= gpu.multiprocessors // (2 if tile.kept > 16 else 4)

    return list(dict.fromkeys([next(filter(fills, tiles), tiles[-1]), *tiles]))


def sparse_vision_attn(
    gpu: Gpu, out: Operand, patches: Operand, text: Operand, kept: Operand
) -> Plan:
    from fastkern.pruning.kernels.scores import scores_kernel

    width, run = patches.shape[2], min(patches.widest_run(), text.widest_run())
    arguments = {
        "out_ptr": out.pointer(),
        "patch_ptr": patches.pointer(0, run),
        "text_ptr": text.pointer(0, run),
        "kept_ptr": kept.pointer(),
        "out_strides": tuple(map(Wide, out.strides)),
        "patch_strides": _in_runs(patches, run),
        "text_strides": _in_runs(text, run),
        "kept_strides": tuple(map(Wide, kept.strides)),
        "patches": Wide(patches.shape[1]),
        "kept": out.shape[1],
        "texts": out.shape[2],
        "runs": width // run,
        "scale": width**-0.5,
    }

    def launch(tile: ScoreTile) -> Launch:
        down, across = cdiv(out.shape[1], tile.kept), cdiv(out.shape[2], tile.text)
        tiling = {"down": indexing.divider(down), "across": indexing.divider(across)}
        constants = {"TILE": tuple(tile[:4]), "RUN": run, "ARCH": gpu.arch}
        constants["STAGES"] = 3 if gpu.shared_bytes >= 128 * 1024 else 2
        grid = (out.shape[0] * down * across, 1, 1)
        return Launch(scores_kernel, grid, tile.warps, arguments | tiling, constants)

    chosen, *others = map(launch, score_tiles(gpu, out.shape, out.dtype.itemsize))
    return Plan([chosen], others)


def assign_tokens(
    gpu: Gpu,
    out: Operand,
    visual: Operand,
    attention: Operand,
    ranks: Operand,
    prune: float,
    recycle: float,
    center: float,
    neighbors: int,
) -> Plan:
    from fastkern.pruning.kernels.order import order_kernel, sum_kernel

    batch, tokens, width = visual.shape
    side = max(counts(tokens, 0, prune, recycle, center)[1], 1)
    scores_at = 8 * batch * side * (side + _VECTORS)
    order = scratch(torch.int32, scores_at + 8 * batch * tokens)

    def per_token(kernel: Any, **own: Any) -> Launch:
        # The alignment of these would depend on the sizes, and so compile anew.
        own |= {"score_ptr": scratch(torch.float64, scores_at)._replace(alignment=8)}
        grid, constants = (batch * cdiv(tokens, 32), 1, 1), {"BLOCK": 32, "ARCH": gpu.arch}
        return Launch(kernel, grid, 4, own | {"tokens": tokens}, constants)

    strides, texts = tuple(map(Wide, attention.strides)), attention.shape[1]
    summing = per_token(sum_kernel, attention_ptr=attention.pointer(), strides=strides, texts=texts)
    ordering = per_token(order_kernel, order_ptr=order._replace(alignment=4))
    arguments = {
        "out": out.pointer(),
        "visual": visual.pointer(),
        "order": order,
        "ranks": ranks.pointer(),
        "work": scratch(torch.float64),
        "side": side,
        "tokens": tokens,
        "width": width,
        "out_strides": out.strides,
        "visual_strides": visual.strides,
        "prune": Double(prune),
        "recycle": Double(recycle),
        "center": Double(center),
        "neighbors": neighbors,
    }
    gram = _gram("recycled_gram.cu", batch, arguments, visual.dtype)
    cluster = Launch(_KERNELS / "cluster.cu", (batch, 1, 1), 16, arguments, {})
    return Plan([summing, ordering, gram, cluster], [], order.byte_offset + 4 * batch * tokens)


def merge_tokens(gpu: Gpu, out: Operand, visual: Operand, targets: Operand) -> Plan:
    from fastkern.pruning.kernels.merge import merge_kernel

    batch, tokens, width = visual.shape
    run = min(out.widest_run(), visual.widest_run())
    arguments = {
        "out_ptr": out.pointer(0, run),
        "visual_ptr": visual.pointer(0, run),
        "target_ptr": targets.pointer(),
        "out_strides": _in_runs(out, run),
        "visual_strides": _in_runs(visual, run),
        "tokens": tokens,
        "runs": width // run,
        "blocks": cdiv(width, _MERGE_BLOCK),
    }
    grid = (batch * tokens * cdiv(width, _MERGE_BLOCK), 1, 1)
    constants = {"BLOCK": _MERGE_BLOCK, "RUN": run, "ARCH": gpu.arch}
    # One warp finds members with no barrier, but spills before Hopper.
    return Plan([Launch(merge_kernel, grid, 1 if gpu.arch >= 90 else 2, arguments, constants)])
