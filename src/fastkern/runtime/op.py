"""An op: one check, one reference and one planner, joined to the launch path."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from fastkern.runtime import checks, native, program, registration, routing
from fastkern.runtime.launcher import Launcher
from fastkern.runtime.plan import Operand, Plan, as_operands


class Op:
    """An operation with one output, which the caller may supply.

    A public function calls `traced(out, *inputs)` under Dynamo and `eager(out, *inputs)`
    otherwise, with None for an absent `out`.

    Args:
        name: Its name in `torch.ops.fastkern`.
        parameters: Each input's name and schema type, in order. An op that also writes to some,
            marked `Tensor!`, takes no `out` and has no gradient. Its caller bumps their versions.
        check: Takes the inputs, raises if they are bad, and describes the output. It may look at
            tensors' metadata only, and their sizes may be symbolic.
        reference: Computes the output in plain PyTorch, for other devices and for gradients.
        plan: Takes a `Gpu`, the output and the inputs, with an `Operand` for each tensor. It is
            not called for an empty output.
        out_may_be: An input that the caller may pass as `out` too.
    """

    def __init__(
        self,
        name: str,
        parameters: dict[str, str],
        check: Callable[..., checks.Output],
        reference: Callable[..., torch.Tensor],
        plan: Callable[..., Plan],
        out_may_be: str | None = None,
    ) -> None:
        self.name = name
        self.parameters = parameters
        self.check = check
        self.reference = reference
        self.plan = plan
        self.out_may_be = out_may_be
        self.launcher: Launcher | None = None
        # The launcher takes this place at the first CUDA call.
        self.eager: Callable[..., torch.Tensor] = self._route
        self.written = [name for name, kind in parameters.items() if kind == "Tensor!"]
        if self.written:
            self._functional = registration.define_updating(self)
        else:
            self._mutating = registration.define_mutating(self)
            self._functional = registration.define_functional(self)

    def tensors(self, out: torch.Tensor | None, inputs: tuple[Any, ...]) -> dict[str, torch.Tensor]:
        """The call's tensor arguments by name."""
        named = zip(self.parameters.items(), inputs, strict=True)
        tensors = {
            name: value
            for (name, kind), value in named
            if kind in ("Tensor", "Tensor!") or (kind == "Tensor?" and value is not None)
        }
        return tensors if out is None else {"out": out, **tensors}

    def traced(self, out: torch.Tensor | None, *inputs: Any) -> torch.Tensor:
        """Runs the call through PyTorch's dispatcher."""
        if out is None:
            result: torch.Tensor = self._functional(*inputs)
            return result
        self._mutating(out, *inputs)
        return out

    def _route(self, out: torch.Tensor | None, *inputs: Any) -> torch.Tensor:
        tensors = self.tensors(out, inputs)
        for name, tensor in tensors.items():
            checks.check_is_tensor(name, tensor)
        inputs = tuple(
            value if kind.startswith("Tensor") else checks.as_scalar(name, kind, value)
            for (name, kind), value in zip(self.parameters.items(), inputs, strict=True)
        )
        if not routing.needs_dispatcher(tensors.values()):
            return self.execute(out, *inputs)
        checks.check_no_tangent(tensors)
        checks.check_not_lazy(tensors)
        result = self.traced(out, *inputs)
        if isinstance(out, torch.Tensor) and type(out) not in routing.PLAIN_TYPES:
            # `execute` saw only the tensor that the subclass wraps.
            torch._C._increment_version((out,))
        return result

    def execute(self, out: torch.Tensor | None, *inputs: Any) -> torch.Tensor:
        """Runs the call on real tensors, with no regard for autograd or modes."""
        if self.launcher is not None and (result := self.launcher.replay(out, *inputs)) is not None:
            return result
        expected = self.check(*inputs)
        if out is not None:
            checks.check_matches("out", out, expected)
        checks.check_memory(self.tensors(out, inputs), self.out_may_be, self.written)
        if expected.device.type == "cuda":
            return self._plan_and_launch(expected, out, inputs)
        result = self.reference(*inputs)
        if out is None:
            return result.contiguous()
        out.copy_(result)
        torch._C._increment_version((out,))
        return out

    def _plan_and_launch(
        self, expected: checks.Output, out: torch.Tensor | None, inputs: tuple[Any, ...]
    ) -> torch.Tensor:
        shape, dtype, device = expected
        gpu = program.describe_gpu(device.index)
        output = Operand.fresh_output(shape, dtype) if out is None else Operand.of(0, out)
        plan = Plan([]) if 0 in shape else self.plan(gpu, output, *as_operands(inputs))
        if self.launcher is None:
            self.eager = self.launcher = native.new_launcher(self._route)
        return self.launcher.record(program.build(plan, output, device), out, *inputs)


def define(
    shapes: ModuleType,
    reference: ModuleType,
    plan: Callable[..., Plan],
    out_may_be: str | None = None,
    **parameters: str,
) -> Op:
    """The op that is named like its planner, as are its check and its reference."""
    name = plan.__name__
    return Op(name, parameters, getattr(shapes, name), getattr(reference, name), plan, out_may_be)
