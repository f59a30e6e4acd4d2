"""Measures commits one by one, and stores each as it finishes. Those already stored are skipped."""

from __future__ import annotations

import argparse
import itertools
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from benchmarks.harness import machine, register
from history import checkout, store


def _measured(name: str, stores: list[Path]) -> set[str]:
    """The commits in the series of this machine, Python, torch and Triton."""
    facts = machine.asv_facts() | {"python": "{}.{}".format(*sys.version_info)}
    stored = (store.load(path) for folder in stores for path in folder.glob(store.RESULTS))
    wanted = (facts | {"machine": name}).items()
    return {each["commit_hash"] for each in stored if wanted <= each["params"].items()}


def _first_parents(revisions: str) -> list[str]:
    return checkout.git("rev-list", "--first-parent", "--end-of-options", revisions, "--").split()


def _wanted(names: Sequence[str], measured: set[str]) -> list[str]:
    """Oldest first, so that an interrupted run leaves no gap behind its last commit."""
    if names:
        ranges = (_first_parents(n)[::-1] if ".." in n else [checkout.commit(n)] for n in names)
        return [each for each in dict.fromkeys(itertools.chain(*ranges)) if each not in measured]
    line = _first_parents("HEAD")
    new = list(itertools.takewhile(lambda each: each not in measured, line))
    return new[:1] if new == line else new[::-1]


def _measure(commit: str, target: Path, asv_options: list[str]) -> bool:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        status = checkout.asv("run", *asv_options, f"{commit}^!", results_dir=folder)
        paths = list(folder.glob(store.RESULTS))
        if status or not paths:
            return False
        store.copy_missing(folder, target, "*/machine.json")
        for path in paths:
            store.add_packed(target / f"{path.relative_to(folder)}.gz", store.load_results(path))
    return True


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m history.record", description=__doc__)
    add = parser.add_argument
    add("commits", nargs="*", help="commits or ranges; default: those since the last one stored")
    add("--store", type=Path, default=store.OWN, help="default: .asv/history")
    add("--bench", metavar="REGEX", help="only the series that match")
    options = parser.parse_args(argv)
    with store.every_store() as stores:
        measured = _measured(register.register(), [*stores, options.store])
    wanted, failed = _wanted(options.commits, measured), []
    asv_options = ["--show-stderr", *([f"--bench={options.bench}"] if options.bench else [])]
    for number, commit in enumerate(wanted, 1):
        is_stored = _measure(commit, options.store, asv_options)
        failed += [] if is_stored else [commit]
        outcome = "stored" if is_stored else "could not be measured"
        print(f"{commit[:8]} {outcome} ({number} of {len(wanted)})", flush=True)
    if not wanted:
        print("No commit is new.")
    return int(bool(failed))


if __name__ == "__main__":
    checkout.exit_with(main)
