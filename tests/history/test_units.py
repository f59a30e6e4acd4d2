"""Names and units, as people read and type them."""

# ruff: noqa: RUF001
import pytest

from benchmarks.harness import errors
from history import series, units
from history.series import Name


@pytest.mark.parametrize(
    ("stored", "unit", "text"),
    [
        (1.5, "1 + ULP", "0.5 ULP"),
        (1, "1 + bytes", "0 bytes"),
        (1.25, "1 + share", "25% of tolerance"),
        (2**0.25, "ratio^0.25", "2×"),
        (2.8e-5, "seconds", "28 µs"),
        (90, "seconds", "90 s"),
        (2.5e6, "bytes", "2.5 MB"),
        (1.25e-7, "unit", "1.25e-07"),
        (-3, "widgets", "-3 widgets"),
        (0.006, "relative L2", "0.006 relative L2"),
    ],
)
def test_a_value_is_shown_in_its_real_unit_and_read_back(stored, unit, text):
    assert units.show(stored, unit) == text
    assert units.parse(text, unit) == pytest.approx(stored)


def test_a_change_is_that_of_the_real_values():
    assert units.change(1, 1.13, "ratio^0.25") == "1.63× worse"
    assert units.change(2, 1.5, "1 + ULP") == "2.00× better"
    assert units.change(1, 2, "1 + ULP") == units.change(2, 1 + errors.WORST, "1 + ULP") == "worse"
    assert units.show(1 + errors.WORST, "1 + ULP") == "no valid result"


@pytest.mark.parametrize(
    ("name", "op", "title"),
    [
        (Name("a.Gpu.track_error", ("'silu'", "'bf16'", "'1x8'")), "a.silu", "a, GPU: error"),
        (Name("a.Sm90.track_spills", ("'fwht 4x8 fp32'",)), "a.fwht", "a, sm_90: spills"),
        (Name("a.GpuProduct.track_gpu_time"), "a.GpuProduct", "a, GPU product: GPU time"),
        (Name("a.Swiglu.time_call", ("'small'", "256")), "a.Swiglu", "a, swiglu: time of call"),
        (Name("a.b.C.PeakMemCall", ("<object>",)), "a.b.C", "a, b c: peak memory of call"),
        (Name("a.timeraw_import"), "a.timeraw_import", "a: time of import"),
        (Name("mem_list", ("'x' (0)",)), "mem_list", "benchmarks: size of list"),
    ],
)
def test_any_name_has_an_op_and_a_title(name, op, title):
    assert (name.op, series.title(name.benchmark)) == (op, title)
    assert series.find(str(name), [name, Name("other.track_x")]) == name
