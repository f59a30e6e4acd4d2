"""The gated activations: their cases."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence

import torch

from benchmarks.cases import activation_peers
from benchmarks.harness import errors
from benchmarks.harness.case import FLOOR, Binder, Calls, Case, Inputs, find_op
from benchmarks.harness.errors import Errors, Truth

PLAIN_OPS = ("silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul", "gelu_quick")
QUANT = "silu_and_mul_quant"
OPS = (*PLAIN_OPS, QUANT)

# 1 + erf and 1 + tanh cancel for negative g even in float64, so these forms avoid them.
_EXACT = {
    "silu_and_mul": lambda g: g * torch.sigmoid(g),
    "gelu_and_mul": lambda g: g / 2 * torch.erfc(-g / math.sqrt(2)),
    "gelu_tanh_and_mul": lambda g: (
        g * torch.sigmoid(2 * math.sqrt(2 / math.pi) * (g + 0.044715 * g**3))
    ),
    "gelu_quick": lambda g: g * torch.sigmoid(1.702 * g),
    QUANT: lambda g: g * torch.sigmoid(g),
}
_NEGLIGIBLE_ACTIVATION = 1e-30


def truth(op: str, x: torch.Tensor, scale: torch.Tensor | None = None) -> Truth:
    gate, factor = (x.double(), 1.0) if op == "gelu_quick" else x.double().chunk(2, dim=-1)
    if scale is not None:
        factor = factor / scale.double().reshape(())
    activation = _EXACT[op](gate)
    in_far_tail = (activation.abs() < _NEGLIGIBLE_ACTIVATION).double()
    least_unit = in_far_tail * _NEGLIGIBLE_ACTIVATION * abs(factor)
    if scale is None:
        return Truth(activation * factor, x.dtype, least_unit)
    return Truth((activation * factor).clamp(-448, 448), torch.float8_e4m3fn, least_unit)


def tolerance_used(op: str, found: Errors, inputs: Inputs, exact: Truth) -> float:
    if exact.dtype == torch.float8_e4m3fn:
        # One rounding, with room for fp32 arithmetic to fall on the other side of a tie.
        return found.max_ulp / 0.501
    if exact.dtype != torch.float32:
        return found.max_ulp
    eager = errors.measure(activation_peers.EAGER[op](*inputs), exact)
    worst = errors.share(found.max_ulp, 2 * eager.max_ulp)
    return max(worst, errors.share(found.relative_l2, 2 * eager.relative_l2))


class Activation(Case):
    """Its size is the output's."""

    family = "activation"

    @property
    def _halves(self) -> int:
        return 1 if self.op == "gelu_quick" else 2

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
        return x.to(self.dtype), *scale

    def truth(self, inputs: Inputs) -> Truth:
        return truth(self.op, *inputs)

    def tolerance_used(self, errors: Errors, inputs: Inputs, truth: Truth) -> float:
        return tolerance_used(self.op, errors, inputs, truth)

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
        defaults = OPS, ("bf16",), (1, 16) if on_gpu else (1,), (1, 64), (4096,)
    given = ops, dtypes, batch_sizes, seq_lens, dims
    axes = [chosen or default for chosen, default in zip(given, defaults, strict=True)]
    return [
        Activation(op, dtype, "x".join(map(str, size)))
        for op, dtype, *size in itertools.product(*axes)
    ]
