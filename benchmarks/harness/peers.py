"""Help for binding rivals."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Hashable
from typing import Any

import torch

from benchmarks.harness.case import Calls, Inputs


@functools.cache
def _compile_alone(
    function: Callable[..., Any], signature: Hashable, backend: str
) -> Callable[..., Any]:
    # Dynamo keeps its graphs on the code object. With a copy for each signature, a call checks
    # one set of guards and the limit on recompiles is never met.
    code = function.__code__.replace()
    copy = types.FunctionType(code, function.__globals__, closure=function.__closure__)
    return torch.compile(copy, fullgraph=True, dynamic=False, backend=backend)


def compiled(
    function: Callable[..., Any], inputs: Inputs, backend: str = "inductor"
) -> Callable[..., Any]:
    """`torch.compile` at its fastest: specialised on exactly these shapes."""
    signature = tuple(
        (v.shape, v.stride(), v.dtype, v.device) if torch.is_tensor(v) else v for v in inputs
    )
    return _compile_alone(function, signature, backend)


def with_out(function: Callable[..., torch.Tensor], *inputs: Any) -> Calls:
    """Binds a function whose last argument is `out`."""
    # Filled with NaN, so that an element that is never written shows.
    arguments = (*inputs, function(*inputs).fill_(torch.nan))
    return Calls(lambda: function(*inputs), lambda: function(*arguments))
