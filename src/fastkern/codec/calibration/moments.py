"""The second moments of a layer's inputs, and the weight that best makes up for their errors."""

from __future__ import annotations

import torch
from torch import Tensor

from fastkern.codec import feedback
from fastkern.codec.calibration.recording import check_finite

_SHRINKAGE = 1.0
# The whole fit would learn the calibration data by heart.
_RIDGE, _SHARE_OF_FIT = 0.2, 0.6
_ROWS_AT_ONCE = 4096


class Moments:
    """Sums over the inputs x̃ that one weight gets in the model quantised so far."""

    def __init__(self, name: str, weight: Tensor) -> None:
        self.name, self.weight, self.tokens = name, weight, 0
        self._products = weight.new_zeros(weight.shape[1], weight.shape[1], dtype=torch.float32)
        self._output_errors: Tensor | None = None

    def add(self, inputs: Tensor, output_errors: Tensor | None = None) -> None:
        """`output_errors` is what the dense weight's outputs for these inputs lack."""
        inputs = inputs.float()
        self.tokens += len(inputs)
        self._products.addmm_(inputs.T, inputs)
        if output_errors is not None:
            if self._output_errors is None:
                self._output_errors = self._products.new_zeros(self.weight.shape)
            self._output_errors.addmm_(output_errors.T, inputs)

    def hessian(self) -> Tensor:
        """With few tokens, most of what seems a correlation is chance, and so counts for less."""
        check_finite(f"the products of the inputs of {self.name}", self._products)
        hessian = self._products.clone()
        diagonal, share = hessian.diagonal(), _SHRINKAGE * len(hessian) / self.tokens
        diagonal += share * (diagonal + feedback.typical_entry(hessian))
        return hessian

    def compensated_weight(self) -> Tensor:
        """The least-squares fit from x̃ to the dense model's outputs, drawn towards the weight."""
        if self._output_errors is None:
            return self.weight
        check_finite(f"the outputs of {self.name}", self._output_errors)
        hessian, divisor = feedback.damped(self.hessian())
        hessian.diagonal().mul_(1 + _RIDGE).add_(_RIDGE)
        factor, compensated = feedback.cholesky(hessian), self.weight.to(torch.float32, copy=True)
        for rows, errors in zip(
            compensated.split(_ROWS_AT_ONCE), self._output_errors.split(_ROWS_AT_ONCE), strict=True
        ):
            rows += _SHARE_OF_FIT * torch.cholesky_solve(errors.T.double() / divisor, factor).T
        return compensated
