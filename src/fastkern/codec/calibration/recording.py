"""Runs the dense model once, and notes what is needed to run each block by itself."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from fastkern.codec.calibration.batches import Batch, map_tensors, tensors_in
from fastkern.codec.calibration.blocks import streamed
from fastkern.codec.calibration.teacher import Teacher, main_output
from fastkern.codec.calibration.working_copy import device_of
from fastkern.codec.targets import Target


@dataclass
class Activation:
    """A tensor that enters a block, in the dense model and in the one quantised so far.

    Both wait on the CPU. Where a block computes them, they are None until it has run.
    """

    device: torch.device
    dense: Tensor | None = None
    quantized: Tensor | None = None


@dataclass
class Call:
    """One call of a block.

    Attributes:
        batch: The model's input.
        arguments: `(args, kwargs)`, with an `Activation` for each tensor.
        outputs: One for each tensor of the result.
        uses: How often it calls each target.
    """

    batch: Batch
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    outputs: list[Activation] = field(default_factory=list)
    uses: Counter[str] = field(default_factory=Counter)


@dataclass
class Block:
    """A module that can run by itself.

    Attributes:
        module: Part of the model.
        groups: Its targets in the order of their use. Those of a group read the same tensor.
        calls: For all batches.
    """

    module: nn.Module
    groups: list[list[Target]] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)

    @property
    def targets(self) -> list[Target]:
        return [target for group in self.groups for target in group]


class Recording(NamedTuple):
    """The blocks in the order of their first call, and the dense output for each batch."""

    blocks: list[Block]
    teachers: list[tuple[Batch, Teacher]]


class _Seen(NamedTuple):
    activation: Activation
    values: Tensor
    ready_after: int


class _Recorder:
    def __init__(self) -> None:
        self.blocks: dict[nn.Module, Block] = {}
        self.batch = Batch((), {})
        self._running: list[nn.Module] = []
        self._seen: WeakIdKeyDictionary = WeakIdKeyDictionary()
        self._grouped: set[str] = set()
        self._last_input: Tensor | None = None

    def _activation(self, tensor: Tensor, position: int) -> Activation:
        seen = self._seen.get(tensor)
        # The model may have changed the tensor in place since.
        if seen and seen.ready_after < position and torch.equal(seen.values.to(tensor), tensor):
            found: Activation = seen.activation
            return found
        values = tensor.to("cpu", copy=True)
        stored = Activation(tensor.device, values, values)
        self._seen[tensor] = _Seen(stored, values, -1)
        return stored

    def enter(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        self._running.append(module)
        if len(self._running) == 1:
            block = self.blocks.setdefault(module, Block(module))
            activation = partial(self._activation, position=list(self.blocks).index(module))
            block.calls.append(Call(self.batch, map_tensors(activation, (args, kwargs))))
            self._last_input = None

    def leave(self, module: nn.Module, _: Any, result: Any) -> None:
        self._running.pop()
        if self._running:
            return
        position = list(self.blocks).index(module)
        for tensor in tensors_in(result):
            output = Activation(tensor.device)
            self.blocks[module].calls[-1].outputs.append(output)
            self._seen[tensor] = _Seen(output, tensor.clone(), position)

    def use(self, target: Target, _: nn.Module, args: Any, kwargs: Any) -> None:
        block, x = self.blocks[self._running[0]], next(tensors_in((args, kwargs)))
        check_finite(f"the input of {target.name}", self.batch.without_padding(x))
        block.calls[-1].uses[target.name] += 1
        if target.name not in self._grouped:
            self._grouped.add(target.name)
            if x is not self._last_input or not block.groups:
                block.groups.append([])
            block.groups[-1].append(target)
        self._last_input = x


def check_finite(what: str, values: Tensor) -> None:
    # One sum is much quicker than a test of each value, and in float64 it cannot overflow.
    if not values.sum(dtype=torch.float64).isfinite():
        bad = int((~values.isfinite()).sum())
        raise ValueError(
            f"calibration must give finite activations, got {bad} NaN or infinite values in {what}"
        )


def record(
    model: nn.Module,
    blocks: Sequence[nn.Module],
    targets: Sequence[Target],
    batches: Sequence[Batch],
    device: torch.device | None,
    advance: Callable[[], object],
) -> Recording:
    """A tensor that goes from one block to a later one is not stored, but computed again."""
    recorder, teachers = _Recorder(), []
    # A target that is called from outside any block is a block itself.
    blocks = list(dict.fromkeys([*blocks, *(target.module for target in targets)]))
    with streamed(model, blocks, device), ExitStack() as hooks:
        for module in blocks:
            hooks.enter_context(module.register_forward_pre_hook(recorder.enter, with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(recorder.leave))
        for target in targets:
            use = partial(recorder.use, target)
            hooks.enter_context(target.module.register_forward_pre_hook(use, with_kwargs=True))
        for batch in batches:
            recorder.batch = batch
            if output := main_output(batch.run(model, device or device_of(model)), batch):
                teachers.append((batch, Teacher(output)))
            advance()
    return Recording(list(recorder.blocks.values()), teachers)
