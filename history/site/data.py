"""Writes data/, from which the scripts draw the table of cases, the case view and comparisons."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import numpy as np

from history import series
from history.series import RIGHT
from history.site import cases
from history.site.machines import FAULTS, Machine
from history.site.regressions import UPGRADE
from history.site.story import Story


def _write(path: Path, data: Any) -> None:
    """As a script, which a page can load even from disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    text = json.dumps(data, separators=(",", ":"), allow_nan=False)
    path.write_text(f"document.currentScript.data={text}")


def _machine(machine: Machine) -> dict[str, Any]:
    return {
        "id": machine.id,
        "label": machine.label,
        "facts": machine.facts,
        "measured": machine.commits.tolist(),
        "hosts": machine.hosts[machine.sources.min(axis=1)].tolist(),
        "upgrades": [
            {"good": good, "bad": bad, "status": UPGRADE, "label": text}
            for good, bad, text in machine.upgrades()
        ],
    }


def _write_comparisons(story: Story, folder: Path) -> None:
    """A list of the series, and for each machine and commit their values in that order."""
    suite = story.suite
    measured = np.flatnonzero(np.any([machine.has for machine in story.machines], axis=0)).tolist()
    columns = [column for column in measured if suite.names[column].track != RIGHT]
    known_cases, known_benchmarks, pairs = {}, {}, []
    for column in columns:
        case, unit = suite.case_of[column], suite.unit(column)
        # A threshold is of the stored value, which may be a root of the real one.
        threshold = (1 + story.rules.thresholds[column]) ** unit.power - 1
        title = series.title(suite.names[column].benchmark).removeprefix(f"{case.family}, ")
        first = known_cases.setdefault((case.name, case.title, case.family), len(known_cases))
        about = title, unit.name, threshold, suite.is_raw_wall_time(column)
        second = known_benchmarks.setdefault(about, len(known_benchmarks))
        pairs.append((first, second))
    listing = {
        "cases": [{"name": n, "caseTitle": t, "family": f} for n, t, f in known_cases],
        "benchmarks": [
            {"title": t, "unit": u, "threshold": h, "isRawWallTime": w}
            for t, u, h, w in known_benchmarks
        ],
        "series": pairs,
    }
    _write(folder / "series.js", listing)
    for machine in story.machines:
        real, faults = machine.real[:, columns], machine.faults[:, columns]
        for commit, values, codes in zip(machine.commits, real, faults, strict=True):
            cells = cases.listed(values)
            for index in np.flatnonzero(codes):
                cells[index] = FAULTS[codes[index]]
            _write(folder / machine.id / "at" / f"{story.commits[commit].hash}.js", cells)


def write(story: Story, html: Path) -> None:
    folder = html / "data"
    newest = max(machine.commits[-1] for machine in story.machines)
    site = {
        "commitUrl": story.links.commit,
        "compareUrl": story.links.compare,
        "commits": [
            {"hash": each.hash, "date": each.date, "subject": each.subject}
            for each in story.commits[: newest + 1]
        ],
        "machines": list(map(_machine, story.machines)),
    }
    _write(folder / "site.js", site)
    for machine in story.machines:
        shown = [cases.CaseOnMachine(story, machine, case) for case in story.cases(machine)]
        _write(folder / machine.id / "cases.js", [each.row() for each in shown])
        for each in shown:
            _write(folder / machine.id / f"{each.case.file}.js", each.view())
    _write_comparisons(story, folder)
