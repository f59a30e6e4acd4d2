"""Plans the kernels that turn packed weights into dense ones, and what products share with them."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from fastkern.codec.format import D_SUB, ENTRIES, GROUP, padded_width
from fastkern.runtime.indexing import cdiv
from fastkern.runtime.plan import Gpu, Launch, Operand, Plan

KERNELS = Path(__file__).with_name("kernels")
_BANK_COPIES = 8
_DECODE_WARPS, _DECODE_JOB = 16, 1024
_SQUARE_BYTES = 32 * 36 * 4


def shared_codebooks(gpu: Gpu, stages: int, other_bytes: int = 0) -> tuple[dict[str, int], int]:
    """The constants of `codebooks.cuh`, and the shared memory that it then takes."""
    one_copy = (stages + stages % 2) * ENTRIES * D_SUB * 2
    copies = _BANK_COPIES if _BANK_COPIES * one_copy + other_bytes <= gpu.shared_bytes else 1
    return {"STAGES": stages, "COPIES": copies}, copies * one_copy


def weight_arguments(packed: list[Operand]) -> dict[str, Any]:
    names = "codebooks", "indices", "scales", "row_scales", "signs"
    named = dict(zip(names, packed, strict=True))
    for name, operand in named.items():
        if operand.misalignment:
            raise ValueError(
                f"{name} must start at a multiple of 16 bytes, got {operand.misalignment} past one"
            )
    return {name: operand.pointer() for name, operand in named.items()} | {
        "stage_step": named["indices"].shape[1],
        "rows": named["row_scales"].shape[0],
        "width": named["signs"].shape[0],
        "padded_width": padded_width(named["signs"].shape[0]),
    }


def decode(gpu: Gpu, out: Operand, codebooks: Operand, indices: Operand, scales: Operand) -> Plan:
    jobs = out.shape[0] // _DECODE_JOB
    arguments = {
        "out": out.pointer(),
        "codebooks": codebooks.pointer(),
        "indices": indices.pointer(),
        "scales": scales.pointer(),
        "jobs": jobs,
        "out_step": out.strides[0],
        "codebook_steps": codebooks.strides,
        "stage_step": indices.strides[0],
        "index_step": indices.strides[1],
        "scale_step": scales.strides[0],
    }
    is_dense = out.widest_run() == codebooks.widest_run() == D_SUB and indices.strides[1] == 1
    constants, shared_bytes = shared_codebooks(gpu, codebooks.shape[0])
    constants |= {"DENSE": is_dense, "JOB": _DECODE_JOB}
    grid = (cdiv(jobs, _DECODE_WARPS), 1, 1)
    configuration = grid, _DECODE_WARPS, arguments, constants, shared_bytes
    return Plan([Launch(KERNELS / "decode.cu", *configuration, min_blocks=1)])


def dequantize(gpu: Gpu, out: Operand, *inputs: Operand) -> Plan:
    *packed, _ = inputs
    arguments = weight_arguments(packed)
    jobs = out.shape[0] * cdiv(arguments["padded_width"], GROUP)
    arguments |= {"out": out.pointer(), "out_strides": out.strides, "jobs": jobs}
    is_paired = out.widest_run() > 1
    # Single stores need more registers than twelve warps leave.
    warps = 12 if is_paired else 8
    squares_bytes = warps * _SQUARE_BYTES
    layout, codebook_bytes = shared_codebooks(gpu, packed[0].shape[0], squares_bytes)
    constants = {"Real": out.dtype, "PAIRED": is_paired, **layout}
    grid = (cdiv(jobs, 4), 1, 1)
    configuration = grid, warps, arguments, constants, codebook_bytes + squares_bytes
    return Plan([Launch(KERNELS / "dequantize.cu", *configuration, min_blocks=1)])
