"""One machine's history, and what the landing page says of it."""

from __future__ import annotations

import json
import statistics
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote, urlencode

from asv.graph import Graph

from history import asv_compat, checkout, store, verdict
from history.series import Name, Series
from history.site.offline import GRAPHS

_DAMPED = "track_damped_wall_ratio"
# The first that a family has, with the power that turns its values into times.
_TIME_TRACKS = {"track_gpu_time": 1, "track_median_latency": 1, _DAMPED: 4}


class Commit(NamedTuple):
    hash: str
    date: str
    subject: str


class Point(NamedTuple):
    commit: Commit
    value: float


@dataclass
class Machine:
    params: dict[str, str]
    graph_folder: str
    measured: dict[Commit, Series]
    """Oldest first."""
    snapshot: dict[str, Any] | None

    @property
    def newest(self) -> Commit:
        return next(reversed(self.measured))

    @property
    def latest(self) -> Series:
        return self.measured[self.newest]

    @property
    def times_portable_path(self) -> bool:
        return any(name.track == _DAMPED for name in self.latest)

    def having(self, family: str, track: str) -> list[Name]:
        return [name for name in self.latest if (name.family, name.track) == (family, track)]

    def time_track(self, family: str) -> str | None:
        return next((track for track in _TIME_TRACKS if self.having(family, track)), None)

    def timing_of(self, case: Name) -> Name | None:
        """The series that times this case in its own class. A simulated case has none."""
        names = (case.of_track(track) for track in (*_TIME_TRACKS, "track_wall_time"))
        return next((name for name in names if name in self.latest), None)

    def time_trend(self, family: str) -> list[Point]:
        """Time over the first commit's. Each step compares the cases that both its commits have."""
        track, points, last = self.time_track(family), [], {}
        for commit, values in self.measured.items():
            now = {
                n: v.median
                for n, v in values.items()
                if (n.family, n.track) == (family, track) and v.median
            }
            if ratios := [now[name] / last[name] for name in now.keys() & last.keys()]:
                step = statistics.geometric_mean(ratios) ** _TIME_TRACKS[track]
                points.append(Point(commit, points[-1].value * step))
            elif now and not points:
                points.append(Point(commit, 1.0))
            last |= now
        return points

    def shares(self, family: str, commit: Commit) -> dict[Name, float]:
        """Of the tolerance, for each case that gave a result."""
        return {
            name: value.median - 1
            for name, value in self.measured[commit].items()
            if (name.family, name.track) == (family, verdict.SHARE) and value.median
        }

    def error_trend(self, family: str) -> list[Point]:
        found = ((commit, self.shares(family, commit)) for commit in self.measured)
        return [Point(commit, max(shares.values())) for commit, shares in found if shares]

    def link(self, name: Name, benchmarks: Any, whole: bool = False) -> str:
        """To the series' graph, or to that of its whole benchmark."""
        axes = [] if whole else benchmarks[name.benchmark]["param_names"]
        chosen = {f"p-{axis}": repr(value) for axis, value in zip(axes, name.key, strict=False)}
        return f"{GRAPHS}#{name.benchmark}?{urlencode(self.params | chosen, quote_via=quote)}"


def _commits(branch: str) -> dict[str, Commit]:
    """Oldest first."""
    log = checkout.git("log", "--first-parent", "--reverse", "--format=%H %cs %s", branch, "--")
    commits = (Commit(line[:40], line[41:51], line[52:]) for line in log.split("\n"))
    return {commit.hash: commit for commit in commits}


def _snapshot(folder: Path, params: dict[str, str], commits: list[str]) -> dict[str, Any] | None:
    stored = map(store.load, folder.glob(Path(store.SNAPSHOTS).name))
    own = {each["commit"]: each for each in stored if each["facts"].items() <= params.items()}
    return next((own[commit] for commit in reversed(commits) if commit in own), None)


def load(conf: Any, benchmarks: Any) -> list[Machine]:
    """Those with the longest history first."""
    branch = conf.branches[0]
    commits, groups, machines = _commits(branch), defaultdict(dict), []
    results = [
        each for each in store.runs([Path(conf.results_dir)]) if each["commit_hash"] in commits
    ]
    every_param = dict.fromkeys(name for each in results for name in each["params"])
    for each in results:
        values = asv_compat.read(each, benchmarks)
        groups[json.dumps(each["params"], sort_keys=True)][each["commit_hash"]] = values
    for text, values in groups.items():
        params = json.loads(text)
        graph = Path(Graph.get_file_path(every_param | params | {"branch": branch}, "any"))
        measured = {commit: values[key] for key, commit in commits.items() if values.get(key)}
        snapshot = _snapshot(Path(conf.results_dir, params["machine"]), params, list(commits))
        machines += [Machine(params, str(graph.parent), measured, snapshot)] if measured else []
    return sorted(machines, key=lambda each: (-len(each.measured), each.params["machine"]))
