"""The inference ops around the mixer in a language model."""

import pytest
import torch
import torch.nn.functional as F

from fastkern.mamba3 import ops
from tests.machine_code import GPUS, check_plan
from tests.mamba3.support import TOLERANCE, assert_near


@pytest.mark.parametrize(
    ("width", "dtype", "weight_dtype"),
    [(2048, torch.bfloat16, torch.bfloat16), (37, torch.float16, torch.float32)],
)
def test_add_norm(backend_device, width, dtype, weight_dtype):
    x, residual = torch.randn(2, 3, 2, width, device=backend_device)
    x, weight = x.to(dtype), torch.randn(width).to(backend_device, weight_dtype)
    normed, total = ops.ADD_NORM(x, residual, weight, 0.1)
    exact = x.double() + residual
    assert (normed.dtype, total.dtype) == (weight_dtype, torch.float32)
    assert_near(total, exact, 1e-7)
    assert_near(normed, F.rms_norm(exact, [width], weight.double(), 0.1), TOLERANCE[weight_dtype])


def test_project_token(backend_device):
    token, weight = (torch.randn(*s, device=backend_device) for s in [(1, 1, 4200), (9, 2100)])
    for each in (token[..., :2100], token[..., ::2]):
        assert_near(ops.PROJECT_TOKEN(each, weight), each.double() @ weight.double().T, 1e-5)


@pytest.mark.parametrize(("width", "dtype"), [(2048, torch.bfloat16), (37, torch.float32)])
def test_gated_projection(backend_device, width, dtype):
    x, residual = torch.randn(2, 1, 1, width, device=backend_device)
    norm, weight = (torch.randn(*s).to(backend_device, dtype) for s in [(width,), (22, width)])
    gated, total = ops.GATED_PROJECTION(x.to(dtype), residual, norm, weight, 0.1)
    exact = x.to(dtype).double() + residual
    value, gate = (F.rms_norm(exact, [width], norm.double(), 0.1) @ weight.double().T).chunk(2, -1)
    assert (gated.dtype, total.dtype) == (dtype, torch.float32)
    assert_near(total, exact, 1e-7)
    assert_near(gated, value * F.silu(gate), TOLERANCE[dtype])


def test_bad_input(device):
    x, weight = torch.ones(1, 1, 8, device=device), torch.ones(4, 8, device=device)
    for call, message in [
        (lambda: ops.ADD_NORM(x, x[..., 1:], weight[0], 0.1), "residual must have shape"),
        (lambda: ops.ADD_NORM(x, x, weight, 0.1), "weight must have shape"),
        (lambda: ops.ADD_NORM(x, x, weight.flatten()[::4], 0.1), "weight must be contiguous"),
        (lambda: ops.PROJECT_TOKEN(x, weight.T), "token must have shape"),
        (lambda: ops.PROJECT_TOKEN(x, weight[0]), "weight must be a matrix"),
        (lambda: ops.GATED_PROJECTION(x, x, weight[0], weight[:3], 0.1), "an even number of rows"),
        (lambda: ops.GATED_PROJECTION(x, x, weight[0], weight[:, :4], 0.1), "must have shape"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.slow
@pytest.mark.parametrize("arch", [80, 90, 120])
def test_they_compile_without_spills(arch):
    weight = torch.empty(8192, 2048, dtype=torch.bfloat16, device="meta")
    x = weight[None, :1]
    check_plan(ops.ADD_NORM, GPUS[arch], x, x.float(), weight[0], 1e-5)
    check_plan(ops.PROJECT_TOKEN, GPUS[arch], x, weight)
    check_plan(ops.GATED_PROJECTION, GPUS[arch], x, x.float(), weight[0], weight, 1e-5)
