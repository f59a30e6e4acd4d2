"""Today's benchmarks, as the site arranges them: a column for each series, grouped into cases."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import inspect
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from asv_runner import discovery

from history import asv_compat, series, units
from history.checkout import Refusal
from history.series import Name

MODELS = "models"
"""The family of whole models, which the site shows first."""


class Place(NamedTuple):
    """A line of a file under the suite's folder."""

    path: Path
    line: int


class Benchmark(NamedTuple):
    title: str
    about: str
    owner: Any
    """The asv class, or None for a plain function."""
    places: dict[str, Place]


@dataclass
class Case:
    """One input, with its series from every class that measures it."""

    family: str
    title: str
    columns: list[int] = field(default_factory=list)
    tolerance: str = ""
    places: dict[str, Place] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return f"{self.family}/{self.title}"

    @property
    def file(self) -> str:
        return hashlib.sha256(self.name.encode()).hexdigest()[:12]


def _summary(code: Any) -> str:
    """The first paragraph of its own docstring."""
    return " ".join(inspect.cleandoc(code.__doc__ or "").partition("\n\n")[0].split())


class Suite:
    def __init__(self, folder: Path) -> None:
        self.folder = folder.resolve()
        self.described: asv_compat.Suite = {}
        self.benchmarks: dict[str, Benchmark] = {}
        self._place = functools.cache(self._place)
        discovery.update_sys_path(str(self.folder))
        try:
            found = list(discovery.disc_benchmarks(str(self.folder)))
        except Exception as error:
            raise Refusal(f"{folder.name}/ cannot be imported: {error!r}") from error
        for each in sorted(found, key=lambda each: each.name):
            self._add_benchmark(each)

        self.names = list(asv_compat.names(self.described))
        self.column = {name: column for column, name in enumerate(self.names)}
        self.columns_of: dict[str, list[int]] = {name: [] for name in self.described}
        self.cases: dict[str, Case] = {}
        self.case_of = [self._add_series(*each) for each in enumerate(self.names)]

    def stored_unit(self, column: int) -> str:
        return self.described[self.names[column].benchmark]["unit"]

    def unit(self, column: int) -> units.Unit:
        return units.of(self.stored_unit(column))

    def is_raw_wall_time(self, column: int) -> bool:
        """Whether the series is a time that depends on the host."""
        return self.unit(column).name == "s" and self.names[column].track != "track_gpu_time"

    def sibling(self, column: int, track: str) -> int | None:
        """The column of another track of the same class and parameters."""
        return self.column.get(self.names[column].of_track(track))

    def _place(self, code: Any) -> Place | None:
        with contextlib.suppress(OSError, TypeError, ValueError):
            path = Path(inspect.getfile(inspect.unwrap(code))).resolve().relative_to(self.folder)
            return Place(path, inspect.getsourcelines(code)[1])
        return None

    def _places(self, **codes: Any) -> dict[str, Place]:
        found = {label: self._place(code) for label, code in codes.items() if code}
        return {label: place for label, place in found.items() if place}

    def _add_benchmark(self, found: Any) -> None:
        keys = ("name", "code", "params", "param_names", "type", "version")
        described = {key: getattr(found, key) for key in keys} | {"unit": str(found.unit)}
        self.described[found.name] = described
        function = getattr(found.func, "__func__", found.func)
        owner = getattr(found.func, "__self__", None)
        owner = owner if owner is None or inspect.isclass(owner) else type(owner)
        # A track's docstring describes the stored value, which is not always the one shown.
        unit = units.of(described["unit"])
        is_as_stored = (unit.offset, unit.power) == (0, 1)
        sentences = owner and _summary(owner), is_as_stored and _summary(function)
        self.benchmarks[found.name] = Benchmark(
            found.pretty_name or series.track_title(Name(found.name).track),
            " ".join(filter(None, sentences)),
            owner,
            self._places(**{"class": owner, "function": function}),
        )

    def _add_series(self, column: int, name: Name) -> Case:
        owner = self.benchmarks[name.benchmark].owner
        # The harness' classes name a case by its parameters alone. Other classes share nothing.
        if hasattr(owner, "venue") and name.params:
            title = name.case
        else:
            path = name.benchmark.removeprefix(f"{name.family}.")
            title = (name.cls if owner else "") or path
            pairs = zip(self.described[name.benchmark]["param_names"], name.params, strict=True)
            title += f"({', '.join(map('='.join, pairs))})" if name.params else ""
        case = Case(name.family, title)
        case = self.cases.setdefault(case.name, case)
        case.columns.append(column)
        self.columns_of[name.benchmark].append(column)
        if name.track == series.SHARE and hasattr(owner, "venue"):
            declared = owner.case(*name.key)
            case.tolerance = case.tolerance or declared.tolerance
            case.places = case.places or self._places(**{"inputs and truth": type(declared)})
        return case
