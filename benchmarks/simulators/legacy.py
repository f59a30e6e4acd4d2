"""Stands in for `fastkern.runtime.simulation` on the commits before it, which no longer change."""

from __future__ import annotations

import importlib
import importlib.util
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from types import ModuleType
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor

from benchmarks.harness.case import Unsupported

Fields = dict[str, Any]
Handler = Callable[[Fields], None]


def _runtime(name: str) -> ModuleType:
    return importlib.import_module(f"fastkern.runtime.{name}")


def _converted(value: Any, slots: dict[int, Any]) -> Any:
    kind = type(value).__name__
    if kind == "Pointer":
        start = slots[value.slot].data_ptr()
        return dict(value._asdict(), address=start + value.byte_offset)
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(_converted(item, slots) for item in value)
    return {"Wide": np.int64, "float": np.float32}.get(kind, lambda same: same)(value)


def _word(value: Any, slots: dict[int, Any]) -> bytes:
    program = _runtime("program")
    slot, word = (getattr(program, "encode_parameter", None) or program._encode_parameter)(value)
    return struct.pack("q", word + (slots[slot].data_ptr() if slot >= 0 else 0))


def _describe(launch: Any, arch: int, slots: dict[int, Any], writable: list[Tensor]) -> Fields:
    compiler, cuda_source = _runtime("compiler"), _runtime("cuda_source")
    unit = cuda_source.translation_unit(launch, arch) if launch.is_cuda_cpp else None

    def compile_it() -> tuple[bytes, int]:
        if unit:
            return _runtime("nvrtc").cubin(unit, launch.kernel, arch), launch.shared_bytes
        compiled = compiler.compile_variant(compiler.Variant.of(launch), arch)
        return compiled.asm["cubin"], compiled.metadata.shared

    return (
        {"min_blocks": getattr(launch, "fewest_blocks", None)}
        | vars(launch)
        | {
            "name": launch.kernel.name if unit else launch.kernel.fn.__name__,
            "source": unit,
            "headers": cuda_source.HEADERS,
            "arguments": {
                name: _converted(value, slots) for name, value in launch.arguments.items()
            },
            "parameters": b"".join(_word(value, slots) for value in compiler.parameters(launch)),
            "readable": [value for value in slots.values() if torch.is_tensor(value)],
            "writable": writable,
            "variant": unit or compiler.Variant.of(launch),
            "compile": compile_it,
        }
    )


def _execute(handler: Handler, op: Any, out: Tensor | None, *inputs: Any) -> Tensor:
    plans = _runtime("plan")
    shape, dtype, device = op.check(*inputs)
    result = torch.empty(shape, dtype=dtype, device=device) if out is None else out
    named = dict(zip(op.parameters, inputs, strict=True))
    state = [named[name] for name in getattr(op, "written", ())]

    def plan(**gpu: int) -> Fields:
        operands = plans.Operand.of(0, result), *plans.as_operands(inputs)
        found = op.plan(plans.Gpu(**gpu), *operands) if result.numel() else plans.Plan([])
        scratch = result.new_empty(found.scratch_bytes, dtype=torch.uint8)
        slots = dict(enumerate((result, *inputs))) | {plans.SCRATCH_SLOT: scratch}
        writable = [result, *state, scratch]
        return {"scratch": scratch} | {
            kind: [_describe(each, gpu["arch"], slots, writable) for each in getattr(found, kind)]
            for kind in ("launches", "alternatives")
        }

    handler({"fresh": [result] if out is None else [], "plan": plan})
    return result


def _pack(handler: Handler, token_list: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    packing, first = importlib.import_module("fastkern.pruning.packing"), token_list[0]
    table = _runtime("direct").tabulate(token_list)
    packed = first.new_empty(table[0], first.shape[1])
    fresh = [packed, first.new_empty(len(token_list) + 1, dtype=torch.int32)]
    slots = dict(enumerate((*fresh, *token_list)))

    def plan(**gpu: int) -> Fields:
        launches = []
        for capacity, blocks, parameters in packing.launches(table, *fresh):
            launch = replace(packing.blueprint(table[2], capacity), grid=(blocks, 1, 1))
            launches.append(_describe(launch, gpu["arch"], slots, fresh))
            launches[-1]["parameters"] = parameters
        return {"launches": launches, "alternatives": [], "scratch": torch.empty(0).byte()}

    handler({"fresh": fresh, "plan": plan})
    return packed, fresh[1]


@contextmanager
def intercept(handler: Handler) -> Iterator[None]:
    if not hasattr(_runtime("registration"), "define_functional"):
        raise RuntimeError("this commit has no fastkern.runtime.simulation, and is not an old one")
    if not importlib.util.find_spec("fastkern.runtime.nvrtc"):
        raise Unsupported("this commit's runtime is older than the simulators")

    def execute(op: Any, out: Tensor | None, *inputs: Any) -> Tensor:
        return _execute(handler, op, out, *inputs)

    with ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(_runtime("op").Op, execute=execute, traced=execute))
        if importlib.util.find_spec("fastkern.pruning"):
            packing = "fastkern.pruning.packing._execute"
            stack.enter_context(mock.patch(packing, partial(_pack, handler)))
        yield
