"""What the site says of one case on one machine: its row in the table, and its view."""

from __future__ import annotations

from typing import Any

import numpy as np

from history import standings
from history.series import RIGHT, SHARE, SPILLS
from history.site import sources
from history.site.machines import FAULTS, Machine
from history.site.regressions import ACCEPTED, ENDED, OF_A_CLASS, OPEN, UPGRADE, Regression
from history.site.story import Story
from history.site.suite import Case, Suite

DAMPED = "track_damped_wall_ratio"
_CLOCKS = {"gpu": "GPU", "wall": "wall", "wall_with_out": "wall with out=", "latency": "latency"}
# For each timing track: its clock in a snapshot, and the yardsticks that may divide it.
_TIMINGS = {
    "track_gpu_time": ("gpu", ()),
    "track_wall_time": ("wall", ()),
    "track_median_latency": ("latency", ()),
    "track_wall_ratio": ("wall", ("floor",)),
    "track_wall_ratio_with_out": ("wall_with_out", ("floor",)),
    DAMPED: ("wall", ("eager", "floor")),
}
# Their own docstrings describe the stored values, which are shifted or damped.
_ABOUT = {
    DAMPED: "Wall time over that of eager PyTorch, or else of the floor.",
    "track_error": "The worst error against float64.",
    SPILLS: "Local memory per thread, summed over the kernels.",
}
TIME, ERROR, TOLERANCE, OTHER, MEMORY, SPILLED = range(6)


def kind(suite: Suite, column: int) -> int:
    """Also the order of a case's charts."""
    track, unit = suite.names[column].track, suite.unit(column).name
    if track in _TIMINGS or unit == "s":
        return TIME
    if track in (SHARE, RIGHT):
        return TOLERANCE
    if track == SPILLS:
        return SPILLED
    return ERROR if track.endswith("error") else MEMORY if unit == "bytes" else OTHER


def in_order(suite: Suite, columns: list[int]) -> list[int]:
    def rank(column: int) -> tuple[int, int]:
        track = suite.names[column].track
        return kind(suite, column), [*_TIMINGS, track].index(track)

    return sorted(columns, key=rank)


def listed(values: np.ndarray) -> list[Any]:
    """With None for NaN, as JSON needs."""
    return np.where(np.isnan(values), None, values).tolist()


class CaseOnMachine:
    def __init__(self, story: Story, machine: Machine, case: Case) -> None:
        self.story, self.suite, self.machine, self.case = story, story.suite, machine, case
        columns = [column for column in case.columns if machine.has[column]]
        # Each chart marks the commits that were wrong, so that track needs none of its own.
        charted = [column for column in columns if self.suite.names[column].track != RIGHT]
        self.columns = in_order(self.suite, charted or columns)
        self.findings = [each for each in story.findings[machine] if each.column in columns]
        compared = machine.snapshot["cases"] if machine.snapshot and self._of_kind(TIME) else ()
        own = (c for c in compared if f"{c['family']}/{' '.join(c['key'])}" == case.name)
        self.compared = next(own, None)

    def _of_kind(self, wanted: int) -> list[int]:
        return [column for column in self.columns if kind(self.suite, column) == wanted]

    def _title(self, column: int) -> str:
        return self.suite.benchmarks[self.suite.names[column].benchmark].title

    def latest(self, column: int) -> dict[str, Any]:
        value = self.machine.real[self.machine.last_rows[column], column]
        return {
            "title": self._title(column),
            "unit": self.suite.unit(column).name.removesuffix(" of tolerance"),
            "value": None if np.isnan(value) else float(value),
            "fault": ENDED if self.machine.has_ended(column) else self.machine.fault(column),
        }

    def best_peer(self, clock: str) -> dict[str, Any] | None:
        found = self.compared and standings.best_peer(self.compared, clock)
        return {"ratio": round(found[0], 4), "peer": found[1]} if found else None

    def row(self) -> dict[str, Any]:
        def worst(wanted: int) -> dict[str, Any] | None:
            entries = map(self.latest, self._of_kind(wanted))
            return max(entries, key=lambda e: (bool(e["fault"]), e["value"] or 0), default=None)

        return {
            "name": self.case.name,
            "file": self.case.file,
            "family": self.case.family,
            "title": self.case.title,
            "status": sorted({each.status for each in self.findings}, reverse=True),
            "time": next(map(self.latest, self._of_kind(TIME)), None),
            "compared": bool(self.compared),
            "gpu": self.best_peer("gpu"),
            "wall": self.best_peer("wall"),
            "floor": self.compared and standings.over_floor(self.compared),
            "error": worst(ERROR),
            "share": worst(TOLERANCE),
            "tolerance": self.case.tolerance,
        }

    def _rivals(self) -> dict[str, dict[str, float]]:
        return self.compared["peers"] | {"floor": self.compared["floor"]} if self.compared else {}

    def _references(self, column: int) -> list[dict[str, Any]]:
        track = self.suite.names[column].track
        if track == SHARE:
            return [{"name": "limit", "value": 100, "kind": "limit"}]
        clock, yardsticks = _TIMINGS.get(track, (None, ()))
        times = {name: each[clock] for name, each in self._rivals().items() if each.get(clock)}
        if yardsticks == ("floor",):
            times = times if "floor" in times else {"floor": 1}
        scales = [times[name] for name in yardsticks if name in times] if yardsticks else [1]
        return [
            {"name": name, "value": time / scale, "kind": "floor" if name == "floor" else "peer"}
            for scale in scales[:1]
            for name, time in sorted(times.items(), key=lambda each: each[1])
        ]

    def _ranges(self, column: int) -> list[dict[str, Any]]:
        """A rise marks its own series, and a fault every series of its class."""
        own, marks = self.suite.names[column].of_track(""), []
        for each in self.story.findings[self.machine]:
            is_shared = each.finding.fault in OF_A_CLASS and each.finding.name.of_track("") == own
            if each.status != UPGRADE and (each.column == column or is_shared):
                rise = "regression" if each.status == OPEN else ACCEPTED
                label = rise if each.is_rise else each.finding.fault
                marks += [
                    {"good": good, "bad": bad, "status": each.status, "label": label}
                    for good, bad, *_ in each.ranges
                ]
        return marks

    def _nearest_spills(self) -> list[int]:
        """Kernels are compiled for a few cases of an op. Others borrow the most similar one."""
        own = self.suite.names[self.columns[0]]
        if self._of_kind(SPILLED) or not self.case.tolerance:
            return []
        found = [
            (len(set(name.case.split()) & set(own.case.split())), -column)
            for column, name in enumerate(self.suite.names)
            if name.track == SPILLS and self.machine.has[column] and name.op == own.op
        ]
        return [-max(found)[1]] if found else []

    def _series(self, column: int) -> dict[str, Any]:
        name, machine = self.suite.names[column], self.machine
        benchmark, title = self.suite.benchmarks[name.benchmark], self._title(column)
        if sum(self._title(each) == title for each in self.columns) > 1:
            title += f" ({name.cls})"
        about = [_ABOUT.get(name.track), benchmark.about]
        if name.track == SHARE and self.case.tolerance:
            about.insert(0, f"The error as a share of its tolerance: {self.case.tolerance}.")
        if column not in self.columns:
            about.append(f"Of the nearest compiled case, {name.case}.")
        faulty = np.flatnonzero(machine.faults[:, column]).tolist()
        return {
            "benchmark": name.benchmark,
            "title": title,
            "about": " ".join(filter(None, about)).replace("`", ""),
            "unit": self.suite.unit(column).name,
            "links": [
                *sources.links(benchmark.places),
                ("asv's graph", self.story.graph_url(machine, column)),
            ],
            "values": listed(machine.real[:, column]),
            "newHosts": machine.new_hosts(column),
            "faults": {row: FAULTS[machine.faults[row, column]] for row in faulty},
            "references": self._references(column),
            "ranges": self._ranges(column),
        }

    def _finding(self, found: Regression) -> dict[str, Any]:
        values = f", from {found.before} to {found.after}" if found.is_rise else ""
        return {
            "status": found.status,
            "text": found.text + values,
            "series": str(found.finding.name),
            "note": found.note,
            "ranges": [{"good": each.good, "bad": each.bad} for each in found.ranges],
        }

    def _peers(self) -> dict[str, Any] | None:
        if not self.compared:
            return None
        times = {"fastkern": self.compared["ours"]} | self._rivals()
        clocks = [clock for clock in _CLOCKS if any(clock in each for each in times.values())]
        return {
            "commit": self.machine.snapshot["commit"]._asdict(),
            "clocks": [_CLOCKS[clock] for clock in clocks],
            "rows": [[name, *map(each.get, clocks)] for name, each in times.items() if each],
        }

    def view(self) -> dict[str, Any]:
        having = (each for each in self.story.machines if each.has[self.case.columns].any())
        return {
            "title": self.case.title,
            "family": self.case.family,
            "tolerance": self.case.tolerance,
            "links": [
                *sources.links(self.case.places),
                *sources.docs(self.story.links, self.case.family, "method"),
            ],
            "machines": [each.id for each in having],
            "findings": list(map(self._finding, self.findings)),
            "series": list(map(self._series, self.columns + self._nearest_spills())),
            "peers": self._peers(),
        }
