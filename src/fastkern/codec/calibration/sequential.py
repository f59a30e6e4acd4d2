"""Quantises one block after another, each for the inputs that it will really get."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import chain

import torch

from fastkern.codec.calibration.blocks import on_device
from fastkern.codec.calibration.moments import Moments
from fastkern.codec.calibration.recording import Block
from fastkern.codec.calibration.replay import Replay
from fastkern.codec.checkpoint import Checkpoint
from fastkern.codec.encoder import Encoder, PackedWeight
from fastkern.codec.ops import DEQUANTIZE
from fastkern.codec.targets import Target
from fastkern.runtime.indexing import cdiv

# Each pass runs the block again, so in a block of many layers neighbours share one.
_MAX_PASSES = 8


def overwrite(target: Target, packed: Sequence[PackedWeight]) -> None:
    """Gives a working copy's dense layer the values of the packed weights, in new memory."""
    for parameter in target.module.parameters():
        parameter.data = parameter.data.clone()
    for weight, stored in zip(target.weights, packed, strict=True):
        weight.copy_(DEQUANTIZE(*stored.to(weight.device), weight.new_empty(0)))


def _passes(groups: list[list[Target]]) -> list[list[Target]]:
    size = max(cdiv(len(groups), _MAX_PASSES), 1)
    return [list(chain(*groups[start : start + size])) for start in range(0, len(groups), size)]


def _encode(encoder: Encoder, moments: Moments, advance: Callable[[int], object]) -> PackedWeight:
    if not moments.tokens:
        return encoder.encode(moments.weight, advance)
    return encoder.encode(moments.compensated_weight(), advance, moments.hessian())


def _quantize_block(
    block: Block,
    encoders: Mapping[str, Encoder],
    checkpoint: Checkpoint,
    advance: Callable[[int], object],
) -> dict[str, list[PackedWeight]]:
    replay, done = Replay(block), {}
    for targets in _passes(block.groups):
        for target in targets:
            if stored := checkpoint.read(target.name):
                done[target.name] = stored
                advance(target.size)
        waiting = [target for target in targets if target.name not in done]
        for name, moments in replay.moments(waiting, compensate=True).items():
            done[name] = [_encode(encoders[name], each, advance).to("cpu") for each in moments]
            checkpoint.write(name, done[name])
        for target in targets:
            overwrite(replace(target, module=replay.copies[target.module]), done[target.name])
    replay.finish(with_quantized=True)
    return done


def quantize_blocks(
    blocks: Sequence[Block],
    encoders: Mapping[str, Encoder],
    device: torch.device | None,
    checkpoint: Checkpoint,
    advance: Callable[[int], object],
) -> dict[str, list[PackedWeight]]:
    """The packed weights, on the CPU, of each target that the blocks use."""
    done: dict[str, list[PackedWeight]] = {}
    for block in blocks:
        with on_device(block.module, device):
            done |= _quantize_block(block, encoders, checkpoint, advance)
    return done
