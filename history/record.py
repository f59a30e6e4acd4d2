"""Measures commits one by one, and stores each as it finishes. Those already stored are skipped."""

from __future__ import annotations

import argparse
import itertools
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from benchmarks.harness import selection
from history import asv_compat, checkout, register, store

_A_BENCHMARK_RAISED = 2


def _measured(machine: str, stores: list[Path], pattern: str) -> set[str]:
    """The commits that this machine has measured in each of its environments, whole or as asked."""
    environments = defaultdict(set)
    for run in store.runs(stores):
        patterns = asv_compat.selection(run) or [""]
        if run["params"]["machine"] == machine and {"", pattern} & {*patterns}:
            environments[run["commit_hash"]].add(run["env_name"])
    wanted = set(asv_compat.environment_names())
    return {commit for commit, names in environments.items() if wanted <= names}


def _wanted(names: Sequence[str], measured: set[str]) -> list[str]:
    """Oldest first, so that an interrupted run leaves no gap behind its last commit."""
    if names:
        ranges = (
            checkout.first_parents(n)[::-1] if ".." in n else [checkout.commit(n)] for n in names
        )
        return [each for each in dict.fromkeys(itertools.chain(*ranges)) if each not in measured]
    line = checkout.first_parents("HEAD")
    new = list(itertools.takewhile(lambda each: each not in measured, line))
    return new[:1] if new == line else new[::-1]


def measure(commit: str, target: Path, pattern: str = "") -> bool:
    """Returns whether the commit was stored."""
    with tempfile.TemporaryDirectory() as name:
        folder, options = Path(name), [f"--bench={pattern}"] if pattern else []
        status = checkout.asv("run", "--show-stderr", *options, f"{commit}^!", results_dir=folder)
        runs = list(store.runs([folder]))
        # One benchmark's failure is a result, as it is to asv.
        has_ended = status in (0, _A_BENCHMARK_RAISED)
        if not has_ended or not runs or any(map(asv_compat.never_started, runs)):
            return False
        store.copy_missing(folder, target, store.MACHINES)
        for run in runs:
            store.add_run(target, run)
    return True


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m history.record", description=__doc__)
    add = parser.add_argument
    add("commits", nargs="*", help="commits or ranges; default: those since the last one stored")
    add("--store", type=Path, default=store.OWN, help="default: .asv/history")
    add("--bench", type=selection.pattern, default="", metavar="REGEX", help="only these series")
    options = parser.parse_args(argv)
    # A stored file is never replaced, so a damaged one would swallow the new measurement.
    store.require_sound(options.store)
    with store.every_store() as stores:
        measured = _measured(register.register(), [*stores, options.store], options.bench)
    wanted, failed = _wanted(options.commits, measured), []
    for number, commit in enumerate(wanted, 1):
        is_stored = measure(commit, options.store, options.bench)
        failed += [] if is_stored else [commit]
        outcome = "stored" if is_stored else "could not be measured"
        print(f"{commit[:8]} {outcome} ({number} of {len(wanted)})", flush=True)
    if not wanted:
        print("No commit is new.")
    return int(bool(failed))


if __name__ == "__main__":
    checkout.exit_with(main)
