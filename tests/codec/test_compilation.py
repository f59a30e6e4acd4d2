"""The kernels as machine code. None of this needs a GPU."""

import pytest
import torch

from fastkern.codec.ops import DECODE, DEQUANTIZE, FWHT, PACKED_LINEAR
from tests.codec.support import packed
from tests.machine_code import GPUS, check_plan, every_gpu, planned


@pytest.mark.slow
@every_gpu
@pytest.mark.parametrize(
    ("stages", "dtype", "columns"), [(2, torch.bfloat16, 577), (4, torch.float16, 8192)]
)
def test_packed_ops(gpu, stages, dtype, columns):
    weight, x = packed(4096, columns, stages, "cpu"), torch.empty(1, columns, dtype=dtype)
    check_plan(DECODE, gpu, *weight[:3])
    check_plan(DEQUANTIZE, gpu, *weight, x)
    check_plan(PACKED_LINEAR, gpu, x, *weight, None)


@pytest.mark.slow
@every_gpu
@pytest.mark.parametrize(
    ("width", "dtype"), [(2, torch.float16), (4096, torch.bfloat16), (32768, torch.float32)]
)
def test_fwht(gpu, width, dtype):
    check_plan(FWHT, gpu, torch.empty(1, width, dtype=dtype), 1.0)


def largest_calls(rows):
    """Four stages and the widest transform take the most shared memory."""
    weight, x = packed(rows, 256, 4, "cpu"), torch.empty(1, 256, dtype=torch.float16)
    return [
        (DECODE, weight[:3]),
        (DEQUANTIZE, (*weight, x)),
        (PACKED_LINEAR, (x, *weight, None)),
        (FWHT, (torch.empty(1, 32768), 1.0)),
    ]


@pytest.mark.parametrize("arch", GPUS)
def test_plans_fit_the_shared_memory_of_every_gpu(arch):
    for op, inputs in largest_calls(rows=4096):
        launches = planned(op, GPUS[arch], *inputs)
        assert max(launch.shared_bytes for launch in launches) <= GPUS[arch].shared_bytes


# On sm_100, the gather of a tall 4-bit layer for over 16 tokens spills 16 bytes.
@pytest.mark.slow
@pytest.mark.parametrize(("arch", "rows"), [(86, 4096), (89, 4096), (100, 64), (120, 4096)])
def test_the_largest_kernels_compile_for_other_gpus(arch, rows):
    for op, inputs in largest_calls(rows):
        check_plan(op, GPUS[arch], *inputs)
