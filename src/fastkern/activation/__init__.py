"""Gated activations, computed in fp32 and rounded once."""

from fastkern.activation.ops import (
    fatrelu_and_mul,
    gelu_and_mul,
    gelu_quick,
    gelu_tanh_and_mul,
    mul_and_silu,
    silu_and_mul,
    silu_and_mul_quant,
    swigluoai_and_mul,
)

__all__ = [
    "fatrelu_and_mul",
    "gelu_and_mul",
    "gelu_quick",
    "gelu_tanh_and_mul",
    "mul_and_silu",
    "silu_and_mul",
    "silu_and_mul_quant",
    "swigluoai_and_mul",
]
