"""Gathers results from several stores for `asv publish`."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from asv.benchmarks import Benchmarks
from asv.runner import BENCHMARK_RUN_SCRIPT

from history import checkout, store
from history.checkout import Refusal


def _gather(stores: Sequence[Path], target: Path, commits: set[str]) -> set[str]:
    """Returns the benchmarks that have any result."""
    benchmarks, elsewhere = set(), set()
    for source in stores:
        for pattern in ("*/machine.json", store.SNAPSHOTS):
            store.copy_missing(source, target, pattern)
        for path in source.glob(store.RESULTS):
            data = store.load_results(path)
            if data["commit_hash"] not in commits:
                elsewhere.add(data["commit_hash"])
                continue
            benchmarks.update(data["results"])
            name = path.name.removesuffix(".gz")
            store.add(target / path.parent.name / name, json.dumps(data).encode())
    if elsewhere:
        print(f"Measured commits that are not in this branch, and not shown: {len(elsewhere)}")
    return benchmarks


def _describe(benchmarks: set[str], target: Path) -> None:
    """Writes asv's list of benchmarks, from today's suite. This builds no commit."""
    path = target / "benchmarks.json"
    command = [sys.executable, BENCHMARK_RUN_SCRIPT, "discover", checkout.ROOT / "benchmarks", path]
    subprocess.run(command, check=True)
    found = {each["name"]: each for each in store.load(path) if each["name"] in benchmarks}
    path.write_text(json.dumps(found | {"version": Benchmarks.api_version}))


def _links() -> dict[str, str]:
    server, repository = map(os.environ.get, ("GITHUB_SERVER_URL", "GITHUB_REPOSITORY"))
    return {"show_commit_url": f"{server}/{repository}/commit/"} if server and repository else {}


def build(stores: Sequence[Path], html: Path, branch: str) -> None:
    commits = set(checkout.git("rev-list", "--first-parent", branch, "--").split())
    with tempfile.TemporaryDirectory() as name:
        results = Path(name)
        benchmarks = _gather(stores, results, commits)
        if not benchmarks:
            raise Refusal(
                f"no commit of {branch} has results; `make bench` measures one, "
                "and a shallow clone needs `git fetch --unshallow`"
            )
        _describe(benchmarks, results)
        settings = {"results_dir": results, "html_dir": html, "branches": [branch], **_links()}
        if checkout.asv("publish", **settings):
            raise Refusal("asv publish failed; its log is above")
