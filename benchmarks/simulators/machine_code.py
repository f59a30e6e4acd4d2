"""Compiles launches without a GPU, and reads what their machine code takes."""

from __future__ import annotations

import ctypes.util
import functools
import importlib.util
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from benchmarks.simulators import launches
from benchmarks.simulators.launches import H100, Call, Gpu, Launch


class Resources(NamedTuple):
    kernel: str
    is_cuda_cpp: bool
    registers: int
    shared_bytes: int
    spilled_bytes: int
    """A thread's local memory: spilled registers, and arrays that registers cannot hold."""


@functools.cache
def usage(cubin: bytes) -> tuple[int, int]:
    """A thread's registers, and its bytes of local memory."""
    import triton

    with tempfile.NamedTemporaryFile(suffix=".cubin", buffering=0) as file:
        file.write(cubin)
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        found = re.findall(r"(\w+):(\d+) ", subprocess.check_output(command, text=True))
    sizes = {name: int(value) for name, value in found}
    return sizes["REG"], sizes["STACK"] + sizes["LOCAL"]


def resources(planned: list[Launch]) -> list[Resources]:
    """One for each distinct piece of machine code."""
    found = {}
    for launch in planned:
        cubin, shared_bytes = launch.compile()
        registers, spilled = usage(cubin)
        found[cubin] = Resources(launch.name, launch.is_cuda_cpp, registers, shared_bytes, spilled)
    return list(found.values())


@contextmanager
def only_planning(
    gpu: Gpu = H100, on_launch: Callable[[Launch], object] | None = None
) -> Iterator[list[Launch]]:
    """Makes every op return zeros, and collects all that it would compile for `gpu`.

    With `on_launch`, that gets each launch instead, and no call's tensors are kept.
    """
    planned: list[Launch] = []

    def collect(call: Call) -> None:
        plan = call.plan(gpu)
        for launch in (*plan.launches, *plan.alternatives):
            (on_launch or planned.append)(launch)
        for output in call.fresh:
            output.data.zero_()

    with launches.intercept(collect):
        yield planned


def can_compile() -> bool:
    """Whether Triton and NVRTC are installed."""
    wheels = (path for each in sys.path for path in Path(each).glob("nvidia/*/lib/libnvrtc.so.*"))
    has_nvrtc = any(wheels) or ctypes.util.find_library("nvrtc")
    return bool(has_nvrtc and importlib.util.find_spec("triton"))
