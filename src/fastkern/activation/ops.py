"""The public activations, each beside its op.

The peers' names for the arguments are not keyword-only, as that would slow every call.
"""

from __future__ import annotations

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fastkern.activation import aliases, checks, planning, reference, samples
from fastkern.runtime.op import Batch, Op
from fastkern.runtime.registry import register

_ROWS, _ROWS_WITH_GRAD = Batch(("x",), core_ndim=1), Batch(("x", "grad"), core_ndim=1)
_MAX_SIZES = {"rows": 20, "width": 300}


_SILU_BACKWARD = Op(
    "silu_and_mul_backward",
    {"grad": "Tensor", "x": "Tensor"},
    checks.gated_backward,
    reference.silu_and_mul_backward,
    planning.silu_and_mul_backward,
    batch=_ROWS_WITH_GRAD,
)
_SILU = Op(
    "silu_and_mul",
    {"x": "Tensor"},
    checks.gated,
    reference.silu_and_mul,
    planning.silu_and_mul,
    backward=_SILU_BACKWARD,
    batch=_ROWS,
)
aliases.accept_vllm_keywords(_SILU)


@register(samples.gated, reference.silu_and_mul, max_sizes=_MAX_SIZES)
def silu_and_mul(
    x: Tensor | None = None,
    out: Tensor | None = None,
    enable_pdl: bool | None = None,
    input: Tensor | None = None,
    result: Tensor | None = None,
) -> Tensor:
    """SwiGLU: `g * sigmoid(g) * u`.

    Args:
        x: `[..., 2d]` in fp16, bf16 or fp32, with any strides. The first half of the last axis is
            the gate `g`, and the second `u`.
        out: Where to write the result, with any strides. It must not overlap an input.
        enable_pdl: FlashInfer's switch. It has no effect: launches overlap where the GPU allows.
        input: Another name for `x`.
        result: Another name for `out`.

    Returns:
        `out` or a new tensor: `[..., d]` in the dtype of `x`, computed in fp32 and rounded once.

    Raises:
        TypeError: An argument has the wrong type or dtype, or comes under both its names.
        ValueError: The width of `x` is odd, or `out` overlaps or has the wrong shape or device.
        RuntimeError: `out` is given and a gradient is needed.
    """
    if input is not None or result is not None or enable_pdl is not None:
        x, out = aliases.resolve(x, out, enable_pdl, input, result)
    return (_SILU.traced if is_dynamo_compiling() else _SILU.eager)(out, x)


_GELU_BACKWARD = Op(
    "gelu_and_mul_backward",
    {"grad": "Tensor", "x": "Tensor"},
    checks.gated_backward,
    reference.gelu_and_mul_backward,
    planning.gelu_and_mul_backward,
    batch=_ROWS_WITH_GRAD,
)
_GELU = Op(
    "gelu_and_mul",
    {"x": "Tensor"},
    checks.gated,
    reference.gelu_and_mul,
    planning.gelu_and_mul,
    backward=_GELU_BACKWARD,
    batch=_ROWS,
)
aliases.accept_vllm_keywords(_GELU)


@register(samples.gated, reference.gelu_and_mul, max_sizes=_MAX_SIZES)
def gelu_and_mul(
    x: Tensor | None = None,
    out: Tensor | None = None,
    enable_pdl: bool | None = None,
    input: Tensor | None = None,
    result: Tensor | None = None,
) -> Tensor:
    """GeGLU: `g / 2 * (1 + erf(g / sqrt(2))) * u`.

    Args:
        x: `[..., 2d]` in fp16, bf16 or fp32, with any strides. The first half of the last axis is
            the gate `g`, and the second `u`.
        out: Where to write the result, with any strides. It must not overlap an input.
        enable_pdl: FlashInfer's switch. It has no effect: launches overlap where the GPU allows.
        input: Another name for `x`.
        result: Another name for `out`.

    Returns:
        `out` or a new tensor: `[..., d]` in the dtype of `x`, computed in fp32 and rounded once.

    Raises:
        TypeError: An argument has the wrong type or dtype, or comes under both its names.
        ValueError: The width of `x` is odd, or `out` overlaps or has the wrong shape or device.
        RuntimeError: `out` is given and a gradient is needed.
    """
    if input is not None or result is not None or enable_pdl is not None:
        x, out = aliases.resolve(x, out, enable_pdl, input, result)
    return (_GELU.traced if is_dynamo_compiling() else _GELU.eager)(out, x)


_GELU_TANH_BACKWARD = Op(
    "gelu_tanh_and_mul_backward",
    {"grad": "Tensor", "x": "Tensor"},
    checks.gated_backward,
    reference.gelu_tanh_and_mul_backward,
    planning.gelu_tanh_and_mul_backward,
    batch=_ROWS_WITH_GRAD,
)
_GELU_TANH = Op(
    "gelu_tanh_and_mul",
    {"x": "Tensor"},
    checks.gated,
    reference.gelu_tanh_and_mul,
    planning.gelu_tanh_and_mul,
    backward=_GELU_TANH_BACKWARD,
    batch=_ROWS,
)
aliases.accept_vllm_keywords(_GELU_TANH)


@register(samples.gated, reference.gelu_tanh_and_mul, max_sizes=_MAX_SIZES)
def gelu_tanh_and_mul(
    x: Tensor | None = None,
    out: Tensor | None = None,
    enable_pdl: bool | None = None,
    input: Tensor | None = None,
    result: Tensor | None = None,
) -> Tensor:
    """GeGLU by tanh: `g / 2 * (1 + tanh(sqrt(2 / pi) * (g + 0.044715 * g**3))) * u`.

    Args:
        x: `[..., 2d]` in fp16, bf16 or fp32, with any strides. The first half of the last axis is
            the gate `g`, and the second `u`.
        out: Where to write the result, with any strides. It must not overlap an input.
        enable_pdl: FlashInfer's switch. It has no effect: launches overlap where the GPU allows.
        input: Another name for `x`.
        result: Another name for `out`.

    Returns:
        `out` or a new tensor: `[..., d]` in the dtype of `x`, computed in fp32 and rounded once.

    Raises:
        TypeError: An argument has the wrong type or dtype, or comes under both its names.
        ValueError: The width of `x` is odd, or `out` overlaps or has the wrong shape or device.
        RuntimeError: `out` is given and a gradient is needed.
    """
    if input is not None or result is not None or enable_pdl is not None:
        x, out = aliases.resolve(x, out, enable_pdl, input, result)
    return (_GELU_TANH.traced if is_dynamo_compiling() else _GELU_TANH.eager)(out, x)


_GELU_QUICK_BACKWARD = Op(
    "gelu_quick_backward",
    {"grad": "Tensor", "x": "Tensor"},
    checks.ungated_backward,
    reference.gelu_quick_backward,
    planning.gelu_quick_backward,
    batch=_ROWS_WITH_GRAD,
)
_GELU_QUICK = Op(
    "gelu_quick",
    {"x": "Tensor"},
    checks.ungated,
    reference.gelu_quick,
    planning.gelu_quick,
    backward=_GELU_QUICK_BACKWARD,
    batch=_ROWS,
)
aliases.accept_vllm_keywords(_GELU_QUICK)


@register(samples.ungated, reference.gelu_quick, max_sizes=_MAX_SIZES)
def gelu_quick(
    x: Tensor | None = None,
    out: Tensor | None = None,
    enable_pdl: bool | None = None,
    input: Tensor | None = None,
    result: Tensor | None = None,
) -> Tensor:
    """`x * sigmoid(1.702 * x)`, with no gate.

    Args:
        x: Any shape in fp16, bf16 or fp32, with any strides.
        out: Where to write the result, with any strides. It must not overlap an input.
        enable_pdl: FlashInfer's switch. It has no effect: launches overlap where the GPU allows.
        input: Another name for `x`.
        result: Another name for `out`.

    Returns:
        `out` or a new tensor: the shape and dtype of `x`, computed in fp32 and rounded once.

    Raises:
        TypeError: An argument has the wrong type or dtype, or comes under both its names.
        ValueError: `out` overlaps or has the wrong shape or device.
        RuntimeError: `out` is given and a gradient is needed.
    """
    if input is not None or result is not None or enable_pdl is not None:
        x, out = aliases.resolve(x, out, enable_pdl, input, result)
    return (_GELU_QUICK.traced if is_dynamo_compiling() else _GELU_QUICK.eager)(out, x)


_SILU_QUANT = Op(
    "silu_and_mul_quant",
    {"x": "Tensor", "scale": "Tensor"},
    checks.silu_and_mul_quant,
    reference.silu_and_mul_quant,
    planning.silu_and_mul_quant,
    batch=_ROWS,
)
aliases.accept_vllm_keywords(_SILU_QUANT)


@register(samples.silu_and_mul_quant, reference.silu_and_mul_quant, max_sizes=_MAX_SIZES)
def silu_and_mul_quant(
    x: Tensor | None = None,
    scale: Tensor | None = None,
    out: Tensor | None = None,
    enable_pdl: bool | None = None,
    input: Tensor | None = None,
    result: Tensor | None = None,
) -> Tensor:
    """SwiGLU in fp8: `g * sigmoid(g) * u / scale`, saturated at ±448.

    Args:
        x: `[..., 2d]` in fp16, bf16 or fp32, with any strides. The first half of the last axis is
            the gate `g`, and the second `u`.
        scale: Required: one fp32 element on the device of `x`. Its value is not checked, which
            would mean waiting for the GPU: zero saturates and NaN gives NaN, as IEEE division does.
        out: Where to write the result, with any strides. It must not overlap an input.
        enable_pdl: FlashInfer's switch. It has no effect: launches overlap where the GPU allows.
        input: Another name for `x`.
        result: Another name for `out`.

    Returns:
        `out` or a new tensor: `[..., d]` in `float8_e4m3fn`, computed in fp32 and rounded once.

    Raises:
        TypeError: An argument has the wrong type or dtype, or comes under both its names.
        ValueError: The width of `x` is odd, `scale` has the wrong size or device, or `out` overlaps
            or has the wrong shape or device.
        RuntimeError: `out` is given and a gradient is needed.
    """
    if input is not None or result is not None or enable_pdl is not None:
        x, out = aliases.resolve(x, out, enable_pdl, input, result)
    return (_SILU_QUANT.traced if is_dynamo_compiling() else _SILU_QUANT.eager)(out, x, scale)


_MUL_SILU_BACKWARD = Op(
    "mul_and_silu_backward",
    {"grad": "Tensor", "x": "Tensor"},
    checks.gated_backward,
    reference.mul_and_silu_backward,
    planning.mul_and_silu_backward,
    batch=_ROWS_WITH_GRAD,
)
_MUL_SILU = Op(
    "mul_and_silu",
    {"x": "Tensor"},
    checks.gated,
    reference.mul_and_silu,
    planning.mul_and_silu,
    backward=_MUL_SILU_BACKWARD,
    batch=_ROWS,
)
aliases.accept_vllm_keywords(_MUL_SILU)


@register(samples.gated, reference.mul_and_silu, max_sizes=_MAX_SIZES)
def mul_and_silu(
    x: Tensor | None = None,
    out: Tensor | None = None,
    enable_pdl: bool | None = None,
    input: Tensor | None = None,
    result: Tensor | None = None,
) -> Tensor:
    """SwiGLU with the gate last: `u * g * sigmoid(g)`.

    Args:
        x: `[..., 2d]` in fp16, bf16 or fp32, with any strides. The first half of the last axis is
            `u`, and the second the gate `g`.
        out: Where to write the result, with any strides. It must not overlap an input.
        enable_pdl: FlashInfer's switch. It has no effect: launches overlap where the GPU allows.
        input: Another name for `x`.
        result: Another name for `out`.

    Returns:
        `out` or a new tensor: `[..., d]` in the dtype of `x`, computed in fp32 and rounded once.

    Raises:
        TypeError: An argument has the wrong type or dtype, or comes under both its names.
        ValueError: The width of `x` is odd, or `out` overlaps or has the wrong shape or device.
        RuntimeError: `out` is given and a gradient is needed.
    """
    if input is not None or result is not None or enable_pdl is not None:
        x, out = aliases.resolve(x, out, enable_pdl, input, result)
    return (_MUL_SILU.traced if is_dynamo_compiling() else _MUL_SILU.eager)(out, x)


_FATRELU_BACKWARD = Op(
    "fatrelu_and_mul_backward",
    {"grad": "Tensor", "x": "Tensor", "threshold": "SymFloat"},
    checks.fatrelu_and_mul_backward,
    reference.fatrelu_and_mul_backward,
    planning.fatrelu_and_mul_backward,
    batch=_ROWS_WITH_GRAD,
)
_FATRELU = Op(
    "fatrelu_and_mul",
    {"x": "Tensor", "threshold": "SymFloat"},
    checks.fatrelu_and_mul,
    reference.fatrelu_and_mul,
    planning.fatrelu_and_mul,
    backward=_FATRELU_BACKWARD,
    batch=_ROWS,
)
aliases.accept_vllm_keywords(_FATRELU)


@register(samples.fatrelu_and_mul, reference.fatrelu_and_mul, max_sizes=_MAX_SIZES)
def fatrelu_and_mul(
    x: Tensor | None = None,
    threshold: float = 0.0,
    out: Tensor | None = None,
    enable_pdl: bool | None = None,
    input: Tensor | None = None,
    result: Tensor | None = None,
) -> Tensor:
    """FATReLU: `g * u` where `g > threshold`, and otherwise `0 * u`. A NaN in `g` stays NaN.

    Args:
        x: `[..., 2d]` in fp16, bf16 or fp32, with any strides. The first half of the last axis is
            the gate `g`, and the second `u`.
        threshold: It is rounded to fp32 for the comparison.
        out: Where to write the result, with any strides. It must not overlap an input.
        enable_pdl: FlashInfer's switch. It has no effect: launches overlap where the GPU allows.
        input: Another name for `x`.
        result: Another name for `out`.

    Returns:
        `out` or a new tensor: `[..., d]` in the dtype of `x`, computed in fp32 and rounded once.

    Raises:
        TypeError: An argument has the wrong type or dtype, or comes under both its names.
        ValueError: The width of `x` is odd, `threshold` is NaN or overflows fp32, or `out` overlaps
            or has the wrong shape or device.
        RuntimeError: `out` is given and a gradient is needed.
    """
    if input is not None or result is not None or enable_pdl is not None:
        x, out = aliases.resolve(x, out, enable_pdl, input, result)
    return (_FATRELU.traced if is_dynamo_compiling() else _FATRELU.eager)(out, x, threshold)


_SWIGLUOAI_BACKWARD = Op(
    "swigluoai_and_mul_backward",
    {"grad": "Tensor", "x": "Tensor", "alpha": "SymFloat", "limit": "SymFloat"},
    checks.swigluoai_and_mul_backward,
    reference.swigluoai_and_mul_backward,
    planning.swigluoai_and_mul_backward,
    batch=_ROWS_WITH_GRAD,
)
_SWIGLUOAI = Op(
    "swigluoai_and_mul",
    {"x": "Tensor", "alpha": "SymFloat", "limit": "SymFloat"},
    checks.swigluoai_and_mul,
    reference.swigluoai_and_mul,
    planning.swigluoai_and_mul,
    backward=_SWIGLUOAI_BACKWARD,
    batch=_ROWS,
)
aliases.accept_vllm_keywords(_SWIGLUOAI, alpha=1.702, limit=7.0)


@register(samples.swigluoai_and_mul, reference.swigluoai_and_mul, max_sizes=_MAX_SIZES)
def swigluoai_and_mul(
    x: Tensor | None = None,
    alpha: float = 1.702,
    limit: float = 7.0,
    out: Tensor | None = None,
    enable_pdl: bool | None = None,
    input: Tensor | None = None,
    result: Tensor | None = None,
) -> Tensor:
    """gpt-oss's SwiGLU: `g * sigmoid(alpha * g) * (u + 1)`, with `g` and `u` clamped first.

    Args:
        x: `[..., 2d]` in fp16, bf16 or fp32, with any strides. The last axis holds the gate `g` at
            even positions, and `u` at odd ones.
        alpha: The slope of the sigmoid.
        limit: Clamps `g` from above, and `u` to `[-limit, limit]`. Infinity clamps nothing.
        out: Where to write the result, with any strides. It must not overlap an input.
        enable_pdl: FlashInfer's switch. It has no effect: launches overlap where the GPU allows.
        input: Another name for `x`.
        result: Another name for `out`.

    Returns:
        `out` or a new tensor: `[..., d]` in the dtype of `x`, computed in fp32 and rounded once.

    Raises:
        TypeError: An argument has the wrong type or dtype, or comes under both its names.
        ValueError: The width of `x` is odd, `limit` is negative, `alpha` is infinite, either is NaN
            or overflows fp32, or `out` overlaps or has the wrong shape or device.
        RuntimeError: `out` is given and a gradient is needed.
    """
    if input is not None or result is not None or enable_pdl is not None:
        x, out = aliases.resolve(x, out, enable_pdl, input, result)
    return (_SWIGLUOAI.traced if is_dynamo_compiling() else _SWIGLUOAI.eager)(out, x, alpha, limit)
