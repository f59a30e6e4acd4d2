"""The cases of `conv_input_ndhwc`, the one pass between two convolutions.

A case is named by the size B x C x T x H x W of its input video, and by its place in a Wan VAE:
`inner` is within a residual block, `outer` between two, and `up` follows an upsampler.
"""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.harness import peers
from benchmarks.harness.case import COMPILED, Binder, Calls, Case, Inputs, find_op
from benchmarks.harness.errors import Errors, Truth

OP = "conv_input_ndhwc"
GPU_CASES = (
    f"{OP} 1x384x1x60x104 inner",
    f"{OP} 1x96x4x240x416 inner",
    f"{OP} 1x160x4x120x208 outer",
    f"{OP} 1x512x4x60x104 up",
)
CPU_CASES = (f"{OP} 1x24x3x4x12 outer",)
_HISTORY = 2
# Where the terms of a sum cancel, their rounding to fp32 remains.
_ABSOLUTE_ERROR = 2e-6
_MAX_FP32_ULP = 8


def _eager(
    x: Tensor, bias: Tensor, residual: Tensor | None, weight: Tensor, cache: Tensor
) -> tuple[Tensor, ...]:
    total = x + bias if residual is None else x + bias + residual.reshape(x.shape)
    y = F.silu(F.rms_norm(total, weight.shape, weight, eps=1e-24))
    frames = torch.cat([cache, y], 1)
    return frames, frames[:, -_HISTORY:].clone(), total[:, :0] if residual is None else total


class ConvInput(Case):
    family = "layout"

    @property
    def bytes_moved(self) -> int:
        b, c, t, h, w = self.size
        # The cache is read, written in front, and written anew. An upsampled residual is a quarter.
        frames = {"inner": 2, "outer": 4, "up": 3.25}[self.variant] * t + 3 * _HISTORY
        return math.ceil(frames * b * h * w * c * self.dtype.itemsize)

    def inputs(self, device: torch.device) -> Inputs:
        b, c, t, h, w = self.size
        residual = None
        if self.variant == "outer":
            residual = self.normal(device, b, t, h, w, c, seed=2)
        elif self.variant == "up":
            coarse = self.normal(device, b, t, 1, h // 2, 1, w // 2, 1, c, seed=2)
            residual = coarse.expand(-1, -1, -1, -1, 2, -1, 2, -1)
        bias, weight = self.normal(device, c, seed=3), self.normal(device, c, seed=4)
        cache = self.normal(device, b, _HISTORY, h, w, c, seed=5)
        return self.normal(device, b, t, h, w, c), bias, residual, weight, cache

    def inputs_to_plan(self) -> Inputs:
        return self.inputs(torch.device("meta"))

    def comparable(self, result: tuple[Tensor, ...]) -> Tensor:
        return torch.cat(result, 1)

    def truth(self, inputs: Inputs) -> Truth:
        wide = (None if value is None else value.double() for value in inputs)
        return Truth(self.comparable(_eager(*wide)), self.dtype, _ABSOLUTE_ERROR / self._max_ulp)

    @property
    def _max_ulp(self) -> int:
        return _MAX_FP32_ULP if self.dtype == torch.float32 else 1

    @property
    def tolerance(self) -> str:
        return f"{self._max_ulp} ULP"

    def tolerance_used(self, errors: Errors, inputs: Inputs, truth: Truth) -> float:
        return errors.max_ulp / self._max_ulp

    def ours(self, inputs: Inputs) -> Calls:
        op, (x, bias, residual, weight, cache) = find_op(self.family, self.op), inputs
        keep_sum = residual is not None
        return Calls(lambda: op(x, bias, residual, weight, True, cache, _HISTORY, 0, keep_sum))

    def eager(self, inputs: Inputs) -> Calls:
        return Calls(lambda: _eager(*inputs))

    def peers(self) -> dict[str, Binder]:
        return {COMPILED: _compile}


def _compile(inputs: Inputs) -> Calls:
    compiled = peers.compiled(_eager, inputs)
    return Calls(lambda: compiled(*inputs))
