"""Measures how much the model's output would suffer from each layer's quantisation.

To second order, that is the power of the error at the layer's output, times the mean square of
the gradient there of a label that the model draws itself.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from statistics import fmean

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastkern.codec import feedback
from fastkern.codec.calibration.batches import Batch
from fastkern.codec.calibration.blocks import on_device, streamed
from fastkern.codec.calibration.moments import Moments
from fastkern.codec.calibration.recording import Block
from fastkern.codec.calibration.replay import Replay
from fastkern.codec.calibration.teacher import Output, draw_classes, main_output
from fastkern.codec.calibration.working_copy import device_of
from fastkern.codec.targets import Target

_GRADIENT_BATCHES = 8


def _error_power(moments: Moments) -> float:
    """Of a weight's outputs, summed over the tokens, for a relative squared error of 1."""
    if not moments.tokens:
        return 0.0
    # Error feedback leaves the geometric mean of the Hessian's eigenvalues.
    hessian, divisor = feedback.damped(moments.hessian())
    geometric_mean = feedback.cholesky(hessian).diagonal().log().mean().mul(2).exp() * divisor
    return float(geometric_mean * moments.weight.double().square().sum())


def _signal_power(moments: Moments) -> float:
    weight = moments.weight.float()
    return float((weight @ moments.hessian() * weight).sum()) if moments.tokens else 0.0


def _random_loss(output: Output, generator: torch.Generator) -> Tensor:
    """The outer product of its gradient is, on average, the Hessian of the teacher's loss."""
    rows = output.rows.float()
    if not output.is_logits:
        return (rows * torch.randn(rows.shape, generator=generator).to(rows)).sum()
    return F.cross_entropy(rows, draw_classes(rows, generator), reduction="sum")


class _Probes:
    """Sums the squares of each layer's outputs, and takes the mean square of their gradients."""

    def __init__(self) -> None:
        self.batch = Batch((), {})
        self.output_powers: dict[str, float] = defaultdict(float)
        self.gradient_powers: dict[str, list[float]] = defaultdict(list)

    def watch(self, name: str, _: nn.Module, __: object, output: Tensor) -> Tensor:
        self.output_powers[name] += float(self._squares(output.detach()).sum())
        watched = output + output.new_zeros((), requires_grad=True)
        watched.register_hook(partial(self._note_gradient, name))
        return watched

    def _note_gradient(self, name: str, gradient: Tensor) -> None:
        self.gradient_powers[name].append(float(self._squares(gradient).mean().nan_to_num()))

    def _squares(self, tensor: Tensor) -> Tensor:
        return self.batch.without_padding(tensor).float().square()


def _probe(
    model: nn.Module,
    blocks: Sequence[Block],
    targets: Sequence[Target],
    batches: Sequence[Batch],
    device: torch.device | None,
    seed: int,
) -> _Probes:
    probes, generator = _Probes(), torch.Generator().manual_seed(seed)
    with ExitStack() as stack, torch.enable_grad():
        stack.enter_context(streamed(model, [block.module for block in blocks], device))
        if device:
            # The backward pass would otherwise keep every block's weights on the device.
            stack.enter_context(torch.autograd.graph.save_on_cpu())
        for target in targets:
            watch = partial(probes.watch, target.name)
            stack.enter_context(target.module.register_forward_hook(watch))
        for probes.batch in batches:
            result = probes.batch.run(model, device or device_of(model))
            output = main_output(result, probes.batch)
            if output is None or not output.rows.requires_grad:
                raise ValueError(
                    "bits may lie between 2, 3 and 4 only for a model whose output has a "
                    f"gradient, got a {type(result).__name__} with none"
                )
            _random_loss(output, generator).backward()
    return probes


def _error_powers(block: Block, output_powers: Mapping[str, float]) -> dict[str, float]:
    replay, found = Replay(block), {}
    for name, moments in replay.moments(block.targets, compensate=False).items():
        found[name] = sum(map(_error_power, moments))
        if len(moments) > 1 and found[name]:
            # Weights within a layer, as in experts, pass on their relative error.
            found[name] *= output_powers.get(name, 0.0) / sum(map(_signal_power, moments))
    replay.finish(with_quantized=False)
    return found


def sensitivities(
    model: nn.Module,
    blocks: Sequence[Block],
    batches: Sequence[Batch],
    device: torch.device | None,
    seed: int,
) -> dict[str, float]:
    """By the name of each target that the blocks use. It uses up their calls."""
    targets = [target for block in blocks for target in block.targets]
    probed = batches[:_GRADIENT_BATCHES]
    probes = _probe(model, blocks, targets, probed, device, seed)
    error_powers: dict[str, float] = {}
    share = len(probed) / len(batches)
    output_powers = {name: power / share for name, power in probes.output_powers.items()}
    for block in blocks:
        with on_device(block.module, device):
            error_powers |= _error_powers(block, output_powers)
    return {
        name: power * fmean(probes.gradient_powers[name] or [0.0])
        for name, power in error_powers.items()
    }
