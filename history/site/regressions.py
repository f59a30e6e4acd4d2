"""What is worse on a machine than it was: faults, series that ended, and rises."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from history import accepted, checkout, series, units, verdict
from history.series import SHARE, Name, Value
from history.site import machines, steps
from history.site.machines import Machine
from history.site.results import SKIPPED, Commit
from history.site.suite import Suite
from history.verdict import Finding

OPEN, ACCEPTED, UPGRADE = "open", "accepted", "upgrade"
ENDED = "no longer measured"
_ASV_THRESHOLD = 0.05
_WRONG_RESULTS = (verdict.CRASHES, verdict.NAN, verdict.WRONG)
OF_A_CLASS = (*_WRONG_RESULTS, ENDED)
"""Faults that all tracks of a class and its parameters share."""


class Range(NamedTuple):
    """The cause lies after the commit `good`, and no later than `bad`."""

    good: int
    bad: int
    before: float | None = None
    after: float | None = None


class Regression(NamedTuple):
    finding: Finding
    column: int
    ranges: list[Range]
    """The largest rise first."""
    status: str = OPEN
    note: str = ""
    """The reason for accepting it, or what the upgrade changed."""

    @property
    def text(self) -> str:
        return self.finding.fault + self.finding.remark

    @property
    def is_rise(self) -> bool:
        return self.finding.severity[0] == 1

    @property
    def before(self) -> str:
        return series.shown(self.finding.before)

    @property
    def after(self) -> str:
        return series.shown(self.finding.after)


class Rules:
    """What asv.conf.json and the accepted regressions say of each series."""

    def __init__(
        self,
        conf: Any,
        suite: Suite,
        branch: str,
        commits: list[Commit],
        entries: Sequence[accepted.Entry],
    ) -> None:
        self.entries, self.thresholds, self.first_commits = entries, [], []
        index = {commit.hash: i for i, commit in enumerate(commits)}
        starts = {
            pattern: index.get(checkout.find_commit(name), 0) if name else len(commits)
            for pattern, name in conf.regressions_first_commits.items()
        }

        def matching(settings: dict[str, Any], name: Name) -> Iterator[Any]:
            for pattern, value in settings.items():
                if re.match(pattern, str(name)) or re.match(pattern, f"{name}@{branch}"):
                    yield value

        for name in suite.names:
            thresholds = map(float, matching(conf.regressions_thresholds, name))
            self.thresholds.append(max(thresholds, default=_ASV_THRESHOLD))
            self.first_commits.append(max(matching(starts, name), default=0))


def _value(suite: Suite, machine: Machine, row: int, column: int) -> Value:
    stored = float(machine.stored[row, column])
    return Value(stored if math.isfinite(stored) else None, unit=suite.stored_unit(column))


def _fault(suite: Suite, machine: Machine, column: int) -> Regression:
    name, fault, last = suite.names[column], machine.fault(column), machine.last_rows[column]
    rows = np.flatnonzero(machine.stored[:, column] > SKIPPED)
    sound = rows[machine.faults[rows, column] == 0]
    bad = int(machine.commits[rows[rows > sound[-1]][0] if len(sound) else rows[0]])
    good = int(machine.commits[sound[-1]]) if len(sound) else bad - 1
    before = _value(suite, machine, sound[-1], column) if len(sound) else None
    after = _value(suite, machine, last, column)
    if fault in _WRONG_RESULTS:
        severity = 3, after.median or math.inf
    else:
        severity, fault = (2, 1), f"{suite.benchmarks[name.benchmark].title} failed"
    remark = "" if len(sound) else " since it was first measured"
    finding = Finding(severity, fault, name, before, after, remark)
    return Regression(finding, column, [Range(good, bad)])


def _ended(suite: Suite, machine: Machine, column: int) -> Regression:
    last = machine.last_rows[column]
    skipped = last + np.argmax(machine.stored[last:, column] == SKIPPED)
    before = _value(suite, machine, last, column)
    finding = Finding((2, 0), ENDED, suite.names[column], before, None)
    return Regression(finding, column, [Range(*machine.commits[[last, skipped]].tolist())])


def _without_upgrades(levels: list[steps.Level], upgrades: list[int]) -> list[steps.Level]:
    """Raises the levels before each upgrade by what the upgrade cost, so no commit is blamed."""
    factor, adjusted = 1.0, []
    for index, level in reversed(list(enumerate(levels))):
        adjusted.append(level._replace(median=level.median * factor, spread=level.spread * factor))
        if index in upgrades and 0 < levels[index - 1].median < level.median:
            factor *= level.median / levels[index - 1].median
    return adjusted[::-1]


def _steps(suite: Suite, machine: Machine, column: int, rules: Rules) -> Iterator[Regression]:
    name, unit, threshold = suite.names[column], suite.stored_unit(column), rules.thresholds[column]
    is_judged = machine.commits >= rules.first_commits[column]
    rows = np.flatnonzero(~np.isnan(machine.real[:, column]) & is_judged)
    sources, levels, upgrades = machine.sources[rows, column], [], []
    new_hosts = machine.new_hosts(column)

    def upgrade(start: int) -> str:
        pair = (machine.environments[each] for each in sources[start - 1 : start + 1])
        return machines.difference(*pair)

    cuts = [
        at for at in np.flatnonzero(np.diff(sources)) + 1 if upgrade(at) or rows[at] in new_hosts
    ]
    for start, end in itertools.pairwise([0, *cuts, len(rows)]):
        upgrades += [len(levels)] if levels else []
        for each in steps.levels(machine.stored[rows[start:end], column], threshold):
            levels.append(each._replace(start=start + each.start, end=start + each.end))

    def step(indices: list[int], now: int, status: str, note: str = "") -> Regression:
        ranges = []
        for index in indices:
            before, after = levels[index - 1], levels[index]
            commits = machine.commits[rows[[before.end - 1, after.start]]].tolist()
            ranges.append(Range(*commits, before.median, after.median))
        old, new = ranges[0].before, levels[now].median
        values = Value(old, unit=unit), Value(new, unit=unit)
        severity, remark = (1, units.ratio(old, new, unit)), f" {units.change(old, new, unit)}"
        finding = Finding(severity, suite.benchmarks[name.benchmark].title, name, *values, remark)
        ranges.sort(key=lambda each: each.before - each.after)
        return Regression(finding, column, ranges, status, note)

    for index in upgrades:
        low, high = sorted(each.median for each in levels[index - 1 : index + 1])
        start = levels[index].start
        if high - low > threshold * abs(low) and rows[start] not in new_hosts:
            yield step([index], index, UPGRADE, upgrade(start))

    def entry(index: int) -> accepted.Entry | None:
        value = Value(levels[index].median, unit=unit)
        return accepted.covering(rules.entries, name, value, machine.device, 1 + threshold)

    adjusted = _without_upgrades(levels, upgrades)
    # What is left at an upgrade is a rise from zero, which no factor undoes.
    if rises := [index for index in steps.rises(adjusted, threshold) if index not in upgrades]:
        # The level as it stood before any later upgrade.
        now = min([index for index in upgrades if index > rises[-1]] + [len(levels)]) - 1
        allowed = rises if entry(now) else [index for index in rises[:-1] if entry(index)]
        if others := [index for index in rises if index not in allowed]:
            yield step(others, now, OPEN)
        if allowed:
            last = allowed[-1] if others else now
            yield step(allowed, last, ACCEPTED, entry(last).reason)


def find(suite: Suite, machine: Machine, rules: Rules) -> list[Regression]:
    """Each series is judged by its own newest result, so a partial run changes no other."""
    found, per_class, columns = [], {}, np.flatnonzero(machine.has).tolist()
    # A whole class crashes or ends at once. Its share of the tolerance says most about that.
    for column in sorted(columns, key=lambda column: suite.names[column].track != SHARE):
        if machine.has_ended(column):
            each = _ended(suite, machine, column)
        else:
            found += _steps(suite, machine, column, rules)
            each = machine.fault(column) and _fault(suite, machine, column)
        if each:
            per_class.setdefault((each.finding.name.of_track(""), each.finding.fault), each)
    return [*per_class.values(), *found]


def ranked(suite: Suite, found: Sequence[Regression]) -> list[Regression]:
    """Worst first, less those that only repeat another of the same case."""
    wrong = {suite.case_of[r.column].name for r in found if r.finding.fault in _WRONG_RESULTS}
    # A class that only times a case skips it when the call crashes.
    kept = [
        r for r in found if r.finding.fault != ENDED or suite.case_of[r.column].name not in wrong
    ]
    owner, ordered = {id(each.finding): each for each in kept}, []
    for statuses in ((OPEN, ACCEPTED), (UPGRADE,)):
        ordered += verdict.ranked([each.finding for each in kept if each.status in statuses])
    return [owner[id(finding)] for finding in ordered]


def grouped(found: Sequence[Regression], status: str) -> list[list[Regression]]:
    """By op, fault and commit, so that one broken op cannot crowd out the others."""
    groups: dict[tuple[object, ...], list[Regression]] = {}
    for each in found:
        if each.status == status:
            key = each.finding.name.op, each.finding.fault, each.ranges[0].bad, each.note
            groups.setdefault(key, []).append(each)
    return list(groups.values())
