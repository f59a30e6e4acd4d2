"""Each op's arithmetic as a Triton function of fp32, with its backward pass beside it.

A forward formula takes `(gate, up, scalars, PRECISE)`. A backward one takes the output's gradient
first, and returns the gradients of `gate` and `up`. An op with no `up` gets None for it, and
its gradient is ignored. `scalars` is a tuple or None.

`PRECISE` selects full accuracy, for fp32 results. Otherwise the hardware's approximations serve:
their relative error, below 2e-5, vanishes in a 16-bit result. The formulas avoid subtracting nearly
equal numbers, so the negative tail keeps that accuracy.
"""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from fastkern.activation.kernels import normal
from fastkern.activation.kernels.normal import LOG2_E
from fastkern.runtime.device_functions import fast_reciprocal

SQRT_8_OVER_PI = tl.constexpr(1.5957691216057308)
TANH_CUBIC = tl.constexpr(1.5957691216057308 * 0.044715)


@triton.jit
def _swish(g: tl.tensor, k: tl.tensor, PRECISE: tl.constexpr) -> tl.tensor:
    """g * sigmoid(k * g)."""
    if PRECISE:
        y = tl.div_rn(g, 1.0 + libdevice.exp(g * -k))
    else:
        y = g * fast_reciprocal(1.0 + tl.exp2(g * (k * -LOG2_E)))
    return y


@triton.jit
def _sigmoid_with_derivative(
    v: tl.tensor, k: tl.tensor, PRECISE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """sigmoid(k * v) and sigmoid'(k * v). Kept apart, `k` folds into the change of base."""
    if PRECISE:
        # The sigmoid is symmetric, so this needs no 1 - sigmoid, which cancels.
        odds = libdevice.exp(-tl.abs(v * k))
        larger = fast_reciprocal(1.0 + odds)
        larger += larger * (1.0 - larger - odds * larger)  # One step of Newton's method.
        smaller = odds * larger
        sigmoid, derivative = tl.where(v * k > 0, larger, smaller), smaller * larger
    else:
        sigmoid = fast_reciprocal(1.0 + tl.exp2(v * (k * -LOG2_E)))
        derivative = sigmoid - sigmoid * sigmoid
    return sigmoid, derivative


@triton.jit
def _swish_backward(
    grad: tl.tensor, gate: tl.tensor, up: tl.tensor, k: tl.tensor, PRECISE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The gradients of gate * sigmoid(k * gate) * up."""
    sigmoid, derivative = _sigmoid_with_derivative(gate, k, PRECISE)
    return grad * up * (sigmoid + gate * (k * derivative)), grad * (gate * sigmoid)


@triton.jit
def silu_and_mul(gate: tl.tensor, up: tl.tensor, scalars: None, PRECISE: tl.constexpr) -> tl.tensor:
    return _swish(gate, 1.0, PRECISE) * up


@triton.jit
def silu_and_mul_backward(
    grad: tl.tensor, gate: tl.tensor, up: tl.tensor, scalars: None, PRECISE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    grad_gate, grad_up = _swish_backward(grad, gate, up, 1.0, PRECISE)
    return grad_gate, grad_up


@triton.jit
def gelu_and_mul(gate: tl.tensor, up: tl.tensor, scalars: None, PRECISE: tl.constexpr) -> tl.tensor:
    if PRECISE:
        # One rounding fewer than by 1 - tail. The bound spares an infinite gate from inf * 0.
        y = tl.maximum(gate, 0.0) - tl.abs(tl.minimum(gate, 16.0)) * normal.precise_tail(gate)
        y = tl.where(tl.abs(gate) < normal.CENTRE, gate * normal.precise_centre(gate), y)
    else:
        tail = normal.fast_tail(tl.abs(gate))
        y = gate * tl.where(gate > 0, 1.0 - tail, tail)
    return y * up


@triton.jit
def gelu_and_mul_backward(
    grad: tl.tensor, gate: tl.tensor, up: tl.tensor, scalars: None, PRECISE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    # The two terms cancel near -0.75, which would lay bare the error of the fast tail.
    tail = normal.precise_tail(gate)
    cdf = tl.where(gate > 0, 1.0 - tail, tail)
    if PRECISE:
        cdf = tl.where(tl.abs(gate) < normal.CENTRE, normal.precise_centre(gate), cdf)
    return grad * up * (cdf + gate * normal.pdf(gate)), grad * (gate * cdf)


@triton.jit
def gelu_tanh_and_mul(
    gate: tl.tensor, up: tl.tensor, scalars: None, PRECISE: tl.constexpr
) -> tl.tensor:
    # (1 + tanh z) / 2 is sigmoid(2z).
    if PRECISE:
        twice_z = gate * (SQRT_8_OVER_PI + TANH_CUBIC * (gate * gate))
        y = tl.div_rn(gate, 1.0 + libdevice.exp(-twice_z))
    else:
        slope: tl.constexpr = -LOG2_E * SQRT_8_OVER_PI
        y = gate * fast_reciprocal(1.0 + tl.exp2(gate * (slope + slope * 0.044715 * (gate * gate))))
    return y * up


@triton.jit
def gelu_tanh_and_mul_backward(
    grad: tl.tensor, gate: tl.tensor, up: tl.tensor, scalars: None, PRECISE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    # The sigmoid is flat beyond the bound, and a square that overflowed would give 0 * inf.
    square = tl.minimum(gate * gate, 1e4)
    twice_z = gate * (SQRT_8_OVER_PI + TANH_CUBIC * square)
    sigmoid, derivative = _sigmoid_with_derivative(twice_z, 1.0, PRECISE)
    derivative *= SQRT_8_OVER_PI + 3 * TANH_CUBIC * square
    return grad * up * (sigmoid + gate * derivative), grad * (gate * sigmoid)


@triton.jit
def gelu_quick(gate: tl.tensor, up: None, scalars: None, PRECISE: tl.constexpr) -> tl.tensor:
    return _swish(gate, 1.702, PRECISE)


@triton.jit
def gelu_quick_backward(
    grad: tl.tensor, gate: tl.tensor, up: None, scalars: None, PRECISE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    grad_gate, unused = _swish_backward(grad, gate, 1.0, 1.702, PRECISE)
    return grad_gate, unused


@triton.jit
def fatrelu_and_mul(
    gate: tl.tensor, up: tl.tensor, scalars: tl.tuple, PRECISE: tl.constexpr
) -> tl.tensor:
    (threshold,) = scalars
    # A NaN fails the comparison, and so stays.
    return tl.where(gate <= threshold, 0.0, gate) * up


@triton.jit
def fatrelu_and_mul_backward(
    grad: tl.tensor, gate: tl.tensor, up: tl.tensor, scalars: tl.tuple, PRECISE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    (threshold,) = scalars
    is_off = gate <= threshold
    return tl.where(is_off, 0.0, grad * up), grad * tl.where(is_off, 0.0, gate)


@triton.jit
def _clamped(gate: tl.tensor, up: tl.tensor, limit: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    keep_nan: tl.constexpr = tl.PropagateNan.ALL
    return tl.minimum(gate, limit, keep_nan), tl.clamp(up, -limit, limit, keep_nan)


@triton.jit
def swigluoai_and_mul(
    gate: tl.tensor, up: tl.tensor, scalars: tl.tuple, PRECISE: tl.constexpr
) -> tl.tensor:
    alpha, limit = scalars
    gate, up = _clamped(gate, up, limit)
    return _swish(gate, alpha, PRECISE) * (up + 1.0)


@triton.jit
def swigluoai_and_mul_backward(
    grad: tl.tensor, gate: tl.tensor, up: tl.tensor, scalars: tl.tuple, PRECISE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    alpha, limit = scalars
    clamped_gate, clamped_up = _clamped(gate, up, limit)
    grad_gate, grad_up = _swish_backward(grad, clamped_gate, clamped_up + 1.0, alpha, PRECISE)
    # As in torch.clamp, a value at the limit still has a gradient.
    return tl.where(gate > limit, 0.0, grad_gate), tl.where(tl.abs(up) > limit, 0.0, grad_up)
