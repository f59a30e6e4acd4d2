"""Measures the site's cost: `python -m tests.history.site.scale 100 300 1000`.

Each commit copies the fullest run that comes with the repository. Its timings get 2% of noise, and
at random steps of 25% up or down: two in each series over 1,000 commits.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from history import store
from tests.history.site.synthetic import History

_BUILD = (
    "import sys; from pathlib import Path; from history.site import build;"
    "build.build([Path(sys.argv[1])], Path(sys.argv[2]), 'main')"
)


def fill(history):
    run = max(store.runs([store.SHIPPED]), key=lambda each: len(each["results"]))
    random, spread = np.random.default_rng(0), run["result_columns"].index("stats_q_25")
    timings = {name: np.array(row[0]) for name, row in run["results"].items() if row[spread:]}
    for commit in history.commits:
        for name, level in timings.items():
            level *= random.choice([1, 0.8, 1.25], len(level), p=[0.998, 0.001, 0.001])
            run["results"][name][0] = (level * random.normal(1, 0.02, len(level))).tolist()
        store.add_run(history.store, run | {"commit_hash": commit})
    snapshot = store.load_snapshot(next(store.SHIPPED.glob(store.SNAPSHOTS)))
    store.add_packed(history.store / run["params"]["machine"] / f"{commit[:8]}.peers.gz", snapshot)


def measure(commits):
    with tempfile.TemporaryDirectory() as folder:
        history = History(Path(folder), commits)
        fill(history)
        command = [sys.executable, "-c", _BUILD, history.store, history.html]
        child = subprocess.Popen(command, env=os.environ | {"GIT_DIR": str(history.repository)})
        _, status, usage = os.wait4(child.pid, 0)
        assert status == 0
        machine = next(history.html.glob("data/*/cases.js"))
        names = "index.html", "static/style.css", "static/common.js", "static/landing.js", machine
        page, *others = ((history.html / name).stat().st_size / 1e3 for name in names)
        whole = sum(path.stat().st_size for path in history.html.rglob("*") if path.is_file())
        print(
            f"{commits} commits: {usage.ru_utime + usage.ru_stime:.1f} s of CPU, "
            f"{usage.ru_maxrss * 1024 / 1e6:.0f} MB at most, landing page {page:.0f} kB "
            f"({page + sum(others):.0f} kB with all that it loads), site {whole / 1e6:.0f} MB, "
            f"{len(history.open_regressions())} regressed series"
        )


if __name__ == "__main__":
    for count in sys.argv[1:]:
        measure(int(count))
