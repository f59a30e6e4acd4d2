"""Plans the rank: a Gram matrix, its reduction to a tridiagonal one, and a count of eigenvalues."""

from __future__ import annotations

import math

from fastkern.pruning.planning.common import KERNELS, Workspace
from fastkern.runtime import indexing
from fastkern.runtime.indexing import cdiv
from fastkern.runtime.plan import Double, Gpu, Launch, Operand, Plan

# These mirror the kernels, which assert that their shared memory fits.
_WARPS, _SIDE_IN_REGISTERS, _RANK_BYTES = 8, 128, 20 * 1024


def _reflection(workspace: Workspace, pivot: int) -> Launch:
    return Launch(
        KERNELS / "reflect.cu",
        grid=(workspace.batch * cdiv(pivot, _WARPS), 1, 1),
        warps=_WARPS,
        arguments={**workspace.arguments(), "pivot": pivot},
        constants={},
    )


def matrix_rank(gpu: Gpu, out: Operand, A: Operand, rtol: float, real_rows: Operand | None) -> Plan:
    (side, row_stride), (length, stride) = sorted(zip(A.shape[-2:], A.strides[-2:], strict=True))
    workspace = Workspace(math.prod(out.shape), side)
    matrix_axes = indexing.leading_axes(A.shape[:-1], A.strides[:-1])
    gram = workspace.gram(
        KERNELS / "gram.cu",
        A.dtype,
        {
            "matrices": A.pointer(),
            "length": length,
            "row_stride": row_stride,
            "stride": stride,
            **indexing.axis_arguments(matrix_axes, "matrix"),
        },
    )
    # This one compiles slowly, so it takes nothing that depends on the matrices' dtype or layout.
    count = Launch(
        KERNELS / "rank.cu",
        grid=(workspace.batch, 1, 1),
        warps=_WARPS,
        arguments={
            **workspace.arguments(),
            "out": out.pointer(),
            "real_rows": real_rows.pointer() if real_rows else None,
            "rtol": Double(rtol),
            "rows": A.shape[-2],
            "columns": A.shape[-1],
            **indexing.axis_arguments(
                indexing.leading_axes((*out.shape, 1), (*out.strides, 0)), "out"
            ),
        },
        constants={},
        shared_bytes=_RANK_BYTES,
    )
    pivots = range(side - 1, _SIDE_IN_REGISTERS - 1, -1)
    launches = [gram, *(_reflection(workspace, pivot) for pivot in pivots)] if side else []
    alternatives = [_reflection(workspace, _SIDE_IN_REGISTERS)]
    return Plan([*launches, count], alternatives, workspace.nbytes + 8)
