"""A forward and a backward pass of one Mamba-3 layer."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from benchmarks.cases import mamba3_truth
from benchmarks.cases.mamba3_layer import MAX_ERROR, LayerCase
from benchmarks.harness.case import FLOOR, Binder, Calls, Inputs
from benchmarks.harness.errors import Errors, Truth

_CHECKED_TOKENS = 512
"""In float64, the recurrence keeps some megabytes for each token's gradient."""
_MAX_PEER_ERROR = 0.1


class Training(LayerCase):
    """It takes the gradients of the input and of every parameter.

    They are verified at the timed size, with an output's gradient that is zero but for the last
    row's first tokens. Each is divided by its exact norm, so that all count alike. The variant
    `continued` makes two calls, with a cache between them.
    """

    has_latency = False

    @property
    def bytes_moved(self) -> int:
        return 3 * self.weight_bytes + 4 * math.prod(self.size) * self.width * self.dtype.itemsize

    @property
    def rates(self) -> dict[str, float]:
        return {"Mtokens/s": math.prod(self.size) / 1e6}

    def inputs(self, device: torch.device) -> Inputs:
        u = self.tokens(device, self.size[1])
        return u, self.layer(device), self.normal(device, *u.shape, seed=2)

    def truth(self, inputs: Inputs) -> Truth:
        u, d_y = (inputs[i][-1:, :_CHECKED_TOKENS].double() for i in (0, 2))
        wide = copy.deepcopy(inputs[1]).double()
        weights = dict(wide.named_parameters())
        exact = _gradients(lambda u: mamba3_truth.recurrence(weights, u)[0], wide, u, d_y)
        self._norms = [gradient.norm().item() for gradient in exact]
        return Truth(self._joined(exact), torch.float32, torch.finfo(self.dtype).eps)

    def comparable(self, result: tuple[Tensor, ...]) -> Tensor:
        return self._joined(result).float()

    @property
    def tolerance(self) -> str:
        return f"relative L2 of {self._max_error:g}"

    def tolerance_used(self, errors: Errors, inputs: Inputs, truth: Truth) -> float:
        return errors.relative_l2 / self._max_error

    def accepts_peer(self, errors: Errors, truth: Truth) -> bool:
        return errors.relative_l2 <= _MAX_PEER_ERROR

    def ours(self, inputs: Inputs) -> Calls:
        mixer = inputs[1]

        def continued(u: Tensor) -> Tensor:
            start, rest = u.chunk(2, 1)
            y, cache = mixer(start)
            return torch.cat([y, mixer(rest, cache)[0]], 1)

        forward = continued if "continued" in self.variant else lambda u: mixer(u)[0]
        return _bind(forward, mixer, inputs)

    def peers(self) -> dict[str, Binder]:
        return {"mamba-ssm": self._upstream}

    def yardsticks(self) -> dict[str, Binder]:
        return {FLOOR: _projections}

    def _upstream(self, inputs: Inputs) -> Calls:
        layer = self.upstream_layer(*inputs[:2])
        return _bind(layer, layer, inputs)

    @property
    def _max_error(self) -> float:
        # A gradient passes the layer twice.
        return 2 * MAX_ERROR[self.dtype]

    def _joined(self, gradients: tuple[Tensor, ...]) -> Tensor:
        pairs = zip(gradients, self._norms, strict=True)
        return torch.cat([gradient.double().flatten() / norm for gradient, norm in pairs])


@torch.enable_grad()
def _gradients(
    forward: Callable[[Tensor], Tensor], layer: nn.Module, u: Tensor, d_y: Tensor
) -> tuple[Tensor, ...]:
    """That of `u`, and then the parameters' in the order of their names."""
    u = u.detach().requires_grad_()
    parameters = [weight.requires_grad_() for _, weight in sorted(layer.named_parameters())]
    return torch.autograd.grad(forward(u), [u, *parameters], d_y)


def _bind(forward: Callable[[Tensor], Tensor], layer: nn.Module, inputs: Inputs) -> Calls:
    u, _, d_y = inputs

    def verified() -> tuple[Tensor, ...]:
        masked = torch.zeros_like(d_y)
        masked[-1, :_CHECKED_TOKENS] = d_y[-1, :_CHECKED_TOKENS]
        d_u, *others = _gradients(forward, layer, u, masked)
        return d_u[-1, :_CHECKED_TOKENS], *others

    return Calls(lambda: _gradients(forward, layer, u, d_y), verified=verified)


def _projections(inputs: Inputs) -> Calls:
    """The six products of the two projections."""
    u, mixer, d_y = inputs
    u, d_y = u.flatten(0, 1), d_y.flatten(0, 1)
    first, last = mixer.in_proj.weight.detach(), mixer.out_proj.weight.detach()

    def products() -> tuple[Tensor, ...]:
        projected, inner = u @ first.T, d_y @ last
        return inner @ last.T, d_y.T @ inner, projected @ first, projected.T @ u

    return Calls(products)
