"""Plans the rank, the scores and the step's two ops."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fastkern.pruning.reference import counts
from fastkern.runtime import indexing
from fastkern.runtime.indexing import divide_up
from fastkern.runtime.plan import Double, Gpu, Launch, Operand, Plan, Wide, scratch

_KERNELS = Path(__file__).with_name("kernels")
# These mirror the kernels, which assert that their shared memory fits.
_WARPS, _GRAM_TILE, _GRAM_BYTES = 8, 16, 16 * 1024
_IN_REGISTERS, _RANK_BYTES, _VECTORS = 128, 20 * 1024, 6
_MERGE_BLOCK = 1024


def _gram(kernel: str, batch: int, arguments: dict[str, Any], dtype: torch.dtype) -> Launch:
    grid = (batch * divide_up(arguments["side"], _GRAM_TILE) ** 2, 1, 1)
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
        grid = (batch * divide_up(pivot, _WARPS), 1, 1)
        return Launch(_KERNELS / "reflect.cu", grid, _WARPS, work | {"pivot": pivot}, {})

    launches = [
        *([_gram("gram.cu", batch, arguments, A.dtype)] if side else []),
        *map(reflection, range(side - 1, _IN_REGISTERS - 1, -1)),
        Launch(_KERNELS / "rank.cu", (batch, 1, 1), _WARPS, arguments, {}, _RANK_BYTES),
    ]
    return Plan(launches, [reflection(_IN_REGISTERS)], 8 * batch * side * (side + _VECTORS) + 8)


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
    tiles = [ScoreTile(64, 64, depth, 1, 4), ScoreTile(32, 32, depth, 4, 4)]
    tiles.append(ScoreTile(16, 16, depth, 8, 8))
    fewest = gpu.multiprocessors // 2
    filling = (t for t in tiles if batch * divide_up(kept, t[0]) * divide_up(text, t[1]) >= fewest)
    return list(dict.fromkeys([next(filling, tiles[-1]), *tiles]))


def sparse_vision_attn(
    gpu: Gpu, out: Operand, patches: Operand, text: Operand, kept: Operand
) -> Plan:
    from fastkern.pruning.kernels.scores import scores_kernel

    width, run = patches.shape[2], min(patches.widest_run(), text.widest_run())

    def in_runs(operand: Operand) -> tuple[Wide, ...]:
        return tuple(Wide(stride // run) for stride in operand.strides)

    arguments = {
        "out_ptr": out.pointer(),
        "patch_ptr": patches.pointer(0, run),
        "text_ptr": text.pointer(0, run),
        "kept_ptr": kept.pointer(),
        "out_strides": tuple(map(Wide, out.strides)),
        "patch_strides": in_runs(patches),
        "text_strides": in_runs(text),
        "kept_strides": tuple(map(Wide, kept.strides)),
        "patches": Wide(patches.shape[1]),
        "kept": out.shape[1],
        "texts": out.shape[2],
        "runs": width // run,
        "scale": width**-0.5,
    }

    def launch(tile: ScoreTile) -> Launch:
        down, across = divide_up(out.shape[1], tile.kept), divide_up(out.shape[2], tile.text)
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
    order: Operand,
    ranks: Operand,
    prune: float,
    recycle: float,
    center: float,
    neighbors: int,
) -> Plan:
    batch, tokens, width = visual.shape
    side = max(counts(tokens, 0, prune, recycle, center)[1], 1)
    arguments = {
        "out": out.pointer(),
        "visual": visual.pointer(),
        "order": order.pointer(),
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
    return Plan([gram, cluster], scratch_bytes=8 * batch * side * (side + _VECTORS))


def merge_tokens(gpu: Gpu, out: Operand, visual: Operand, targets: Operand) -> Plan:
    from fastkern.pruning.kernels.merge import merge_kernel

    batch, tokens, width = visual.shape
    arguments = {
        "out_ptr": out.pointer(),
        "visual_ptr": visual.pointer(),
        "target_ptr": targets.pointer(),
        "out_strides": tuple(map(Wide, out.strides)),
        "visual_strides": tuple(map(Wide, visual.strides)),
        "tokens": tokens,
        "width": width,
        "blocks": divide_up(width, _MERGE_BLOCK),
    }
    grid = (batch * tokens * divide_up(width, _MERGE_BLOCK), 1, 1)
    constants = {"BLOCK": _MERGE_BLOCK, "ARCH": gpu.arch}
    return Plan([Launch(merge_kernel, grid, 4, arguments, constants)])
