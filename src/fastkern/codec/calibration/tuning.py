"""Tunes the rows' scales and the norms' gains, so that the outputs near the dense model's."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fastkern.codec.calibration.batches import Batch
from fastkern.codec.calibration.teacher import Teacher, main_output
from fastkern.codec.calibration.working_copy import device_of
from fastkern.runtime.indexing import cdiv

DEFAULT_EPOCHS = 1
_BATCHES_PER_HELD_OUT = 8
_MIN_BATCHES = 4
# Adam's learning rate at 2 bits. It follows the error that there is to mend.
_RATE, _RATE_PER_BIT = 3e-3, 1 / 3


class Factors(NamedTuple):
    """What to multiply by: each layer's rows by its name, and each gain by its parameter's."""

    rows: dict[str, Tensor]
    gains: dict[str, Tensor]


def _scale_rows(factors: Tensor, layer: nn.Module, _: object, output: Tensor) -> Tensor:
    # In 16 bits, a factor this close to 1 would be rounded to it.
    bias = 0 if layer.bias is None else layer.bias
    return torch.addcmul(output, output - bias, (factors - 1).to(output.dtype))  # type: ignore[operator]


def steps(batches: int, epochs: int) -> int:
    """How many times `tune` runs the model."""
    if batches < _MIN_BATCHES or not epochs:
        return 0
    held_out = cdiv(batches, _BATCHES_PER_HELD_OUT)
    return epochs * batches - (epochs - 2) * held_out


def tune(
    model: nn.Module,
    rows: Mapping[str, Tensor],
    gains: Sequence[str],
    teachers: Sequence[tuple[Batch, Teacher]],
    device: torch.device,
    bits: float,
    epochs: int,
    seed: int,
    advance: Callable[[], object],
) -> Factors | None:
    """Returns factors that do better on held-out batches, if it finds any.

    `rows` maps the names of linear layers to their row scales, and `gains` names parameters.
    `bits` is the mean of the quantised weights.
    """
    if not steps(len(teachers), epochs) or not (rows or gains):
        return None
    parameters = {name: model.get_parameter(name) for name in gains}
    layers = {name: model.get_submodule(name) for name in rows}
    factors = Factors(
        {name: torch.ones_like(rows[name], device=device_of(layers[name])) for name in rows},
        {name: torch.ones_like(gain, dtype=torch.float32) for name, gain in parameters.items()},
    )

    def loss(batch: Batch, teacher: Teacher) -> Tensor:
        scaled = {name: (p * factors.gains[name]).to(p.dtype) for name, p in parameters.items()}
        call = partial(torch.func.functional_call, model, scaled)
        output = main_output(batch.run(lambda *args, **kwargs: call(args, kwargs), device), batch)
        assert output is not None
        advance()
        return teacher.loss(output.rows)

    held_out = teachers[::_BATCHES_PER_HELD_OUT]
    training = [pair for n, pair in enumerate(teachers) if n % _BATCHES_PER_HELD_OUT]
    generator = torch.Generator().manual_seed(seed)
    order = torch.cat([torch.randperm(len(training), generator=generator) for _ in range(epochs)])
    tuned = [factor.requires_grad_() for kind in factors for factor in kind.values()]
    optimizer = torch.optim.Adam(tuned, _RATE * _RATE_PER_BIT ** (bits - 2), betas=(0.9, 0.99))
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, len(order))
    with ExitStack() as hooks:
        for name, layer in layers.items():
            hook = partial(_scale_rows, factors.rows[name])
            hooks.enter_context(layer.register_forward_hook(hook))
        before = sum(float(loss(*pair)) for pair in held_out)
        for number in order.tolist():
            with torch.enable_grad():
                loss(*training[number]).backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        after = sum(float(loss(*pair)) for pair in held_out)
    return factors if after < before else None
