"""Compiles launches without a GPU."""

import re

import pytest

from benchmarks.simulators import machine_code
from fastkern.runtime import compiler
from fastkern.runtime.plan import Gpu

H100, A100 = machine_code.H100, Gpu(80, 108, 40 * 2**20, 163 * 1024)
every_gpu = pytest.mark.parametrize("gpu", [A100, H100], ids=["sm_80", "sm_90"])


def checked_ptx(launch, gpu):
    """The PTX of a launch that takes the planned parameters, waits its turn and does not spill."""
    pytest.importorskip("triton")
    compiled = compiler.compile_variant(compiler.Variant.of(launch), gpu.arch)
    ptx = compiled.asm["ptx"]
    assert len(re.findall(r"^\s*\.param ", ptx, re.M)) == len(compiler.parameters(launch))
    if gpu.overlaps_launches:
        assert ptx.index("griddepcontrol.wait") < ptx.index("ld.global")
        assert ptx.index("griddepcontrol.wait") < ptx.index("griddepcontrol.launch_dependents")
    _check_resources(launch, gpu)
    return ptx


def check_plan(op, gpu, *inputs):
    """All that the call may launch compiles, fits the GPU and does not spill."""
    for launch in machine_code.planned(op, gpu, *inputs):
        check_launch(launch, gpu)


def check_launch(launch, gpu):
    (_check_resources if launch.is_cuda_cpp else checked_ptx)(launch, gpu)


def _check_resources(launch, gpu):
    if not machine_code.can_compile():
        pytest.skip("needs Triton and NVRTC")
    (found,) = machine_code.resources([launch], gpu)
    assert found.shared_bytes <= gpu.shared_bytes
    assert found.spilled_bytes == 0
