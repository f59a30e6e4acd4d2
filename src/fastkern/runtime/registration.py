"""Makes an op known to `torch.library`, for compilers, tracers, modes and autograd."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from fastkern.runtime import checks

if TYPE_CHECKING:
    from fastkern.runtime.op import Op

_LIBRARY = torch.library.Library("fastkern", "FRAGMENT")


def _define(name: str, schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    # `torch.library.custom_op` would do the same at more than twice the host time per call.
    _LIBRARY.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fastkern::{name}", fake, lib=_LIBRARY)
    return getattr(torch.ops.fastkern, name).default


def _parameter_list(parameters: dict[str, str]) -> str:
    listed = (f"{kind.replace('!', f'({name}!)')} {name}" for name, kind in parameters.items())
    return ", ".join(listed)


def _allocating(op: Op) -> tuple[str, Callable[..., Any], Callable[..., Any]]:
    def real(*inputs: Any) -> torch.Tensor:
        return op.execute(None, *inputs)

    def fake(*inputs: Any) -> torch.Tensor:
        shape, dtype, device = op.check(*inputs)
        return torch.empty(shape, dtype=dtype, device=device)

    return f"({_parameter_list(op.parameters)}) -> Tensor", real, fake


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.scalars = [None if isinstance(value, torch.Tensor) else value for value in inputs]
    ctx.save_for_backward(*(v if isinstance(v, torch.Tensor) else None for v in inputs))


def define_updating(op: Op) -> Any:
    """Defines `torch.ops.fastkern.<name>(*inputs)`, which writes to some of them."""
    return _define(op.name, *_allocating(op))


def define_mutating(op: Op) -> Any:
    """Defines `torch.ops.fastkern.<name>(out, *inputs)`, which returns nothing."""

    def check_autograd(out: torch.Tensor, inputs: tuple[Any, ...]) -> None:
        tensors = op.tensors(out, inputs)
        checks.check_no_gradient_needed(tensors)
        checks.check_no_tangent(tensors)

    def real(out: torch.Tensor, *inputs: Any) -> None:
        check_autograd(out, inputs)
        op.execute(out, *inputs)

    def fake(out: torch.Tensor, *inputs: Any) -> None:
        check_autograd(out, inputs)
        checks.check_matches("out", out, op.check(*inputs))

    return _define(op.name, f"(Tensor(a!) out, {_parameter_list(op.parameters)}) -> ()", real, fake)


def define_functional(op: Op) -> Any:
    """Defines `torch.ops.fastkern.<name>_functional(*inputs)`, differentiable by the reference."""

    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        higher_order = torch.is_grad_enabled()
        with torch.enable_grad():
            # The views stop `autograd.grad` short of the callers' tensors and their hooks.
            inputs = [
                scalar if tensor is None else tensor.view_as(tensor)
                for scalar, tensor in zip(ctx.scalars, ctx.saved_tensors, strict=True)
            ]
            result = op.reference(*inputs)
        wanted = [v for v, needed in zip(inputs, ctx.needs_input_grad, strict=True) if needed]
        found = iter(torch.autograd.grad(result, wanted, gradient, create_graph=higher_order))
        return tuple(next(found) if needed else None for needed in ctx.needs_input_grad)

    overload = _define(f"{op.name}_functional", *_allocating(op))
    torch.library.register_autograd(overload, backward, setup_context=_save_inputs, lib=_LIBRARY)
    return overload


def define_with_opaque_gradient(
    name: str,
    parameters: dict[str, str],
    outputs: int,
    real: Callable[..., Any],
    fake: Callable[..., Any],
    reference: Callable[..., Any],
) -> Any:
    """Defines an op with several outputs, whose `reference` compilers cannot or should not trace.

    Its backward pass is an op too, so it has first derivatives only.
    """

    def differentiate(gradients: list[torch.Tensor], wanted: list[int], *inputs: Any) -> Any:
        def of_wanted(*leaves: torch.Tensor) -> Any:
            replaced = dict(zip(wanted, leaves, strict=True))
            return reference(*(replaced.get(i, value) for i, value in enumerate(inputs)))

        # Autograd itself is switched off inside an op.
        pull_back = torch.func.vjp(of_wanted, *(inputs[i] for i in wanted))[1]
        found = pull_back(tuple(gradients))
        return [each.clone(memory_format=torch.contiguous_format) for each in found]

    def blank(gradients: list[torch.Tensor], wanted: list[int], *inputs: Any) -> Any:
        return [inputs[i].new_empty(inputs[i].shape) for i in wanted]

    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise NotImplementedError(f"{name} has first derivatives only, got create_graph=True")
        saved = zip(ctx.scalars, ctx.saved_tensors, strict=True)
        inputs = [scalar if tensor is None else tensor for scalar, tensor in saved]
        wanted = [i for i, needed in enumerate(ctx.needs_input_grad) if needed]
        found = dict(zip(wanted, gradient_op(gradients, wanted, *inputs), strict=True))
        return tuple(found.get(i) for i in range(len(inputs)))

    listed = _parameter_list(parameters)
    schema = f"(Tensor[] gradients, int[] wanted, {listed}) -> Tensor[]"
    gradient_op = _define(f"{name}_backward", schema, differentiate, blank)
    overload = _define(name, f"({listed}) -> ({', '.join(['Tensor'] * outputs)})", real, fake)
    torch.library.register_autograd(overload, backward, setup_context=_save_inputs, lib=_LIBRARY)
    return overload
