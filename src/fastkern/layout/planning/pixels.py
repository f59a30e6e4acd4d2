"""Plans the ops on channels-last video. No size but the channels decides what compiles."""

from __future__ import annotations

import math

from fastkern.layout.kernels.arguments import (
    ConvInputSizes,
    ConvInputSteps,
    ConvInputWidths,
    Lines,
    PixelConfig,
    PoolConfig,
    SplitAxis,
    Video,
)
from fastkern.layout.reference import fp32_reciprocal, video_shape
from fastkern.runtime.indexing import cdiv, divider, next_power_of_2
from fastkern.runtime.plan import MAX_ALIGNMENT, Gpu, Launch, Operand, Plan, Wide

_MIN_WARPS, _MAX_WARPS = 4, 16
# Three to five chunks of a power of two leave no lane idle at widths such as 96, 160 or 256.
_MAX_CHUNKS = 5
_MAX_PROGRAMS = 2**31 - 1


def _full_width(channels: int, like: Operand) -> int:
    return math.gcd(channels, MAX_ALIGNMENT // like.dtype.itemsize)


def _vector_width(operand: Operand, wanted: int) -> int:
    """All or nothing, because each width is a kernel to compile."""
    width = math.gcd(wanted, MAX_ALIGNMENT // operand.dtype.itemsize)
    return width if operand.max_vector_width() % width == 0 else 1


def _tile(channels: int, vector_width: int) -> tuple[PixelConfig, int]:
    """A tile in which a thread takes one vector of each chunk, and its warps."""
    chunk = max(vector_width, next_power_of_2(cdiv(channels, _MAX_CHUNKS)))
    lanes_per_pixel = chunk // vector_width
    warps = min(max(lanes_per_pixel // 32, _MIN_WARPS), _MAX_WARPS)
    pixels = max(32 * warps // lanes_per_pixel, 1)
    return PixelConfig(channels, chunk, cdiv(channels, chunk), pixels), warps


def _grid(shape: tuple[int, ...], config: PixelConfig) -> tuple[tuple[int, int, int], Lines]:
    batch, frames, height, width, _ = shape
    tiles = cdiv(width, config.pixels)
    programs = batch * frames * height * tiles
    if max(programs, width + config.pixels) > _MAX_PROGRAMS:
        raise ValueError(f"the result must have fewer than 2**31 pixels, got shape {shape}")
    return (programs, 1, 1), Lines(divider(frames), divider(height), divider(tiles))


def _video(operand: Operand, vector_width: int) -> Video:
    # The stride of an axis of one is never used, and need not be a whole number of vectors.
    batch, *strides = (Wide(stride // vector_width) for stride in operand.strides[:-1])
    if len(operand.shape) == 5:
        axes = [SplitAxis(divider(1), stride, Wide(0)) for stride in strides]
    else:
        inner_sizes = map(divider, operand.shape[2:7:2])
        axes = list(map(SplitAxis, inner_sizes, strides[::2], strides[1::2]))
    frame, line, pixel = axes
    return Video(batch, frame, line, pixel, Wide(operand.strides[-1]))


def conv_input_ndhwc(
    gpu: Gpu,
    outputs: tuple[Operand, Operand, Operand],
    x: Operand,
    bias: Operand | None,
    residual: Operand | None,
    norm_weight: Operand | None,
    silu: bool,
    cache: Operand | None,
    history: int,
    padding: int,
    keep_sum: bool,
) -> Plan:
    from fastkern.layout.kernels.pixels import conv_input_kernel

    frames, next_cache, total = outputs
    _, new_frames, height, width, channels = video_shape(x.shape)
    full_width = _full_width(channels, frames)
    config, warps = _tile(channels, full_width)
    grid, lines = _grid(frames.shape, config)

    def present(operand: Operand | None) -> Operand:
        """An absent tensor is never touched, and compiles like a dense one."""
        return frames if operand is None or 0 in operand.shape else operand

    inputs = {
        "x": present(x),
        "bias": present(bias),
        "residual": present(residual),
        "norm_weight": present(norm_weight),
        "cache": present(cache),
    }
    widths = {name: _vector_width(operand, full_width) for name, operand in inputs.items()}
    cached_frames = cache.shape[1] if cache else 0
    steps = bias is not None, residual is not None, norm_weight is not None, silu, keep_sum
    arguments = {
        "frames_ptr": frames.pointer(0, full_width),
        "next_cache_ptr": present(next_cache).pointer(0, full_width),
        "sum_ptr": present(total).pointer(0, full_width),
        **{f"{name}_ptr": operand.pointer(0, widths[name]) for name, operand in inputs.items()},
        **{name: _video(inputs[name], widths[name]) for name in ("x", "residual", "cache")},
        **{f"{name}_stride": Wide(inputs[name].strides[-1]) for name in ("bias", "norm_weight")},
        "lines": lines,
        "sizes": ConvInputSizes(new_frames, height, width, history, cached_frames, padding),
        "steps": ConvInputSteps(*map(int, steps)),
    }
    constants = {"WIDTHS": ConvInputWidths(**widths), "CONFIG": config, "ARCH": gpu.arch}
    return Plan([Launch(conv_input_kernel, grid, warps, arguments, constants)])


def avg_pool3d_channels_ndhwc(
    gpu: Gpu, out: Operand, x: Operand, out_channels: int, ft: int, fs: int, group_size: int
) -> Plan:
    from fastkern.layout.kernels.pixels import pool_pixels_kernel

    block = ft * fs * fs
    inputs, outputs = (size // math.gcd(block, group_size) for size in (group_size, block))
    runs = out_channels // outputs
    full_width = _full_width(runs, x)
    x_width = _vector_width(x, full_width) if inputs == 1 else 1
    out_width = _vector_width(out, full_width) if outputs == 1 else 1
    config, warps = _tile(runs, x_width)
    grid, lines = _grid(out.shape, config)
    arguments = {
        "out_ptr": out.pointer(0, out_width),
        "x_ptr": x.pointer(0, x_width),
        "out": _video(out, out_width),
        "x": _video(x, x_width),
        "lines": lines,
        "width": out.shape[3],
        "padding": out.shape[1] * ft - x.shape[1],
        "weight": fp32_reciprocal(group_size),
    }
    constants = {
        "OUT_WIDTH": out_width,
        "POOL": PoolConfig(ft, fs, group_size, inputs, outputs, x_width),
        "CONFIG": config,
        "ARCH": gpu.arch,
    }
    return Plan([Launch(pool_pixels_kernel, grid, warps, arguments, constants)])
