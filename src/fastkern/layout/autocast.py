"""Lets an op with two tensors take two dtypes under autocast, and only there."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor

from fastkern.runtime.op import Op
from fastkern.runtime.torch_compat import are_transforms_active, is_any_autocast_enabled


def _mixes_dtypes(inputs: Sequence[Any]) -> bool:
    first, second = inputs
    are_tensors = isinstance(first, Tensor) and isinstance(second, Tensor)
    return are_tensors and first.dtype != second.dtype and is_any_autocast_enabled()


class AutocastOp(Op):
    """Hands calls of mixed dtypes to `<name>_autocast`, whose `check` gets `mixed=True`.

    Neither a stored program nor a traced graph knows whether autocast was on, so they need an op
    of their own. The kernel converts as it moves, and calls of one dtype pay nothing.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        self.mixed = Op(
            f"{self.name}_autocast",
            self.parameters,
            partial(self.check, mixed=True),
            self.reference,
            self.plan,
            self.out_may_be,
            batch=self.batch,
        )

    def traced(self, out: Tensor | None, *inputs: Any) -> Any:
        if _mixes_dtypes(inputs):
            return self.mixed.traced(out, *inputs)
        return super().traced(out, *inputs)

    def _route(self, out: Tensor | None, *inputs: Any) -> Any:
        # Under a transform, the call comes back through `traced`, which a subclass may override.
        if _mixes_dtypes(inputs) and not are_transforms_active():
            return self.mixed.eager(out, *inputs)
        return super()._route(out, *inputs)
