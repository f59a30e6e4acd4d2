import pytest
import torch

from benchmarks.cases import layout
from benchmarks.harness import errors
from fastkern import layout as ops

CPU = torch.device("cpu")


@pytest.mark.parametrize("name", layout.CPU_CASES)
@pytest.mark.parametrize("dtype", ["fp16", "bf16", "fp32"])
def test_the_tolerance_refuses_two_wrong_bits(name, dtype):
    case = layout.Layout(name, dtype)
    inputs = case.inputs(CPU)
    truth, result = case.truth(inputs), case.ours(inputs).allocating()
    assert case.accepts(errors.measure(result, truth), inputs, truth)
    result.view(-1)[-1:].view(torch.uint8)[0] ^= 2
    assert not case.accepts(errors.measure(result, truth), inputs, truth)


@pytest.mark.parametrize("name", layout.GPU_CASES)
def test_gpu_cases_are_valid_calls(name):
    case = layout.Layout(name, "bf16")
    inputs = case.inputs(torch.device("meta"))
    result, wanted = getattr(ops, case.op)(*inputs), case.eager(inputs).allocating()
    assert (result.shape, result.dtype) == (wanted.shape, wanted.dtype)
    assert wanted.is_contiguous()
    assert case.bytes_moved > result.nbytes
