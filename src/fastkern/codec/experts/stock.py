"""Reads transformers' dense experts: any class under its `use_experts_implementation`."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from fastkern.runtime.checks import FLOATS

_MARKS = ("has_gate", "has_bias", "is_transposed", "_apply_gate", "down_proj")


class Projection(NamedTuple):
    name: str
    """Of its dense parameter."""
    weight: Tensor
    """A view `(experts, out_features, in_features)`."""
    bias: Tensor | None
    """`(experts, out_features)`."""


def is_experts(module: nn.Module) -> bool:
    return all(hasattr(module, name) for name in _MARKS)


def weight_names(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def obstacle(module: Any) -> str | None:
    """Why `QuantizedExperts` would work differently from these experts, if it would."""
    # Only a `forward` that the decorator wrapped is known to compute the usual sum.
    owner = next(kind for kind in type(module).__mro__ if "forward" in vars(kind))
    if hasattr(owner, "_apply_gate") and not hasattr(vars(owner)["forward"], "__wrapped__"):
        return f"{owner.__name__} has a forward of its own"
    if vars(module).keys() & {"forward", "_apply_gate"}:
        return "it has hooks, which its replacement would lose"
    names = weight_names(module)
    known = {*names, *(f"{name}_bias" for name in names if module.has_bias)}
    held = dict(module.named_parameters(recurse=False)) | dict(module.named_buffers(recurse=False))
    if held.keys() != known:
        return f"it holds {', '.join(held)} instead of {', '.join(sorted(known))}"
    for name in names:
        if held[name].ndim != 3 or held[name].dtype not in FLOATS:
            return f"its {name} is {held[name].dtype} {tuple(held[name].shape)}"
    return None


def projections(module: Any) -> list[Projection]:
    """The up projection, which holds the gate's too, and the down projection."""
    found = []
    for name in weight_names(module):
        weight = getattr(module, name)
        bias = getattr(module, f"{name}_bias") if module.has_bias else None
        found.append(Projection(name, weight.mT if module.is_transposed else weight, bias))
    return found


def activate(module: Any, projected: Tensor) -> Tensor:
    """What lies between the two projections."""
    result: Tensor = module._apply_gate(projected) if module.has_gate else module.act_fn(projected)
    return result


def inputs(module: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
    """The rows that each expert's up projection gets in this call, then each down projection's."""
    hidden_states, index, *_ = inspect.signature(module.forward).bind(*args, **kwargs).args
    up, _ = projections(module)
    routed = [hidden_states[(index == expert).any(-1)] for expert in range(len(up.weight))]
    activated = [
        activate(module, F.linear(x, up.weight[i], None if up.bias is None else up.bias[i]))
        for i, x in enumerate(routed)
    ]
    return routed + activated
