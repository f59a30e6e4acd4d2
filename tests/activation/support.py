import pytest
import torch

from benchmarks.cases import activation as cases
from benchmarks.harness import errors
from fastkern import activation
from fastkern.activation import ops

QUANT = cases.QUANT
FP8 = torch.float8_e4m3fn
DEFINITIONS = {op.name: op for op in vars(ops).values() if isinstance(op, ops.Op)}

every_op = pytest.mark.parametrize("op", cases.OPS)
every_dtype = pytest.mark.parametrize(
    "dtype", [torch.float16, torch.bfloat16, torch.float32], ids=["fp16", "bf16", "fp32"]
)


def with_scale(op, x, scale=0.03):
    """The op's inputs."""
    return (x, torch.tensor([scale], device=x.device)) if op == QUANT else (x,)


def blank_out(op, x):
    shape = x.shape if op == "gelu_quick" else (*x.shape[:-1], x.shape[-1] // 2)
    return torch.full(shape, torch.nan, device=x.device).to(FP8 if op == QUANT else x.dtype)


def call(op, *inputs, out=None):
    return getattr(activation, op)(*inputs, out=out)


def assert_right(op, result, inputs):
    """Within the documented tolerance, or in fp32 within what holds for a handful of elements."""
    truth = cases.truth(op, *inputs)
    found = errors.measure(result, truth)
    if result.dtype == torch.float32:
        assert found.relative_l2 < 1e-6, found
        assert found.max_ulp < 400, found
    else:
        assert cases.tolerance_used(op, found, inputs, truth) <= 1, found


def same_bits(first, second):
    return torch.equal(*(t.contiguous().flatten().view(torch.uint8) for t in (first, second)))
