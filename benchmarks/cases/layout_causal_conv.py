"""The cases of `causal_conv3d_ndhwc`, a convolution with the steps that follow it.

A case is named by the size B x C x T x H x W of its input video, and by its place in a Wan VAE:
`inner` is within a residual block, and `outer` between two.
"""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.harness.case import FLOOR, Binder, Calls, Case, Inputs, find_op
from benchmarks.harness.errors import Truth

OP = "causal_conv3d_ndhwc"
GPU_CASES = (f"{OP} 1x96x4x240x416 outer", f"{OP} 1x192x4x120x208 inner")
CPU_CASES = (f"{OP} 1x8x1x4x12 outer", f"{OP} 1x3x1x4x12 inner")
_HISTORY = 2
# Where the terms of a sum cancel, their rounding to fp32 remains. The sums are about 1 in size.
_ABSOLUTE_ERROR = 2e-4


def _convolve(frames: Tensor, weight: Tensor) -> Tensor:
    return F.conv3d(frames.movedim(4, 1), weight, padding=(0, 1, 1)).movedim(1, 4)


def _eager(
    x: Tensor, weight: Tensor, cache: Tensor, bias: Tensor, residual: Tensor | None, gamma: Tensor
) -> tuple[Tensor, ...]:
    frames = torch.cat([cache, x], 1)
    total = _convolve(frames, weight) + bias
    total = total if residual is None else total + residual
    y = F.silu(F.rms_norm(total, gamma.shape, gamma, eps=1e-24))
    return y, frames[:, -_HISTORY:].clone(), total[:, :0] if residual is None else total


class CausalConv(Case):
    family = "layout"

    @property
    def bytes_moved(self) -> int:
        b, c, t, h, w = self.size
        frames = {"inner": 2, "outer": 4}[self.variant] * t + 2 * _HISTORY
        return (frames * b * h * w + 27 * c) * c * self.dtype.itemsize

    @property
    def flops(self) -> int:
        return 2 * 27 * self.size[1] * math.prod(self.size)

    def inputs(self, device: torch.device) -> Inputs:
        b, c, t, h, w = self.size
        x, cache = (self.normal(device, b, n, h, w, c, seed=1 + n) for n in (t, _HISTORY))
        weight = self.normal(device, c, 3, 3, 3, c, seed=-1).movedim(4, 1) * (27 * c) ** -0.5
        bias, gamma = self.normal(device, c, seed=-2), 1 + self.normal(device, c, seed=-3) / 4
        residual = self.normal(device, *x.shape, seed=0) if self.variant == "outer" else None
        return x, weight, cache, bias, residual, gamma

    def inputs_to_plan(self) -> Inputs:
        return self.inputs(torch.device("meta"))

    def comparable(self, result: tuple[Tensor, ...]) -> Tensor:
        return torch.cat(result, 1)

    def truth(self, inputs: Inputs) -> Truth:
        wide = (None if value is None else value.double() for value in inputs)
        return Truth(self.comparable(_eager(*wide)), self.dtype, _ABSOLUTE_ERROR)

    def ours(self, inputs: Inputs) -> Calls:
        op, keep_sum = find_op(self.family, self.op), self.variant == "outer"
        return Calls(lambda: op(*inputs, True, True, keep_sum))

    def eager(self, inputs: Inputs) -> Calls:
        return Calls(lambda: _eager(*inputs))

    def yardsticks(self) -> dict[str, Binder]:
        return {FLOOR: _convolution_alone}


def _convolution_alone(inputs: Inputs) -> Calls:
    x, weight, cache, *_ = inputs
    frames = torch.cat([cache, x], 1)
    return Calls(lambda: _convolve(frames, weight))
