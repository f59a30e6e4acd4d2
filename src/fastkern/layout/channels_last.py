"""The public ops that take channels-last video and leave it so."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fastkern.layout import checks, reference, samples
from fastkern.layout.planning import convolution, pixels
from fastkern.runtime.batching import Batch
from fastkern.runtime.op import Op
from fastkern.runtime.registry import register


class ConvInput(NamedTuple):
    """What a step between convolutions gives: the new tensors `frames`, `cache` and `sum`."""

    frames: Tensor
    cache: Tensor
    sum: Tensor


_CONV_INPUT = Op(
    "conv_input_ndhwc",
    {
        "x": "Tensor",
        "bias": "Tensor?",
        "residual": "Tensor?",
        "norm_weight": "Tensor?",
        "silu": "bool",
        "cache": "Tensor?",
        "history": "int",
        "padding": "int",
        "keep_sum": "bool",
    },
    checks.conv_input_ndhwc,
    reference.conv_input_ndhwc,
    pixels.conv_input_ndhwc,
    outputs=3,
)


@register(
    samples.conv_input,
    reference.conv_input_ndhwc,
    max_sizes={"channels": 100, "height": 2, "history": 3},
)
def conv_input_ndhwc(
    x: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    norm_weight: Tensor | None = None,
    silu: bool = False,
    cache: Tensor | None = None,
    history: int = 0,
    padding: int = 0,
    keep_sum: bool = False,
) -> ConvInput:
    """Turns one convolution's output into the next one's input, in one pass over memory.

    It takes `sum = x + bias + residual`, its RMS norm over the channels and SiLU, and writes the
    result behind a causal convolution's cached frames. Each step is optional. It computes in fp32
    and rounds once.

    Args:
        x: `(B, T, H, W, C)` in fp16, bf16 or fp32, with any strides and at most 8192 channels. It
            may also be `(B, T / i, i, H / j, j, W / k, k, C)`, which stands for its `reshape` to
            that shape. So a view can upsample or shuffle pixels, and nothing is copied for it.
        bias: `(C,)` in any of the three dtypes.
        residual: Of `x`'s size, in either form and any of the three dtypes.
        norm_weight: `(C,)` in any of the three dtypes. Each pixel becomes
            `sum / max(‖sum‖, 1e-12) * sqrt(C) * norm_weight`, as in Wan's norm.
        silu: Whether SiLU follows.
        cache: `(B, n, H + padding, W + padding, C)` in `x`'s dtype: the last `n <= history` frames
            before `x`. Earlier ones count as zero.
        history: How many frames to put in front: 2 for a causal kernel of 3.
        padding: How many lines and columns of zeros to add below and to the right.
        keep_sum: Whether to return `sum` too, as the next residual.

    Returns:
        A `ConvInput` of new contiguous tensors in `x`'s dtype. `frames` is
        `(B, history + T, H + padding, W + padding, C)`, and `cache` a copy of its last `history`
        frames, for the next call. `sum` is `(B, T, H, W, C)`, or without `keep_sum` has no frames.

    Raises:
        TypeError: For another dtype, or a count that is no integer.
        ValueError: For another shape or device, or a negative count.
    """
    inputs = x, bias, residual, norm_weight, silu, cache, history, padding, keep_sum
    return ConvInput(*_CONV_INPUT(*inputs))


_CAUSAL_CONV = Op(
    "causal_conv3d_ndhwc",
    {
        "x": "Tensor",
        "weight": "Tensor",
        "cache": "Tensor?",
        "bias": "Tensor?",
        "residual": "Tensor?",
        "norm_weight": "Tensor?",
        "silu": "bool",
        "keep_cache": "bool",
        "keep_sum": "bool",
    },
    checks.causal_conv3d_ndhwc,
    reference.causal_conv3d_ndhwc,
    convolution.causal_conv3d_ndhwc,
    outputs=3,
)


@register(
    samples.causal_conv,
    reference.causal_conv3d_ndhwc,
    dtypes=checks.HALVES,
    max_sizes={"channels": 40, "frames": 3, "out_channels": 40},
    other_sizes=[{"channels": 3}],
)
def causal_conv3d_ndhwc(
    x: Tensor,
    weight: Tensor,
    cache: Tensor | None = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    norm_weight: Tensor | None = None,
    silu: bool = False,
    keep_cache: bool = True,
    keep_sum: bool = False,
) -> ConvInput:
    """Convolves a chunk of video, and turns the result into the next convolution's input.

    The convolution is causal in time and pads each picture by one pixel of zeros. The steps of
    `conv_input_ndhwc` follow before anything is written: `sum = convolution + bias + residual`,
    its RMS norm over the channels and SiLU. Each is optional. It sums in fp32 and rounds once.
    It is built for compute capability 9.0; on other GPUs, use PyTorch's convolution.

    Args:
        x: `(B, T, H, W, C)` in fp16 or bf16, with at most 8192 channels. All tensors have its
            dtype, and any strides. Unless `x` and `cache` are channels-last in aligned runs of 8
            channels, they are copied first.
        weight: `(O, C, K, 3, 3)` as in `nn.Conv3d`, for `K <= 3` frames and `O <= 8192`.
        cache: `(B, n, H, W, C)`: the last `n < K` frames before `x`. Earlier ones count as zero,
            and cost nothing.
        bias: `(O,)`.
        residual: `(B, T, H, W, O)`.
        norm_weight: `(O,)` for `O <= 256`, as in `conv_input_ndhwc`.
        silu: Whether SiLU follows.
        keep_cache: Whether to return the cache for the next chunk.
        keep_sum: Whether to return `sum` too, as the next residual.

    Returns:
        A `ConvInput` of new contiguous tensors. `frames` and `sum` are `(B, T, H, W, O)`. `cache`
        is a copy of the last `K - 1` frames of `cache` and `x`, or of all if they are fewer. What
        is not kept has no frames.

    Raises:
        TypeError: For another dtype.
        ValueError: For another shape or device.
    """
    inputs = x, weight, cache, bias, residual, norm_weight, silu, keep_cache, keep_sum
    return ConvInput(*_CAUSAL_CONV(*inputs))


_POOL = Op(
    "avg_pool3d_channels_ndhwc",
    {
        "x": "Tensor",
        "out_channels": "SymInt",
        "factor_t": "SymInt",
        "factor_s": "SymInt",
        "group_size": "SymInt",
    },
    checks.avg_pool3d_channels_ndhwc,
    reference.avg_pool3d_channels_ndhwc,
    pixels.avg_pool3d_channels_ndhwc,
    batch=Batch(("x",), core_ndim=4),
)


@register(
    samples.pooling_ndhwc,
    reference.avg_pool3d_channels_ndhwc,
    exact=True,
    max_sizes={"channels": 48, "width": 24},
)
def avg_pool3d_channels_ndhwc(
    x: Tensor,
    out_channels: int,
    factor_t: int,
    factor_s: int,
    group_size: int,
    out: Tensor | None = None,
) -> Tensor:
    """Folds time and space into channels and averages groups of them, as Wan's `AvgDown3D` does.

    It is `avg_pool3d_channels` for channels-last video. Zero frames are put in front to reach a
    multiple of `factor_t`, and count in the averages. Each is taken in fp32 and rounded once.

    Args:
        x: `(B, T, H, W, C)` in fp16, bf16 or fp32, with any strides and at most 8192 channels.
        out_channels: `out_channels * group_size` must equal `C * factor_t * factor_s**2`.
        factor_t: How many frames are folded into one.
        factor_s: By which the height and the width shrink. It must divide both.
        group_size: How many adjacent folded channels make one average, from 1 to 8.
        out: Receives the result, if given.

    Returns:
        `out`, or a new contiguous tensor in `x`'s dtype:
        `(B, ceil(T / factor_t), H / factor_s, W / factor_s, out_channels)`.

    Raises:
        TypeError: For another dtype, or a count that is no integer.
        ValueError: For another shape or device, counts that do not fit `x`, or an `out` that
            overlaps `x`.
        RuntimeError: For `out` while a gradient is needed.
    """
    call = _POOL.traced if is_dynamo_compiling() else _POOL.eager
    return call(out, x, out_channels, factor_t, factor_s, group_size)
