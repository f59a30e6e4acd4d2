"""Plans a step's projections."""

from __future__ import annotations

import math
from typing import NamedTuple

from fastkern.mamba3.planning.arguments import aligned, launch
from fastkern.runtime.indexing import cdiv, next_power_of_2
from fastkern.runtime.plan import Gpu, Launch, Operand, Pointer, Wide

_MAX_SINGLE_TOKENS, _SMALL_BATCH, MAX_BATCH = 4, 16, 64
BATCH_CLASSES = (_MAX_SINGLE_TOKENS, _SMALL_BATCH, MAX_BATCH)
"""The largest batch of each variant. Beyond the last, the GPU's time hides cuBLAS's launches."""
_WARPS, _MAX_STAGES, _MIN_DOT_SIZE = 4, 6, 16


class Matrix(NamedTuple):
    """A shape, or strides."""

    rows: int
    columns: int


def _batch_tile(gpu: Gpu, shape: Matrix, tokens: int, itemsize: int, is_vectorized: bool) -> Matrix:
    """Every program reads all tokens, so it takes the most rows that leave few SMs idle."""
    rows = 64
    while rows > _MIN_DOT_SIZE and cdiv(shape.rows, rows) < 0.9 * gpu.multiprocessors:
        rows //= 2
    # Unaligned or strided tiles pass through registers.
    stage_bytes = 3 * 2**13 if is_vectorized else 2**13
    fitting = next_power_of_2(stage_bytes // (itemsize * (tokens + rows)) + 1) // 2
    return Matrix(rows, max(min(fitting, next_power_of_2(shape.columns)), _MIN_DOT_SIZE))


def projection(
    gpu: Gpu, out: Pointer, x: Pointer, x_strides: Matrix, weight: Operand, batch: int
) -> Launch:
    """`x @ weight.T`. A batch class has a variant for aligned dense rows, and one for others."""
    from fastkern.mamba3.kernels.project import project_batch_kernel, project_kernel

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
        "batch": batch,
        "VECTOR_WIDTH": vector_width,
        "STRIDES": Matrix(*weight.strides),
        "SHAPE": shape,
        "ARCH": gpu.arch,
    }
    if batch <= _MAX_SINGLE_TOKENS:
        tile = Matrix(4, min(next_power_of_2(shape.columns), 2048))
        blocks = batch * cdiv(shape.rows, tile.rows)
        return launch(project_kernel, blocks, _WARPS, values | {"TILE": tile})

    tokens = _SMALL_BATCH if batch <= _SMALL_BATCH and is_dense else MAX_BATCH
    is_vectorized = vector_width * itemsize == 16 and weight.max_vector_width() == vector_width
    tile = _batch_tile(gpu, shape, tokens, itemsize, is_vectorized)
    # Two programs fit an SM, so that a few more programs than SMs need no second wave.
    stage_bytes = itemsize * (tokens + tile.rows) * tile.columns
    stages = min(gpu.shared_bytes // (2 * stage_bytes), _MAX_STAGES)
    blocks = cdiv(batch, tokens) * cdiv(shape.rows, tile.rows)
    constants = {"TILE": tile, "TOKENS": tokens, "STAGES": stages}
    return launch(project_batch_kernel, blocks, _WARPS, values | constants)
