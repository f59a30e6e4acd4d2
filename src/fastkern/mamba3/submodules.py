"""Reads the mixer's norms and projections quickly, and calls them where hooks need that."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastkern.runtime.routing import PLAIN_TYPES
from fastkern.runtime.torch_compat import has_global_hooks, has_hooks, parameters_of

# A power of two that fits fp16, and whose square swamps the norm's epsilon.
_PROBE = 2.0**15


def weight_of(module: Any) -> Any:
    """`module.weight`, which would cost half a microsecond."""
    weight = parameters_of(module).get("weight")
    return module.weight if weight is None else weight


def norm_weight(norm: Any, beside: Tensor) -> Any:
    """The norm's weight. An offloaded one is fetched, by a call, to the device of `beside`."""
    weight = weight_of(norm)
    if weight.is_meta and has_hooks(norm):
        # An RMS norm of a constant is its weight.
        return norm(torch.full_like(weight, _PROBE, device=beside.device))
    return weight


def plain_weight(linear: Any) -> Any:
    """Its weight if, global hooks aside, calling it does nothing but multiply by that."""
    if type(linear) is not nn.Linear or has_hooks(linear):
        return None
    parameters = parameters_of(linear)
    if parameters.get("bias", True) is not None:
        return None
    weight = parameters.get("weight")
    weight = linear.weight if weight is None else weight
    # A subclass, such as a quantised or sharded weight, has a product of its own.
    return weight if type(weight) in PLAIN_TYPES or torch.compiler.is_exporting() else None


def project(linear: Any, x: Tensor) -> Tensor:
    # A module's own call costs microseconds.
    weight = plain_weight(linear)
    result: Tensor = linear(x) if weight is None or has_global_hooks() else F.linear(x, weight)
    return result
