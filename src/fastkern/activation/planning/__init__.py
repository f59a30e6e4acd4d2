"""Each op's planner: its formula, and where `x` holds its gates.

They import the formulas when called, because only a machine with a GPU needs Triton.
"""

from __future__ import annotations

from fastkern.activation.planning.launches import Layout, backward, forward
from fastkern.runtime.plan import Gpu, Operand, Plan


def silu_and_mul(gpu: Gpu, out: Operand, x: Operand) -> Plan:
    from fastkern.activation.kernels import formulas

    return forward(formulas.silu_and_mul, Layout.GATE_FIRST, gpu, out, x)


def silu_and_mul_backward(gpu: Gpu, out: Operand, grad: Operand, x: Operand) -> Plan:
    from fastkern.activation.kernels import formulas

    return backward(formulas.silu_and_mul_backward, Layout.GATE_FIRST, gpu, out, grad, x)


def gelu_and_mul(gpu: Gpu, out: Operand, x: Operand) -> Plan:
    from fastkern.activation.kernels import formulas

    return forward(formulas.gelu_and_mul, Layout.GATE_FIRST, gpu, out, x)


def gelu_and_mul_backward(gpu: Gpu, out: Operand, grad: Operand, x: Operand) -> Plan:
    from fastkern.activation.kernels import formulas

    return backward(formulas.gelu_and_mul_backward, Layout.GATE_FIRST, gpu, out, grad, x)


def gelu_tanh_and_mul(gpu: Gpu, out: Operand, x: Operand) -> Plan:
    from fastkern.activation.kernels import formulas

    return forward(formulas.gelu_tanh_and_mul, Layout.GATE_FIRST, gpu, out, x)


def gelu_tanh_and_mul_backward(gpu: Gpu, out: Operand, grad: Operand, x: Operand) -> Plan:
    from fastkern.activation.kernels import formulas

    return backward(formulas.gelu_tanh_and_mul_backward, Layout.GATE_FIRST, gpu, out, grad, x)


def gelu_quick(gpu: Gpu, out: Operand, x: Operand) -> Plan:
    from fastkern.activation.kernels import formulas

    return forward(formulas.gelu_quick, Layout.UNGATED, gpu, out, x)


def gelu_quick_backward(gpu: Gpu, out: Operand, grad: Operand, x: Operand) -> Plan:
    from fastkern.activation.kernels import formulas

    return backward(formulas.gelu_quick_backward, Layout.UNGATED, gpu, out, grad, x)


def silu_and_mul_quant(gpu: Gpu, out: Operand, x: Operand, scale: Operand) -> Plan:
    from fastkern.activation.kernels import formulas

    return forward(formulas.silu_and_mul, Layout.GATE_FIRST, gpu, out, x, scale=scale)


def mul_and_silu(gpu: Gpu, out: Operand, x: Operand) -> Plan:
    from fastkern.activation.kernels import formulas

    return forward(formulas.silu_and_mul, Layout.UP_FIRST, gpu, out, x)


def mul_and_silu_backward(gpu: Gpu, out: Operand, grad: Operand, x: Operand) -> Plan:
    from fastkern.activation.kernels import formulas

    return backward(formulas.silu_and_mul_backward, Layout.UP_FIRST, gpu, out, grad, x)


def fatrelu_and_mul(gpu: Gpu, out: Operand, x: Operand, threshold: float) -> Plan:
    from fastkern.activation.kernels import formulas

    return forward(formulas.fatrelu_and_mul, Layout.GATE_FIRST, gpu, out, x, threshold)


def fatrelu_and_mul_backward(
    gpu: Gpu, out: Operand, grad: Operand, x: Operand, threshold: float
) -> Plan:
    from fastkern.activation.kernels import formulas

    return backward(
        formulas.fatrelu_and_mul_backward, Layout.GATE_FIRST, gpu, out, grad, x, threshold
    )


def swigluoai_and_mul(gpu: Gpu, out: Operand, x: Operand, alpha: float, limit: float) -> Plan:
    from fastkern.activation.kernels import formulas

    return forward(formulas.swigluoai_and_mul, Layout.INTERLEAVED, gpu, out, x, alpha, limit)


def swigluoai_and_mul_backward(
    gpu: Gpu, out: Operand, grad: Operand, x: Operand, alpha: float, limit: float
) -> Plan:
    from fastkern.activation.kernels import formulas

    return backward(
        formulas.swigluoai_and_mul_backward, Layout.INTERLEAVED, gpu, out, grad, x, alpha, limit
    )
