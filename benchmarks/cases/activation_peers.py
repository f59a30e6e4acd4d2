"""Other implementations of the activations, each called in its fastest way."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from benchmarks.harness import peers
from benchmarks.harness.case import COMPILED, Calls, Inputs, Unsupported

_FP8 = torch.float8_e4m3fn
_SGLANG_OPS = ("silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul")


def _gated(activation: Callable[[torch.Tensor], torch.Tensor]) -> Callable[..., torch.Tensor]:
    def eager(x: torch.Tensor) -> torch.Tensor:
        if x.requires_grad:
            # The gradient of a chunk is one copy, and that of two slices is five passes.
            gate, up = x.chunk(2, dim=-1)
            return activation(gate) * up
        width = x.shape[-1] // 2
        return activation(x[..., :width]) * x[..., width:]

    return eager


_silu_and_mul = _gated(F.silu)


def _mul_and_silu(x: torch.Tensor) -> torch.Tensor:
    up, gate = x.chunk(2, dim=-1)
    return up * F.silu(gate)


def _fatrelu_and_mul(x: torch.Tensor, threshold: float) -> torch.Tensor:
    gate, up = x.chunk(2, dim=-1)
    return F.threshold(gate, threshold, 0.0) * up


def _swigluoai_and_mul(x: torch.Tensor, alpha: float, limit: float) -> torch.Tensor:
    gate, up = x.unflatten(-1, (-1, 2)).unbind(-1)
    gate = gate.clamp(max=limit)
    return gate * torch.sigmoid(alpha * gate) * (up.clamp(-limit, limit) + 1)


EAGER: dict[str, Callable[..., torch.Tensor]] = {
    "silu_and_mul": _silu_and_mul,
    "gelu_and_mul": _gated(F.gelu),
    "gelu_tanh_and_mul": _gated(lambda gate: F.gelu(gate, approximate="tanh")),
    "gelu_quick": lambda x: x * torch.sigmoid(1.702 * x),
    "silu_and_mul_quant": lambda x, scale: (_silu_and_mul(x) / scale).clamp(-448, 448).to(_FP8),
    "mul_and_silu": _mul_and_silu,
    "fatrelu_and_mul": _fatrelu_and_mul,
    "swigluoai_and_mul": _swigluoai_and_mul,
}


def _blank_output(op: str, x: torch.Tensor) -> torch.Tensor:
    """Filled with NaN, so that an element that is never written shows."""
    width = x.shape[-1] if op == "gelu_quick" else x.shape[-1] // 2
    blank = x.new_full((*x.shape[:-1], width), torch.nan)
    return blank.to(_FP8) if op == "silu_and_mul_quant" else blank


def bind_out_last(function: Any, op: str, inputs: Inputs) -> Calls:
    """For `function(*inputs, out=None)`. Unpacking the inputs in the call would add to its time."""
    x, out = inputs[0], _blank_output(op, inputs[0])
    if len(inputs) == 1:
        return Calls(lambda: function(x), lambda: function(x, out=out))
    second = inputs[1]
    if len(inputs) == 2:
        return Calls(lambda: function(x, second), lambda: function(x, second, out=out))
    third = inputs[2]
    return Calls(lambda: function(x, second, third), lambda: function(x, second, third, out=out))


def bind_both_passes(function: Any, inputs: Inputs) -> Calls:
    """`inputs` starts with the output's gradient. The call returns the gradient of `x`."""
    grad, x, *scalars = inputs
    x = x.detach().requires_grad_()
    return Calls(lambda: torch.autograd.grad(function(x, *scalars), x, grad)[0])


def _require(condition: bool) -> None:
    if not condition:
        raise Unsupported


def _compile(op: str, inputs: Inputs) -> Calls:
    # With the leading axes merged, shapes that have the same rows share one compilation.
    x, *rest = inputs
    rows = (x.view(-1, x.shape[-1]), *rest)
    function = peers.compiled(EAGER[op], rows)
    return Calls(lambda: function(*rows))


def _sglang_style(package: str, op: str, inputs: Inputs) -> Calls:
    module, x = importlib.import_module(package), inputs[0]
    # Some releases fault unless each half of a row is a multiple of 16 bytes.
    _require(x.is_cuda and op in _SGLANG_OPS and x.shape[-1] * x.itemsize % 32 == 0)
    return bind_out_last(getattr(module, op), op, inputs)


def _flashinfer(op: str, inputs: Inputs) -> Calls:
    calls = _sglang_style("flashinfer", op, inputs)
    _require(inputs[0].itemsize == 2)
    return calls


def _liger(op: str, inputs: Inputs) -> Calls:
    from liger_kernel.ops import geglu, swiglu

    forwards = {"silu_and_mul": swiglu.swiglu_forward, "gelu_tanh_and_mul": geglu.geglu_forward}
    _require(inputs[0].is_cuda and op in forwards and inputs[0].shape[-1] <= 2 * 65536)
    # Liger wants the halves apart. Neither that copy nor its autograd wrapper is timed.
    gate, up = (half.contiguous() for half in inputs[0].chunk(2, dim=-1))
    forward = forwards[op]
    return Calls(lambda: forward(gate, up)[2])


def _vllm(op: str, inputs: Inputs) -> Calls:
    importlib.import_module("vllm._custom_ops")
    x = inputs[0]
    _require(x.is_cuda and hasattr(torch.ops._C, op) and ("quant" not in op or x.itemsize == 2))
    function, out = getattr(torch.ops._C, op).default, _blank_output(op, x)

    def fill(target: torch.Tensor) -> torch.Tensor:
        function(target, *inputs)
        return target

    return Calls(lambda: fill(torch.empty_like(out)), lambda: fill(out))


PEERS: dict[str, Callable[[str, Inputs], Calls]] = {
    COMPILED: _compile,
    "FlashInfer": _flashinfer,
    "Liger": _liger,
    "vLLM": _vllm,
    "sgl-kernel": lambda op, inputs: _sglang_style("sgl_kernel", op, inputs),
}


def _compile_both_passes(op: str, inputs: Inputs) -> Calls:
    x, *scalars = inputs[1:]
    return bind_both_passes(peers.compiled(EAGER[op], (x, *scalars, "with gradient")), inputs)


def _liger_both_passes(op: str, inputs: Inputs) -> Calls:
    from liger_kernel.ops import swiglu

    _require(inputs[0].is_cuda and op == "silu_and_mul" and inputs[0].shape[-1] <= 65536)
    _require(hasattr(swiglu, "LigerFusedGateUpSiLUMulFunction"))
    return bind_both_passes(swiglu.LigerFusedGateUpSiLUMulFunction.apply, inputs)


def _liger_in_place(op: str, inputs: Inputs) -> Calls:
    """These take the halves apart, and write the gradients over them."""
    from liger_kernel.ops import geglu, swiglu

    functions = {
        "silu_and_mul": swiglu.LigerSiLUMulFunction,
        "gelu_tanh_and_mul": geglu.LigerGELUMulFunction,
    }
    _require(inputs[0].is_cuda and op in functions and inputs[0].shape[-1] <= 65536)
    (grad, x), apply = inputs, functions[op].apply

    def halves() -> list[torch.Tensor]:
        return [half.clone().contiguous().requires_grad_() for half in x.chunk(2, dim=-1)]

    def call(leaves: list[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        return torch.autograd.grad(apply(*leaves), leaves, grad)

    reused = halves()
    return Calls(lambda: call(reused), verified=lambda: torch.cat(call(halves()), dim=-1))


TRAINING_PEERS: dict[str, Callable[[str, Inputs], Calls]] = {
    COMPILED: _compile_both_passes,
    "Liger": _liger_both_passes,
    "Liger in place": _liger_in_place,
}
