"""Plans `fwht`: how many values a thread holds, and how many blocks share a row."""

from __future__ import annotations

import math
from pathlib import Path
from typing import NamedTuple

from fastkern.runtime import indexing
from fastkern.runtime.plan import Gpu, Launch, Operand, Plan

_KERNEL = Path(__file__).with_name("kernels") / "fwht.cu"


class Form(NamedTuple):
    values: int
    """Per thread."""
    warps: int
    parts: int = 1
    turns: bool = False
    """Whether steps between lanes go through shared memory. It takes 32 values per thread."""

    @property
    def tile(self) -> int:
        return 32 * self.warps * self.values

    @property
    def shared_bytes(self) -> int:
        return 4 * 33 * self.warps * self.values


def _form(width: int, values: int, parts: int = 1, turns: bool = False) -> Form:
    return Form(values, max(width // parts // (32 * values), 2 if turns else 4), parts, turns)


def _for_latency(width: int) -> Form:
    parts = min(max(width // 1024, 1), 8)
    return _form(width, 8 if width <= 16384 else 16, parts)


def _for_throughput(gpu: Gpu, width: int) -> Form:
    if width <= 512:
        return _form(width, 16)
    form = _form(width, 32 if width <= 8192 else 64, turns=True)
    return form if form.shared_bytes <= gpu.shared_bytes else _form(width, 64, parts=2, turns=True)


def forms(gpu: Gpu, width: int, elements: int) -> list[Form]:
    """The form for this many elements, then those for other counts."""
    few, many = _for_latency(width), _for_throughput(gpu, width)
    return [few, many] if elements * few.parts <= 8192 * gpu.multiprocessors else [many, few]


def fwht(gpu: Gpu, out: Operand, x: Operand, scale: float) -> Plan:
    width, elements = x.shape[-1], math.prod(x.shape)
    rows = indexing.leading_axes(x.shape, out.strides, x.strides)
    widest = min(out.widest_run(), x.widest_run())
    is_contiguous = out.is_contiguous() and x.is_contiguous()

    def launch(form: Form) -> Launch:
        run = min(widest, form.values)
        arguments = {
            "out": out.pointer(0, run),
            "x": x.pointer(0, run),
            "scale": scale,
            "rows": elements // width,
            **indexing.axis_arguments(rows, "out", "x"),
            "out_step": out.strides[-1],
            "x_step": x.strides[-1],
        }
        constants = {"Real": x.dtype, "WIDTH": width, "PARTS": form.parts, "RUN": run}
        constants |= {"VECTORS": form.values // run, "TURNS": form.turns}
        constants["CONTIGUOUS"] = is_contiguous
        uses_shared = form.turns or width // form.parts > 32 * form.values
        grid = (indexing.cdiv(elements, form.tile), 1, 1)
        shared_bytes = form.shared_bytes if uses_shared else 0
        return Launch(_KERNEL, grid, form.warps, arguments, constants, shared_bytes)

    chosen, *others = map(launch, forms(gpu, width, elements))
    return Plan([chosen], others)
