"""What keys and what produces users' stored history."""

import ast
import hashlib
import json
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.harness import suite

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"

# Never rename or remove one: stored results would no longer show. New series need no entry.
RELEASED = json.loads(Path(__file__).with_name("series.json").read_text())


# What turns a call into a stored value.
METHOD = ("errors", "memory", "recording", "timers", "tracks", "trial")
REVIEWED = ("1", "d87341313398")


def fingerprint(*sources):
    """Of the code alone, the same on each Python, without comments, docstrings or layout."""
    words = []
    for source in sources:
        tree = ast.parse(source)
        statements = (node for node in ast.walk(tree) if isinstance(node, ast.Expr))
        prose = {n for s in statements if isinstance(s.value, ast.Constant) for n in (s, s.value)}
        for node in ast.walk(tree):
            plain = [v for _, v in ast.iter_fields(node) if isinstance(v, str | int | float)]
            # Python 3.12 adds empty strings to formats.
            if node not in prose and plain != [""]:
                words.append((type(node).__name__, plain))
    return hashlib.sha256(repr(words).encode()).hexdigest()[:12]


def test_changes_to_the_method_are_reviewed():
    sources = ((BENCHMARKS / "harness" / f"{name}.py").read_text() for name in METHOD)
    assert (suite.VERSION, fingerprint(*sources)) == REVIEWED, (
        "asv cannot see edits to this code. If old and new values are no longer comparable, "
        "raise suite.VERSION. Either way, update REVIEWED."
    )


def test_a_docstring_is_no_change_to_the_method():
    code = "def f():\n    return 1"
    assert fingerprint(code) == fingerprint(code.replace("return", '"Words."  # More.\n    return'))
    assert fingerprint(code) != fingerprint(code.replace("1", "2"))


def test_released_series_keep_their_names():
    discovery = pytest.importorskip("asv_runner.discovery")
    found = {each.name: each for each in discovery.disc_benchmarks(str(BENCHMARKS))}
    for prefix, released_class in RELEASED.items():
        for method in released_class["tracks"]:
            benchmark = found[f"{prefix}.{method}"]
            assert benchmark.version == suite.VERSION
            for released, offered in zip(released_class["axes"], benchmark.params, strict=True):
                assert {repr(value) for value in released} <= set(offered)


@pytest.mark.slow
def test_the_families_are_found_without_fastkern_triton_or_asv():
    pytest.importorskip("asv_runner")
    code = "import sys; sys.modules.update(fastkern=None, triton=None, asv=None);"
    code += "from asv_runner.discovery import disc_benchmarks as find;"
    code += "print(*(each.name for each in find(sys.argv[1], ignore_import_errors=True)))"
    done = subprocess.run([sys.executable, "-c", code, BENCHMARKS], capture_output=True, text=True)
    assert RELEASED.keys() <= {name.rpartition(".")[0] for name in done.stdout.split()}
    assert "benchmarks/harness" not in done.stderr
