"""Help for binding rivals."""

from __future__ import annotations

import functools
import sys
import types
from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any

import torch

from benchmarks.harness.case import Calls, Inputs

_tunings: defaultdict[Hashable, dict[Any, Any]] = defaultdict(dict)


@functools.cache
def _compile_alone(
    function: Callable[..., Any], signature: Hashable, backend: str
) -> Callable[..., Any]:
    # Dynamo keeps its graphs on the code object. With a copy for each signature, a call checks
    # one set of guards and the limit on recompiles is never met.
    code = function.__code__.replace()
    copy = types.FunctionType(
        code, function.__globals__, argdefs=function.__defaults__, closure=function.__closure__
    )
    return torch.compile(copy, fullgraph=True, dynamic=False, backend=backend)


def compiled(
    function: Callable[..., Any], inputs: Inputs, backend: str = "inductor"
) -> Callable[..., Any]:
    """`torch.compile` at its fastest: specialised on exactly these shapes."""
    signature = tuple(
        (v.shape, v.stride(), v.dtype, v.device) if torch.is_tensor(v) else v for v in inputs
    )
    return _compile_alone(function, signature, backend)


def autotune_for(package: str, shape: Hashable) -> None:
    """Retunes the package's Triton kernels, which keep their first choice if no key changes."""
    from triton.runtime import Autotuner

    modules = [each for name, each in sys.modules.items() if name.partition(".")[0] == package]
    for kernel in (value for module in modules for value in vars(module).values()):
        if isinstance(kernel, Autotuner):
            kernel.cache = _tunings[kernel, shape]


def with_out(function: Callable[..., torch.Tensor], *inputs: Any) -> Calls:
    """Binds a function whose last argument is `out`."""
    # Filled with NaN, so that an element that is never written shows.
    arguments = (*inputs, function(*inputs).fill_(torch.nan))
    return Calls(lambda: function(*inputs), lambda: function(*arguments))
