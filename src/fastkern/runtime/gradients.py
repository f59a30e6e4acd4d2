"""An op's backward pass: its own kernel where it has one, and its reference for the rest."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastkern.runtime.contract import Contract

PullBack = Callable[[Contract, Sequence[Tensor], Sequence[Any], list[int]], Sequence[Any]]
"""Takes the outputs' gradients, the inputs and some of their positions; returns those gradients."""


def save_for_backward(ctx: Any, values: Sequence[Any]) -> None:
    ctx.scalars = [None if isinstance(value, Tensor) else value for value in values]
    ctx.save_for_backward(*[value if isinstance(value, Tensor) else None for value in values])


def saved(ctx: Any) -> list[Any]:
    pairs = zip(ctx.scalars, ctx.saved_tensors, strict=True)
    return [scalar if tensor is None else tensor for scalar, tensor in pairs]


def by_autograd(
    op: Contract, gradients: Sequence[Tensor], inputs: Sequence[Any], wanted: list[int]
) -> Sequence[Any]:
    """Differentiates the reference, to any order."""
    higher_order = torch.is_grad_enabled()
    with torch.enable_grad():
        # The views stop `autograd.grad` short of the callers' tensors and their hooks.
        views = [value.view_as(value) if isinstance(value, Tensor) else value for value in inputs]
        results = op.as_tuple(op.reference(*views))
    live = [i for i, result in enumerate(results) if result.requires_grad]
    return torch.autograd.grad(
        [results[i] for i in live],
        [views[i] for i in wanted],
        [gradients[i] for i in live],
        create_graph=higher_order,
        allow_unused=True,
    )


def by_vjp(
    op: Contract, gradients: Sequence[Tensor], inputs: Sequence[Any], wanted: list[int]
) -> Sequence[Any]:
    """Differentiates the reference inside an op, where autograd itself is switched off."""

    def of_wanted(*leaves: Tensor) -> list[Tensor]:
        replaced = dict(zip(wanted, leaves, strict=True))
        results = op.reference(*(replaced.get(i, value) for i, value in enumerate(inputs)))
        return [result for result in op.as_tuple(results) if result.is_floating_point()]

    pull_back = torch.func.vjp(of_wanted, *(inputs[i] for i in wanted))[1]
    found: Sequence[Any] = pull_back([each for each in gradients if each.is_floating_point()])
    return found


def input_gradients(
    op: Contract,
    gradients: Sequence[Tensor],
    inputs: Sequence[Any],
    needed: Sequence[object],
    pull_back: PullBack,
) -> tuple[Any, ...]:
    """One for each input, or None where it is not `needed`."""
    found: list[Any] = [None] * len(needed)
    if callable(op.backward):
        own = op.backward(*gradients, *inputs)
        own = own if isinstance(own, tuple) else (own,)
        found[: len(own)] = own
    if wanted := [i for i, each in enumerate(found) if each is None and needed[i]]:
        for i, gradient in zip(wanted, pull_back(op, gradients, inputs, wanted), strict=True):
            found[i] = gradient
    return tuple(found)


def eager_function(
    op: Contract, run: Callable[..., Any], pull_back: PullBack
) -> type[torch.autograd.Function]:
    """Records `run(None, *inputs)` for autograd, in a fraction of `torch.library`'s host time."""

    def forward(ctx: Any, *inputs: Any) -> Any:
        result = run(None, *inputs)
        save_for_backward(ctx, op.save(inputs, result) if op.save else inputs)
        return result

    def backward(ctx: Any, *gradients: Tensor) -> tuple[Any, ...]:
        return input_gradients(op, gradients, saved(ctx), ctx.needs_input_grad, pull_back)

    def forward_of_one(ctx: Any, x: Tensor, *scalars: Any) -> Any:
        result = run(None, x, *scalars)
        ctx.save_for_backward(x)
        ctx.scalars = scalars
        return result

    def backward_of_one(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
        return own(gradient, *ctx.saved_tensors, *ctx.scalars), *no_gradients

    first, *others = op.parameters.values()
    own: Any = op.backward
    no_gradients = (None,) * len(others)
    has_one_tensor = first == "Tensor" and not any(kind.startswith("Tensor") for kind in others)
    methods: dict[str, Any] = {"forward": forward, "backward": backward}
    if has_one_tensor and isinstance(own, Contract) and op.outputs == 1 and not op.save:
        # Small calls spend most of their time here, so the plainest case skips the sorting.
        methods = {"forward": forward_of_one, "backward": backward_of_one}
    methods = {name: staticmethod(method) for name, method in methods.items()}
    # Profiles and `grad_fn` show the class's name.
    return type(op.name.title().replace("_", ""), (torch.autograd.Function,), methods)
