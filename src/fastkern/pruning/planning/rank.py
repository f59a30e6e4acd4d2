"""Plans the rank: a Gram matrix, its reduction to a tridiagonal one, and a count of eigenvalues."""

from __future__ import annotations

import math

import torch

from fastkern.pruning.planning.common import Scratch, Workspace, chosen, list_real, source
from fastkern.runtime import indexing
from fastkern.runtime.indexing import cdiv
from fastkern.runtime.plan import Double, Gpu, Launch, Operand, Plan

# These mirror the kernels, which assert that their shared memory fits.
_WARPS, _SIDE_IN_REGISTERS, _RANK_BYTES = 8, 128, 20 * 1024


def _reflection(workspace: Workspace, pivot: int) -> Launch:
    return Launch(
        source("reflect"),
        grid=(workspace.batch * cdiv(pivot, _WARPS), 1, 1),
        warps=_WARPS,
        arguments={**workspace.arguments(), "pivot": pivot},
        constants={},
    )


def _out_arguments(out: Operand) -> dict[str, tuple[int, ...]]:
    return indexing.axis_arguments(indexing.leading_axes((*out.shape, 1), (*out.strides, 0)), "out")


def _whole_rank(out: Operand, A: Operand, rtol: float, real_rows: Operand | None) -> Plan:
    """Reduces the whole matrix, with a launch for each row that one block has no room for."""
    (side, row_stride), (length, stride) = sorted(zip(A.shape[-2:], A.strides[-2:], strict=True))
    workspace = Workspace(math.prod(out.shape), side)
    matrix_axes = indexing.leading_axes(A.shape[:-1], A.strides[:-1])
    gram = workspace.gram(
        source("gram"),
        {"Real": A.dtype},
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
        source("rank"),
        grid=(workspace.batch, 1, 1),
        warps=_WARPS,
        arguments={
            **workspace.arguments(),
            "out": out.pointer(),
            "real_rows": real_rows.pointer() if real_rows else None,
            "rtol": Double(rtol),
            "rows": A.shape[-2],
            "columns": A.shape[-1],
            **_out_arguments(out),
        },
        constants={},
        shared_bytes=_RANK_BYTES,
    )
    pivots = range(side - 1, _SIDE_IN_REGISTERS - 1, -1)
    launches = [gram, *(_reflection(workspace, pivot) for pivot in pivots)] if side else []
    # With `real_rows`, longer sides go to `masked_rank`.
    alternatives = [] if real_rows else [_reflection(workspace, _SIDE_IN_REGISTERS)]
    return Plan([*launches, count], alternatives, workspace.nbytes + 8)


def masked_rank(
    gpu: Gpu,
    out: Operand,
    A: Operand,
    rtol: float,
    real_rows: Operand,
    real_columns: Operand | None,
) -> Plan:
    """At most four launches, whose work follows the real rows and columns."""
    batch, (rows, columns) = math.prod(out.shape), A.shape[-2:]
    workspace = Workspace(batch, max(min(rows, columns), 1))
    memory = Scratch(workspace.nbytes)
    listing = list_real(memory, (batch, rows, columns), real_rows, real_columns)
    listed = {
        "counts": listing.arguments["counts"],
        "counters": memory.take(torch.int32, 2 * batch),
    }
    gram = workspace.gram(
        source("listed_gram"),
        {"Real": A.dtype},
        {
            **listed,
            "row_list": listing.arguments["row_list"],
            "column_list": listing.arguments["column_list"],
            "matrices": A.pointer(),
            "rows": rows,
            "columns": columns,
            "row_stride": A.strides[-2],
            "column_stride": A.strides[-1],
            **indexing.axis_arguments(
                indexing.leading_axes(A.shape[:-1], A.strides[:-1]), "matrix"
            ),
        },
    )
    # Its registers leave room for one block on a multiprocessor.
    blocks = min(cdiv(workspace.side, _WARPS), max(gpu.multiprocessors // batch, 1))
    reflections = Launch(
        source("listed_reflect"),
        grid=(batch * blocks, 1, 1),
        warps=_WARPS,
        arguments={**workspace.arguments(), **listed, "blocks": blocks},
        constants={"SIDE_IN_REGISTERS": _SIDE_IN_REGISTERS},
        shared_bytes=4,
    )
    count = Launch(
        source("listed_rank"),
        grid=(batch, 1, 1),
        warps=_WARPS,
        arguments={
            **workspace.arguments(),
            "counts": listed["counts"],
            "out": out.pointer(),
            "rtol": Double(rtol),
            **_out_arguments(out),
        },
        constants={},
        shared_bytes=_RANK_BYTES,
    )
    if workspace.side > _SIDE_IN_REGISTERS:
        return Plan([listing, gram, reflections, count], [], memory.nbytes)
    return Plan([listing, gram, count], [reflections], memory.nbytes)


def matrix_rank(gpu: Gpu, out: Operand, A: Operand, rtol: float, real_rows: Operand | None) -> Plan:
    if real_rows is None:
        return _whole_rank(out, A, rtol, None)
    masked = masked_rank(gpu, out, A, rtol, real_rows, None)
    if min(A.shape[-2:]) <= _SIDE_IN_REGISTERS:
        return chosen(_whole_rank(out, A, rtol, real_rows), over=masked)
    # One row takes the same kernels as any small matrix.
    one_row = A._replace(shape=(*A.shape[:-2], 1, A.shape[-1]))
    return chosen(masked, over=_whole_rank(out, one_row, rtol, real_rows))
