"""The argument names of FlashInfer, sgl-kernel and vLLM."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fastkern.runtime.op import Op


def resolve(
    x: Tensor | None,
    out: Tensor | None,
    enable_pdl: bool | None,
    input: Tensor | None,
    result: Tensor | None,
) -> tuple[Tensor | None, Tensor | None]:
    """Returns `x` and `out`, under whichever names they came."""
    if x is not None and input is not None:
        raise TypeError("input is another name for x, so expected one of them, got both")
    if out is not None and result is not None:
        raise TypeError("result is another name for out, so expected one of them, got both")
    if not isinstance(enable_pdl, int | None):
        raise TypeError(f"enable_pdl must be a bool or None, got {type(enable_pdl).__name__}")
    return x if input is None else input, out if result is None else result


def accept_vllm_keywords(op: Op, **defaults: float) -> None:
    """Lets `torch.ops.fastkern.<name>` take `input`, `result` and vLLM's defaults.

    Its schema keeps its own names, which exported programs hold. A second overload would not do,
    because `torch.library.opcheck` refuses a name that has two.
    """
    operator, names = getattr(torch.ops.fastkern, op.name), ["out", *op.parameters]
    base: Any = type(operator)

    def call(self: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if keywords or defaults:
            for alias, name in (("input", "x"), ("result", "out")):
                if alias in keywords and name not in keywords:
                    keywords[name] = keywords.pop(alias)
            absent = (name for name in names[len(arguments) :] if name in defaults)
            keywords = {name: defaults[name] for name in absent} | keywords
        return base.__call__(self, *arguments, **keywords)

    operator.__class__ = type(base.__name__, (base,), {"__call__": call})
