"""Compiles launches without a GPU."""

import re
from contextlib import contextmanager

import pytest

from benchmarks.simulators import machine_code
from fastkern.runtime import compiler, cuda_source, nvrtc
from fastkern.runtime.plan import Gpu, Operand, as_operands, output_slot

GPUS = {
    gpu.arch: gpu
    for gpu in (
        Gpu(80, 108, 40 * 2**20, 163 * 1024),  # A100
        Gpu(86, 82, 6 * 2**20, 99 * 1024),  # RTX 3090
        Gpu(89, 128, 72 * 2**20, 99 * 1024),  # RTX 4090
        Gpu(*machine_code.H100),
        Gpu(100, 148, 126 * 2**20, 227 * 1024),  # B200
        Gpu(120, 170, 96 * 2**20, 99 * 1024),  # RTX 5090
    )
}
H100, A100 = GPUS[90], GPUS[80]
every_gpu = pytest.mark.parametrize("gpu", [A100, H100], ids=["sm_80", "sm_90"])


def require_compilers():
    if not machine_code.can_compile():
        pytest.skip("needs Triton and NVRTC")


def planned(op, gpu, *inputs):
    """What the call launches, and what it would launch for other token counts."""
    expected = enumerate(op.expected(inputs))
    outputs = [Operand.fresh_output(o.shape, o.dtype, output_slot(i)) for i, o in expected]
    plan = op.plan(gpu, op.as_result(outputs), *as_operands(inputs))
    return [*plan.launches, *plan.alternatives]


@contextmanager
def variants(gpu=H100):
    """Ops return zeros. The set gets a key for each kernel that they would compile."""
    pytest.importorskip("triton")
    seen = set()
    with machine_code.only_planning(gpu, on_launch=lambda launch: seen.add(launch.variant)):
        yield seen


def checked_ptx(launch, gpu):
    """The PTX of a launch that takes the planned parameters, waits its turn and does not spill."""
    require_compilers()
    _, cubin, ptx, shared_bytes = compiler.compile_variant(compiler.Variant.of(launch), gpu.arch)
    assert len(re.findall(r"^\s*\.param ", ptx, re.M)) == len(compiler.parameters(launch))
    if gpu.overlaps_launches:
        assert ptx.index("griddepcontrol.wait") < re.search(r"ld\.global|cp\.async", ptx).start()
        assert ptx.index("griddepcontrol.wait") < ptx.index("griddepcontrol.launch_dependents")
    _check_register_operands(ptx)
    _check_resources(cubin, shared_bytes, gpu)
    return ptx


def _check_register_operands(ptx):
    """A loop's next turn may overwrite the registers that an asynchronous product still reads."""
    for before_wait in re.split(r"wgmma\.wait_group\S* 0;", ptx):
        if product := re.search(r"wgmma\.mma_async\S* \{[^}]*\}, \{", before_wait):
            assert not re.search(r"\sbra\b", before_wait[product.end() :]), (
                "it branches mid-product"
            )


def check_plan(op, gpu, *inputs):
    """All that the call may launch compiles, fits the GPU and does not spill."""
    for launch in planned(op, gpu, *inputs):
        check_launch(launch, gpu)


def check_launch(launch, gpu):
    if launch.is_cuda_cpp:
        require_compilers()
        cubin = nvrtc.cubin(cuda_source.translation_unit(launch, gpu.arch), launch.kernel, gpu.arch)
        _check_resources(cubin, launch.shared_bytes, gpu)
    else:
        checked_ptx(launch, gpu)


def _check_resources(cubin, shared_bytes, gpu):
    assert shared_bytes <= gpu.shared_bytes
    assert machine_code.usage(cubin)[1] == 0, "it spills"
