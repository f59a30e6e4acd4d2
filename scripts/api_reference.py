"""Writes docs/api.md from the public docstrings and the registry."""

from __future__ import annotations

import argparse
import importlib
import inspect
import pkgutil
import re
import sys
import textwrap
from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import fastkern
from fastkern import integrations
from fastkern.runtime import registry

PAGE = Path(__file__).parents[1] / "docs" / "api.md"
_SECTION = re.compile(r"^(Args|Attributes|Returns|Raises):\n((?:(?: {4}.*)?\n)+)", re.M)


def _section(match: re.Match[str]) -> str:
    title, body = match[1], textwrap.dedent(match[2]).strip()
    if title == "Returns":
        return f"**Returns:** {' '.join(body.split())}\n\n"
    items = (" ".join(item.split()).partition(": ") for item in re.split(r"\n(?=\S)", body))
    listed = "\n".join(f"- `{name}`: {text}" if text else f"- {name}" for name, _, text in items)
    return f"**{title.replace('Args', 'Arguments')}:**\n\n{listed}\n\n"


def _text(value: Any) -> str:
    return _SECTION.sub(_section, inspect.cleandoc(value.__doc__ or "") + "\n").strip()


def parameters(value: Any) -> list[inspect.Parameter]:
    """Without `self`, and the fields that a dataclass inherits."""
    own = inspect.get_annotations(value) if inspect.isclass(value) else {}
    inherited = {field.name for field in fields(value)} - set(own) if is_dataclass(value) else set()
    found = inspect.signature(value).parameters.values()
    return [parameter for parameter in found if parameter.name not in {"self", *inherited}]


def _heading(level: int, name: str, value: Any) -> str:
    if not callable(value):
        return f"{'#' * level} `{name}`"
    bare = [parameter.replace(annotation=parameter.empty) for parameter in parameters(value)]
    return f"{'#' * level} `{name}{inspect.Signature(bare)}`"


def _warmup_sizes(value: Any) -> Iterator[str]:
    for entry in registry.entries():
        if entry.function is value:
            sizes = ", ".join(f"`{name}={default}`" for name, default in entry.sizes.items())
            yield f"**Sizes for `warmup`:** {sizes}"


def members(cls: type) -> Iterator[tuple[str, Any]]:
    """The public methods and properties that the class itself defines."""
    for name, member in vars(cls).items():
        is_public = not name.startswith("_") or name in ("__getitem__", "__setitem__")
        if is_public and (inspect.isfunction(member) or isinstance(member, property | classmethod)):
            yield name, getattr(cls, name)


def _module(module: ModuleType) -> Iterator[str]:
    yield f"## `{module.__name__}`"
    public = {name: getattr(module, name) for name in module.__all__}
    constants = [f"`{name} = {value}`" for name, value in public.items() if isinstance(value, int)]
    yield _text(module) + (f" Constants: {', '.join(constants)}." if constants else "")
    for name, value in public.items():
        if not callable(value) or value.__name__ != name:
            continue
        yield from (_heading(3, name, value), _text(value))
        if aliases := [f"`{n}`" for n, other in public.items() if other is value and n != name]:
            yield f"**Also named** {', '.join(aliases)}."
        yield from _warmup_sizes(value)
        for own_name, member in members(value) if inspect.isclass(value) else ():
            yield from (_heading(4, f"{name}.{own_name}", member), _text(member))


def modules() -> list[ModuleType]:
    families = dict.fromkeys(entry.name.partition(".")[0] for entry in registry.entries())
    packages = (found.name for found in pkgutil.iter_modules(integrations.__path__) if found.ispkg)
    # The tests run without the libraries too; `make docs` installs them.
    names = [*families, *(f"integrations.{name}" for name in packages if find_spec(name))]
    return [fastkern, *(importlib.import_module(f"fastkern.{name}") for name in names)]


def page() -> str:
    head = "# API reference", "`make docs` writes this page from the docstrings."
    parts = (*head, *(part for module in modules() for part in _module(module)))
    return "\n\n".join(filter(None, parts)) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="fail if the page is out of date")
    if not parser.parse_args().check:
        PAGE.write_text(page(), encoding="utf-8")
    elif PAGE.read_text(encoding="utf-8") != page():
        sys.exit("docs/api.md is out of date; run `make docs`")


if __name__ == "__main__":
    main()
