"""A copy of a model that can be hooked, moved and changed while the original stays as it is."""

from __future__ import annotations

import copy
from itertools import chain
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from fastkern.runtime.torch_compat import is_compiled


def working_copy(model: nn.Module, device: torch.device | None = None) -> nn.Module:
    """A copy in evaluation mode that needs no gradient. It shares the memory of every matrix, so
    those may be replaced but never written.

    If it is to run on a CPU it is in fp32, as few CPUs multiply quickly in 16 bits. `device` is
    where it will run; by default, where its first parameter is.
    """
    copies: dict[int, Any] = {}
    for module in model.modules():
        held = chain(module.parameters(False), module.buffers(False), vars(module).values())
        for tensor in held:
            if isinstance(tensor, Tensor) and not nn.parameter.is_lazy(tensor):
                data = tensor.detach() if tensor.ndim > 1 else tensor.detach().clone()
                is_parameter = isinstance(tensor, nn.Parameter)
                copies[id(tensor)] = nn.Parameter(data, False) if is_parameter else data
    copied = copy.deepcopy(model, copies).eval()
    for module, twin in zip(model.modules(), copied.modules(), strict=True):
        # After `model.forward = torch.compile(model.forward)`, the copy would run the original.
        forward: Any = vars(module).get("forward")
        if is_compiled(forward) and forward.__wrapped__ == MethodType(type(module).forward, module):
            del twin.forward
    is_for_cpu = (device or device_of(model)).type == "cpu"
    return copied.to("cpu", torch.float32) if is_for_cpu else copied


def device_of(module: nn.Module) -> torch.device:
    tensors = chain(module.parameters(), module.buffers())
    return next((tensor.device for tensor in tensors), torch.device("cpu"))
