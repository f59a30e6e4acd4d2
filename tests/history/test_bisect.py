import pytest

from history import bisect
from history.checkout import Refusal
from history.series import Name, Value
from tests.history.standin import StandIn

UNBUILDABLE = "unbuildable"


def narrowed(monkeypatch, *levels):
    commits = [str(number) for number in range(len(levels))]
    probe = object.__new__(bisect.Probe)
    probe.name = Name("a.track_x")
    probe.values = {c: Value(v) for c, v in zip(commits, levels, strict=True) if v != UNBUILDABLE}
    monkeypatch.setattr(bisect.record, "measure", lambda *_: False)
    monkeypatch.setattr(bisect.checkout, "first_parents", lambda _: commits[::-1])
    probe.pattern = ""
    return "".join(bisect.narrow(probe, commits[0], commits[-1]))


@pytest.mark.parametrize(
    ("levels", "culprits"),
    [
        ((1, 2), "1"),
        ((1, 1.05, 1, 1, 1, 1.9, 2), "5"),
        ((1, 1, None, None, None), "2"),
        ((1, 1, None, 1, 2), "4"),
        ((1, 1, UNBUILDABLE, 2, 2), "23"),
    ],
)
def test_narrowing(monkeypatch, levels, culprits):
    assert narrowed(monkeypatch, *levels) == culprits


def test_no_commit_is_blamed_without_a_regression(monkeypatch):
    with pytest.raises(Refusal, match="does not get worse"):
        narrowed(monkeypatch, 1, 2, 1.05)


@pytest.mark.slow
def test_a_stored_rise_is_narrowed_to_its_commit_and_kept(tmp_path):
    project = StandIn(tmp_path)
    commits = [
        project.commit_level(level, f"Number {n}") for n, level in enumerate([1, 1, 1, 3, 3])
    ]
    project.make("history", f"COMMITS={commits[0]} HEAD")
    for _ in range(2):
        output = project.make("bisect", "SERIES=plain.Levels.track_time(2)")
        assert output.endswith(f"It came with this commit:\n{commits[3][:8]} Number 3")
        stored = [path.name[:8] for path in project.root.glob(".asv/history/*/*.json.gz")]
        assert sorted(stored) == sorted(commits[n][:8] for n in (0, 2, 3, 4))
    # A partial run does not stand in the way of a whole one.
    assert "stored" in project.make("history", f"COMMITS={commits[3]}")
    assert "the nearest is" in project.run("make", "bisect", "SERIES=plain.track_time").stderr
