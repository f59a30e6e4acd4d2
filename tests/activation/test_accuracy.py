import pytest
import torch

from benchmarks.cases import activation as cases
from benchmarks.cases.activation_peers import EAGER
from benchmarks.harness import errors
from tests.activation.support import FP8, QUANT, assert_right, every_dtype, every_op, with_scale


def every_value(dtype, device):
    return torch.arange(-(2**15), 2**15, dtype=torch.int16, device=device).view(dtype)


@every_op
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=["fp16", "bf16"])
def test_every_16_bit_gate_is_within_tolerance(backend, op, dtype):
    gate = every_value(dtype, backend.device)
    largest = torch.finfo(dtype).max
    # The largest factor lifts the far tail into view, and random bits reach the subnormals.
    # Factors are finite: an absolute bound on the activation says nothing once scaled by inf.
    shuffled = gate[torch.randperm(2**16)].nan_to_num()
    ups = [torch.randn_like(gate), torch.full_like(gate, largest), shuffled]
    x = gate if op == "gelu_quick" else torch.stack([torch.cat([gate, up]) for up in ups])
    inputs = with_scale(op, x)
    assert_right(op, backend.call(op, *inputs), inputs)


@pytest.mark.parametrize("op", cases.PLAIN_OPS)
@pytest.mark.parametrize(("mean", "deviation"), [(0, 0.1), (0, 1), (0, 4), (3, 1), (-3, 1)])
def test_fp32_error_is_at_most_twice_eagers(backend, op, mean, deviation):
    x = torch.randn(16, 4096, device=backend.device) * deviation + mean
    truth = cases.truth(op, x)
    ours, eager = backend.call(op, x), EAGER[op](x)
    found, allowed = errors.measure(ours, truth), errors.measure(eager, truth)
    assert found.max_ulp <= 2 * allowed.max_ulp
    assert found.mean_ulp <= 2 * allowed.mean_ulp
    assert found.relative_l2 <= 2 * allowed.relative_l2
    assert (ours - truth.values).abs().max() <= 2 * (eager - truth.values).abs().max()


@pytest.mark.parametrize(
    ("op", "at_one", "at_minus_five"),
    [
        ("silu_and_mul", 0.7310585786, -3.346425462e-2),
        ("gelu_and_mul", 0.8413447461, -1.433257859e-6),
        ("gelu_tanh_and_mul", 0.8411919906, -2.291796197e-7),
        ("gelu_quick", 0.8457957659, -1.007016267e-3),
    ],
)
def test_known_values(backend, op, at_one, at_minus_five):
    x = [1.0, -5.0] if op == "gelu_quick" else [1.0, -5.0, 1.0, 1.0]
    result = backend.call(op, torch.tensor(x, device=backend.device))
    assert result.tolist() == pytest.approx([at_one, at_minus_five], rel=1e-5, abs=0)


@every_op
@every_dtype
def test_nan_stays_nan_and_stays_put(backend, op, dtype):
    x = torch.randn(2, 32, device=backend.device).to(dtype)
    x[0, 3] = x[1, 20] = torch.nan
    result = backend.call(op, *with_scale(op, x))
    second = 20 if op == "gelu_quick" else 4
    assert result.float().isnan().nonzero().tolist() == [[0, 3], [1, second]]


@pytest.mark.parametrize("op", cases.PLAIN_OPS)
def test_fp32_extremes(backend, op):
    gate = torch.tensor([torch.inf, -torch.inf, 3e38, -3e38, 1e20, -1e20, 1e-42, 0.0, -100.0])
    x = gate if op == "gelu_quick" else torch.cat([gate, torch.ones_like(gate)])
    x = x.to(backend.device)
    assert errors.measure(backend.call(op, x), cases.truth(op, x)).max_ulp <= 1


@every_dtype
@pytest.mark.parametrize("op", cases.PLAIN_OPS[:3])
def test_infinite_factors(backend, op, dtype):
    x = torch.tensor(
        [2, -2, -8, torch.inf, torch.inf, -torch.inf], dtype=dtype, device=backend.device
    )
    assert backend.call(op, x).tolist() == [torch.inf, -torch.inf, torch.inf]


def test_fp8_rounds_every_boundary_as_pytorch_does(backend):
    representable = torch.arange(127, dtype=torch.uint8).view(FP8).float()
    ties = (representable[1:] + representable[:-1]) / 2
    beside = [ties.nextafter(torch.tensor(towards)) for towards in (0.0, 1e9)]
    values = torch.cat([representable, ties, *beside, torch.tensor([464.0, 1e30, torch.inf])])
    values = torch.cat([values, -values])
    # silu(64) is exactly 64 in fp32, so the op rounds exactly `values`.
    x = torch.cat([torch.full_like(values, 64), values]).to(backend.device)
    result = backend.call(QUANT, *with_scale(QUANT, x, scale=64.0))
    expected = values.clamp(-448, 448).to(FP8)
    assert result.view(torch.uint8).tolist() == expected.view(torch.uint8).tolist()


@pytest.mark.parametrize("scale", [1e-40, 1e-30, -0.5, 3e38])
def test_fp8_with_extreme_scales(backend, scale):
    up = torch.linspace(-1, 1, 64) * scale
    inputs = with_scale(QUANT, torch.cat([torch.ones(64), up]).to(backend.device), scale)
    assert_right(QUANT, backend.call(QUANT, *inputs), inputs)


def test_fp8_with_a_degenerate_scale_follows_ieee(backend):
    x = torch.tensor([1.0, 1.0, 1.0, 1.0, -1.0, 0.0], device=backend.device)
    by_zero = backend.call(QUANT, *with_scale(QUANT, x, 0.0)).float()
    assert by_zero[:2].tolist() == [448, -448]
    assert by_zero[2].isnan()
    assert backend.call(QUANT, *with_scale(QUANT, x, torch.nan)).float().isnan().all()
