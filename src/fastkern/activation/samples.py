"""Valid arguments for each activation. `width` is the output's."""

from __future__ import annotations

import torch
from torch import Tensor

from fastkern.runtime.registry import TensorFactory


def ungated(make: TensorFactory, *, rows: int = 4, width: int = 128) -> tuple[Tensor]:
    return (make.normal(rows, width),)


def gated(make: TensorFactory, *, rows: int = 4, width: int = 128) -> tuple[Tensor]:
    return (make.normal(rows, 2 * width),)


def silu_and_mul_quant(
    make: TensorFactory, *, rows: int = 4, width: int = 128
) -> tuple[Tensor, Tensor]:
    return make.normal(rows, 2 * width), make.place(torch.ones(1, dtype=torch.float32))


def fatrelu_and_mul(
    make: TensorFactory, *, rows: int = 4, width: int = 128, threshold: float = 0.25
) -> tuple[Tensor, float]:
    return make.normal(rows, 2 * width), threshold


def swigluoai_and_mul(
    make: TensorFactory,
    *,
    rows: int = 4,
    width: int = 128,
    alpha: float = 1.702,
    limit: float = 1.5,
) -> tuple[Tensor, float, float]:
    return make.normal(rows, 2 * width), alpha, limit
