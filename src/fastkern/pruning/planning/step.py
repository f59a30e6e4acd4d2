"""Plans a layer's pruning: where each token ends up, and the sums of those that meet."""

from __future__ import annotations

import torch

from fastkern.pruning.planning.common import KERNELS, Strides, Workspace
from fastkern.pruning.reference import counts
from fastkern.runtime.indexing import cdiv
from fastkern.runtime.plan import Double, Gpu, Launch, Operand, Plan, scratch

_ORDER_BLOCK, _MERGE_BLOCK = 32, 1024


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
    workspace = Workspace(batch, max(counts(tokens, 0, prune, recycle, center).recycled, 1))
    # A wider alignment would depend on the sizes, and so compile anew.
    scores = scratch(torch.float64, workspace.nbytes)._replace(alignment=8)
    order = scratch(torch.int32, scores.byte_offset + 8 * batch * tokens)._replace(alignment=4)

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
    dropped = {
        "order": order,
        "ranks": ranks.pointer(),
        "tokens": tokens,
        "prune": Double(prune),
        "recycle": Double(recycle),
        "center": Double(center),
    }
    gram = workspace.gram(
        KERNELS / "recycled_gram.cu",
        visual.dtype,
        {**dropped, "visual": visual.pointer(), "width": width, "visual_strides": visual.strides},
    )
    clustering = Launch(
        KERNELS / "cluster.cu",
        grid=(batch, 1, 1),
        warps=16,
        arguments={
            **workspace.arguments(),
            **dropped,
            "out": out.pointer(),
            "out_strides": out.strides,
            "neighbors": neighbors,
        },
        constants={},
    )
    launches = [summing, ordering, gram, clustering]
    return Plan(launches, scratch_bytes=order.byte_offset + 4 * batch * tokens)


def merge_tokens(gpu: Gpu, out: Operand, visual: Operand, targets: Operand) -> Plan:
    from fastkern.pruning.kernels.merge import merge_kernel

    batch, tokens, width = visual.shape
    vector_width = min(out.max_vector_width(), visual.max_vector_width())
    blocks = cdiv(width, _MERGE_BLOCK)
    launch = Launch(
        merge_kernel,
        grid=(batch * tokens * blocks, 1, 1),
        # One warp finds members with no barrier, but spills before Hopper.
        warps=1 if gpu.arch >= 90 else 2,
        arguments={
            "out_ptr": out.pointer(0, vector_width),
            "visual_ptr": visual.pointer(0, vector_width),
            "target_ptr": targets.pointer(),
            "out_strides": Strides.of(out, vector_width),
            "visual_strides": Strides.of(visual, vector_width),
            "tokens": tokens,
            "vectors": width // vector_width,
            "blocks": blocks,
        },
        constants={"BLOCK": _MERGE_BLOCK, "VECTOR_WIDTH": vector_width, "ARCH": gpu.arch},
    )
    return Plan([launch])
