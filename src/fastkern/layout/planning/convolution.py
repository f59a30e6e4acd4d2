"""Plans `causal_conv3d_ndhwc`. No size but the channels decides what compiles."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fastkern.layout.checks import MAX_NORMED_OUTPUTS
from fastkern.runtime.indexing import INDEX_LIMIT, cdiv
from fastkern.runtime.plan import Gpu, Launch, Operand, Plan, scratch

_KERNELS = Path(__file__).parents[1] / "kernels"
# These follow `convolution.cuh`.
_CHUNK, _SLAB = 8, 32
_MAX_STAGES = 8
_RESERVED_BYTES = 1024
"""Of shared memory, which CUDA keeps for each block."""
_COPY_WARPS = 8


class Tile(NamedTuple):
    """What a block takes."""

    outputs: int
    lines: int
    columns: int
    warps: int = 4
    blocks_per_sm: int = 2
    """With several, one's products hide another's start and end."""

    @property
    def slab_bytes(self) -> int:
        return 2 * _SLAB * (self.lines + 2) * (self.columns + 2)

    @property
    def step_bytes(self) -> int:
        return 2 * 3 * 16 * self.outputs

    @property
    def stage_bytes(self) -> int:
        """A step's weights, and their barrier with any padding."""
        return self.step_bytes + 16


# A thread has registers for 192 sums.
_TILES = (
    Tile(16, 16, 16, blocks_per_sm=4),
    Tile(32, 16, 16, blocks_per_sm=3),
    Tile(64, 16, 16),
    Tile(96, 8, 16, blocks_per_sm=3),
    Tile(128, 8, 24),
    Tile(160, 8, 16),
    Tile(192, 8, 16),
    Tile(256, 8, 16, warps=8, blocks_per_sm=1),
)


def _tile(outputs: int) -> Tile:
    if outputs <= MAX_NORMED_OUTPUTS:
        return next(tile for tile in _TILES if tile.outputs >= outputs)
    # The widest of those that pad least.
    wide = (tile for tile in reversed(_TILES) if tile.outputs >= 128)
    return min(wide, key=lambda tile: -outputs % tile.outputs)


def _stages(gpu: Gpu, tile: Tile) -> int:
    room = (gpu.shared_bytes + _RESERVED_BYTES) // tile.blocks_per_sm - _RESERVED_BYTES
    return min(max((room - 2 * tile.slab_bytes) // tile.stage_bytes, 3), _MAX_STAGES)


def _grid(blocks: int, x: Operand) -> tuple[int, int, int]:
    if max(blocks, x.shape[2] * x.shape[3]) > INDEX_LIMIT:
        raise ValueError(f"x must have at most 2**30 tiles, and pixels in a frame, got {x.shape}")
    return blocks, 1, 1


def _strided(name: str, operand: Operand) -> dict[str, Any]:
    return {name: operand.pointer(), f"{name}_strides": operand.strides}


class _Packed(NamedTuple):
    """The weights, bias and norm in the call's scratch memory, as both kernels are told of them."""

    arguments: dict[str, Any]
    constants: dict[str, Any]
    size: int


def _pack_weights(
    tile: Tile, taps: int, weight: Operand, bias: Operand | None, norm_weight: Operand | None
) -> tuple[Launch, _Packed]:
    """Takes the last `taps` frames of the weights."""
    outputs, channels, frames, _, _ = weight.shape
    output_tiles, slabs = cdiv(outputs, tile.outputs), cdiv(channels, _SLAB)
    halves, columns = 1 if channels <= _SLAB // 2 else 2, output_tiles * tile.outputs
    size = output_tiles * taps * slabs * halves * 3 * tile.step_bytes
    common = {
        "packed": scratch(weight.dtype),
        "biases": scratch(torch.float32, size),
        "scales": scratch(torch.float32, size + 4 * columns),
        "outputs": outputs,
        "output_tiles": output_tiles,
        "taps": taps,
        "slabs": slabs,
        "halves": halves,
        "has_norm": int(norm_weight is not None),
    }
    arguments = common | {
        "weight": weight.pointer((frames - taps) * weight.strides[2]),
        "strides": weight.strides,
        "channels": channels,
        "bias": (bias or weight).pointer(),
        "bias_stride": (bias or weight).strides[0],
        "has_bias": int(bias is not None),
        "norm_weight": (norm_weight or weight).pointer(),
        "norm_weight_stride": (norm_weight or weight).strides[0],
        "norm_factor": math.sqrt(outputs),
    }
    constants = {"Real": weight.dtype, "OUTPUTS": tile.outputs}
    grid = cdiv(size // (2 * _CHUNK), 32 * _COPY_WARPS), 1, 1
    launch = Launch(_KERNELS / "pack_weights.cu", grid, _COPY_WARPS, arguments, constants)
    return launch, _Packed(common, constants, size + 8 * columns)


def _gather_frames(
    x: Operand, video: dict[str, Any], start: int
) -> tuple[Launch, dict[str, Any], int]:
    """Copies `video` to scratch memory from byte `start`. Also returns the copy, and its bytes."""
    (batch, frames, height, width, channels), cached = x.shape, video["cached"]
    chunks = cdiv(channels, _CHUNK)
    shape = batch, cached + frames, height, width, chunks * _CHUNK
    strides, joined = Operand.fresh_output(shape, x.dtype).strides, scratch(x.dtype, start)
    grid = _grid(batch * shape[1] * cdiv(height * width, 32 * _COPY_WARPS) * chunks, x)
    arguments, constants = video | {"joined": joined}, {"Real": x.dtype}
    copy = video | {"cache": joined, "x": scratch(x.dtype, start + 2 * cached * strides[1])}
    copy |= {"cache_strides": strides, "x_strides": strides, "channels": shape[4], "kept": 0}
    launch = Launch(_KERNELS / "gather_frames.cu", grid, _COPY_WARPS, arguments, constants)
    return launch, copy, 2 * math.prod(shape)


def causal_conv3d_ndhwc(
    gpu: Gpu,
    results: tuple[Operand, Operand, Operand],
    x: Operand,
    weight: Operand,
    cache: Operand | None,
    bias: Operand | None,
    residual: Operand | None,
    norm_weight: Operand | None,
    silu: bool,
    keep_cache: bool,
    keep_sum: bool,
) -> Plan:
    out, next_cache, total = results
    (batch, frames, height, width, channels), outputs = x.shape, out.shape[4]
    cached, kept, tile = cache.shape[1] if cache else 0, next_cache.shape[1], _tile(outputs)
    pictures = cdiv(height, tile.lines) * cdiv(width, tile.columns)
    grid = _grid(batch * frames * pictures * cdiv(outputs, tile.outputs), x)
    taps = min(weight.shape[2], cached + frames)
    pack, packed = _pack_weights(tile, taps, weight, bias, norm_weight)

    # An absent tensor is never touched, so any other stands in for it.
    cache = cache if cache and cached else x
    video = _strided("x", x) | _strided("cache", cache)
    video |= {"next_cache": (next_cache if kept else out).pointer(), "cached": cached, "kept": kept}
    video |= {"frames": frames, "height": height, "width": width, "channels": channels}
    gather, copy, copy_bytes = _gather_frames(x, video, packed.size)
    is_dense = min(x.max_vector_width(), cache.max_vector_width()) == _CHUNK

    arguments = packed.arguments | (video if is_dense else copy)
    arguments |= _strided("residual", residual or out) | {
        "out": out.pointer(),
        "sum": (total if keep_sum else out).pointer(),
        "has_residual": int(residual is not None),
        "has_silu": int(silu),
        "keeps_sum": int(keep_sum),
    }
    stages = _stages(gpu, tile)
    constants = packed.constants | {
        "LINES": tile.lines,
        "COLUMNS": tile.columns,
        "STAGES": stages,
        "IS_WIDE": (residual or out).max_vector_width() >= min(tile.outputs // 4, _CHUNK),
    }
    convolve = Launch(
        _KERNELS / "causal_conv.cu",
        grid,
        tile.warps,
        arguments,
        constants,
        shared_bytes=2 * tile.slab_bytes + stages * tile.stage_bytes,
        min_blocks_per_sm=tile.blocks_per_sm,
    )
    if is_dense:
        return Plan([pack, convolve], alternatives=[gather], scratch_bytes=packed.size)
    return Plan([pack, gather, convolve], scratch_bytes=packed.size + copy_bytes)
