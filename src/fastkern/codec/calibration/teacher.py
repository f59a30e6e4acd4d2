"""What the dense model put out for a batch, and how far another output is from it."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastkern.codec.calibration.batches import Batch, tensors_in

# Whole distributions would take gigabytes, so the other classes are lumped into one.
_TOP_CLASSES = 256
_MIN_PROBABILITY = 1e-6


class Output(NamedTuple):
    """The rows `(positions, width)` of a model's main output."""

    rows: Tensor
    is_logits: bool


def main_output(result: Any, batch: Batch) -> Output | None:
    """The result's `logits`, or else its first floating-point tensor that is no scalar."""
    logits = getattr(result, "logits", None)
    if isinstance(logits, Tensor) and logits.shape[-1] > 1:
        return Output(batch.without_padding(logits), is_logits=True)
    floats = (t for t in tensors_in(result) if t.is_floating_point() and t.ndim and t.numel())
    first = next(floats, None)
    return None if first is None else Output(batch.without_padding(first), is_logits=False)


def draw_classes(logits: Tensor, generator: torch.Generator) -> Tensor:
    """A class for each row. It takes one number a row from a generator on the CPU."""
    cumulative = logits.detach().softmax(1, dtype=torch.float32).cumsum(1)
    drawn = 1 - torch.rand(len(logits), 1, generator=generator).to(cumulative)
    return torch.searchsorted(cumulative, drawn * cumulative[:, -1:])[:, 0]


def _lumped(logits: Tensor, classes: Tensor) -> Tensor:
    top = logits.log_softmax(1, dtype=torch.float32).gather(1, classes)
    rest = (1 - top.exp().sum(1, keepdim=True)).clamp(min=_MIN_PROBABILITY)
    return torch.cat([top, rest.log()], 1)


class Teacher:
    """Keeps one output of the dense model, on the CPU."""

    def __init__(self, output: Output) -> None:
        self._classes, expected = None, output.rows
        if output.is_logits:
            classes = expected.topk(min(_TOP_CLASSES, expected.shape[1]), sorted=False).indices
            self._classes, expected = classes.cpu(), _lumped(expected, classes)
        self._expected = expected.to("cpu", torch.float32)

    def loss(self, rows: Tensor) -> Tensor:
        """The KL divergence for logits and the squared error otherwise, summed over the rows."""
        expected = self._expected.to(rows.device)
        if self._classes is None:
            return F.mse_loss(rows.float(), expected, reduction="sum")
        found = _lumped(rows, self._classes.to(rows.device))
        return F.kl_div(found, expected, reduction="sum", log_target=True)
