"""The second moments of a layer's inputs, and the weight that best makes up for their errors."""

from __future__ import annotations

import torch
from torch import Tensor

from fastkern.codec import feedback
from fastkern.codec.calibration.recording import check_finite

_SHRINKAGE = 1.0
# The whole fit would learn the data by heart, above all where the errors are a residual stream's.
_RIDGE, _RESIDUAL_RIDGE, _SHARE_OF_FIT = 0.05, 0.45, 0.9
# A token counts for less once its squared error is this many times the median.
_MAX_ERROR = 4
_ROWS_AT_ONCE = 4096
_BANDS, _MIN_BAND = 6, 192


def _outlier_weights(errors: Tensor) -> Tensor:
    """One token whose activations become massive in only one model would else decide the fit."""
    squares = errors.square().sum(1)
    limit = _MAX_ERROR * squares.where(squares > 0, torch.nan).nanmedian()
    return torch.where(squares > limit, limit / squares, 1.0)


class Moments:
    """Sums over the inputs x̃ that one weight gets in the model quantised so far.

    The errors to make up for are those of x̃ or, with `writes_residual`, those that the dense
    weight would leave in the residual stream.
    """

    def __init__(self, name: str, weight: Tensor, writes_residual: bool = False) -> None:
        self.name, self.weight, self.tokens = name, weight, 0
        self._writes_residual = writes_residual
        self._products = weight.new_zeros(weight.shape[1], weight.shape[1], dtype=torch.float32)
        self._error_products: Tensor | None = None

    def add(
        self, inputs: Tensor, errors: Tensor | None = None, importance: Tensor | None = None
    ) -> None:
        """Each has a row for each token. `errors` is the dense model's value less the present."""
        inputs = weighted = inputs.float()
        if not len(inputs):
            return
        self.tokens += len(inputs)
        if errors is not None:
            errors, width = errors.float(), inputs.shape[1]
            weights = _outlier_weights(errors) * (1 if importance is None else importance)
            weighted = inputs * weights[:, None]
            if self._error_products is None:
                self._error_products = inputs.new_zeros(errors.shape[1], width)
            self._error_products.addmm_(errors.T, weighted)
        # The products are symmetric, so little above the diagonal is computed.
        size = max(inputs.shape[1] // _BANDS, _MIN_BAND)
        for start in range(0, inputs.shape[1], size):
            end = start + size
            self._products[start:end, :end].addmm_(weighted[:, start:end].T, inputs[:, :end])

    def hessian(self) -> Tensor:
        """With few tokens, most of what seems a correlation is chance, and so counts for less."""
        check_finite(f"the products of the inputs of {self.name}", self._products)
        hessian = self._products.tril().add_(self._products.tril(-1).T)
        diagonal, share = hessian.diagonal(), _SHRINKAGE * len(hessian) / self.tokens
        diagonal += min(share, 1) * diagonal + share * feedback.typical_entry(hessian)
        return hessian

    def compensated_weight(self) -> Tensor:
        """The least-squares fit from x̃ to the dense model's outputs, drawn towards the weight."""
        if self._error_products is None:
            return self.weight
        check_finite(f"the outputs of {self.name}", self._error_products)
        hessian, divisor = feedback.damped(self.hessian())
        ridge = _RESIDUAL_RIDGE if self._writes_residual else _RIDGE
        hessian.diagonal().mul_(1 + ridge).add_(ridge)
        factor, compensated = feedback.cholesky(hessian), self.weight.to(torch.float32, copy=True)
        errors = self._error_products
        errors = errors if self._writes_residual else compensated @ errors
        for rows, own in zip(
            compensated.split(_ROWS_AT_ONCE), errors.split(_ROWS_AT_ONCE), strict=True
        ):
            rows += _SHARE_OF_FIT * torch.cholesky_solve(own.T.double() / divisor, factor).T
        return compensated
