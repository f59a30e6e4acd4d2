"""The backward kernels, and the gradients that autograd gets from them."""

import random

import pytest
import torch

from benchmarks.cases import activation as cases
from benchmarks.cases.activation_peers import EAGER
from fastkern.activation import reference
from fastkern.activation.planning import tiles
from fastkern.runtime import indexing
from tests.activation.support import (
    VIEWS,
    assert_at_most_twice_eagers_error,
    assert_right,
    blank_out,
    call,
    eager_gradient,
    every_16_bit_dtype,
    every_dtype,
    every_float_op,
    every_spread,
    every_value,
    inputs_of,
    joined,
    maker,
    random_view,
    same_bits,
)

every_layout = pytest.mark.parametrize(
    "op", ["silu_and_mul", "gelu_quick", "mul_and_silu", "swigluoai_and_mul"]
)


def check_gradient(backend, op, x, grad=None, out=None):
    grad = blank_out(op, x).normal_() if grad is None else grad
    name, inputs = f"{op}_backward", (grad, *inputs_of(op, x))
    assert_right(name, backend.call(name, *inputs, out=out), inputs)


@pytest.mark.slow
@every_float_op
@every_16_bit_dtype
def test_every_finite_16_bit_gate_is_within_tolerance(backend, few_blocks, op, dtype):
    gate = every_value(dtype, backend.device).nan_to_num().expand(2, -1)
    up, grad = torch.randn(2, *gate.shape, device=backend.device).to(dtype)
    # A large gradient lifts the far tail into view.
    grad[1] = 2.0**15
    check_gradient(backend, op, joined(op, gate, up), grad)


@every_float_op
@every_spread
def test_fp32_error_is_at_most_twice_eagers(backend, few_blocks, op, mean, deviation):
    x = torch.randn(16, 4096, device=backend.device) * deviation + mean
    inputs = blank_out(op, x).normal_(), *inputs_of(op, x)
    ours, eager = backend.call(f"{op}_backward", *inputs), eager_gradient(op, *inputs)
    assert_at_most_twice_eagers_error(ours, eager, cases.gradient_truth(op, *inputs))


@every_float_op
def test_the_reference_is_the_derivative_of_the_forward_one(op):
    x, *scalars = inputs_of(op, 5 * torch.randn(3, 64, dtype=torch.float64))
    result = getattr(reference, op)(x.requires_grad_(), *scalars)
    grad = torch.randn_like(result)
    found = getattr(reference, f"{op}_backward")(grad, x, *scalars)
    torch.testing.assert_close(
        found, torch.autograd.grad(result, x, grad)[0], rtol=1e-9, atol=1e-14
    )


@every_float_op
@every_dtype
def test_huge_gates_have_finite_gradients_and_nan_stays_put(backend, op, dtype):
    huge = torch.finfo(dtype).max
    gate = torch.tensor([huge, -huge, torch.nan, 1.0], dtype=dtype, device=backend.device)
    grad = torch.ones_like(gate)
    found = backend.call(f"{op}_backward", grad, *inputs_of(op, joined(op, gate, grad)))
    grad_gate, grad_up = cases.gate_and_up(op, found)
    assert grad_gate[[0, 1, 3]].isfinite().all()
    assert (grad_gate if grad_up is None else grad_up).isnan().tolist() == [0, 0, 1, 0]


@pytest.mark.parametrize("op", cases.SCALARS)
def test_a_value_on_a_bound_has_pytorchs_gradient(backend, op):
    bound = cases.SCALARS[op][-1]
    values = torch.tensor([-1.5, -1, 0.5, 1, 1.5], device=backend.device) * bound
    x = joined(op, *torch.cartesian_prod(values, values).T)
    inputs = torch.ones_like(blank_out(op, x)), *inputs_of(op, x)
    found, expected = backend.call(f"{op}_backward", *inputs), eager_gradient(op, *inputs)
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=0)


@every_layout
@every_dtype
def test_shapes(backend, op, dtype):
    for shape in [(2,), (7, 2), (3, 6), (2, 3, 20), (1, 1, 1, 48), (3, 1720)]:
        check_gradient(backend, op, maker(dtype, backend.device)(*shape))


def test_a_scalar(backend):
    check_gradient(backend, "gelu_quick", torch.tensor(0.5, device=backend.device))


@pytest.mark.parametrize("op", ["silu_and_mul", "swigluoai_and_mul"])
@pytest.mark.parametrize("view", VIEWS)
def test_strided_x_and_gradient(backend, op, view):
    new = maker(torch.float16, backend.device)
    check_gradient(backend, op, VIEWS[view](new))
    grad = VIEWS[view](new)
    check_gradient(backend, op, new(*grad.shape[:-1], 128), grad)


@every_layout
def test_the_gradient_of_a_sum(backend, op):
    new = maker(torch.bfloat16, backend.device)
    x = new(3, 5, 64)
    check_gradient(backend, op, x, new(2)[1].expand(blank_out(op, x).shape))


@pytest.mark.parametrize("op", ["mul_and_silu", "swigluoai_and_mul"])
def test_random_views(backend, op):
    chance = random.Random(0)
    for _ in range(10):
        leading = [chance.randint(1, 4) for _ in range(chance.randint(0, 3))]
        width = chance.choice([1, 3, 8, 20, 64])
        x, grad, out = (
            random_view(chance, [*leading, n * width], backend.device) for n in (2, 1, 2)
        )
        check_gradient(backend, op, x, grad, out)


@every_layout
@pytest.mark.parametrize("expanded", [False, True])
def test_a_space_cut_into_several_launches(backend, monkeypatch, op, expanded):
    monkeypatch.setattr(indexing, "INDEX_LIMIT", 512)
    x = maker(torch.float16, backend.device)(3, 2, 208)
    grad = blank_out(op, x).normal_()
    check_gradient(backend, op, x, grad[..., :1].expand_as(grad) if expanded else grad)


@pytest.mark.slow
@every_layout
def test_every_tile(backend, monkeypatch, op):
    for extra_rows, tile in enumerate(tiles.TILES):
        # Each tile gets a shape that no earlier call has planned.
        monkeypatch.setattr(tiles, "choose_tile", lambda *_, tile=tile: tile)
        x = maker(torch.bfloat16, backend.device)(3 + extra_rows, 2 * 536)
        check_gradient(backend, op, x, out=torch.full_like(x, torch.nan))


def test_a_gradient_of_the_wrong_shape_or_dtype(device):
    x = torch.randn(4, 16, device=device)
    backward = torch.ops.fastkern.silu_and_mul_backward_functional
    with pytest.raises(ValueError, match=r"grad must have shape \(4, 8\), got \(4, 16\)"):
        backward(x, x)
    with pytest.raises(TypeError, match=r"grad must have dtype torch\.float32, got torch\.float16"):
        backward(x[:, :8].half(), x)


@every_float_op
def test_autograd_calls_the_backward_op(device, op):
    x, *scalars = inputs_of(op, maker(torch.bfloat16, device)(4, 64).requires_grad_())
    grad = blank_out(op, x).normal_()
    with torch.no_grad():
        expected = call(f"{op}_backward", grad, x, *scalars)
    for _ in range(3):
        assert same_bits(torch.autograd.grad(call(op, x, *scalars), x, grad)[0], expected)


@every_float_op
def test_empty(device, op):
    x, *scalars = inputs_of(op, torch.empty(0, 16, device=device, requires_grad=True))
    assert torch.autograd.grad(call(op, x, *scalars).sum(), x)[0].shape == x.shape


@every_float_op
def test_second_and_third_derivatives(device, op):
    def derivatives(function, x):
        found = [function(x.requires_grad_(), *scalars)]
        for _ in range(3):
            found += torch.autograd.grad(found[-1].sin().sum(), x, create_graph=True)
        return [each.double() for each in found]

    x, *scalars = inputs_of(op, torch.randn(4, 32, device=device) / 2)
    ours, exact = (
        derivatives(lambda *a: call(op, *a), x.clone()),
        derivatives(EAGER[op], x.double()),
    )
    torch.testing.assert_close(ours, exact, rtol=1e-3, atol=1e-4)


@pytest.mark.gpu
@pytest.mark.unsanitized
@pytest.mark.parametrize("op", ["silu_and_mul", "swigluoai_and_mul"])
def test_more_than_2_to_the_31_elements(op):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 20e9:
        pytest.skip("needs 20 GB of GPU memory")
    x, *scalars = inputs_of(op, torch.randn(2**18 + 3, 8192, dtype=torch.bfloat16, device="cuda"))
    name, grad = f"{op}_backward", torch.randn_like(x[:, :4096])
    result = call(name, grad, x, *scalars)
    for found, *piece in zip(result.chunk(64), grad.chunk(64), x.chunk(64), strict=True):
        assert same_bits(found, call(name, *piece, *scalars))
    assert_right(name, found, (*piece, *scalars))
