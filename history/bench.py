"""Measures HEAD with `asv run`, builds the site, and sums the results up on one screen."""

from __future__ import annotations

import argparse
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks.harness import selection
from history import asv_compat, checkout, register, store, summary
from history.asv_compat import Run, Suite
from history.series import Series

_LOG = Path(".asv", "bench.log")
_LOG_LINES_SHOWN = 15


def _earlier(run: Run, suite: Suite) -> Series:
    """Each series' value at the nearest ancestor that has it."""
    ages = {commit: age for age, commit in enumerate(checkout.first_parents(run["commit_hash"]))}
    with store.every_store() as stores:
        own = [
            each
            for each in store.runs([*stores, store.ASV_RESULTS])
            if ages.get(each["commit_hash"]) and asv_compat.place(each) == asv_compat.place(run)
        ]
    found: Series = {}
    for each in sorted(own, key=lambda each: -ages[each["commit_hash"]]):
        found |= asv_compat.read(each, suite)
    return found


def _summarize(run: Run, patterns: list[str]) -> None:
    suite = asv_compat.load_suite(store.ASV_RESULTS)
    values = asv_compat.read(run, suite).items()
    now = {name: value for name, value in values if selection.includes(patterns, str(name))}
    print(f"\n{run['commit_hash'][:8]} in {run['env_name']}: {len(now)} series\n")
    print(*summary.lines(_earlier(run, suite), now) if now else (), sep="\n")


def _modification_times() -> dict[Path, int]:
    return {path: path.stat().st_mtime_ns for path in store.ASV_RESULTS.glob(store.RESULTS)}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m history.bench", description=__doc__)
    parser.epilog = "Other arguments go to `asv run`."
    parser.add_argument("--bench", "-b", type=selection.pattern, action="append", default=[])
    options, others = parser.parse_known_args(argv)
    if checkout.git("status", "--porcelain", "--", "src"):
        print("Note: asv measures commits, not your edits in src/.")
    print(f"Measuring HEAD on {register.register()}. asv's log is in {_LOG}.", flush=True)
    path, before = checkout.ROOT / _LOG, _modification_times()
    path.parent.mkdir(exist_ok=True)
    with path.open("w") as log:
        flags = ["--show-stderr", *others, *(f"--bench={each}" for each in options.bench)]
        status = checkout.asv("run", *flags, "HEAD^!", log=log)
    if status:
        print(*path.read_text(errors="replace").splitlines()[-_LOG_LINES_SHOWN:], sep="\n")
    site = [sys.executable, "-m", "history.site"]
    site_status = 0 if status else subprocess.run(site, cwd=checkout.ROOT).returncode
    for result, time in _modification_times().items():
        if before.get(result) != time:
            _summarize(store.load_results(result), options.bench)
    if status:
        print(f"\nasv failed; {_LOG} says why.")
    return status or site_status


if __name__ == "__main__":
    checkout.exit_with(main)
