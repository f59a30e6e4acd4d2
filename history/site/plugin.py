"""Steps that asv runs in every `asv publish`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from asv.publishing import OutputPublisher

from history import series
from history.site import offline, steps


class ReadableNames(OutputPublisher):
    name = "names"
    order = -1

    @classmethod
    def publish(cls, conf: Any, repo: Any, benchmarks: Any, *_: Any) -> None:
        for name, benchmark in benchmarks.items():
            benchmark["pretty_name"] = series.title(name)
            family, owner, _ = name.split(".")
            benchmark["code"] = f"# Cases: {owner} in benchmarks/{family}.py\n{benchmark['code']}"


class PlainRises(OutputPublisher):
    name = "rises"
    order = -1

    @classmethod
    def publish(cls, conf: Any, repo: Any, benchmarks: Any, graphs: Any, *_: Any) -> None:
        for name in benchmarks:
            for graph in graphs.get_graph_group(name):
                steps.amend(graph)


class Landing(OutputPublisher):
    name = "landing"

    @classmethod
    def publish(cls, conf: Any, repo: Any, benchmarks: Any, graphs: Any, revisions: Any) -> None:
        # Imported late, because it imports torch and every asv command loads this module.
        from history.site import landing

        offline.adapt(Path(conf.html_dir))
        landing.write(conf, benchmarks, {number: commit for commit, number in revisions.items()})
