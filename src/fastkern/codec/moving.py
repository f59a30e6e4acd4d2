"""Lets a module's packed buffers follow its moves and escape its casts."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from fastkern.runtime.torch_compat import buffers_of


def _follow_move(tensor: Tensor, convert: Callable[[Tensor], Tensor]) -> Tensor:
    """A tensor that need not move is returned."""
    data = tensor.view(torch.uint8)
    converted = convert(data)
    if converted is data:
        return tensor
    is_cast = converted.dtype != torch.uint8
    return tensor.to(converted.device) if is_cast else converted.view(tensor.dtype)


@contextmanager
def moved_but_not_cast(
    module: nn.Module, names: Iterable[str], convert: Callable[[Tensor], Tensor]
) -> Iterator[None]:
    """Hides these buffers while `convert` is applied to the module, and then moves them alike."""
    held = buffers_of(module)
    packed = {name: held[name] for name in names if name in held}
    held.update(dict.fromkeys(packed))
    try:
        yield
        for name, tensor in packed.items():
            packed[name] = _follow_move(tensor, convert)
    finally:
        held.update(packed)
