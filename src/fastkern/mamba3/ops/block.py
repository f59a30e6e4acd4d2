"""Inference ops for the rest of a language model's block. Their launches overlap a step's."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from fastkern.mamba3.planning.arguments import aligned, launch
from fastkern.mamba3.planning.projection import Matrix, projection
from fastkern.runtime import checks
from fastkern.runtime.checks import Output
from fastkern.runtime.indexing import cdiv, next_power_of_2
from fastkern.runtime.op import Gradient, Op
from fastkern.runtime.plan import Gpu, Operand, Plan

MAX_GATED_WIDTH = 8192
"""A program of `GATED_PROJECTION` holds whole rows."""
_GATED_ROWS, _WARP_COLUMNS = 4, 256


def _check_add_norm(
    x: Tensor, residual: Tensor, weight: Tensor, epsilon: float
) -> tuple[Output, Output]:
    checks.check_dtype("x", x, checks.FLOATS)
    checks.check_dtype("weight", weight, checks.FLOATS)
    checks.check_matches("residual", residual, Output(tuple(x.shape), torch.float32, x.device))
    checks.check_matches("weight", weight, Output(tuple(x.shape[-1:]), weight.dtype, x.device))
    for name, tensor in {"x": x, "residual": residual, "weight": weight}.items():
        checks.check_contiguous(name, tensor)
    return Output(tuple(x.shape), weight.dtype, x.device), Output.like(residual)


def _add_norm(x: Tensor, residual: Tensor, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    total = residual + x
    normed = F.rms_norm(total, weight.shape, weight.to(total.dtype), epsilon)
    return normed.to(weight.dtype), total


def _plan_add_norm(
    gpu: Gpu, out: list[Operand], x: Operand, residual: Operand, weight: Operand, epsilon: float
) -> Plan:
    from fastkern.mamba3.kernels.add_norm import add_norm_kernel

    width = math.prod(weight.shape)
    block = next_power_of_2(width)
    operands = {"out": out[0], "sum": out[1], "x": x, "residual": residual, "weight": weight}
    pointers = {f"{name}_ptr": aligned(operand, width) for name, operand in operands.items()}
    values = pointers | {"epsilon": epsilon, "WIDTH": width, "BLOCK": block, "ARCH": gpu.arch}
    warps = min(max(block // 256, 1), 16)
    return Plan([launch(add_norm_kernel, math.prod(x.shape[:-1]), warps, values)])


ADD_NORM = Op(
    "mamba3_add_norm",
    {"x": "Tensor", "residual": "Tensor", "weight": "Tensor", "epsilon": "float"},
    _check_add_norm,
    _add_norm,
    _plan_add_norm,
    outputs=2,
    backward=Gradient.NONE,
)
"""Returns the RMS norm of `x + residual` in the weight's dtype, and that sum in fp32."""


def _check_project(token: Tensor, weight: Tensor) -> Output:
    checks.check_dtype("token", token, checks.FLOATS)
    if weight.ndim != 2 or 0 in weight.shape:
        raise ValueError(f"weight must be a matrix with elements, got {tuple(weight.shape)}")
    checks.check_matches(
        "token", token, Output((1, 1, weight.shape[1]), weight.dtype, weight.device)
    )
    return Output((1, 1, weight.shape[0]), token.dtype, token.device)


def _plan_project(gpu: Gpu, out: Operand, token: Operand, weight: Operand) -> Plan:
    if not out.is_contiguous():
        raise ValueError(f"out must be contiguous, got strides {out.strides}")
    strides = Matrix(0, token.strides[-1])
    return Plan([projection(gpu, aligned(out), aligned(token), strides, weight, 1)])


PROJECT_TOKEN = Op(
    "mamba3_project_token",
    {"token": "Tensor", "weight": "Tensor"},
    _check_project,
    F.linear,
    _plan_project,
    backward=Gradient.NONE,
)
"""`F.linear` of one token, by the kernel that projects a step's."""


def _check_gated(
    x: Tensor, residual: Tensor, norm: Tensor, weight: Tensor, epsilon: float
) -> tuple[Output, Output]:
    normed, total = _check_add_norm(x, residual, norm, epsilon)
    _check_project(x.new_empty(x.shape, dtype=normed.dtype), weight)
    checks.check_contiguous("weight", weight)
    rows, width = weight.shape
    if rows % 2 or width > MAX_GATED_WIDTH:
        wanted = f"an even number of rows, of at most {MAX_GATED_WIDTH} columns"
        raise ValueError(f"weight must have {wanted}, got {tuple(weight.shape)}")
    return Output((1, 1, rows // 2), weight.dtype, x.device), total


def _gated(
    x: Tensor, residual: Tensor, norm: Tensor, weight: Tensor, epsilon: float
) -> tuple[Tensor, Tensor]:
    normed, total = _add_norm(x, residual, norm, epsilon)
    value, gate = F.linear(normed, weight).chunk(2, -1)
    return value * F.silu(gate), total


def _plan_gated(
    gpu: Gpu,
    out: list[Operand],
    x: Operand,
    residual: Operand,
    norm: Operand,
    weight: Operand,
    epsilon: float,
) -> Plan:
    from fastkern.mamba3.kernels.gated_projection import gated_projection_kernel

    shape = Matrix(weight.shape[0] // 2, weight.shape[1])
    tile = Matrix(_GATED_ROWS, next_power_of_2(shape.columns))
    rows = {"sum": out[1], "x": x, "residual": residual, "norm": norm, "weight": weight}
    values = {f"{name}_ptr": aligned(operand, shape.columns) for name, operand in rows.items()}
    own = {"out_ptr": out[0].pointer(), "epsilon": epsilon, "SHAPE": shape, "TILE": tile}
    blocks, warps = cdiv(shape.rows, tile.rows), min(max(tile.columns // _WARP_COLUMNS, 1), 16)
    return Plan(
        [launch(gated_projection_kernel, blocks, warps, {**values, **own, "ARCH": gpu.arch})]
    )


GATED_PROJECTION = Op(
    "mamba3_gated_projection",
    dict.fromkeys(("x", "residual", "norm", "weight"), "Tensor") | {"epsilon": "float"},
    _check_gated,
    _gated,
    _plan_gated,
    outputs=2,
    backward=Gradient.NONE,
)
"""`ADD_NORM` of one token, then its projection to values and gates, and `value * silu(gate)`."""
