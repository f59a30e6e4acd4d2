"""Cuts a model into blocks, and brings them to the device one at a time."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain

import torch
from torch import Tensor, nn

_SEQUENCES = nn.ModuleList, nn.Sequential


def find_blocks(model: nn.Module, weights: Mapping[nn.Module, int]) -> list[nn.Module]:
    """The items of the model's lists of layers, and what holds a target outside those lists.

    `weights` maps each target's module to its number of weights.
    """

    def held(module: nn.Module) -> int:
        return sum(weights.get(part, 0) for part in module.modules())

    def has_layers(module: nn.Module) -> bool:
        return any(isinstance(part, _SEQUENCES) and held(part) for part in module.modules())

    def within(module: nn.Module, is_item: bool) -> Iterator[nn.Module]:
        is_called = not isinstance(module, nn.ModuleList | nn.ModuleDict)
        is_stack = has_layers(module) and (not is_item or 2 * held(module) > sum(weights.values()))
        if is_stack or not is_called:
            for child in module.children():
                yield from within(child, isinstance(module, _SEQUENCES))
        elif is_item or held(module):
            yield module

    return list(dict.fromkeys(within(model, is_item=False)))


def _tensors(module: nn.Module) -> Iterator[Tensor]:
    return chain(module.parameters(), module.buffers())


@contextmanager
def _moved(tensors: Iterable[Tensor], device: torch.device | None) -> Iterator[None]:
    originals = [(tensor, tensor.data) for tensor in tensors]
    try:
        for tensor, data in originals:
            tensor.data = data.to(device)
        yield
    finally:
        for tensor, data in originals:
            tensor.data = data


@contextmanager
def on_device(module: nn.Module, device: torch.device | None) -> Iterator[None]:
    """Nothing is copied back. With no device, the module stays where it is."""
    with _moved(_tensors(module), device):
        yield


@contextmanager
def streamed(
    model: nn.Module, blocks: Sequence[nn.Module], device: torch.device | None
) -> Iterator[None]:
    """Each block is on the device while it runs, and the rest of the model throughout."""
    outside = [
        tensor
        for module in _outside(model, set(blocks))
        for tensor in chain(module.parameters(False), module.buffers(False))
    ]
    with _moved(outside, device), ExitStack() as hooks:
        running: list[ExitStack] = []

        def enter(block: nn.Module, _: object) -> None:
            running.append(ExitStack())
            running[-1].enter_context(on_device(block, device))

        for block in blocks:
            hooks.enter_context(block.register_forward_pre_hook(enter))
            leave = block.register_forward_hook(lambda *_: running.pop().close(), always_call=True)
            hooks.enter_context(leave)
        yield


def _outside(module: nn.Module, blocks: set[nn.Module]) -> Iterator[nn.Module]:
    if module not in blocks:
        yield module
        for child in module.children():
            yield from _outside(child, blocks)
