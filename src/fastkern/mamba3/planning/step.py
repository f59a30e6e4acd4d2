"""Plans the step's kernels."""

from __future__ import annotations

import math
from functools import partial
from pathlib import Path
from typing import NamedTuple

from fastkern.mamba3.layer import StepInputs
from fastkern.mamba3.planning.arguments import (
    Config,
    aligned,
    launch,
    parameter_pointers,
    state_pointers,
)
from fastkern.runtime.indexing import cdiv, next_power_of_2
from fastkern.runtime.plan import Gpu, Launch, Operand, Plan, Pointer, Wide, scratch

_STEP_KERNEL, _STEP_ROWS = Path(__file__).parents[1] / "kernels" / "step.cu", 8
_PROJECTED_ROWS, _PROJECTED_COLUMNS, _PROJECTION_WARPS = 4, 2048, 4


class Matrix(NamedTuple):
    """A shape, or strides."""

    rows: int
    columns: int


def _projection(
    gpu: Gpu, out: Pointer, x: Pointer, x_strides: Matrix, weight: Operand, batch: int
) -> Launch:
    """It has two variants for a weight: for aligned dense rows of `x`, and for all others."""
    from fastkern.mamba3.kernels.project import project_kernel

    shape, itemsize = Matrix(*weight.shape), x.dtype.itemsize
    row_stride = x_strides.rows if batch > 1 else 0
    vector_width = math.gcd(shape.columns, 16 // itemsize)
    is_aligned = math.gcd(row_stride, x.alignment // itemsize) % vector_width == 0
    is_dense = is_aligned and x_strides.columns == 1
    vector_width = vector_width if is_dense else 1
    values = {
        "out_ptr": out,
        "x_ptr": x._replace(alignment=vector_width * itemsize),
        "weight_ptr": aligned(weight),
        "x_row_stride": Wide(row_stride // vector_width),
        "x_column_stride": None if is_dense else Wide(x_strides.columns),
        "VECTOR_WIDTH": vector_width,
        "STRIDES": Matrix(*weight.strides),
        "SHAPE": shape,
        "TILE": Matrix(_PROJECTED_ROWS, min(next_power_of_2(shape.columns), _PROJECTED_COLUMNS)),
        "ARCH": gpu.arch,
    }
    blocks = batch * cdiv(shape.rows, _PROJECTED_ROWS)
    return launch(project_kernel, blocks, _PROJECTION_WARPS, values)


def streams(gpu: Gpu, ssm: Operand) -> bool:
    """Whether the state would push the weights out of L2."""
    return 4 * math.prod(ssm.shape) > gpu.l2_bytes / 2


def step_blocks(config: Config) -> int:
    """More blocks keep more of a streaming state in flight, but leave each fewer registers."""
    return 1 if config.headdim > 64 or config.d_state > 128 or config.rank > 4 else 3


def _update(
    gpu: Gpu,
    inputs: StepInputs[Operand],
    out: Pointer,
    projected: Pointer,
    token_stride: int,
    is_streaming: bool,
) -> Launch:
    config, ssm = Config.of(inputs.layer), inputs.state.ssm
    pairs, warps = max(config.pair_block // 32, 1), cdiv(config.headdim, _STEP_ROWS)
    neighbours = math.gcd(pairs, config.d_state // 2) * (1 if config.is_mimo else 2)
    arguments = {
        "out": out,
        "projected": projected,
        **state_pointers(inputs.state),
        **parameter_pointers(inputs.layer),
        "token_stride": token_stride,
        "A_floor": inputs.layer.A_floor,
        "follows_projection": int(inputs.in_weight is not None),
    }
    constants = {name.upper(): value for name, value in vars(config).items()} | {
        "Real": out.dtype,
        "PAIRS": pairs,
        "VECTOR_WIDTH": math.gcd(neighbours, ssm.alignment()),
        "STREAMS": is_streaming,
    }
    grid = ssm.shape[0] * config.heads, 1, 1
    shared_bytes = 4 * config.rank * (3 * 64 * pairs + warps) + 32
    min_blocks_per_sm = step_blocks(config) if is_streaming else 1
    return Launch(
        _STEP_KERNEL,
        grid,
        warps,
        arguments,
        constants,
        shared_bytes,
        min_blocks_per_sm=min_blocks_per_sm,
    )


def step(gpu: Gpu, out: Operand, inputs: StepInputs[Operand]) -> Plan:
    token, sizes, is_streaming = inputs.token, inputs.layer.sizes, streams(gpu, inputs.state.ssm)
    if inputs.in_weight is None or inputs.out_weight is None:
        update = partial(_update, gpu, inputs, out.pointer(), token.pointer(), token.strides[0])
        return Plan([update(is_streaming)], [update(not is_streaming)])

    batch, dtype = token.shape[0], token.dtype
    mixed_offset = 16 * cdiv(batch * sizes.width * dtype.itemsize, 16)
    projected, mixed = scratch(dtype), scratch(dtype, mixed_offset)
    token_strides = Matrix(token.strides[0], token.strides[-1])
    update = partial(_update, gpu, inputs, mixed, projected, sizes.width)
    launches = [
        _projection(gpu, projected, aligned(token), token_strides, inputs.in_weight, batch),
        update(is_streaming),
        _projection(gpu, aligned(out), mixed, Matrix(sizes.inner, 1), inputs.out_weight, batch),
    ]
    scratch_bytes = mixed_offset + batch * sizes.inner * dtype.itemsize
    return Plan(launches, [update(not is_streaming)], scratch_bytes)
