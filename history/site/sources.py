"""Where the site keeps its copies of the suite's source and of the docs."""

from __future__ import annotations

from pathlib import Path

from history import checkout
from history.site.links import Links
from history.site.suite import Place

DOCS = checkout.ROOT / "docs"


def page(path: Path) -> str:
    """Of a module, given by its path within the suite."""
    parts = path.parent.parts if path.stem == "__init__" else path.with_suffix("").parts
    return f"source-{'.'.join(parts) or 'benchmarks'}.html"


def links(places: dict[str, Place]) -> list[tuple[str, str]]:
    return [(label, f"{page(path)}#L{line}") for label, (path, line) in places.items()]


def doc_page(name: str) -> str:
    return f"doc-{name}.html"


def docs(known: Links, *names: str) -> list[tuple[str, str]]:
    """Links to those of the pages that exist: on GitHub, which renders them, or else the copies."""
    return [
        (
            f"docs/{name}",
            f"{known.github}/blob/HEAD/docs/{name}.md" if known.github else doc_page(name),
        )
        for name in names
        if (DOCS / f"{name}.md").exists()
    ]
