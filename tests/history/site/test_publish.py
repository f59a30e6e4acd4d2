"""The site of results that asv itself has stored, built by `asv publish`."""

import json

import pytest

from tests.history.standin import SMALL_SUITE, StandIn

pytestmark = pytest.mark.slow

SUITE = f"""{SMALL_SUITE}
class Ending:
    def setup(self):
        if fastkern.LEVEL > 1:
            raise NotImplementedError

    def track_count(self):
        return 1

def track_alone():
    return fastkern.LEVEL
"""


def test_ordinary_benchmarks_regress_and_a_partial_run_changes_no_other(tmp_path):
    project = StandIn(tmp_path, suite=SUITE)
    project.name_machine("box")

    def measure(level, *selection):
        project.commit_level(level)
        project.succeed(project.python, "-m", "asv", "run", *selection, "HEAD^!")

    def published():
        project.succeed(project.python, "-m", "asv", "publish", "--html-dir", "out")
        listing = json.loads((project.root / "out/open-regressions.json").read_text())
        return {each["series"]: each["after"] for each in listing}

    measure(1)
    measure(2, "--bench", r"track_time\(2")
    assert published() == {"plain.Levels.track_time(2)": "4 µs"}
    measure(2)
    assert published() == {
        "plain.Ending.track_count": "n/a",
        "plain.Levels.track_time(1)": "2 µs",
        "plain.Levels.track_time(2)": "4 µs",
        "plain.track_alone": "2",
    }
