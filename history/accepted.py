"""Deliberate regressions, which benchmarks/accepted.toml lists with their new level and reason."""

from __future__ import annotations

import json
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from history import asv_compat, checkout, series, units
from history.asv_compat import Suite
from history.checkout import Refusal
from history.series import RIGHT, SHARE, Name, Value, bare

PATH = checkout.ROOT / "benchmarks" / "accepted.toml"
_REQUIRED, _KEYS = ("series", "level", "reason"), ("series", "level", "reason", "device")
_SHARE_AT_TOLERANCE = 2


class Entry(NamedTuple):
    name: Name
    level: float
    """In the series' stored unit."""
    reason: str
    device: str = ""
    """Empty if it holds on every device."""


def can_accept(name: Name, value: Value | None) -> bool:
    """A failure or a wrong result can never be accepted."""
    if not value or value.median is None or name.track == RIGHT:
        return False
    is_wrong = name.track == SHARE and value.median > _SHARE_AT_TOLERANCE
    return not (is_wrong or units.of(value.unit).is_worst(value.median))


def _entry(table: Any, suite: Suite) -> Entry:
    if not isinstance(table, dict) or not set(_REQUIRED) <= table.keys() <= set(_KEYS):
        got = ", ".join(table) if isinstance(table, dict) else repr(table)
        raise ValueError(f"expected series, level, reason and perhaps device, got {got or 'none'}")
    for key in sorted(table.keys() - {"level"}):
        if not isinstance(table[key], str) or not table[key].strip():
            raise ValueError(f"expected some text as the {key}, got {table[key]!r}")
    name = series.find(table["series"], asv_compat.names(suite))
    unit = suite[name.benchmark]["unit"]
    level = 1 if name.track == RIGHT else units.parse(str(table["level"]), unit)
    if not can_accept(name, Value(level, unit=unit)):
        raise ValueError(f"a wrong result cannot be accepted, as this would for {name}")
    return Entry(name, level, table["reason"].strip(), table.get("device", ""))


def load(suite: Suite, path: Path = PATH) -> list[Entry]:
    """The file's entries, or none without a file. `suite` must be whole, not a selection."""
    try:
        data = tomllib.loads(path.read_text("utf-8-sig")) if path.exists() else {}
    except (OSError, ValueError) as error:
        raise Refusal(f"expected TOML in UTF-8 in {path}, but: {error}") from error
    tables, entries = data.pop("accepted", []), {}
    if data or not isinstance(tables, list):
        got = ", ".join(data) or "[accepted]"
        raise Refusal(f"expected each entry of {path} under its own [[accepted]], got {got}")
    for number, table in enumerate(tables, 1):
        try:
            entry = _entry(table, suite)
            if entries.setdefault((entry.name, bare(entry.device)), entry) is not entry:
                raise ValueError(f"{entry.name} has an entry already; change that one")
        except ValueError as error:
            raise Refusal(f"entry {number} of {path}: {error}") from error
    return list(entries.values())


def covering(
    entries: Iterable[Entry], name: Name, value: Value | None, device: str, factor: float = 1.1
) -> Entry | None:
    """The entry that accepts this value. Its level is a new baseline, with the usual `factor`."""
    for entry in entries if can_accept(name, value) else ():
        applies = entry.name == name and bare(entry.device) in ("", bare(device))
        if applies and value.median <= entry.level + (factor - 1) * abs(entry.level):
            return entry
    return None


def template(name: Name, value: Value, device: str) -> str:
    """The entry to paste. It is refused until it has a reason. A timing holds on one device."""
    fields = {"series": str(name), "level": units.quantity(value.median, value.unit)}
    fields |= {"device": device.replace("_", " ")} if value.statistics and device else {}
    lines = (f"{key} = {json.dumps(text, ensure_ascii=False)}" for key, text in fields.items())
    return "\n".join(["[[accepted]]", *lines, 'reason = ""'])
