import pytest
import torch

from benchmarks.cases import activation as cases
from benchmarks.cases.activation_peers import EAGER
from benchmarks.harness import errors
from tests.activation.support import (
    FP8,
    QUANT,
    assert_at_most_twice_eagers_error,
    assert_right,
    every_16_bit_dtype,
    every_dtype,
    every_float_op,
    every_op,
    every_spread,
    every_value,
    inputs_of,
    joined,
)


@every_op
@every_16_bit_dtype
def test_every_16_bit_gate_is_within_tolerance(backend, few_blocks, op, dtype):
    gate = every_value(dtype, backend.device)
    largest = torch.finfo(dtype).max
    # The largest factor lifts the far tail into view, and random bits reach the subnormals.
    # Factors are finite: an absolute bound on the activation says nothing once scaled by inf.
    shuffled = gate[torch.randperm(2**16)].nan_to_num()
    ups = [torch.randn_like(gate), torch.full_like(gate, largest), shuffled]
    x = gate if op == "gelu_quick" else torch.stack([joined(op, gate, up) for up in ups])
    inputs = inputs_of(op, x)
    assert_right(op, backend.call(op, *inputs), inputs)


@every_float_op
@every_spread
def test_fp32_error_is_at_most_twice_eagers(backend, few_blocks, op, mean, deviation):
    inputs = inputs_of(op, torch.randn(16, 4096, device=backend.device) * deviation + mean)
    ours, eager = backend.call(op, *inputs), EAGER[op](*inputs)
    assert_at_most_twice_eagers_error(ours, eager, cases.truth(op, *inputs))


def test_fp32_gelu_keeps_five_digits_in_the_tail(backend, few_blocks):
    gate = torch.linspace(-14, 14, 2**16, device=backend.device)
    x = torch.cat([gate, torch.ones_like(gate)])
    found = errors.measure(backend.call("gelu_and_mul", x), cases.truth("gelu_and_mul", x))
    assert found.max_ulp < 200


@pytest.mark.parametrize(
    ("op", "at_one", "at_minus_five"),
    [
        ("silu_and_mul", 0.7310585786, -3.346425462e-2),
        ("gelu_and_mul", 0.8413447461, -1.433257859e-6),
        ("gelu_tanh_and_mul", 0.8411919906, -2.291796197e-7),
        ("gelu_quick", 0.8457957659, -1.007016267e-3),
        ("mul_and_silu", 0.7310585786, -3.346425462e-2),
        ("fatrelu_and_mul", 1.0, 0.0),
        ("swigluoai_and_mul", 2 * 0.8457957659, 2 * -1.007016267e-3),
    ],
)
def test_known_values(backend, op, at_one, at_minus_five):
    x = {
        "gelu_quick": [1.0, -5.0],
        "mul_and_silu": [1.0, 1.0, 1.0, -5.0],
        "swigluoai_and_mul": [1.0, 1.0, -5.0, 1.0],
    }.get(op, [1.0, -5.0, 1.0, 1.0])
    result = backend.call(op, *inputs_of(op, torch.tensor(x, device=backend.device)))
    assert result.tolist() == pytest.approx([at_one, at_minus_five], rel=1e-5, abs=0)


@every_op
@every_dtype
def test_nan_stays_nan_and_stays_put(backend, op, dtype):
    x = torch.randn(2, 32, device=backend.device).to(dtype)
    gate, up = cases.gate_and_up(op, x)
    gate[0, 3] = (gate if up is None else up)[1, 4] = torch.nan
    result = backend.call(op, *inputs_of(op, x))
    assert result.float().isnan().nonzero().tolist() == [[0, 3], [1, 4]]


@every_float_op
def test_fp32_extremes(backend, op):
    gate = torch.tensor([torch.inf, -torch.inf, 3e38, -3e38, 1e20, -1e20, 1e-42, 0.0, -100.0])
    inputs = inputs_of(op, joined(op, gate, torch.ones_like(gate)).to(backend.device))
    assert errors.measure(backend.call(op, *inputs), cases.truth(op, *inputs)).max_ulp <= 1


@every_dtype
@pytest.mark.parametrize("op", cases.PLAIN_OPS[:3])
def test_infinite_factors(backend, op, dtype):
    x = torch.tensor(
        [2, -2, -8, torch.inf, torch.inf, -torch.inf], dtype=dtype, device=backend.device
    )
    assert backend.call(op, x).tolist() == [torch.inf, -torch.inf, torch.inf]


@every_dtype
@pytest.mark.parametrize(
    ("op", "scalars"),
    [
        ("fatrelu_and_mul", (0.1,)),
        ("fatrelu_and_mul", (-1.0,)),
        ("fatrelu_and_mul", (-torch.inf,)),
        ("swigluoai_and_mul", (1.0, 0.1)),
        ("swigluoai_and_mul", (-0.5, torch.inf)),
        ("swigluoai_and_mul", (0.0, 0.0)),
    ],
    ids=str,
)
def test_other_scalars(backend, op, scalars, dtype):
    x = 3 * torch.randn(4, 64, device=backend.device)
    x[0] = 0.1  # On the bound, which no dtype holds exactly.
    inputs = x.to(dtype), *scalars
    assert_right(op, backend.call(op, *inputs), inputs)


def test_fp8_rounds_every_boundary_as_pytorch_does(backend):
    representable = torch.arange(127, dtype=torch.uint8).view(FP8).float()
    ties = (representable[1:] + representable[:-1]) / 2
    beside = [ties.nextafter(torch.tensor(towards)) for towards in (0.0, 1e9)]
    values = torch.cat([representable, ties, *beside, torch.tensor([464.0, 1e30, torch.inf])])
    values = torch.cat([values, -values])
    # silu(64) is exactly 64 in fp32, so the op rounds exactly `values`.
    x = torch.cat([torch.full_like(values, 64), values]).to(backend.device)
    result = backend.call(QUANT, *inputs_of(QUANT, x, scale=64.0))
    expected = values.clamp(-448, 448).to(FP8)
    assert result.view(torch.uint8).tolist() == expected.view(torch.uint8).tolist()


@pytest.mark.parametrize("scale", [1e-40, 1e-30, -0.5, 3e38])
def test_fp8_with_extreme_scales(backend, scale):
    up = torch.linspace(-1, 1, 64) * scale
    inputs = inputs_of(QUANT, torch.cat([torch.ones(64), up]).to(backend.device), scale)
    assert_right(QUANT, backend.call(QUANT, *inputs), inputs)


def test_fp8_with_a_degenerate_scale_follows_ieee(backend):
    x = torch.tensor([1.0, 1.0, 1.0, 1.0, -1.0, 0.0], device=backend.device)
    by_zero = backend.call(QUANT, *inputs_of(QUANT, x, 0.0)).float()
    assert by_zero[:2].tolist() == [448, -448]
    assert by_zero[2].isnan()
    assert backend.call(QUANT, *inputs_of(QUANT, x, torch.nan)).float().isnan().all()
