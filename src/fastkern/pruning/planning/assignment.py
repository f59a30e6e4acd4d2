"""Plans where each token ends up: the scores, their order, and the recycled tokens' clusters."""

from __future__ import annotations

from typing import Any

import torch

from fastkern.pruning.planning.common import Scratch, Strides, Workspace, pointer_to, source
from fastkern.pruning.step_reference import budget_counts, counts
from fastkern.runtime.indexing import cdiv
from fastkern.runtime.plan import Double, Gpu, Launch, Operand, Plan

_ORDER_BLOCK = 32
# One block's time grows with the square of the recycled tokens: 70 µs for 180 on an H100. The
# phases cost four more launches, and lose where the batch alone fills the GPU.
_SIDE_IN_ONE_BLOCK, _SIDE_IN_A_LARGE_BATCH = 128, 256
_MAX_UNTILED_SIDE = 256
# These mirror the kernels, which assert that their shared memory fits.
_PHASES, _PHASE_WARPS = 5, 4
_TILE, _TILE_WARPS, _TILE_BYTES = 128, 8, 80 * 1024


def _grams(
    gpu: Gpu, workspace: Workspace, visual: Operand, dropped: dict[str, Any], mode: dict[str, bool]
) -> list[Launch]:
    """The launch that suits the size, and then the other."""
    constants, vector_width = {"Real": visual.dtype, **mode}, visual.max_vector_width()
    arguments = {
        "visual": visual.pointer(0, vector_width),
        "width": visual.shape[2],
        "visual_strides": visual.strides,
        **dropped,
    }
    tiles = cdiv(workspace.side, _TILE)
    small = workspace.gram(
        source("recycled_gram"), constants | {"VECTOR_WIDTH": vector_width}, arguments
    )
    tiled = Launch(
        source("tiled_gram"),
        grid=(workspace.batch * tiles**2, 1, 1),
        warps=_TILE_WARPS,
        arguments=small.arguments,
        constants=constants,
        shared_bytes=_TILE_BYTES,
    )
    # Only the lower triangle's blocks work.
    fills = workspace.batch * tiles * (tiles + 1) // 2 >= gpu.multiprocessors // 3
    return [tiled, small] if fills and workspace.side > _MAX_UNTILED_SIDE else [small, tiled]


def _clusterings(
    gpu: Gpu, workspace: Workspace, arguments: dict[str, Any], mode: dict[str, bool]
) -> tuple[list[Launch], Launch]:
    """The launches that suit the size, and one of the other kind."""
    in_one_block = Launch(source("cluster"), (workspace.batch, 1, 1), 16, arguments, mode)
    grid = workspace.batch * cdiv(workspace.side, _PHASE_WARPS), 1, 1

    def phase(index: int) -> Launch:
        own = {**arguments, "phase": index}
        return Launch(source("cluster_phase"), grid, _PHASE_WARPS, own, mode)

    is_large = workspace.batch > gpu.multiprocessors // 4
    if workspace.side <= (_SIDE_IN_A_LARGE_BATCH if is_large else _SIDE_IN_ONE_BLOCK):
        return [in_one_block], phase(0)
    return [phase(index) for index in range(_PHASES)], in_one_block


def assign_masked_tokens(
    gpu: Gpu,
    out: Operand,
    visual: Operand,
    attention: Operand,
    raters: Operand | None,
    visual_mask: Operand | None,
    ranks: Operand | None,
    cu_seqlens: Operand | None,
    min_keep: int,
    prune: float,
    recycle: float,
    center: float,
    neighbors: int,
) -> Plan:
    from fastkern.pruning.kernels.order import order_kernel, sum_kernel

    batch, tokens, _ = visual.shape
    # No item recycles more than one without padding, and with the least rank or budget.
    if ranks is None:
        most = budget_counts(tokens, min_keep, recycle, center).recycled
    else:
        most = counts(tokens, 0, prune, recycle, center).recycled
    workspace = Workspace(batch, max(most, 1))
    memory = Scratch(workspace.nbytes)
    scores = memory.take(torch.float64, batch * tokens)
    order = memory.take(torch.int32, batch * tokens)
    lengths = memory.take(torch.int32, batch) if visual_mask else None

    per_token = (batch * cdiv(tokens, _ORDER_BLOCK), 1, 1)
    constants = {"BLOCK": _ORDER_BLOCK, "ARCH": gpu.arch}
    summing = Launch(
        sum_kernel,
        grid=per_token,
        warps=4,
        arguments={
            "score_ptr": scores,
            "attention_ptr": attention.pointer(),
            "strides": Strides.of(attention),
            "texts": attention.shape[1],
            "tokens": tokens,
            "rater_ptr": pointer_to(raters),
            "mask_ptr": pointer_to(visual_mask),
            "length_ptr": lengths,
        },
        constants=constants,
    )
    ordering = Launch(
        order_kernel,
        grid=per_token,
        warps=4,
        arguments={"order_ptr": order, "score_ptr": scores, "tokens": tokens},
        constants=constants,
    )
    mode = {"IS_MASKED": visual_mask is not None, "HAS_BUDGET": ranks is None}
    dropped = {
        "order": order,
        "tokens": tokens,
        "lengths": lengths,
        "ranks": pointer_to(ranks),
        "cu_seqlens": pointer_to(cu_seqlens),
        "prune": Double(prune),
        "recycle": Double(recycle),
        "center": Double(center),
    }
    gram, other_gram = _grams(gpu, workspace, visual, dropped, mode)
    arguments = {
        **workspace.arguments(),
        **dropped,
        "out": out.pointer(),
        "out_strides": out.strides,
        "neighbors": neighbors,
    }
    clustering, other_clustering = _clusterings(gpu, workspace, arguments, mode)
    alternatives = [other_gram, other_clustering]
    if most == 0:
        return Plan([summing, ordering, *clustering], [gram, *alternatives], memory.nbytes)
    return Plan([summing, ordering, gram, *clustering], alternatives, memory.nbytes)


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
    options = prune, recycle, center, neighbors
    return assign_masked_tokens(gpu, out, visual, attention, None, None, ranks, None, 0, *options)
