"""Plans the kernels that turn packed weights into dense ones."""

from __future__ import annotations

from fastkern.codec.format import D_SUB, GROUP
from fastkern.codec.planning.weights import KERNELS, SharedCodebooks, Weight
from fastkern.runtime.indexing import cdiv
from fastkern.runtime.plan import Gpu, Launch, Operand, Plan

_DECODE_WARPS, _DECODE_TILE = 16, 1024
_TRANSPOSE_BYTES = 32 * 36 * 4


def decode(gpu: Gpu, out: Operand, codebooks: Operand, indices: Operand, scales: Operand) -> Plan:
    tiles = out.shape[0] // _DECODE_TILE
    is_dense = (
        out.max_vector_width() == codebooks.max_vector_width() == D_SUB and indices.strides[1] == 1
    )
    shared = SharedCodebooks.fitting(gpu, codebooks.shape[0])
    launch = Launch(
        KERNELS / "decode.cu",
        grid=(cdiv(tiles, _DECODE_WARPS), 1, 1),
        warps=_DECODE_WARPS,
        arguments={
            "out": out.pointer(),
            "codebooks": codebooks.pointer(),
            "indices": indices.pointer(),
            "scales": scales.pointer(),
            "tiles": tiles,
            "out_stride": out.strides[0],
            "codebook_strides": codebooks.strides,
            "stage_stride": indices.strides[0],
            "index_stride": indices.strides[1],
            "scale_stride": scales.strides[0],
        },
        constants={**shared.constants, "DENSE": is_dense, "TILE": _DECODE_TILE},
        shared_bytes=shared.nbytes,
        min_blocks=1,
    )
    return Plan([launch])


def dequantize(
    gpu: Gpu,
    out: Operand,
    codebooks: Operand,
    indices: Operand,
    scales: Operand,
    row_scales: Operand,
    signs: Operand,
    like: Operand,
    first_row: int = 0,
    rows: int | None = None,
) -> Plan:
    """Plans `dequantize_rows` too. `out` tells how many rows."""
    weight = Weight(codebooks, indices, scales, row_scales, signs)
    tiles = out.shape[0] * cdiv(weight.padded_width, GROUP)
    is_paired = out.max_vector_width() > 1
    # Single stores need more registers than twelve warps leave.
    warps = 12 if is_paired else 8
    shared = SharedCodebooks.fitting(gpu, weight.stages, warps * _TRANSPOSE_BYTES)
    launch = Launch(
        KERNELS / "dequantize.cu",
        grid=(cdiv(tiles, 4), 1, 1),
        warps=warps,
        arguments={
            **weight.arguments(),
            "out": out.pointer(),
            "out_strides": out.strides,
            "first_row": first_row,
            "tiles": tiles,
        },
        constants={"Real": out.dtype, "PAIRED": is_paired, **shared.constants},
        shared_bytes=shared.nbytes + warps * _TRANSPOSE_BYTES,
        min_blocks=1,
    )
    return Plan([launch])
