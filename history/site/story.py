"""All that the pages say, worked out once from the stored results."""

from __future__ import annotations

import time
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlencode

from history import accepted, checkout, standings, store
from history.checkout import Refusal
from history.site import links, machines, regressions, results
from history.site.machines import Machine
from history.site.regressions import Regression
from history.site.suite import MODELS, Case, Suite

GRAPHS = "graphs.html"
"""asv's own front page."""


class Story:
    """Of one branch. `only` narrows it to the results of these commits."""

    def __init__(
        self,
        conf: Any,
        suite: Suite,
        stores: Sequence[Path],
        branch: str,
        only: Collection[str] | None = None,
    ) -> None:
        self.suite, self.branch, self.stores = suite, branch, stores
        self.built = round(1000 * time.time())
        self.links, self.commits = links.find(conf, branch), results.first_parents(branch)
        self.index = {commit.hash: i for i, commit in enumerate(self.commits)}
        self.notices: dict[str, list[str]] = {}
        """What the site leaves out: a heading, and its items."""

        reader = results.Reader(suite, self.commits)
        runs = store.runs(stores, self._note_damage)
        chosen = (run for run in runs if only is None or run["commit_hash"] in only)
        self.environments = reader.environments(chosen)
        self.machines = machines.arrange(suite, self.environments)
        self._add_snapshots()
        self._note_omissions(reader)

        self.rules = regressions.Rules(conf, suite, branch, self.commits, self._accepted())
        self.every_finding = {m: regressions.find(suite, m, self.rules) for m in self.machines}
        self.findings = {m: regressions.ranked(suite, f) for m, f in self.every_finding.items()}

    def _note(self, heading: str, items: Collection[str]) -> None:
        if items:
            self.notices.setdefault(heading, []).extend(items)

    def _note_damage(self, damage: Refusal) -> None:
        text = str(damage)
        # The site may be public, and the builder's folders are nobody's business.
        for folder in sorted(map(str, self.stores), key=len, reverse=True):
            text = text.replace(f"{folder}/", "")
        self._note("Damaged files were skipped", [text])

    def _note_omissions(self, reader: results.Reader) -> None:
        if checkout.git("rev-parse", "--is-shallow-repository") == "true":
            why = "this clone is shallow, and `git fetch --unshallow` may bring them"
        else:
            why = "they are of other branches, or were rebased or squashed away"
        unplaced = sorted(reader.unplaced.items())
        items = [f"{commit[:8]} on {name}" for name, each in unplaced for commit in sorted(each)]
        self._note(
            f"Results could not be placed, as {self.branch} lacks their commits: {why}", items
        )
        self.is_complete = not self.notices
        """Whether every result that may bear on today's series was read and placed."""
        heading = "Results are left out of benchmarks that were removed or have changed since"
        self._note(heading, sorted(reader.outdated))

    def _accepted(self) -> list[accepted.Entry]:
        try:
            return accepted.load(self.suite.described, self.suite.folder / accepted.PATH.name)
        except Refusal as error:
            text = str(error).replace(f"{self.suite.folder.parent}/", "")
            self._note("No regression counts as accepted, as their file is damaged", [text])
            return []

    def _add_snapshots(self) -> None:
        """Each machine's newest one of the tracked cases."""
        index, found = {store.snapshot_name(name): i for name, i in self.index.items()}, []
        for folder in self.stores:
            found += [path for path in folder.glob(store.SNAPSHOTS) if path.name in index]
        for path in sorted(found, key=lambda path: -index[path.name]):
            waiting = [m for m in self.machines if m.name == path.parent.name and not m.snapshot]
            try:
                snapshot = store.load_snapshot(path) if waiting else None
            except Refusal as damage:
                self._note_damage(damage)
                continue
            for machine in waiting:
                own = (each.params.items() for each in machine.environments)
                if any(snapshot["facts"].items() <= params for params in own):
                    machine.snapshot = snapshot | {"commit": self.commits[index[path.name]]}

    def cases(self, machine: Machine) -> list[Case]:
        """Those that the machine has measured, in the order of their families."""
        found = [case for case in self.suite.cases.values() if machine.has[case.columns].any()]
        families = standings.in_order({case.family for case in found})
        return sorted(found, key=lambda case: (case.family != MODELS, families.index(case.family)))

    def groups(self, status: str) -> Iterator[tuple[Machine, list[Regression]]]:
        for machine, found in self.findings.items():
            yield from ((machine, group) for group in regressions.grouped(found, status))

    def case_url(self, machine: Machine, column: int, commit: int | None = None) -> str:
        query = {"machine": machine.id, "case": self.suite.case_of[column].name}
        query |= {} if commit is None else {"at": self.commits[commit].hash[:8]}
        return f"case.html?{urlencode(query, safe='/')}"

    def regression_url(self, machine: Machine, regression: Regression) -> str:
        return self.case_url(machine, regression.column, regression.ranges[0].bad)

    def graph_url(self, machine: Machine, column: int) -> str:
        """asv's own graph of the series, in each of the machine's environments."""
        name = self.suite.names[column]
        axes = self.suite.described[name.benchmark]["param_names"]
        keys = sorted({key for each in self.environments for key in each.params})
        query = [
            (key, each.params.get(key, "[none]")) for each in machine.environments for key in keys
        ]
        query += [(f"p-{axis}", value) for axis, value in zip(axes, name.params, strict=True)]
        return f"{GRAPHS}#{name.benchmark}?{urlencode(list(dict.fromkeys(query)), quote_via=quote)}"
