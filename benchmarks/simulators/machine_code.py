"""Compiles launches without a GPU, and reads what their machine code takes."""

from __future__ import annotations

import functools
import importlib.util
import re
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest import mock

import torch

from fastkern.runtime import compiler, cuda_source, nvrtc
from fastkern.runtime.op import Op
from fastkern.runtime.plan import Gpu, Launch, Operand, as_operands

H100 = Gpu(90, 132, 50 * 2**20, 227 * 1024)


class Resources(NamedTuple):
    kernel: str
    is_cuda_cpp: bool
    registers: int
    shared_bytes: int
    spilled_bytes: int
    """A thread's local memory: spilled registers, and arrays that registers cannot hold."""


def name_of(launch: Launch) -> str:
    return launch.kernel.name if launch.is_cuda_cpp else launch.kernel.fn.__name__


@functools.cache
def _usage(cubin: bytes) -> dict[str, int]:
    import triton

    with tempfile.NamedTemporaryFile(suffix=".cubin", buffering=0) as file:
        file.write(cubin)
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        found = re.findall(r"(\w+):(\d+) ", subprocess.check_output(command, text=True))
    return {name: int(value) for name, value in found}


def resources(launches: list[Launch], gpu: Gpu = H100) -> list[Resources]:
    """One for each distinct piece of machine code."""
    found = {}
    for launch in launches:
        if launch.is_cuda_cpp:
            unit = cuda_source.translation_unit(launch, gpu.arch)
            cubin, shared_bytes = nvrtc.cubin(unit, launch.kernel, gpu.arch), launch.shared_bytes
        else:
            compiled = compiler.compile_variant(compiler.Variant.of(launch), gpu.arch)
            cubin, shared_bytes = compiled.asm["cubin"], compiled.metadata.shared
        usage = _usage(cubin)
        sizes = usage["REG"], shared_bytes, usage["STACK"] + usage["LOCAL"]
        found[cubin] = Resources(name_of(launch), launch.is_cuda_cpp, *sizes)
    return list(found.values())


def planned(op: Op, gpu: Gpu, *inputs: Any) -> list[Launch]:
    """What the call launches, and what it would launch for other token counts."""
    plan = op.plan(gpu, Operand.fresh_output(*op.check(*inputs)[:2]), *as_operands(inputs))
    return [*plan.launches, *plan.alternatives]


@contextmanager
def only_planning() -> Iterator[list[Launch]]:
    """Makes every op return zeros, and collects what it would launch on an H100."""
    launches: list[Launch] = []

    def plan(op: Op, out: torch.Tensor | None, *inputs: Any) -> torch.Tensor:
        launches.extend(planned(op, H100, *inputs))
        shape, dtype, device = op.check(*inputs)
        return torch.zeros(shape, dtype=dtype, device=device)

    with mock.patch.multiple(Op, execute=plan, traced=plan):
        yield launches


def can_compile() -> bool:
    try:
        nvrtc._library()
    except OSError:
        return False
    return importlib.util.find_spec("triton") is not None
