import math

import pytest
import torch

from benchmarks.cases.activation import Activation
from benchmarks.harness import errors
from benchmarks.harness.errors import WORST, Truth


def measure(result, exact, dtype=torch.float16, least_unit=0.0):
    truth = Truth(torch.tensor(exact, dtype=torch.float64), dtype, least_unit)
    return errors.measure(torch.tensor(result).to(dtype), truth)


@pytest.mark.parametrize(
    ("dtype", "value", "spacing"),
    [
        (torch.float16, 1.0, 2**-10),
        (torch.float16, -0.999, 2**-11),
        (torch.float16, 0.0, 2**-24),
        (torch.bfloat16, 3.0, 2**-6),
        (torch.bfloat16, 1e-45, 2**-133),
        (torch.float32, 1.0, 2**-23),
        (torch.float8_e4m3fn, 448.0, 32),
        (torch.float8_e4m3fn, 0.001, 2**-9),
    ],
)
def test_ulp(dtype, value, spacing):
    assert errors.ulp(torch.tensor(value, dtype=torch.float64), dtype).item() == spacing


@pytest.mark.parametrize("chunk", [7, 2**24])
def test_statistics(monkeypatch, chunk):
    monkeypatch.setattr(errors, "_CHUNK", chunk)
    found = measure([1.0] * 200, [1.0] * 197 + [1 + n * 2**-10 for n in (1, 3, 4)])
    assert found[:3] == (4, pytest.approx(8 / 200), 3)
    assert found.relative_l2 == pytest.approx(math.sqrt(26 / 200) * 2**-10, rel=1e-3)
    assert measure([1.0, 0.0], [1.0, 1.0]).cosine == pytest.approx(math.sqrt(0.5))


@pytest.mark.parametrize(
    ("result", "exact", "ulps"),
    [
        (math.nan, math.nan, 0),
        (math.inf, 1e9, 0),
        (math.inf, 65520.0, 0.5),
        (math.nan, 1.0, WORST),
        (1.0, math.nan, WORST),
        (math.inf, 1.0, WORST),
    ],
)
def test_special_values_give_finite_errors(result, exact, ulps):
    found = measure([result], [exact])
    assert found.max_ulp == ulps
    assert all(map(math.isfinite, found[:5]))


def test_an_absolute_bound_replaces_a_smaller_ulp():
    assert measure([0.0], [1e-31], torch.bfloat16).max_ulp > 100
    assert measure([0.0], [1e-31], torch.bfloat16, 1e-30).max_ulp == pytest.approx(0.1)


@pytest.mark.parametrize("result", [None, torch.ones(3), torch.ones(2).half()])
def test_the_wrong_kind_of_result_is_the_worst(result):
    assert errors.measure(result, Truth(torch.ones(2).double(), torch.float32)).max_ulp == WORST


@pytest.mark.parametrize(
    ("op", "dtype"),
    [("silu_and_mul", "bf16"), ("silu_and_mul_quant", "fp16"), ("gelu_quick", "fp16")],
)
def test_tolerance_tells_one_rounding_from_two(op, dtype):
    case = Activation(op, dtype, "16x1024")
    inputs = case.inputs(torch.device("cpu"))
    truth = case.truth(inputs)
    once, twice = (bind(inputs).allocating() for bind in (case.ours, case.eager))
    assert case.accepts(errors.measure(once, truth), inputs, truth)
    assert not case.accepts(errors.measure(twice, truth), inputs, truth)


@pytest.mark.parametrize(
    ("found", "allowed", "is_within"),
    [(0, 0, True), (1e-30, 0, False), (3, 3, True), (3.1, 3, False)],
)
def test_a_share_passes_one_exactly_where_the_tolerance_ends(found, allowed, is_within):
    assert (errors.share(found, allowed) <= 1) == is_within


def test_a_result_that_requires_a_gradient_is_measured_like_any_other():
    truth = Truth(torch.tensor([1.0, 2.0], dtype=torch.float64), torch.float16, 0.0)
    result = torch.tensor([1 + 2**-10, 2.0], dtype=torch.float16, requires_grad=True)
    assert errors.measure(result, truth).max_ulp == 1
