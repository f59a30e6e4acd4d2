"""An op: one check, one reference and one planner, joined to the launch path."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fastkern.runtime import (
    batching,
    checks,
    gradients,
    native,
    program,
    registration,
    routing,
    simulation,
    torch_compat,
)
from fastkern.runtime.contract import Batch, Contract, Gradient
from fastkern.runtime.launcher import Launcher, Routes
from fastkern.runtime.plan import Gpu, Operand, Plan, as_operands, output_slot

__all__ = ["Batch", "Gradient", "Op"]


class Op(Contract):
    """An operation that runs kernels on CUDA tensors, and its reference on others.

    It takes the arguments of `Contract`. A public function calls `traced(out, *inputs)` under
    Dynamo and `eager(out, *inputs)` otherwise, with None for an absent `out`. Calling the op
    itself makes that choice and allocates, and is the way to call one with several outputs.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        self.launcher: Launcher | None = None
        # The launcher takes this place at the first CUDA call.
        self.eager: Callable[..., Tensor] = self._route
        self._operators = registration.register(self)
        self._dynamic_operators = registration.register(self, True) if self.dynamic_floats else None
        self._function = gradients.eager_function(self, self.execute, self._operators.pull_back)

    def __call__(self, *inputs: Any) -> Any:
        return (self.traced if is_dynamo_compiling() else self.eager)(None, *inputs)

    def traced(self, out: Tensor | None, *inputs: Any) -> Tensor:
        """Runs the call through PyTorch's dispatcher."""
        if self.backward is Gradient.NONE and routing.needs_gradient(
            self.tensors(out, inputs).values()
        ):
            raise RuntimeError(f"{self.name} has no gradient; call it under torch.no_grad()")
        if batching.is_distributed(inputs):
            result: Tensor = batching.on_shards(self, self, inputs)
            if out is None:
                return result
            checks.check_no_gradient_needed(self.tensors(out, inputs))
            checks.check_matches("out", out, checks.Output.like(result))
            return out.copy_(result)
        operators = self._operators
        if self._dynamic_operators and any(_changes(inputs[i]) for i in self.dynamic_floats):
            operators = self._dynamic_operators
            one = torch.ones((), dtype=torch.float64, device="cpu")
            inputs = tuple(one * v if i in self.dynamic_floats else v for i, v in enumerate(inputs))
        if out is None:
            allocated: Tensor = operators.functional(*inputs)
            return allocated
        if operators.mutating is None:
            raise TypeError(f"{self.name} takes no out, got {type(out).__name__}")
        operators.mutating(out, *inputs)
        return out

    def _route(self, out: Tensor | None, *inputs: Any) -> Any:
        tensors = self.tensors(out, inputs)
        for name, tensor in tensors.items():
            checks.check_is_tensor(name, tensor)
        inputs = tuple(
            value if kind.startswith("Tensor") else checks.as_scalar(name, kind, value)
            for (name, kind), value in zip(self.parameters.items(), inputs, strict=True)
        )
        if not routing.needs_dispatcher(tensors.values()):
            if not routing.needs_gradient(tensors.values()):
                return self.execute(out, *inputs)
            if out is None and self._is_eagerly_differentiable:
                return self._function.apply(*inputs)
        checks.check_no_tangent(tensors)
        checks.check_not_lazy(tensors)
        result = self.traced(out, *inputs)
        # For a subclass, `execute` saw only the tensor that it wraps.
        wrappers = (t for t in self._written(tensors) if type(t) not in routing.PLAIN_TYPES)
        torch_compat.increment_version([t for t in wrappers if isinstance(t, Tensor)])
        return result

    @property
    def _is_eagerly_differentiable(self) -> bool:
        return self.backward is not Gradient.NONE and not self.takes_list

    def _written(self, tensors: dict[str, Tensor]) -> list[Tensor]:
        return [tensors[name] for name in ("out", *self.written) if name in tensors]

    def execute(self, out: Tensor | None, *inputs: Any) -> Any:
        """Runs the call on real tensors, with no regard for autograd or modes."""
        if self.value_checks:
            self._check_values(inputs)
        if self.launcher is not None and (result := self.launcher.replay(out, *inputs)) is not None:
            return result
        expected, tensors = self.expected(inputs), self.tensors(out, inputs)
        device = expected[0].device
        if out is not None:
            if not self.takes_out:
                raise TypeError(f"{self.name} takes no out, got {type(out).__name__}")
            checks.check_matches("out", out, *expected)
        if device.type != "meta":
            checks.check_memory(tensors, self.out_may_be, self.written)
        if device.type == "cuda" and self.launch is None:
            return self._plan_and_launch(expected, out, inputs)
        if device.type == "cuda" or simulation.handler is not None:
            result = self._allocate_and_launch(expected, out, inputs)
        elif out is None:
            found = self.as_tuple(self.reference(*inputs))
            result = self.as_result([tensor.contiguous() for tensor in found])
        else:
            result = out.copy_(self.reference(*inputs))
        torch_compat.increment_version(self._written(tensors))
        return result

    def _check_values(self, inputs: Sequence[Any]) -> None:
        named = dict(zip(self.parameters, inputs, strict=True))
        for name, check in self.value_checks.items():
            if named[name] is not None and not named[name].is_meta:
                check(*inputs)

    def _planned(self, outputs: Sequence[Operand], inputs: Sequence[Any], gpu: Gpu) -> Plan:
        if self.plan is None or all(0 in output.shape for output in outputs):
            return Plan([])
        return self.plan(gpu, self.as_result(outputs), *as_operands(inputs))

    def _slots(self, names: Iterable[str]) -> int:
        return sum(1 << slot for slot, name in enumerate(self.parameters, 1) if name in names)

    def _plan_and_launch(
        self, expected: Sequence[checks.Output], out: Tensor | None, inputs: Sequence[Any]
    ) -> Any:
        device = expected[0].device
        outputs = [
            Operand.fresh_output(shape, dtype, output_slot(position))
            for position, (shape, dtype, _) in enumerate(expected)
        ]
        outputs = outputs if out is None else [Operand.of(0, out)]
        plan = self._planned(outputs, inputs, program.describe_gpu(device.index))
        if self.launcher is None:
            differentiate = torch_compat.direct_apply(self._function)
            if not self._is_eagerly_differentiable:
                differentiate = partial(self._route, None)
            slots = self._slots(self.written), self._slots(self.value_checks)
            self.eager = self.launcher = native.new_launcher(
                Routes(self._route, differentiate, *slots)
            )
        return self.launcher.record(program.build(plan, outputs, device), out, *inputs)

    def _allocate_and_launch(
        self, expected: Sequence[checks.Output], out: Tensor | None, inputs: Sequence[Any]
    ) -> Any:
        """Runs a call that has no stored program: a direct launch, or any under a simulator."""
        fresh = [torch.empty(s, dtype=t, device=d) for s, t, d in expected if out is None]
        outputs = fresh if out is None else [out]
        launches = self.launch(self.as_result(outputs), *inputs) if self.launch else []
        if outputs[0].is_cuda:
            for kernel, blocks, parameters in launches:
                kernel.launch(outputs[0].get_device(), blocks, parameters)
        else:
            tensors = self.tensors(None, inputs)
            operands = [Operand.of(output_slot(i), tensor) for i, tensor in enumerate(outputs)]
            slots = dict(enumerate(inputs, 1)) | {output_slot(i): t for i, t in enumerate(outputs)}
            written = [*outputs, *self._written(tensors)]
            call = simulation.Call(slots, [*tensors.values(), *outputs], written, launches)
            call.hand_over(self.name, fresh, partial(self._planned, operands, inputs))
        return self.as_result(outputs)


def _changes(number: Any) -> bool:
    """Whether a compiler treats it as a symbol."""
    if not is_dynamo_compiling():
        return isinstance(number, torch.SymFloat | torch.SymInt)
    from torch.fx.experimental.symbolic_shapes import has_static_value

    return isinstance(number, float | int) and not has_static_value(number)
