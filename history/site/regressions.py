"""A machine's open regressions: asv's steps, and the faults that have no value to step."""

from __future__ import annotations

import itertools
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from history import series, verdict
from history.series import Name, Series, Value
from history.site.machines import Commit, Machine
from history.verdict import RIGHT, Finding


class Regression(NamedTuple):
    finding: Finding
    commit: Commit
    """The first measured one that has it."""
    others: int = 0


def _unchanged_since(machine: Machine, name: Name) -> Commit:
    def is_as_now(commit: Commit) -> bool:
        return machine.measured[commit].get(name) == machine.latest.get(name)

    return list(itertools.takewhile(is_as_now, reversed(machine.measured)))[-1]


def _wrong_or_ended(machine: Machine) -> Iterator[Regression]:
    last_right: Series = {}
    for values in machine.measured.values():
        wrong = {each.name.of_track(RIGHT) for each in verdict.wrong_results({}, values)}
        last_right |= {n: v for n, v in values.items() if n.of_track(RIGHT) not in wrong}
    found = verdict.wrong_results(last_right, machine.latest)
    # A run of one family does not end the others.
    classes = {(name.family, name.cls) for name in machine.latest}
    for name, value in last_right.items():
        if (
            name.track == RIGHT
            and (name.family, name.cls) in classes
            and name not in machine.latest
        ):
            found.append(Finding((2, 0), "no longer measured", name, value, None))
    for finding in found:
        yield Regression(finding, _unchanged_since(machine, finding.name.of_track(RIGHT)))


def _steps(
    machine: Machine, html: Path, benchmarks: Any, hashes: dict[int, str]
) -> Iterator[Regression]:
    commits = {commit.hash: commit for commit in machine.measured}
    listed = json.loads((html / "regressions.json").read_text())["regressions"]
    for _, path, _, index, last, best, jumps in listed:
        if str(Path(path).parent) == machine.graph_folder:
            benchmark = Path(path).stem
            keys = list(itertools.product(*benchmarks[benchmark]["params"]))
            name, ratio = Name.of(benchmark, keys[index]), last / best if best else math.inf
            fault, remark = series.track_title(name.track), f" {ratio:.2f}x worse"
            finding = Finding((1, ratio), fault, name, Value(best), Value(last), remark)
            _, revision, *_ = max(jumps, key=lambda jump: jump[3] - jump[2])
            yield Regression(finding, commits[hashes[revision]])


def still_open(
    machine: Machine, html: Path, benchmarks: Any, hashes: dict[int, str]
) -> list[Regression]:
    """Worst first, one for each op and fault. `hashes` maps asv's revisions to commits."""
    found = [*_wrong_or_ended(machine), *_steps(machine, html, benchmarks, hashes)]
    since = {(each.finding.name, each.finding.fault): each.commit for each in found}
    groups = verdict.grouped(verdict.ranked([each.finding for each in found]))
    return [Regression(worst, since[worst.name, worst.fault], len(rest)) for worst, *rest in groups]
