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
_WARPS, _MAX_STAGES, _MIN_DOT_SIZE, _MAX_ROWS = 4, 6, 16, 64


class Matrix(NamedTuple):
    """A shape, or strides."""

    rows: int
    columns: int


def _token_tile(gpu: Gpu, shape: Matrix, itemsize: int) -> tuple[Matrix, int]:
    """With its warps. Weights that come from memory need more loads in flight than those in L2."""
    is_large = math.prod(shape) * itemsize > gpu.l2_bytes / 4
    rows, columns, warps = (2, 4096, 2 * _WARPS) if is_large else (4, 2048, _WARPS)
    return Matrix(rows, min(next_power_of_2(shape.columns), columns)), warps


def _is_one_wave(gpu: Gpu, shape: Matrix, tokens: int) -> bool:
    """Whether each program gets a multiprocessor to itself, and so all its shared memory."""
    return tokens == MAX_BATCH and cdiv(shape.rows, _MAX_ROWS) <= gpu.multiprocessors


def _batch_tile(
    gpu: Gpu, shape: Matrix, tokens: int, itemsize: int, is_vectorized: bool
) -> tuple[Matrix, int]:
    """With its stages. Every program reads all tokens, so there are only enough to fill the GPU."""
    # Larger tiles spill unless the products take them straight from shared memory.
    is_direct = is_vectorized and gpu.arch == 90 and itemsize == 2
    is_one_wave = is_direct and _is_one_wave(gpu, shape, tokens)
    # Otherwise two programs fit an SM, so that a few more programs than SMs need no second wave.
    share, programs = (1, 0.5) if is_one_wave else (2, 0.9)
    rows = _MAX_ROWS
    while rows > _MIN_DOT_SIZE and cdiv(shape.rows, rows) <= programs * gpu.multiprocessors:
        rows //= 2
    # Unaligned or strided tiles pass through registers.
    stage_bytes = 6 * 2**13 // share if is_vectorized else 2**13
    fitting = next_power_of_2(stage_bytes // (itemsize * (tokens + rows)) + 1) // 2
    columns = max(min(fitting, next_power_of_2(shape.columns)), _MIN_DOT_SIZE)
    stages = gpu.shared_bytes // (share * itemsize * (tokens + rows) * columns)
    return Matrix(rows, columns), min(stages, _MAX_STAGES)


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
        tile, warps = _token_tile(gpu, shape, itemsize)
        blocks = batch * cdiv(shape.rows, tile.rows)
        return launch(project_kernel, blocks, warps, values | {"TILE": tile})

    tokens = _SMALL_BATCH if batch <= _SMALL_BATCH and is_dense else MAX_BATCH
    is_vectorized = vector_width * itemsize == 16 and weight.max_vector_width() == vector_width
    tile, stages = _batch_tile(gpu, shape, tokens, itemsize, is_vectorized)
    blocks = cdiv(batch, tokens) * cdiv(shape.rows, tile.rows)
    constants = {"TILE": tile, "TOKENS": tokens, "STAGES": stages}
    return launch(project_batch_kernel, blocks, _WARPS, values | constants)
