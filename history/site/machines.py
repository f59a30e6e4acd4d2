"""A machine's history: one current environment, continued from those that it replaced."""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from history import verdict
from history.series import RIGHT, SHARE
from history.site.results import FAILED, SKIPPED, Environment
from history.site.suite import Suite

FAULTS = ("", "failed", verdict.WRONG, verdict.NAN, verdict.CRASHES)
"""By their codes in `Machine.faults`."""
_HOST = "cpu"
_FACTS = {_HOST: "host", "torch": "torch", "triton": "Triton", "python": "Python"}


def real_values(suite: Suite, stored: np.ndarray) -> np.ndarray:
    """In real units and to five digits. What has no value, or only the suite's cap, is NaN."""
    real = np.where(np.isfinite(stored), stored, np.nan)
    for columns in filter(None, suite.columns_of.values()):
        unit, part = suite.unit(columns[0]), real[:, columns]
        real[:, columns] = np.where(unit.is_worst(part), np.nan, unit.real(part))
    scale = 10 ** np.clip(4 - np.floor(np.log10(np.abs(real) + 1e-300)), 0, 300)
    return np.round(real * scale) / scale


def carried_forward(values: np.ndarray) -> np.ndarray:
    """Each NaN takes the value above it, so a run of some series leaves the others as they were."""
    rows = np.where(np.isnan(values), 0, np.arange(len(values))[:, None])
    return np.take_along_axis(values, np.maximum.accumulate(rows), axis=0)


def difference(old: Environment, new: Environment) -> str:
    """As in `torch 2.13.0 → 2.14.1`. Another host is no upgrade, and so no difference."""
    keys = (key for key in old.params | new.params if key != _HOST)
    pairs = ((key, old.params.get(key), new.params.get(key)) for key in keys)
    return ", ".join(f"{key} {a or 'none'} → {b or 'none'}" for key, a, b in pairs if a != b)


def _fault_codes(suite: Suite, stored: np.ndarray, real: np.ndarray) -> np.ndarray:
    measured = stored > SKIPPED
    codes = (measured & np.isnan(real)).astype(np.int8)
    absent, newest = np.full(len(stored), np.nan), carried_forward(stored)
    for column in np.flatnonzero(measured.any(axis=0)):
        siblings = (suite.sibling(column, track) for track in (RIGHT, SHARE))
        # A failure in a run that left these two out is of the kind that they last showed.
        right, share = (
            absent if each is None else np.where(codes[:, column], newest[:, each], stored[:, each])
            for each in siblings
        )
        signs = {
            verdict.CRASHES: share == FAILED,
            verdict.NAN: share >= verdict.WORST,
            verdict.WRONG: (right == FAILED) | (share > 2),
        }
        found = np.select(list(signs.values()), list(map(FAULTS.index, signs)), codes[:, column])
        codes[:, column] = found * measured[:, column]
    return codes


class Machine:
    """Its tables have a row for each of `commits`, and a column for each of the suite's series."""

    def __init__(self, suite: Suite, environments: Sequence[Environment]) -> None:
        """The current environment comes first. Where two measured a cell, the earlier counts."""
        self._suite, self.environments, self.params = suite, environments, environments[0].params
        self.commits = np.unique(np.concatenate([each.commits for each in environments]))
        self.stored = np.full((len(self.commits), len(suite.names)), np.nan)
        self.sources = np.full(self.stored.shape, len(environments), dtype=np.int16)
        """The index of each cell's environment."""
        for index, each in reversed(list(enumerate(environments))):
            rows, has = np.searchsorted(self.commits, each.commits), ~np.isnan(each.values)
            self.stored[rows] = np.where(has, each.values, self.stored[rows])
            self.sources[rows] = np.where(has, index, self.sources[rows])
        hosts = [each.params.get(_HOST, "") for each in environments]
        self.hosts = np.array([*hosts, ""])
        """By the index of an environment."""
        self.real = real_values(suite, self.stored)
        self.faults = _fault_codes(suite, self.stored, self.real)
        measured = self.stored > SKIPPED
        self.has = measured.any(axis=0)
        self.last_rows = len(measured) - 1 - np.argmax(measured[::-1], axis=0)
        """Where each series was last measured."""
        self.name, self.device = self.params["machine"], self.params.get("device", "")
        self.id = self.label = self.name
        self.snapshot: dict[str, Any] | None = None

    @property
    def facts(self) -> str:
        known = (
            f"{title} {self.params[key]}" for key, title in _FACTS.items() if key in self.params
        )
        return " · ".join(filter(None, (self.device.replace("_", " "), *known)))

    def fault(self, column: int, row: int | None = None) -> str:
        """At that row, or where the series was last measured."""
        return FAULTS[self.faults[self.last_rows[column] if row is None else row, column]]

    def has_ended(self, column: int) -> bool:
        return bool((self.stored[self.last_rows[column] :, column] == SKIPPED).any())

    def new_hosts(self, column: int) -> list[int]:
        """The rows at which a raw wall time is from another host than the one before it."""
        rows = np.flatnonzero(
            ~np.isnan(self.real[:, column]) & self._suite.is_raw_wall_time(column)
        )
        hosts = self.hosts[self.sources[rows, column]]
        return rows[1:][hosts[1:] != hosts[:-1]].tolist()

    def upgrades(self) -> Iterator[tuple[int, int, str]]:
        """The measured commits on either side of each change of environment, and what changed."""
        rows = zip(self.commits.tolist(), self.sources.min(axis=1), strict=True)
        known = [(at, self.environments[i]) for at, i in rows if i < len(self.environments)]
        for (before, old), (after, new) in itertools.pairwise(known):
            if old is not new and (text := difference(old, new)):
                yield before, after, text


def _tell_apart(machines: Sequence[Machine]) -> None:
    """The first of a name keeps the plain id, so links to it outlive a second environment."""
    taken = set()
    for machine in machines:
        alike = [each.params for each in machines if each.name == machine.name]
        own = [
            value.replace("_", " ") if key == "device" else f"{key} {value}"
            for key, value in machine.params.items()
            if any(params.get(key) != value for params in alike)
        ]
        machine.label = ", ".join([machine.name, *own])
        numbered = (f"{number}-{machine.label}" for number in itertools.count(2))
        texts = itertools.chain([machine.name, machine.label], numbered)
        ids = ("-".join(re.findall(r"[a-z0-9]+", text.lower()))[:80] or "machine" for text in texts)
        machine.id = next(each for each in ids if each not in taken)
        taken.add(machine.id)


def arrange(suite: Suite, environments: Sequence[Environment]) -> list[Machine]:
    """Longest history first.

    An environment retires once another has measured a later commit on the same machine and device.
    """
    groups, machines = defaultdict(list), []
    for each in sorted(environments, key=lambda each: (-each.commits[-1], -each.commits[0])):
        groups[each.params["machine"], each.params.get("device")].append(each)
    for group in groups.values():
        retired = [each for each in group if each.commits[-1] < group[0].commits[-1]]
        current = group[: len(group) - len(retired)]
        machines += [Machine(suite, [each, *retired]) for each in current]
    machines.sort(key=lambda each: (-len(each.commits), each.name, each.facts))
    _tell_apart(machines)
    return machines
