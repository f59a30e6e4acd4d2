"""Lives with the hooks by which accelerate and diffusers offload and cast a module's weights.

Both libraries wrap `module.forward`, and keep the one that they found.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

from torch import nn

from fastkern.runtime import torch_compat

Place = tuple[Any, str]
"""An object, and the name of its attribute."""


def _diffusers_hooks(module: nn.Module) -> list[Any]:
    registry = getattr(module, "_diffusers_hook", None)
    return [] if registry is None else list(registry.hooks.values())


def weight_hooks(module: nn.Module) -> list[Any]:
    """Innermost first. The weights are in place between their `pre_forward` and `post_forward`."""
    accelerate_hook = getattr(module, "_hf_hook", None)
    return ([] if accelerate_hook is None else [accelerate_hook]) + _diffusers_hooks(module)


def stock_forward(module: nn.Module) -> Callable[..., Any]:
    return MethodType(type(module).forward, module)


def _places(module: nn.Module) -> list[Place]:
    """Everywhere that the module's own `forward` may be, with or without hooks around it."""
    places: list[Place] = [(module, "forward"), (module, "_old_forward")]
    for hook in _diffusers_hooks(module):
        places += [(hook.fn_ref, "forward"), (hook.fn_ref, "original_forward")]
    return places


def has_other_hooks(module: nn.Module) -> bool:
    """Whether a call of the module runs more than its class's `forward` and its `weight_hooks`."""
    if not torch_compat.has_hooks(module):
        return False
    stock = stock_forward(module)
    return (
        torch_compat.has_registered_hooks(module)
        or any(hasattr(hook, "new_forward") for hook in _diffusers_hooks(module))
        or all(getattr(*place, None) != stock for place in _places(module))
    )


def places_of_forward(module: nn.Module, ours: Callable[..., Any]) -> list[Place]:
    """Where the innermost `forward` is kept, be it the stock one or `ours`."""

    def is_innermost(forward: object) -> bool:
        is_ours = isinstance(forward, partial) and forward.func is ours
        return is_ours or forward == stock_forward(module)

    if places := [place for place in _places(module) if is_innermost(getattr(*place, None))]:
        return places
    raise ValueError(
        f"{type(module).__name__}.forward must be that of diffusers, got {module.forward!r}"
    )


def replace_forward(module: nn.Module, places: list[Place], forward: Callable[..., Any]) -> None:
    for owner, name in places:
        setattr(owner, name, forward)
    if vars(module).get("forward") == stock_forward(module):
        del vars(module)["forward"]
