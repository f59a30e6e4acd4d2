"""asv runs today's simulators on old commits, and must not blame their kernels for a mismatch."""

import json
import os
import subprocess
import sys

import pytest

from benchmarks.simulators import machine_code
from history import checkout, store

_MEASURE = """
import json, sys, fastkern
from benchmarks.harness import selection, suite
selection.export([sys.argv[1]])
records = suite.measure()
failures = {" ".join(name): record.failure for name, record in records.items()}
print(json.dumps([fastkern.__file__, failures]))
"""


@pytest.mark.slow
@pytest.mark.skipif(not machine_code.can_compile(), reason="needs Triton and NVRTC")
@pytest.mark.parametrize(
    ("commit", "families"),
    # For each family, the oldest that they can run.
    [
        ("c992cb8", {"activation", "layout"}),
        ("90ce2ba", {"codec"}),
        ("418baee", {"pruning"}),
        ("0f4f5f0", {"mamba3"}),
        ("f5183b0", {"codec", "pruning"}),
    ],
)
def test_the_simulators_find_no_fault(commit, families):
    if not checkout.find_commit(commit):
        pytest.skip("needs the repository's history")
    with store.checked_out(commit) as old:
        series = rf"({'|'.join(families)})\.Simulated.*within"
        output = subprocess.check_output(
            [sys.executable, "-c", _MEASURE, series],
            cwd=checkout.ROOT,
            env=os.environ | {"PYTHONPATH": str(old / "src"), "CUDA_VISIBLE_DEVICES": ""},
        )
    package, failures = json.loads(output.splitlines()[-1])
    assert package.startswith(str(old))
    assert {name.split(".")[0] for name in failures} == families
    assert {name: failure for name, failure in failures.items() if failure} == {}
