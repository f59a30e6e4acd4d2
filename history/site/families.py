"""A family's card on the landing page: its standing against the peers, and two trends."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from history import standings
from history.series import SHARE
from history.site import cases
from history.site.machines import Machine, carried_forward
from history.site.results import SKIPPED
from history.site.story import Story

_MAX_POINTS = 50
# The least span of a trend, which keeps noise from looking like a change.
_TIME_SPAN, _PERCENT_SPAN = 0.2, 20


class Trend(NamedTuple):
    last: float
    points: list[list[float]]
    """From 0 to 100 on both axes, with y downwards."""


def _trend(values: np.ndarray, least_span: float) -> Trend | None:
    if not len(values):
        return None
    ends = np.unique(np.linspace(0, len(values) - 1, _MAX_POINTS).round().astype(int))
    shown = values[ends]
    middle, span = (shown.max() + shown.min()) / 2, max(np.ptp(shown), least_span)
    x = 100 * ends / ends[-1] if ends[-1] else np.array([100.0])
    y = 50 - 100 * (shown - middle) / span
    return Trend(float(values[-1]), np.column_stack([x, y]).round(1).tolist())


class Card:
    def __init__(self, story: Story, machine: Machine, family: str) -> None:
        suite, self.machine, self.family = story.suite, machine, family
        own = [case for case in story.cases(machine) if case.family == family]
        columns = [column for case in own for column in case.columns if machine.has[column]]
        self.cases = len(own)
        self.places = suite.benchmarks[suite.names[columns[0]].benchmark].places
        self.is_portable = any(suite.names[column].track == cases.DAMPED for column in columns)
        self.failing = len({suite.case_of[c].name for c in columns if machine.fault(c)})
        self.standing = machine.snapshot and standings.of_family(machine.snapshot, family)
        rows = (cases.CaseOnMachine(story, machine, case) for case in own)
        bests = ([row.best_peer(clock) for clock in ("gpu", "wall")] for row in rows)
        self.losing = sum(any(best and best["ratio"] < 1 for best in each) for each in bests)

        timed = [c for c in cases.in_order(suite, columns) if cases.kind(suite, c) == cases.TIME]
        if timed and suite.names[timed[0]].track.startswith("track_"):
            timed = [c for c in timed if suite.names[c].track == suite.names[timed[0]].track]
            self.time_title = suite.benchmarks[suite.names[timed[0]].benchmark].title
        else:
            self.time_title = "time"
        self.time = self._time_trend(timed)

        shares = [column for column in columns if suite.names[column].track == SHARE]
        table = self._table(shares)
        self.error = _trend(np.fmax.reduce(table, axis=1, initial=0), _PERCENT_SPAN)
        self.worst = shares[np.argmax(np.nan_to_num(table[-1]))] if self.error else None

    def _rows(self, columns: list[int]) -> np.ndarray:
        """The machine's rows that measured any of the series."""
        return np.flatnonzero(~np.isnan(self.machine.real[:, columns]).all(axis=1))

    def _table(self, columns: list[int]) -> np.ndarray:
        """Each of `_rows`, with the newest values of all the series."""
        real, stored = self.machine.real[:, columns], self.machine.stored[:, columns]
        table = carried_forward(np.where(stored == SKIPPED, SKIPPED, real))
        return np.where(table == SKIPPED, np.nan, table)[self._rows(columns)]

    def _time_trend(self, columns: list[int]) -> Trend | None:
        """Time over the first commit's. Each step compares the cases that both its commits have."""
        rows, table = self._rows(columns), self._table(columns)
        changes = np.diff(np.log(np.where(table > 0, table, np.nan)), axis=0, prepend=np.nan)
        for place, column in enumerate(columns):
            changes[np.isin(rows, self.machine.new_hosts(column)), place] = np.nan
        means = np.nansum(changes, axis=1) / np.maximum((~np.isnan(changes)).sum(axis=1), 1)
        return _trend(np.exp(np.cumsum(means)), _TIME_SPAN)
