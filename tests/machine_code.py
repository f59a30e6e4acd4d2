"""Compiles launches without a GPU."""

import re
import subprocess
import tempfile

import pytest

from fastkern.runtime import compiler, cuda_source, nvrtc
from fastkern.runtime.plan import Gpu, Operand, as_operands

H100, A100 = Gpu(90, 132, 50 * 2**20, 227 * 1024), Gpu(80, 108, 40 * 2**20, 163 * 1024)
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
    assert compiled.metadata.shared <= gpu.shared_bytes
    _assert_no_spills(compiled.asm["cubin"])
    return ptx


def check_plan(op, gpu, *inputs):
    """All that the call may launch compiles, fits the GPU and does not spill."""
    plan = op.plan(gpu, Operand.fresh_output(*op.check(*inputs)[:2]), *as_operands(inputs))
    for launch in (*plan.launches, *plan.alternatives):
        check_launch(launch, gpu)


def check_launch(launch, gpu):
    (_check_cubin if launch.is_cuda_cpp else checked_ptx)(launch, gpu)


def _check_cubin(launch, gpu):
    try:
        cubin = nvrtc.cubin(cuda_source.translation_unit(launch, gpu.arch), launch.kernel, gpu.arch)
    except OSError as error:
        pytest.skip(f"needs NVRTC: {error}")
    assert launch.shared_bytes <= gpu.shared_bytes
    _assert_no_spills(cubin)


def _assert_no_spills(cubin):
    triton = pytest.importorskip("triton")
    with tempfile.NamedTemporaryFile(suffix=".cubin", buffering=0) as file:
        file.write(cubin)
        dump = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        assert re.search(r"STACK:0 .*LOCAL:0 ", subprocess.check_output(dump, text=True))
