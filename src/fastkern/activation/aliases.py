"""The argument names of FlashInfer, sgl-kernel and vLLM."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fastkern.runtime.op import Op

_LIBRARY = torch.library.Library("fastkern", "FRAGMENT")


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


def define_vllm_overload(op: Op, out: str = "out", **defaults: float) -> None:
    """Lets `torch.ops.fastkern.<name>` take `input`, vLLM's name for `out`, and its defaults.

    The default overload keeps its own names, which exported programs hold.
    """
    parameters = [f"Tensor(a!) {out}", "Tensor input"]
    for name, kind in list(op.parameters.items())[1:]:
        default = f"={defaults[name]}" if name in defaults else ""
        parameters.append(f"{kind.replace('SymFloat', 'float')} {name}{default}")

    def redirect(*given: Any) -> None:
        # The dispatcher drops trailing arguments that equal their defaults.
        dropped = list(op.parameters)[len(given) - 1 :]
        op.traced(*given, *(defaults[name] for name in dropped))

    overload = f"{op.name}.vllm"
    schema = f"{overload}({', '.join(parameters)}) -> ()"
    _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(overload, redirect, "CompositeImplicitAutograd")
