"""What keys and what produces users' stored history."""

import hashlib
import json
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.harness import suite

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"

# Add to this, but never rename or remove: stored results would no longer show.
RELEASED = json.loads(Path(__file__).with_name("series.json").read_text())

MEASURING = [f"{family}.py" for family in ("activation", "layout", "codec", "pruning", "mamba3")]
MEASURING += [f"{family}_truth.py" for family in ("codec", "pruning", "mamba3")]
MEASURING += [
    f"harness/{name}.py"
    for name in ("case", "errors", "measuring", "memory", "recording", "suite", "timers")
]
REVIEWED = ("1", "436b56bd353f")


def test_released_series_keep_their_names():
    discovery = pytest.importorskip("asv_runner.discovery")
    found = {each.name: each for each in discovery.disc_benchmarks(str(BENCHMARKS))}
    for prefix, released_class in RELEASED.items():
        for method in released_class["tracks"]:
            benchmark = found.pop(f"{prefix}.{method}")
            assert benchmark.version == suite.VERSION
            for released, offered in zip(released_class["axes"], benchmark.params, strict=True):
                assert {repr(value) for value in released} <= set(offered)
    assert not found, "list new benchmarks in series.json"


def test_changes_to_the_method_are_reviewed():
    lines = [
        line.strip() for name in MEASURING for line in (BENCHMARKS / name).read_text().splitlines()
    ]
    code = "\n".join(line for line in lines if line and not line.startswith("#"))
    assert (suite.VERSION, hashlib.sha256(code.encode()).hexdigest()[:12]) == REVIEWED, (
        "asv cannot see edits to this code. If old and new values are no longer comparable, "
        "raise suite.VERSION. Either way, update REVIEWED."
    )


def test_discovery_needs_nothing_of_fastkern():
    pytest.importorskip("asv_runner")
    code = "import sys; sys.modules['fastkern'] = sys.modules['triton'] = None;"
    code += "from asv_runner.discovery import disc_benchmarks; list(disc_benchmarks(sys.argv[1]))"
    subprocess.run([sys.executable, "-c", code, BENCHMARKS], check=True)
