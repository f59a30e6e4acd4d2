"""What an op declares. Registration, gradients and batching read it, and `op.py` runs it."""

from __future__ import annotations

import enum
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from fastkern.runtime.checks import Output
from fastkern.runtime.direct import DirectLaunch
from fastkern.runtime.plan import MAX_OUTPUTS, Plan


class Gradient(enum.Enum):
    """How an op without a backward kernel is differentiated."""

    REFERENCE = enum.auto()
    """By autograd on its reference, to any order."""
    OPAQUE_REFERENCE = enum.auto()
    """The same inside one op, for a reference that compilers should not trace. First order only."""
    NONE = enum.auto()
    """A call that needs a gradient raises."""


class Batch(NamedTuple):
    """Says which leading axes an op treats independently, for `vmap` and DTensors."""

    inputs: tuple[str, ...]
    """These inputs and all outputs start with those axes."""
    core_ndim: int
    """How many axes of the first of them follow."""
    unless: str | None = None
    """An optional input that ties the rows together when it is given."""


@dataclass(eq=False, repr=False)
class Contract(ABC):
    """An op's declaration.

    Args:
        name: Its name in `torch.ops.fastkern`.
        parameters: Each input's name and schema type, in order: `Tensor`, `Tensor?`, `Tensor[]`,
            `Tensor!` for state that is updated in place, `int`, `float` or `bool`. `SymInt` and
            `SymFloat` are numbers whose values never make `torch.compile` recompile.
        check: Takes the inputs, raises if they are bad, and returns an `Output`, or a tuple of
            them. It may look at tensors' metadata only. While a compiler traces, sizes and a
            `SymInt` may be symbolic, and a `SymFloat` None.
        reference: Computes the result in plain PyTorch, for other devices and for gradients.
        plan: Takes a `Gpu`, the output or a tuple of them, and the inputs, with an `Operand` for
            each tensor. It is not called if every output is empty.
        out_may_be: An input that the caller may pass as `out` too.
        outputs: How many tensors it returns. Only an op with one, and with neither state nor a
            list, takes `out`.
        backward: A `Gradient`, or a function such as another op. That takes each output's gradient
            and then the inputs, and returns the gradient of the first input, or a tuple for the
            first few. The reference gives any that are left out or None.
        save: Takes the inputs and the result, and returns what the function `backward` gets in
            place of the inputs.
        batch: Without it, `vmap` loops and DTensors are replicated.
        value_checks: For an input, a function of all inputs that may read values. It runs before
            the launch of every call that gives that input.
        launch: Replaces `plan` where sizes change with every call. It takes the outputs and the
            inputs as tensors, and returns `DirectLaunch`es.
    """

    name: str
    parameters: dict[str, str]
    check: Callable[..., Any]
    reference: Callable[..., Any]
    plan: Callable[..., Plan] | None
    out_may_be: str | None = None
    _: KW_ONLY
    outputs: int = 1
    backward: Gradient | Callable[..., Any] = Gradient.REFERENCE
    save: Callable[[Sequence[Any], Any], Sequence[Any]] | None = None
    batch: Batch | None = None
    value_checks: Mapping[str, Callable[..., None]] = field(default_factory=dict)
    launch: Callable[..., list[DirectLaunch]] | None = None

    def __post_init__(self) -> None:
        if not 1 <= self.outputs <= MAX_OUTPUTS:
            raise ValueError(f"outputs must be from 1 to {MAX_OUTPUTS}, got {self.outputs}")
        if (self.plan is None) == (self.launch is None):
            raise ValueError(f"{self.name} must have either a plan or a launch, got both or none")
        self.written = [name for name, kind in self.parameters.items() if kind == "Tensor!"]
        self.takes_list = "Tensor[]" in self.parameters.values()
        self.takes_out = self.outputs == 1 and not self.written and not self.takes_list
        self.dynamic_floats = [i for i, k in enumerate(self.parameters.values()) if k == "SymFloat"]
        if self.written:
            self.backward = Gradient.NONE

    def __repr__(self) -> str:
        return f"<Op {self.name}>"

    def tensors(self, out: Tensor | None, inputs: Sequence[Any]) -> dict[str, Tensor]:
        """The call's tensor arguments by name."""
        tensors = {} if out is None else {"out": out}
        for (name, kind), value in zip(self.parameters.items(), inputs, strict=True):
            if kind == "Tensor[]":
                tensors |= {f"{name}[{i}]": item for i, item in enumerate(value)}
            elif kind in ("Tensor", "Tensor!") or (kind == "Tensor?" and value is not None):
                tensors[name] = value
        return tensors

    def as_tuple(self, result: Any) -> tuple[Any, ...]:
        """One item for each output."""
        return (result,) if self.outputs == 1 else tuple(result)

    def as_result(self, items: Sequence[Any]) -> Any:
        """The inverse of `as_tuple`."""
        return items[0] if self.outputs == 1 else tuple(items)

    def expected(self, inputs: Sequence[Any]) -> tuple[Output, ...]:
        return self.as_tuple(self.check(*inputs))

    @abstractmethod
    def execute(self, out: Tensor | None, *inputs: Any) -> Any:
        """Runs the call on real tensors, with no regard for autograd or modes."""
