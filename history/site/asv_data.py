"""Writes the files that asv's own pages read, in asv's format but in real units."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
from asv.graph import Graph, resample_data

from history import checkout, series, units
from history.series import Name
from history.site import cases, machines, steps
from history.site.regressions import OPEN
from history.site.results import SKIPPED, Environment
from history.site.story import Story

# asv scales these two units itself, and shows the last as a plain number.
_ASV_UNITS = {"s": "seconds", "": "unit"}


class Writer:
    """The stories are of one branch each."""

    def __init__(self, conf: Any, stories: Sequence[Story], html: Path) -> None:
        self.conf, self.stories, self.html, self.suite = conf, stories, html, stories[0].suite
        self.keys = {key for s in stories for each in s.environments for key in each.params}
        tips = (story.branch for story in stories)
        hashes = checkout.git("rev-list", "--date-order", "--reverse", *tips, "--").split()
        self.revision = {commit: number for number, commit in enumerate(hashes)}
        has = np.any([machine.has for story in stories for machine in story.machines], axis=0)
        self.benchmarks = {n: c for n, c in self.suite.columns_of.items() if has[c].any()}

    def _write(self, path: str, data: Any) -> None:
        file = self.html / f"{path}.json"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(data, separators=(",", ":"), allow_nan=False))

    def _params(self, story: Story, environment: Environment) -> dict[str, str | None]:
        return dict.fromkeys(sorted(self.keys)) | environment.params | {"branch": story.branch}

    def _revisions(self, story: Story, commits: Any) -> list[int]:
        return [self.revision[story.commits[commit].hash] for commit in commits]

    def _title(self, benchmark: str) -> str:
        owner = series.title(benchmark).partition(": ")[0]
        return f"{owner}: {self.suite.benchmarks[benchmark].title}"

    def _list_row(self, column: int, revisions: np.ndarray, levels: list[steps.Level]) -> Any:
        name, unit, last = self.suite.names[column], self.suite.unit(column), levels[-1]
        change = None
        if levels[1:]:
            good, bad = revisions[last.start - 1 : last.start + 1].tolist()
            change = [None if bad - good == 1 else good, bad]
        return {
            "name": name.benchmark,
            "idx": column - self.benchmarks[name.benchmark][0] if name.params else None,
            "pretty_name": str(Name(self._title(name.benchmark), name.params)),
            "last_rev": int(revisions[-1]),
            "last_value": unit.real(last.median),
            "last_err": unit.real(last.median + last.spread) - unit.real(last.median),
            "prev_value": unit.real(levels[-2].median) if change else None,
            "change_rev": change,
        }

    def _write_environment(self, story: Story, environment: Environment) -> None:
        params, stored = self._params(story, environment), environment.values
        revisions = np.array(self._revisions(story, environment.commits))
        real, listing = machines.real_values(self.suite, stored), []
        # asv asks for each benchmark in each environment, so one without results has a file too.
        for benchmark, columns in self.benchmarks.items():
            rows = (stored[:, columns] > SKIPPED).any(axis=1)
            has_params = self.suite.described[benchmark]["params"]
            values = cases.listed(real[rows][:, columns] if has_params else real[rows, columns[0]])
            points = list(zip(revisions[rows].tolist(), values, strict=True))
            self._write(Graph.get_file_path(params, benchmark), points)
            for column in columns:
                known = ~np.isnan(real[:, column])
                if levels := steps.levels(stored[known, column], story.rules.thresholds[column]):
                    listing.append(self._list_row(column, revisions[known], levels))
        self._write(Graph.get_file_path(params, "summary"), listing)

    def _write_thumbnail(self, benchmark: str, columns: list[int]) -> None:
        """The geometric mean on the first machine that has it. Stored values are never zero."""
        pairs = ((s, m) for s in self.stories for m in s.machines if m.has[columns].any())
        story, machine = next(pairs)
        rows = ~np.isnan(machine.real[:, columns]).all(axis=1)
        values = np.where(np.isnan(machine.real[:, columns]), np.nan, machine.stored[:, columns])
        logs = np.log(np.abs(machines.carried_forward(values)[rows]) + 1e-300)
        means = np.exp(np.nanmean(logs, axis=1)).tolist()
        points = list(zip(self._revisions(story, machine.commits[rows]), means, strict=True))
        self._write(Graph.get_file_path({"summary": ""}, benchmark), resample_data(points))

    def _regressions(self, story: Story) -> Iterator[Any]:
        for machine, found in story.every_finding.items():
            for each in (each for each in found if each.status == OPEN and each.is_rise):
                name, real = each.finding.name, self.suite.unit(each.column).real
                row = np.searchsorted(machine.commits, each.ranges[0].bad)
                params = self._params(
                    story, machine.environments[machine.sources[row, each.column]]
                )
                jumps = []
                for good, bad, before, after in sorted(each.ranges):
                    first, last = self._revisions(story, (good, bad))
                    jumps.append(
                        (None if bad - good == 1 else first, last, real(before), real(after))
                    )
                index = each.column - self.benchmarks[name.benchmark][0] if name.params else None
                values = real(each.finding.after.median), real(each.finding.before.median)
                path = f"{Graph.get_file_path(params, name.benchmark)}.json"
                yield str(name), path, params, index, *values, jumps

    def _described(self, benchmark: str) -> dict[str, Any]:
        described, columns = self.suite.described[benchmark], self.benchmarks[benchmark]
        unit = units.of(described["unit"]).name
        return described | {
            "pretty_name": self._title(benchmark),
            "unit": _ASV_UNITS.get(unit, unit),
            "cases": [self.suite.case_of[column].name for column in columns],
            "measured_on": [m.id for m in self.stories[0].machines if m.has[columns].any()],
        }

    def _tags(self) -> dict[str, int]:
        form = "--format=%(refname:strip=2) %(objectname) %(*objectname)"
        lines = map(str.split, checkout.git("tag", "--list", form).splitlines())
        return {name: self.revision[each[-1]] for name, *each in lines if each[-1] in self.revision}

    def _index(self) -> dict[str, Any]:
        first, choices, commits = self.stories[0], defaultdict(dict), {}
        graphs = [self._params(s, each) for s in self.stories for each in s.environments]
        # asv's list opens on the first value of each.
        for params in (self._params(first, first.machines[0].environments[0]), *graphs):
            for key, value in params.items():
                choices[key][value] = None
        for story in self.stories:
            commits |= {self.revision[commit.hash]: commit for commit in story.commits}
        return {
            "project": self.conf.project,
            "project_url": "index.html",
            "show_commit_url": first.links.commit,
            "hash_length": self.conf.hash_length,
            "revision_to_hash": {number: each.hash for number, each in commits.items()},
            "revision_to_date": {number: 1000 * each.time for number, each in commits.items()},
            "params": {key: list(values) for key, values in choices.items()},
            "graph_param_list": graphs,
            "benchmarks": {benchmark: self._described(benchmark) for benchmark in self.benchmarks},
            "machines": {m.name: m.params for s in self.stories for m in reversed(s.machines)},
            "tags": self._tags(),
            "pages": [],
            "case_views": [
                {"id": machine.id, "label": machine.label, "params": each.params}
                for machine in first.machines
                for each in machine.environments
            ],
        }

    def write(self) -> None:
        for story in self.stories:
            for environment in story.environments:
                self._write_environment(story, environment)
        for benchmark, columns in self.benchmarks.items():
            self._write_thumbnail(benchmark, columns)
        found = [each for story in self.stories for each in self._regressions(story)]
        self._write("regressions", {"regressions": found})
        self._write("index", self._index())
        self._write(
            "info", {"asv-version": metadata.version("asv"), "timestamp": self.stories[0].built}
        )
