"""Kernels on channels-last video. A program takes some pixels of one line, with all their channels.

`planning/pixels.py` launches them, and `arguments.py` describes their records. Offsets have 64
bits, and only the channels are fixed at compile time, so one variant serves every size of video.
"""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from fastkern.layout import reference
from fastkern.runtime.device_functions import (
    divide,
    fast_reciprocal,
    release_successor,
    wait_for_predecessor,
)

LOG2_E = tl.constexpr(1.4426950408889634)
MIN_SQUARES = tl.constexpr(reference.MIN_NORM**2)


@triton.jit
def _position(lines: tl.tuple, PIXELS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The program's batch item, frame and line, and a column of its pixels."""
    rest, tile = divide(tl.program_id(0), lines.tiles)
    rest, line = divide(rest, lines.height)
    item, frame = divide(rest, lines.frames)
    return item.to(tl.int64), frame, line, tile * PIXELS + tl.arange(0, PIXELS)[:, None]


@triton.jit
def _along(index: tl.tensor, axis: tl.tuple) -> tl.tensor:
    outer, inner = divide(index, axis.inner_size)
    return outer * axis.outer_stride + inner * axis.inner_stride


@triton.jit
def _pixel_offsets(
    video: tl.tuple, item: tl.tensor, frame: tl.tensor, line: tl.tensor, pixel: tl.tensor
) -> tl.tensor:
    start = item * video.batch_stride + _along(frame, video.frame) + _along(line, video.line)
    return start + _along(pixel, video.pixel)


@triton.jit
def _channels(index: tl.constexpr, CONFIG: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A row of one chunk's channels, and which of them exist."""
    channel = index * CONFIG.chunk + tl.arange(0, CONFIG.chunk)[None, :]
    return channel, channel < CONFIG.channels


@triton.jit
def _offsets(
    vectors: tl.tensor, channel: tl.tensor, channel_stride: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """Those of the channels of the pixels that start at `vectors`."""
    if WIDTH > 1:
        offsets = vectors * WIDTH + channel
    elif channel.shape[1] > 1:
        # Without an alignment the hint widens no access. It only lays the lanes along the channels.
        offsets = tl.max_contiguous(vectors + channel * channel_stride, [1, 2])
    else:
        offsets = vectors + channel * channel_stride
    return offsets


@triton.jit
def _load(
    ptr: tl.tensor,
    vectors: tl.tensor,
    channel_stride: tl.tensor,
    mask: tl.tensor,
    WIDTH: tl.constexpr,
    CONFIG: tl.constexpr,
) -> tl.tuple:
    """Each chunk of the pixels that start at `vectors`, or zeros."""
    chunks: tl.tuple = ()
    for index in tl.static_range(CONFIG.chunks):
        channel, exists = _channels(index, CONFIG)
        offsets = _offsets(vectors, channel, channel_stride, WIDTH)
        chunks += (tl.load(ptr + offsets, mask & exists, 0.0),)
    return chunks


@triton.jit
def _store(ptr: tl.tensor, chunks: tl.tuple, mask: tl.tensor, CONFIG: tl.constexpr) -> None:
    """To dense pixels."""
    for index in tl.static_range(CONFIG.chunks):
        channel, exists = _channels(index, CONFIG)
        tl.store(ptr + channel, chunks[index], mask & exists)


@triton.jit
def _silu(y: tl.tensor, PRECISE: tl.constexpr) -> tl.tensor:
    # The hardware's approximations vanish in a 16-bit result.
    if PRECISE:
        result = tl.div_rn(y, 1.0 + libdevice.exp(-y))
    else:
        result = y * fast_reciprocal(1.0 + tl.exp2(y * -LOG2_E))
    return result


@triton.jit
def _add(first: tl.tuple, second: tl.tuple, third: tl.tuple) -> tl.tuple:
    sums: tl.tuple = ()
    for i in tl.static_range(len(first)):
        sums += (first[i].to(tl.float32) + second[i].to(tl.float32) + third[i].to(tl.float32),)
    return sums


@triton.jit
def _norm_and_silu(
    sums: tl.tuple, weights: tl.tuple, steps: tl.tuple, DTYPE: tl.constexpr, CONFIG: tl.constexpr
) -> tl.tuple:
    squares = sums[0] * sums[0]
    for index in tl.static_range(1, CONFIG.chunks):
        squares += sums[index] * sums[index]
    squared_norm = tl.sum(squares, 1, keep_dims=True)
    # Unlike `maximum`, this keeps NaN.
    squared_norm = tl.where(squared_norm < MIN_SQUARES, MIN_SQUARES, squared_norm)
    scale = tl.rsqrt(squared_norm) * CONFIG.channels**0.5
    results: tl.tuple = ()
    for index in tl.static_range(CONFIG.chunks):
        y = sums[index]
        y = tl.where(steps.norm != 0, y * scale * weights[index].to(tl.float32), y)
        y = tl.where(steps.silu != 0, _silu(y, tl.float32 == DTYPE), y)
        results += (y.to(DTYPE),)
    return results


@triton.jit
def conv_input_kernel(
    frames_ptr: tl.tensor,
    next_cache_ptr: tl.tensor,
    sum_ptr: tl.tensor,
    x_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    norm_weight_ptr: tl.tensor,
    cache_ptr: tl.tensor,
    x: tl.tuple,
    residual: tl.tuple,
    cache: tl.tuple,
    bias_stride: tl.int64,
    norm_weight_stride: tl.int64,
    lines: tl.tuple,
    sizes: tl.tuple,
    steps: tl.tuple,
    WIDTHS: tl.constexpr,
    CONFIG: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """`conv_input_ndhwc`. The programs cover the frames of the result, the cached ones included."""
    item, frame, line, pixel = _position(lines, CONFIG.pixels)
    height, width = sizes.height + sizes.padding, sizes.width + sizes.padding
    in_line = pixel < width
    row = (item * (sizes.history + sizes.frames) + frame) * height + line
    frames_ptr += (row * width + pixel) * CONFIG.channels
    row = (item * sizes.history + frame - sizes.frames) * height + line
    next_cache_ptr += (row * width + pixel) * CONFIG.channels
    is_kept = in_line & (frame >= sizes.frames)

    wait_for_predecessor(ARCH)
    release_successor(ARCH)
    if frame < sizes.history:
        # A short cache holds the last frames of the history.
        cached = frame - sizes.history + sizes.cached_frames
        start = _pixel_offsets(cache, item, tl.maximum(cached, 0), line, pixel)
        mask = in_line & (cached >= 0)
        chunks = _load(cache_ptr, start, cache.channel_stride, mask, WIDTHS.cache, CONFIG)
    else:
        new = frame - sizes.history
        in_x = (pixel < sizes.width) & (line < sizes.height)
        start = _pixel_offsets(x, item, new, line, pixel)
        xs = _load(x_ptr, start, x.channel_stride, in_x, WIDTHS.x, CONFIG)
        start = _pixel_offsets(residual, item, new, line, pixel)
        mask = in_x & (steps.residual != 0)
        residuals = _load(
            residual_ptr, start, residual.channel_stride, mask, WIDTHS.residual, CONFIG
        )
        # With a copy for each pixel, the parameters need no exchange between threads.
        zero = tl.zeros_like(pixel)
        mask = in_x & (steps.bias != 0)
        biases = _load(bias_ptr, zero, bias_stride, mask, WIDTHS.bias, CONFIG)
        mask = in_x & (steps.norm != 0)
        weights = _load(norm_weight_ptr, zero, norm_weight_stride, mask, WIDTHS.norm_weight, CONFIG)

        sums = _add(xs, biases, residuals)
        row = (item * sizes.frames + new) * sizes.height + line
        start = (row * sizes.width + pixel) * CONFIG.channels
        _store(sum_ptr + start, sums, in_x & (steps.keep_sum != 0), CONFIG)
        chunks = _norm_and_silu(sums, weights, steps, frames_ptr.dtype.element_ty, CONFIG)
    _store(frames_ptr, chunks, in_line, CONFIG)
    _store(next_cache_ptr, chunks, is_kept, CONFIG)


@triton.jit
def pool_pixels_kernel(
    out_ptr: tl.tensor,
    x_ptr: tl.tensor,
    out: tl.tuple,
    x: tl.tuple,
    lines: tl.tuple,
    width: tl.int32,
    padding: tl.int32,
    weight: tl.float32,
    OUT_WIDTH: tl.constexpr,
    POOL: tl.constexpr,
    CONFIG: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """`avg_pool3d_channels_ndhwc`. `CONFIG` counts runs of `POOL.outputs` channels."""
    item, frame, line, pixel = _position(lines, CONFIG.pixels)
    out_start = _pixel_offsets(out, item, frame, line, pixel)
    FS: tl.constexpr = POOL.factor_s

    wait_for_predecessor(ARCH)
    release_successor(ARCH)
    for output in range(POOL.outputs):
        averages: tl.tuple = ()
        for index in tl.static_range(CONFIG.chunks):
            run, exists = _channels(index, CONFIG)
            total = tl.zeros((CONFIG.pixels, CONFIG.chunk), tl.float32)
            for member in tl.static_range(POOL.group_size):
                folded = output * POOL.group_size + member
                fine_frame = frame * POOL.factor_t + folded // (FS * FS) % POOL.factor_t - padding
                fine_line, fine_pixel = line * FS + folded // FS % FS, pixel * FS + folded % FS
                start = _pixel_offsets(x, item, tl.maximum(fine_frame, 0), fine_line, fine_pixel)
                channel = run
                if POOL.inputs > 1:
                    channel = run * POOL.inputs + folded // (FS * FS * POOL.factor_t)
                mask = (pixel < width) & exists & (fine_frame >= 0)
                offsets = _offsets(start, channel, x.channel_stride, POOL.vector_width)
                total += tl.load(x_ptr + offsets, mask, 0.0).to(tl.float32)
            averages += (total * weight,)
        for index in tl.static_range(CONFIG.chunks):
            run, exists = _channels(index, CONFIG)
            channel = run
            if POOL.outputs > 1:
                channel = run * POOL.outputs + output
            offsets = _offsets(out_start, channel, out.channel_stride, OUT_WIDTH)
            tl.store(out_ptr + offsets, averages[index], (pixel < width) & exists)
