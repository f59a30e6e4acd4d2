"""Writes the landing page and the pages of the benchmarks' source."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Any

import jinja2

from history import checkout, series, standings
from history.site import machines, regressions
from history.site.machines import Point
from history.site.offline import GRAPHS

# With escaping on, commit subjects and machine names stay text.
_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def _rounded(ratio: float) -> str:
    return f"{ratio:.{2 if ratio < 10 else 1 if ratio < 100 else 0}f}"


def _placed(points: list[Point], least_span: float) -> list[tuple[float, float, Point]]:
    """Each point's x and y, from 0 to 100. The span keeps noise from looking like a change."""
    values = [point.value for point in points]
    middle, span = (max(values) + min(values)) / 2, max(max(values) - min(values), least_span)
    step = 100 / max(len(points) - 1, 1)
    return [
        (100 - step * (len(points) - 1 - i), 50 - 100 * (p.value - middle) / span, p)
        for i, p in enumerate(points)
    ]


def _write_sources(html: Path, family: str, benchmarks: Any) -> None:
    suite = checkout.ROOT / "benchmarks"
    paths = [*sorted(suite.glob(f"{family}*.py")), suite / "harness" / "measuring.py"]
    own = [each for name, each in sorted(benchmarks.items()) if name.startswith(f"{family}.")]
    files = {path.relative_to(checkout.ROOT): path.read_text() for path in paths}
    page = _TEMPLATES.get_template("source.html").render(
        family=family, benchmarks=own, files=files, graphs=GRAPHS
    )
    (html / f"source-{family}.html").write_text(page)


def write(conf: Any, benchmarks: Any, hashes: dict[int, str]) -> None:
    html, families = Path(conf.html_dir), standings.in_order({n.split(".")[0] for n in benchmarks})
    for family in families:
        _write_sources(html, family, benchmarks)
    shown = [
        (
            each,
            regressions.still_open(each, html, benchmarks, hashes),
            partial(each.link, benchmarks=benchmarks),
        )
        for each in machines.load(conf, benchmarks)
    ]
    page = _TEMPLATES.get_template("index.html").render(
        machines=shown,
        families=families,
        graphs=GRAPHS,
        commit_url=conf.show_commit_url.strip("#"),
        series=series,
        standings=standings,
        placed=_placed,
        rounded=_rounded,
    )
    (html / "index.html").write_text(page)
