"""Makes an op known to `torch.library`, for compilers, tracers, modes, `vmap` and autograd."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastkern.runtime import batching, checks, gradients
from fastkern.runtime.contract import Contract, Gradient

_LIBRARY = torch.library.Library("fastkern", "FRAGMENT")


class Operators(NamedTuple):
    """An op's entries in `torch.ops.fastkern`."""

    functional: Callable[..., Any]
    mutating: Callable[..., None] | None
    pull_back: gradients.PullBack
    """Differentiates the reference in the way that the op asks for."""


class _Signature(NamedTuple):
    """An op as one set of operators takes it."""

    op: Contract
    is_dynamic: bool
    """Whether each `SymFloat` comes as a CPU tensor: compilers specialise on a float's value."""

    @property
    def name(self) -> str:
        return f"{self.op.name}_dynamic" if self.is_dynamic else self.op.name

    @property
    def parameters(self) -> str:
        kinds = {"SymFloat": "Tensor" if self.is_dynamic else "float"}
        return ", ".join(
            f"{kinds.get(kind, kind).replace('!', f'({name}!)')} {name}"
            for name, kind in self.op.parameters.items()
        )

    def inputs(self, given: Sequence[Any], read: Callable[[Tensor], Any] = float) -> Sequence[Any]:
        """What the op itself takes."""
        if not self.is_dynamic:
            return given
        return [read(v) if i in self.op.dynamic_floats else v for i, v in enumerate(given)]

    def expected(self, given: Sequence[Any]) -> tuple[checks.Output, ...]:
        return self.op.expected(self.inputs(given, lambda _: None))

    def define(
        self, suffix: str, schema: str, real: Callable[..., Any], fake: Callable[..., Any]
    ) -> Any:
        # A CUDA graph would keep the first value of a dynamic float.
        tags = [torch.Tag.pt2_compliant_tag, *[torch.Tag.cudagraph_unsafe] * self.is_dynamic]
        # `torch.library.custom_op` would do the same at more than twice the host time per call.
        name = self.name + suffix
        _LIBRARY.define(name + schema, tags=tuple(tags))
        _LIBRARY.impl(name, real, "CompositeExplicitAutograd")
        torch.library.register_fake(f"fastkern::{name}", fake, lib=_LIBRARY)
        return getattr(torch.ops.fastkern, name).default


def _define_functional(signature: _Signature) -> Any:
    op = signature.op

    def real(*given: Any) -> Any:
        return op.execute(None, *signature.inputs(given))

    def fake(*given: Any) -> Any:
        expected = signature.expected(given)
        return op.as_result([torch.empty(s, dtype=t, device=d) for s, t, d in expected])

    def mapped(info: Any, dims: Sequence[Any], *given: Any) -> tuple[Any, Any]:
        results = batching.vmapped(op, overload, info.batch_size, dims, given)
        return results, op.as_result([0] * op.outputs)

    results = "Tensor" if op.outputs == 1 else f"({', '.join(['Tensor'] * op.outputs)})"
    suffix = "_functional" if op.takes_out else ""
    overload = signature.define(suffix, f"({signature.parameters}) -> {results}", real, fake)
    torch.library.register_vmap(overload, mapped, lib=_LIBRARY)
    return overload


def _define_mutating(signature: _Signature, functional: Any) -> Any:
    op = signature.op

    def check_autograd(out: Tensor, given: Sequence[Any]) -> None:
        tensors = op.tensors(out, given)
        checks.check_no_gradient_needed(tensors)
        checks.check_no_tangent(tensors)

    def real(out: Tensor, *given: Any) -> None:
        check_autograd(out, given)
        op.execute(out, *signature.inputs(given))

    def fake(out: Tensor, *given: Any) -> None:
        check_autograd(out, given)
        checks.check_matches("out", out, *signature.expected(given))

    def mapped(info: Any, dims: Sequence[Any], out: Tensor, *given: Any) -> tuple[None, None]:
        if dims[0] is None:
            raise ValueError("out is written in place, so vmap must map it too")
        check_autograd(out, given)
        result = batching.vmapped(op, functional, info.batch_size, dims[1:], given)
        target = out.movedim(dims[0], 0)
        checks.check_matches("out", target, checks.Output.like(result))
        target.copy_(result)
        return None, None

    overload = signature.define("", f"(Tensor(a!) out, {signature.parameters}) -> ()", real, fake)
    torch.library.register_vmap(overload, mapped, lib=_LIBRARY)
    return overload


def _define_opaque_backward(signature: _Signature) -> gradients.PullBack:
    """Puts the whole backward pass into an operator of its own."""
    op = signature.op

    def real(outputs: list[Tensor], wanted: list[int], *given: Any) -> list[Tensor]:
        needed, inputs = [i in wanted for i in range(len(given))], signature.inputs(given)
        found = gradients.input_gradients(op, outputs, inputs, needed, gradients.by_vjp)
        if callable(op.backward):
            return [found[i].contiguous() for i in wanted]
        # A reference's gradient may be a view of the one that came in.
        return [found[i].clone(memory_format=torch.contiguous_format) for i in wanted]

    def fake(outputs: list[Tensor], wanted: list[int], *given: Any) -> list[Tensor]:
        return [given[i].new_empty(given[i].shape) for i in wanted]

    def pull_back(
        op: Contract, outputs: Sequence[Tensor], given: Sequence[Any], wanted: list[int]
    ) -> Sequence[Any]:
        if torch.is_grad_enabled():
            raise NotImplementedError(
                f"{op.name} has first derivatives only, got create_graph=True"
            )
        found: Sequence[Any] = overload(outputs, wanted, *given)
        return found

    schema = f"(Tensor[] gradients, int[] wanted, {signature.parameters}) -> Tensor[]"
    overload = signature.define("_backward", schema, real, fake)
    return pull_back


def _opaque_if_symbolic(
    opaque: gradients.PullBack,
    op: Contract,
    outputs: Sequence[Tensor],
    given: Sequence[Any],
    wanted: list[int],
) -> Sequence[Any]:
    """Tracing the reference would specialise the graph on an integer that changes."""
    is_symbolic = any(isinstance(value, torch.SymInt) for value in given)
    return (opaque if is_symbolic else gradients.by_autograd)(op, outputs, given, wanted)


def _register_backward(signature: _Signature, overload: Any, pull_back: gradients.PullBack) -> None:
    op = signature.op

    def save(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        gradients.save_for_backward(ctx, op.save(inputs, output) if op.save else inputs)

    def backward(ctx: Any, *outputs: Tensor) -> Any:
        given, needed = gradients.saved(ctx), ctx.needs_input_grad
        if not signature.is_dynamic:
            return gradients.input_gradients(op, outputs, given, needed, pull_back)
        wanted = [i for i, is_needed in enumerate(needed) if is_needed]
        found = dict(zip(wanted, pull_back(op, outputs, given, wanted), strict=True))
        return tuple(map(found.get, range(len(given))))

    torch.library.register_autograd(overload, backward, setup_context=save, lib=_LIBRARY)


def register(op: Contract, dynamic_floats: bool = False) -> Operators:
    """Defines `<name>(out, *inputs)` and `<name>_functional`, or without `out` just `<name>`."""
    if dynamic_floats and op.save:
        raise ValueError(f"{op.name} has a SymFloat, so its backward pass must take the inputs")
    signature = _Signature(op, dynamic_floats)
    pull_back: gradients.PullBack = gradients.by_autograd
    functional = _define_functional(signature)
    if op.backward is not Gradient.NONE:
        if dynamic_floats or op.backward is Gradient.OPAQUE_REFERENCE:
            pull_back = _define_opaque_backward(signature)
        elif "SymInt" in op.parameters.values():
            pull_back = partial(_opaque_if_symbolic, _define_opaque_backward(signature))
        _register_backward(signature, functional, pull_back)
    mutating = _define_mutating(signature, functional) if op.takes_out else None
    return Operators(functional, mutating, pull_back)
