"""Runs one block on its recorded calls, both dense and as quantised so far."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastkern.codec.calibration.batches import map_tensors, tensors_in
from fastkern.codec.calibration.moments import Moments
from fastkern.codec.calibration.recording import Activation, Block, Call
from fastkern.codec.calibration.working_copy import working_copy
from fastkern.codec.targets import LinearTarget, Target

_FIT_TOLERANCE = 0.1
# A token counts for more once its squared norm is this many times the median.
_USUAL_NORM, _MAX_IMPORTANCE = 2, 100


class _Enough(Exception):
    """Ends a block's call once the layers of interest have been reached."""


class _Trace(NamedTuple):
    """What a call gave its block and some of its layers, and what others of them put out."""

    first_input: Tensor | None
    arguments: dict[str, list[Any]]
    outputs: dict[str, Tensor]


def _arguments(call: Call, is_dense: bool) -> tuple[Any, Any]:
    def fetch(activation: Activation) -> Tensor:
        stored = activation.dense if is_dense else activation.quantized
        assert stored is not None
        return stored.to(activation.device, copy=True)

    args, kwargs = map_tensors(fetch, call.arguments, Activation)
    return args, kwargs


def _sink_importance(stream: Tensor) -> Tensor:
    """Attention sinks are the tokens of massive norm, and all others read their keys and values."""
    squares = stream.float().square().sum(1)
    return (squares / (_USUAL_NORM * squares.median())).nan_to_num(1, 1).clamp(1, _MAX_IMPORTANCE)


class Replay:
    """A block, and a copy of it whose weights are overwritten as they are quantised."""

    def __init__(self, block: Block) -> None:
        self.block, self.quantized = block, working_copy(block.module)
        self.copies = dict(zip(block.module.modules(), self.quantized.modules(), strict=True))
        self._residual_writers = self._find_residual_writers()

    def _trace(
        self, call: Call, is_dense: bool, inputs: Sequence[Target], outputs: Sequence[Target]
    ) -> tuple[_Trace, Any]:
        args, kwargs = _arguments(call, is_dense)
        first = next(tensors_in((args, kwargs)), None)
        trace = _Trace(None if first is None else first.clone(), defaultdict(list), {})

        def keep_input(name: str, _: nn.Module, *arguments: Any) -> None:
            trace.arguments[name].append(map_tensors(torch.clone, arguments))
            if all(len(trace.arguments[t.name]) >= call.uses[t.name] for t in inputs):
                raise _Enough

        def keep_output(name: str, _: nn.Module, __: Any, output: Tensor) -> None:
            trace.outputs[name] = output.clone()

        def layer(target: Target) -> nn.Module:
            module: nn.Module = target.module if is_dense else self.copies[target.module]
            return module

        with ExitStack() as hooks, suppress(_Enough):
            for target in inputs:
                hook = partial(keep_input, target.name)
                hooks.enter_context(layer(target).register_forward_pre_hook(hook, with_kwargs=True))
            for target in outputs:
                hook = partial(keep_output, target.name)
                hooks.enter_context(layer(target).register_forward_hook(hook))
            return trace, (self.block.module if is_dense else self.quantized)(*args, **kwargs)
        return trace, None

    def _find_residual_writers(self) -> list[Target]:
        """The layers whose outputs, added to the block's input, make its output."""
        call = self.block.calls[0]
        linear = [target for target in self.block.targets if isinstance(target, LinearTarget)]
        trace, result = self._trace(call, True, [], [t for t in linear if call.uses[t.name] == 1])
        before, after = trace.first_input, next(tensors_in(result), None)
        if before is None or after is None or before.shape != after.shape or not before.ndim:
            return []
        fitting = [t for t in linear if trace.outputs.get(t.name, before[:0]).shape == before.shape]
        terms = [after - before, *(trace.outputs[target.name] for target in fitting)]
        change, *parts = (call.batch.without_padding(term).double().flatten() for term in terms)
        if not parts or not torch.stack([change, *parts]).isfinite().all():
            return []
        basis = torch.stack(parts)
        shares = (torch.linalg.pinv(basis @ basis.T) @ (basis @ change) > 0.5).double()
        if (change - shares @ basis).norm() > _FIT_TOLERANCE * change.norm():
            return []
        return [target for target, share in zip(fitting, shares, strict=True) if share]

    def moments(self, targets: Sequence[Target], compensate: bool) -> dict[str, list[Moments]]:
        """For each weight of each target, over all calls."""
        writers = {writer.name for writer in self._residual_writers}
        found = {
            t.name: [Moments(t.name, weight, t.name in writers) for weight in t.weights]
            for t in targets
        }
        # In a block of attention and an MLP, the first layers make the keys and values.
        readers = {t.name for t in self.block.groups[0]} - writers if len(writers) > 1 else set()
        for call in self.block.calls:
            if not (used := [target for target in targets if call.uses[target.name]]):
                continue
            quantized, _ = self._trace(call, False, used, self._residual_writers)
            dense = self._trace(call, True, used, self._residual_writers)[0] if compensate else None
            for target in used:
                for use, arguments in enumerate(quantized.arguments[target.name]):
                    inputs = target.inputs(*map_tensors(call.batch.without_padding, arguments))
                    errors = dense and self._errors(call, target, use, dense, quantized)
                    importance = None
                    if dense and errors is not None and target.name in readers:
                        assert dense.first_input is not None
                        importance = _sink_importance(call.batch.without_padding(dense.first_input))
                    for moments, rows in zip(found[target.name], inputs, strict=True):
                        moments.add(rows, errors, importance)
        return found

    def _errors(
        self, call: Call, target: Target, use: int, dense: _Trace, quantized: _Trace
    ) -> Tensor | None:
        """Those of the layer's input or, for a writer, of the residual stream, where known."""
        if not isinstance(target, LinearTarget) or len(dense.arguments[target.name]) <= use:
            return None
        exact, x = (next(tensors_in(t.arguments[target.name][use])) for t in (dense, quantized))
        before = dense.first_input
        # Behind a router, the rows may be those of other tokens.
        if before is None or exact.shape != x.shape or x.shape[:-1] != before.shape[:-1]:
            return None
        errors = exact - x
        writers = [writer.name for writer in self._residual_writers]
        if target.name in writers:
            assert quantized.first_input is not None
            errors = F.linear(errors, target.weights[0].to(x.dtype)).float()
            # What it adds to the residual stream can also undo the errors already in that.
            errors += before - quantized.first_input
            for name in writers[: writers.index(target.name)]:
                if name in dense.outputs and name in quantized.outputs:
                    errors += dense.outputs[name] - quantized.outputs[name]
        return call.batch.without_padding(errors)

    def finish(self, with_quantized: bool) -> None:
        """Computes what later blocks take from this one, and frees its inputs."""
        while self.block.calls:
            call = self.block.calls.pop()
            dense = tensors_in(self._trace(call, True, [], [])[1])
            for output, tensor in zip(call.outputs, dense, strict=True):
                output.dense = output.quantized = tensor.cpu()
            if with_quantized:
                quantized = tensors_in(self._trace(call, False, [], [])[1])
                for output, tensor in zip(call.outputs, quantized, strict=True):
                    output.quantized = tensor.cpu()
