import pytest

from benchmarks.harness import bare, gate
from benchmarks.harness.contest import GPU, WALL, WALL_WITH_OUT, WRONG, Outcome, Row, Timing

# Microseconds of GPU time, wall time and wall time with out.
GOOD = {
    "fastkern": (9.7, 19.5, 14.0),
    "eager": (30, 20, None),
    "torch.compile": (10, 60, None),
    "floor": (8, 10, 9),
    bare.NAME: (9.3, None, 13.3),
}


def outcome(**changes):
    rows = {}
    for name, times in (GOOD | changes).items():
        clocks = zip((GPU, WALL, WALL_WITH_OUT), times, strict=True)
        timings = {clock: Timing(time * 1e-6, 0, time * 1e-6) for clock, time in clocks if time}
        rows[name] = Row(name, is_yardstick=False, timings=timings)
    return Outcome(None, rows)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, []),
        ({"torch.compile": (9.85, 60, None)}, ["gpu time is 0.98x PyTorch's"]),
        ({"eager": (30, 19.8, None)}, ["wall time is 0.98x PyTorch's"]),
        ({"torch.compile": (5, 60, None), "floor": (9.45, 10, 9)}, []),
        ({"torch.compile": (5, 60, None), "floor": (9.4, 10, 9)}, ["gpu time is 1.94x"]),
        (
            {"torch.compile": (None, None, None)},
            ["no wall time for torch", "no gpu time for torch"],
        ),
        ({bare.NAME: (9.1, None, 13.3)}, ["gpu time is 0.60 µs over"]),
        ({bare.NAME: (9.3, None, 13.2)}, ["wall_with_out time is 0.80 µs over"]),
        ({"fastkern": (9.7, 19.5, 104), bare.NAME: (9.3, None, 100)}, []),
        ({"fastkern": (9.7, 19.5, 106), bare.NAME: (9.3, None, 100)}, ["wall_with_out time is 6"]),
        ({"fastkern": (9.7, 19.5, None)}, ["wall_with_out time is 6.20"]),
    ],
)
def test_each_criterion_at_its_edge(changes, expected):
    found = gate.objections(outcome(**changes))
    assert len(found) == len(expected)
    assert all(map(str.startswith, found, expected))


def test_a_wrong_result_is_never_accepted():
    wrong = outcome()
    wrong.rows["fastkern"].status = WRONG
    assert gate.objections(wrong) == ["the result is wrong"]


def test_rivals_that_wait_and_floors_that_take_no_out():
    found = outcome(eager=(None, 20, None), floor=(4, 10, None))
    assert gate.objections(found) == []
    assert found.is_launch_bound


def test_an_allocating_call_is_not_held_against_a_bare_launch():
    found = outcome(fastkern=(9.7, 19.5, None))
    found.rows["fastkern"].peak_bytes = 512
    assert gate.objections(found) == []
