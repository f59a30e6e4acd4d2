"""Plans the packed result: the positions that stay, and the sums of the tokens that meet there."""

from __future__ import annotations

import torch

from fastkern.pruning.planning.common import (
    PARTITION_BYTES,
    PARTITION_WARPS,
    Scratch,
    Strides,
    chosen,
    pointer_to,
    source,
)
from fastkern.runtime.indexing import cdiv
from fastkern.runtime.plan import Gpu, Launch, Operand, Plan

_MERGE_BLOCK, _GROUP_WARPS, _MERGE_WARPS = 1024, 8, 4
# As `group.cu` has it.
_GROUPED_BY_A_WARP = 4
# With more tokens, a block would read several times more bytes of targets than of its row.
_MAX_SCANNED = 1024


def kept_positions(
    gpu: Gpu, outputs: tuple[Operand, Operand], targets: Operand, cu_seqlens: Operand, total: int
) -> Plan:
    (items, positions), (batch, tokens) = outputs, targets.shape
    launch = Launch(
        source("kept_positions"),
        grid=(batch, 1, 1),
        warps=PARTITION_WARPS,
        arguments={
            "items": items.pointer(),
            "positions": positions.pointer(),
            "targets": targets.pointer(),
            "cu_seqlens": cu_seqlens.pointer(),
            "tokens": tokens,
            "total": total,
        },
        constants={},
        shared_bytes=PARTITION_BYTES,
    )
    return Plan([launch])


def _by_scanning(gpu: Gpu, out: Operand, visual: Operand, targets: Operand) -> Plan:
    """Each row looks for its members among all targets."""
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


def _by_groups(
    out: Operand,
    visual: Operand,
    targets: Operand,
    items: Operand | None,
    positions: Operand | None,
    mean: bool,
) -> Plan:
    """Sorts the tokens by target once, so that each row reads only its own members."""
    batch, tokens, width = visual.shape
    memory = Scratch()
    groups = {
        "starts": memory.take(torch.int32, batch * (tokens + 1)),
        "members": memory.take(torch.int32, batch * tokens),
        "tokens": tokens,
    }
    grouping = Launch(
        source("group"),
        grid=(batch * cdiv(tokens + 1, _GROUPED_BY_A_WARP * _GROUP_WARPS), 1, 1),
        warps=_GROUP_WARPS,
        arguments={**groups, "targets": targets.pointer()},
        constants={},
    )
    vector_width = min(out.max_vector_width(), visual.max_vector_width())
    rows, vectors = items.shape[0] if items else batch * tokens, width // vector_width
    merging = Launch(
        source("merge_groups"),
        grid=(rows * cdiv(vectors, 32 * _MERGE_WARPS), 1, 1),
        warps=_MERGE_WARPS,
        arguments={
            **groups,
            "out": out.pointer(0, vector_width),
            "visual": visual.pointer(0, vector_width),
            "items": pointer_to(items),
            "positions": pointer_to(positions),
            "item_stride": items.strides[0] if items else 0,
            "position_stride": positions.strides[0] if positions else 0,
            "out_strides": (0, *out.strides) if items else out.strides,
            "visual_strides": visual.strides,
            "batch": batch,
            "vectors": vectors,
            "mean": int(mean),
        },
        constants={"Real": visual.dtype, "VECTOR_WIDTH": vector_width},
    )
    return Plan([grouping, merging], [], memory.nbytes)


def merge_tokens(gpu: Gpu, out: Operand, visual: Operand, targets: Operand) -> Plan:
    scanning = _by_scanning(gpu, out, visual, targets)
    grouped = _by_groups(out, visual, targets, None, None, mean=False)
    if visual.shape[1] <= _MAX_SCANNED:
        return chosen(scanning, over=grouped)
    return chosen(grouped, over=scanning)


def merge_kept_tokens(
    gpu: Gpu,
    out: Operand,
    visual: Operand,
    targets: Operand,
    items: Operand,
    positions: Operand,
    mean: bool,
) -> Plan:
    return _by_groups(out, visual, targets, items, positions, mean)
