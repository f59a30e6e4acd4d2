"""The kernels as machine code. None of this needs a GPU."""

import pytest
import torch

from tests.codec.support import DEFINITIONS, packed
from tests.machine_code import check_plan, every_gpu


@pytest.mark.slow
@every_gpu
@pytest.mark.parametrize(
    ("stages", "dtype", "columns"), [(2, torch.bfloat16, 577), (4, torch.float16, 8192)]
)
def test_packed_ops(gpu, stages, dtype, columns):
    weight, x = packed(4096, columns, stages, "cpu"), torch.empty(1, columns, dtype=dtype)
    check_plan(DEFINITIONS["decode"], gpu, *weight[:3])
    check_plan(DEFINITIONS["dequantize"], gpu, *weight, x)
    check_plan(DEFINITIONS["packed_linear"], gpu, x, *weight, None)


@pytest.mark.slow
@every_gpu
@pytest.mark.parametrize(
    ("width", "dtype"), [(2, torch.float16), (4096, torch.bfloat16), (32768, torch.float32)]
)
def test_fwht(gpu, width, dtype):
    check_plan(DEFINITIONS["fwht"], gpu, torch.empty(1, width, dtype=dtype), 1.0)
