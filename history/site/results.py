"""Stored results as one table of commits by series for each environment."""

from __future__ import annotations

import functools
import itertools
import json
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from history import asv_compat, checkout
from history.series import Name
from history.site.suite import Suite

FAILED, SKIPPED = np.inf, -np.inf
"""Cells without a value. NaN is a series that the run did not try, and that says nothing."""


class Commit(NamedTuple):
    hash: str
    date: str
    time: int
    subject: str


def first_parents(branch: str) -> list[Commit]:
    """Oldest first. Everything else knows a commit by its index here."""
    options = "--first-parent", "--reverse", "--no-show-signature", "--format=%H %cs %ct %s"
    lines = checkout.git("log", *options, branch, "--").split("\n")
    fields = (f"{line} ".split(" ", 3) for line in lines)
    return [Commit(name, date, int(time), text.strip()) for name, date, time, text in fields]


@dataclass
class Environment:
    params: dict[str, str]
    """asv's: the machine, the device, and the versions of Python and the packages."""
    commits: np.ndarray
    values: np.ndarray
    """As stored."""


class _Run(NamedTuple):
    values: np.ndarray
    ran: np.ndarray
    """The series that got past the build and `setup_cache`, and were not skipped."""
    selected: np.ndarray | None
    time: float


class Reader:
    def __init__(self, suite: Suite, commits: list[Commit]) -> None:
        self._suite, self._index = suite, {commit.hash: i for i, commit in enumerate(commits)}
        self._columns = functools.cache(self._columns)
        self._selected = functools.cache(self._selected)
        self.unplaced: dict[str, set[str]] = defaultdict(set)
        """The commits of each machine that are not in the branch."""
        self.outdated: set[str] = set()
        """Benchmarks that have results, but have since been removed or have changed."""

    def _columns(self, benchmark: str, axes: tuple[tuple[str, ...], ...]) -> np.ndarray:
        """-1 for a series that the suite no longer has."""
        names = (Name(benchmark, params) for params in itertools.product(*axes))
        return np.array([self._suite.column.get(name, -1) for name in names], dtype=int)

    def _selected(self, *patterns: str) -> np.ndarray:
        names = map(str, self._suite.names)
        return np.array([any(re.search(p, name) for p in patterns) for name in names], dtype=bool)

    def _read(self, run: asv_compat.Run) -> _Run:
        # The spare last cell takes the series whose column is -1.
        size, time = len(self._suite.names) + 1, 0
        values, listed, ran = np.full(size, np.nan), np.zeros(size, bool), np.zeros(size, bool)
        for benchmark, cells in run["results"].items():
            row = dict(zip(run["result_columns"], cells, strict=False))
            version = self._suite.described.get(benchmark, {}).get("version")
            if not version or row.get("version") not in (None, version):
                self.outdated.add(benchmark)
                continue
            columns = self._columns(benchmark, tuple(map(tuple, row["params"])))
            values[columns] = [FAILED if each is None else each for each in row["result"] or [None]]
            listed[columns] = True
            ran[columns] = bool(row["result"]) or row.get("duration") is not None
            time = max(time, row.get("started_at") or 0)
        values, listed, ran = values[:-1], listed[:-1], ran[:-1] & ~np.isnan(values[:-1])
        patterns = asv_compat.selection(run)
        selected = self._selected(*patterns) if patterns else None
        if selected is not None:
            values[selected & listed & np.isnan(values)] = SKIPPED
        return _Run(values, ran, selected, time)

    def _environment(self, params: dict[str, str], by_commit: dict[int, _Run]) -> Environment:
        commits = sorted(by_commit)
        runs = [by_commit[commit] for commit in commits]
        values, ran = np.array([run.values for run in runs]), np.array([run.ran for run in runs])
        first_ran = np.where(ran, [[run.time] for run in runs], np.inf).min(axis=0)
        benchmarks, seen = np.array([name.benchmark for name in self._suite.names]), set()
        for row, run in zip(values, runs, strict=True):
            selected = run.selected
            if selected is None:
                # A file that does not record its selection is whole if it lacks no benchmark.
                present = set(benchmarks[~np.isnan(row)].tolist())
                selected, seen = present >= seen, seen | present
            else:
                seen |= set(benchmarks[run.ran].tolist())
            # A series that first ran after this run was not in the suite then.
            row[selected & np.isnan(row) & (run.time >= first_ran)] = SKIPPED
        # A failed build fails every series, even those that are meant for other machines.
        values[:, ~ran.any(axis=0) & (values == FAILED).any(axis=0)] = np.nan
        return Environment(params, np.array(commits), values)

    def environments(self, runs: Iterable[asv_compat.Run]) -> list[Environment]:
        groups: dict[str, dict[int, _Run]] = defaultdict(dict)
        for run in runs:
            if run["commit_hash"] not in self._index:
                self.unplaced[run["params"]["machine"]].add(run["commit_hash"])
                continue
            variables = {f"env-{name}": value for name, value in run.get("env_vars", {}).items()}
            params = {name: str(value or "") for name, value in (run["params"] | variables).items()}
            read = self._read(run)
            if not np.isnan(read.values).all() or read.selected is not None:
                key = json.dumps(params, sort_keys=True)
                groups[key].setdefault(self._index[run["commit_hash"]], read)
        found = (self._environment(json.loads(key), group) for key, group in groups.items())
        return [each for each in found if (each.values > SKIPPED).any()]
