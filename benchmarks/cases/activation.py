"""The gated activations: their cases."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from benchmarks.cases import activation_peers
from benchmarks.harness import errors
from benchmarks.harness.case import FLOOR, Binder, Calls, Case, Inputs, find_op
from benchmarks.harness.errors import Errors, Truth
from benchmarks.harness.timers import Call

PLAIN_OPS = ("silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul", "gelu_quick")
QUANT = "silu_and_mul_quant"
CORE_OPS = (*PLAIN_OPS, QUANT)
VLLM_OPS = ("mul_and_silu", "fatrelu_and_mul", "swigluoai_and_mul")
FORWARD_OPS = (*CORE_OPS, *VLLM_OPS)
BOTH_PASSES = "_fwd_bwd"
"""After an op's name: its forward pass and then its backward pass."""
OPS = (*FORWARD_OPS, *(op + BOTH_PASSES for op in FORWARD_OPS if op != QUANT))
SCALARS = {"fatrelu_and_mul": (0.25,), "swigluoai_and_mul": (1.702, 7.0)}

_NEGLIGIBLE_ACTIVATION = 1e-30
_FAST_MATH_ERROR = 4e-6


def _in_fp32(scalar: float) -> float:
    return torch.tensor(scalar, dtype=torch.float32).item()


def _swigluoai(g: Tensor, alpha: float, limit: float) -> Tensor:
    g = g.clamp(max=_in_fp32(limit))
    return g * torch.sigmoid(alpha * g)


# 1 + erf and 1 + tanh cancel for negative g even in float64, so these formulas avoid them.
_EXACT = {
    "silu_and_mul": lambda g: g * torch.sigmoid(g),
    "gelu_and_mul": lambda g: g / 2 * torch.erfc(-g / math.sqrt(2)),
    "gelu_tanh_and_mul": lambda g: (
        g * torch.sigmoid(2 * math.sqrt(2 / math.pi) * (g + 0.044715 * g**3))
    ),
    "gelu_quick": lambda g: g * torch.sigmoid(1.702 * g),
    QUANT: lambda g, scale: g * torch.sigmoid(g),
    "mul_and_silu": lambda g: g * torch.sigmoid(g),
    "fatrelu_and_mul": lambda g, threshold: g.masked_fill(g <= _in_fp32(threshold), 0),
    "swigluoai_and_mul": _swigluoai,
}


def gate_and_up(op: str, x: Tensor) -> tuple[Tensor, Tensor | None]:
    """Views of `x`."""
    if op == "gelu_quick":
        return x, None
    if op == "swigluoai_and_mul":
        return x[..., ::2], x[..., 1::2]
    first, second = x.chunk(2, dim=-1)
    return (second, first) if op == "mul_and_silu" else (first, second)


def _factors(op: str, x: Tensor, *others: Any) -> tuple[Tensor, Tensor | float]:
    """The activation, and what multiplies it."""
    gate, up = gate_and_up(op, x)
    if op == QUANT:
        up = up / others[0].double().reshape(())
    if op == "swigluoai_and_mul":
        limit = _in_fp32(others[1])
        up = up.clamp(-limit, limit) + 1
    return _EXACT[op](gate, *others), 1.0 if up is None else up


def _far_tail_unit(activation: Tensor) -> Tensor:
    return (activation.abs() < _NEGLIGIBLE_ACTIVATION).double() * _NEGLIGIBLE_ACTIVATION


def truth(op: str, x: Tensor, *others: Any) -> Truth:
    activation, factor = _factors(op, x.double(), *others)
    min_unit = _far_tail_unit(activation) * abs(factor)
    if op != QUANT:
        return Truth(activation * factor, x.dtype, min_unit)
    return Truth((activation * factor).clamp(-448, 448), torch.float8_e4m3fn, min_unit)


def gradient_truth(op: str, grad: Tensor, x: Tensor, *scalars: float) -> Truth:
    """The gradient of `x`, given the output's."""
    wide, grad = x.detach().double().requires_grad_(), grad.double()
    with torch.enable_grad():
        activation, factor = _factors(op, wide, *scalars)
        (values,) = torch.autograd.grad(activation * factor, wide, grad)
    with torch.no_grad():
        min_unit, far_tail = torch.zeros_like(values), _far_tail_unit(activation)
        gate_unit, up_unit = gate_and_up(op, min_unit)
        # The derivative of g * s(g) is s + g * s'. Where it crosses zero the two terms cancel,
        # so its error is judged against s.
        term = (activation / gate_and_up(op, wide)[0]).nan_to_num(0)
        term *= 2.0**-24 if x.dtype == torch.float32 else _FAST_MATH_ERROR
        gate_unit.copy_((grad * factor).abs() * torch.maximum(term, far_tail))
        if up_unit is not None:
            up_unit.copy_(grad.abs() * far_tail)
    return Truth(values, x.dtype, min_unit)


def tolerance_used(found: Errors, exact: Truth, eager: Call) -> float:
    """`eager` computes the same in eager PyTorch, whose error sets the tolerance in fp32."""
    if exact.dtype == torch.float8_e4m3fn:
        # One rounding, with room for fp32 arithmetic to fall on the other side of a tie.
        return found.max_ulp / 0.501
    if exact.dtype != torch.float32:
        return found.max_ulp
    allowed = errors.measure(eager(), exact)
    worst = errors.share(found.max_ulp, 2 * allowed.max_ulp)
    return max(worst, errors.share(found.relative_l2, 2 * allowed.relative_l2))


class Activation(Case):
    """Its size is the output's."""

    family = "activation"

    @property
    def _halves(self) -> int:
        return 1 if self.op.startswith("gelu_quick") else 2

    @property
    def bytes_moved(self) -> int:
        item = self.dtype.itemsize
        return math.prod(self.size) * (self._halves * item + (1 if self.op == QUANT else item))

    def inputs(self, device: torch.device) -> Inputs:
        generator = torch.Generator(device).manual_seed(0)
        *leading, width = self.size
        x = torch.randn(*leading, self._halves * width, generator=generator, device=device)
        # Outliers reach the negative tail, where approximations lose their accuracy.
        x[..., ::16] *= 8
        scale = [torch.tensor([0.03], device=device)] if self.op == QUANT else []
        return x.to(self.dtype), *scale, *SCALARS.get(self.op.removesuffix(BOTH_PASSES), ())

    def truth(self, inputs: Inputs) -> Truth:
        return truth(self.op, *inputs)

    @property
    def tolerance(self) -> str:
        if self.op == QUANT:
            return "0.501 ULP"
        return "twice eager PyTorch's error" if self.dtype == torch.float32 else "1 ULP"

    def tolerance_used(self, errors: Errors, inputs: Inputs, truth: Truth) -> float:
        return tolerance_used(errors, truth, self.eager(inputs).allocating)

    def ours(self, inputs: Inputs) -> Calls:
        return activation_peers.bind_out_last(find_op(self.family, self.op), self.op, inputs)

    def eager(self, inputs: Inputs) -> Calls:
        return Calls(functools.partial(activation_peers.EAGER[self.op], *inputs))

    def peers(self) -> dict[str, Binder]:
        return {
            name: functools.partial(bind, self.op) for name, bind in activation_peers.PEERS.items()
        }

    def yardsticks(self) -> dict[str, Binder]:
        return {FLOOR: self._floor, "torch.neg": self.negation}

    def _floor(self, inputs: Inputs) -> Calls:
        if self.op == "gelu_quick":
            return self.negation(inputs)
        first, second = inputs[0].view(2, *self.size)
        # A comparison writes one byte per element, as the fp8 op does.
        combine = torch.gt if self.op == QUANT else torch.add
        out = combine(first, second)
        return Calls(lambda: combine(first, second), lambda: combine(first, second, out=out))

    def negation(self, inputs: Inputs) -> Calls:
        first, neg = inputs[0].view(-1, *self.size)[0], torch.neg
        out = neg(first)
        return Calls(lambda: neg(first), lambda: neg(first, out=out))


class Training(Activation):
    """A forward and a backward pass through autograd. The result is the gradient of `x`."""

    @property
    def _forward_op(self) -> str:
        return self.op.removesuffix(BOTH_PASSES)

    @property
    def bytes_moved(self) -> int:
        return math.prod(self.size) * (3 * self._halves + 2) * self.dtype.itemsize

    def inputs(self, device: torch.device) -> Inputs:
        """The output's gradient, then the op's inputs."""
        return self.normal(device, *self.size), *super().inputs(device)

    def truth(self, inputs: Inputs) -> Truth:
        return gradient_truth(self._forward_op, *inputs)

    def ours(self, inputs: Inputs) -> Calls:
        return activation_peers.bind_both_passes(find_op(self.family, self._forward_op), inputs)

    def eager(self, inputs: Inputs) -> Calls:
        return activation_peers.bind_both_passes(activation_peers.EAGER[self._forward_op], inputs)

    def peers(self) -> dict[str, Binder]:
        binders = activation_peers.TRAINING_PEERS.items()
        return {name: functools.partial(bind, self._forward_op) for name, bind in binders}

    def _floor(self, inputs: Inputs) -> Calls:
        """Both passes of a negation that moves as many bytes, at autograd's lowest cost."""
        count = self.bytes_moved // (4 * self.dtype.itemsize)
        grad, x = (inputs[0].new_empty(count).normal_() for _ in range(2))
        return activation_peers.bind_both_passes(torch.neg, (grad, x))

    def yardsticks(self) -> dict[str, Binder]:
        return {FLOOR: self._floor}


class BackwardKernel(Training):
    """For the simulators, which cannot differentiate a commit that has no backward kernel."""

    def ours(self, inputs: Inputs) -> Calls:
        find_op(self.family, "mul_and_silu")  # It came with those kernels.
        return super().ours(inputs)


def compare_cases(
    full: bool,
    on_gpu: bool,
    dtypes: Sequence[str] | None,
    ops: Sequence[str] | None,
    batch_sizes: Sequence[int] | None,
    seq_lens: Sequence[int] | None,
    dims: Sequence[int] | None,
) -> list[Case]:
    """The grid for `benchmarks.compare`. An axis given as None takes its default."""
    if full:
        defaults = (
            PLAIN_OPS,
            ("fp16", "bf16"),
            (1, 4, 16),
            (1, 4, 16, 64),
            [128 << n for n in range(8)],
        )
    else:
        defaults = FORWARD_OPS, ("bf16",), (1, 16) if on_gpu else (1,), (1, 64), (4096,)
    given = ops, dtypes, batch_sizes, seq_lens, dims
    axes = [chosen or default for chosen, default in zip(given, defaults, strict=True)]
    return [
        (Training if op.endswith(BOTH_PASSES) else Activation)(op, dtype, "x".join(map(str, size)))
        for op, dtype, *size in itertools.product(*axes)
    ]
