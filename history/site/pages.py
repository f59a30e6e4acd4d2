"""Renders the site's own pages."""

from __future__ import annotations

import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jinja2

from history import series, units
from history.site import cases, families, regressions, sources
from history.site.machines import Machine
from history.site.story import GRAPHS, Story
from history.site.suite import MODELS

# With escaping on, commit subjects and machine names stay text.
_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def _times(ratio: float) -> str:
    return f"{ratio:.{2 if ratio < 10 else 1 if ratio < 100 else 0}f}{units.TIMES}"


def _models(story: Story) -> Iterator[tuple[Machine, cases.CaseOnMachine, list[tuple[str, str]]]]:
    """Each whole model, with the title and the newest value of its first two kinds of series.

    Those are its time and its error, if it has them. A case that is only compiled is left out.
    """
    for machine in story.machines:
        for case in (each for each in story.cases(machine) if each.family == MODELS):
            shown, figures = cases.CaseOnMachine(story, machine, case), {}
            for column in shown.columns:
                stored = machine.stored[machine.last_rows[column], column]
                latest, unit = shown.latest(column), story.suite.stored_unit(column)
                figure = latest["title"], latest["fault"] or units.show(stored, unit)
                figures.setdefault(cases.kind(story.suite, column), figure)
            if figures.keys() != {cases.SPILLED}:
                yield machine, shown, [*figures.values()][:2]


def _cards(story: Story, machine: Machine) -> list[families.Card]:
    present = dict.fromkeys(case.family for case in story.cases(machine))
    return [families.Card(story, machine, family) for family in present]


def write(story: Story, html: Path) -> None:
    suite = story.suite

    def render(template: str, name: str, **values: Any) -> None:
        shared = {"story": story, "graphs": GRAPHS, "sources": sources, "times": _times}
        (html / name).write_text(_TEMPLATES.get_template(template).render(shared | values), "utf-8")

    shutil.copytree(Path(__file__).with_name("static"), html / "static")
    render(
        "index.html",
        "index.html",
        models=list(_models(story)),
        cards={machine: _cards(story, machine) for machine in story.machines},
        regressions=regressions,
    )
    for name in ("case.html", "compare.html"):
        render(name, name)
    for path in suite.folder.rglob("*.py"):
        name = sources.page(path.relative_to(suite.folder))
        own = {
            benchmark: (series.title(benchmark), units.of(described["unit"]).name)
            for benchmark, described in suite.described.items()
            if sources.page(Path(series.Name(benchmark).family)) == name
            and any(machine.has[suite.columns_of[benchmark]].any() for machine in story.machines)
        }
        title = path.relative_to(suite.folder.parent)
        render(
            "source.html",
            name,
            title=title,
            text=path.read_text("utf-8", "replace"),
            benchmarks=own,
        )
    for path in () if story.links.github else sources.DOCS.glob("*.md"):
        render(
            "doc.html",
            sources.doc_page(path.stem),
            text=path.read_text("utf-8"),
            title=f"docs/{path.name}",
        )
