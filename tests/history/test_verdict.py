import math

import pytest

pytest.importorskip("asv")

from benchmarks.harness import verdict

RIGHT = "a.track_within_tolerance()"


def faults(before, after):
    sides = ({name: verdict.Value(v) for name, v in side.items()} for side in (before, after))
    return [(finding.name, finding.fault) for finding in verdict.findings(*sides)]


def test_worst_first():
    before = {"near": 1, "far": 1, "gone": 1, "skipped": 1, RIGHT: None, "crash": 1, "zero": 0}
    after = {"near": 1.11, "far": 3, "skipped": math.nan, RIGHT: None, "crash": None, "zero": 1}
    assert faults(before, after) == [
        (RIGHT, "wrong on both commits"),
        ("gone", "stopped running"),
        ("skipped", "stopped running"),
        ("zero", "infx worse"),
        ("far", "3.00x worse"),
        ("near", "1.11x worse"),
        ("crash", "failed"),
    ]


def test_small_changes_fixes_and_new_series_pass():
    before = {"same": 1, "better": 2, RIGHT: None, "new": math.nan, "idle": math.nan}
    after = {"same": 1.09, "better": 1, RIGHT: 1, "new": 5, "idle": math.nan}
    assert faults(before, after) == []


@pytest.mark.parametrize(("before", "after"), [({}, {"a": 1}), ({"a": 1}, {}), ({}, {})])
def test_no_results_are_no_pass(before, after):
    assert faults(before, after) == [("every series", "nothing was measured")]
