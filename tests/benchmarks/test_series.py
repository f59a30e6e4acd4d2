"""What keys and what produces users' stored history."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.harness import suite

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"

# Never rename or remove one: stored results would no longer show. New series need no entry.
RELEASED = json.loads(Path(__file__).with_name("series.json").read_text())


def test_released_series_keep_their_names():
    discovery = pytest.importorskip("asv_runner.discovery")
    found = {each.name: each for each in discovery.disc_benchmarks(str(BENCHMARKS))}
    for prefix, released_class in RELEASED.items():
        for method in released_class["tracks"]:
            benchmark = found[f"{prefix}.{method}"]
            assert benchmark.version == suite.VERSION
            for released, offered in zip(released_class["axes"], benchmark.params, strict=True):
                assert {repr(value) for value in released} <= set(offered)


def test_discovery_needs_nothing_of_fastkern():
    pytest.importorskip("asv_runner")
    code = "import sys; sys.modules['fastkern'] = sys.modules['triton'] = None;"
    code += "from asv_runner.discovery import disc_benchmarks; list(disc_benchmarks(sys.argv[1]))"
    subprocess.run([sys.executable, "-c", code, BENCHMARKS], check=True)
