"""What got worse between two commits' results."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

from tabulate import tabulate

from history import asv_compat, series, units
from history.series import RIGHT, SHARE, SPILLS, Name, Series, Value
from history.units import WORST

FACTOR = 1.1
# Raw time on shared cores moves by more than `FACTOR` from one minute to the next.
CPU_TIME_FACTOR = 1.5
CRASHES, NAN, WRONG, STOPPED = "crashes", "gives NaN", "out of tolerance", "stopped running"
NEVER_RAN = "runs on neither commit"
_MAX_ROWS = 20


class Finding(NamedTuple):
    severity: tuple[int, float]
    fault: str
    name: Name
    before: Value | None
    after: Value | None
    remark: str = ""

    @property
    def is_rise(self) -> bool:
        return self.severity[0] == 1

    @property
    def may_be_noise(self) -> bool:
        return self.is_rise and bool(
            self.after.statistics or self.name.track.startswith("peakmem_")
        )


def factor(name: Name) -> float:
    """By how much a stored value must rise to count."""
    return CPU_TIME_FACTOR if name.cls == "CpuLoop" else FACTOR


def has_risen(name: Name, old: Value, new: Value) -> bool:
    if old.median is None or new.median is None:
        return False
    is_higher = new.median > old.median + (factor(name) - 1) * abs(old.median)
    return is_higher and asv_compat.differ_significantly(old, new)


def wrong_results(before: Series, after: Series) -> list[Finding]:
    found = []
    for name, value in after.items():
        if name.track != RIGHT or value.median is not None:
            continue
        was_wrong = name in before and before[name].median is None
        share = name.of_track(SHARE)
        shown, fault = (share if share in after else name), WRONG
        if share in after and not 0 < (after[share].median or 0) < WORST:
            fault = NAN if after[share].median else CRASHES
        values = before.get(shown), after[shown]
        size = after[shown].median or math.inf
        found.append(Finding((3, size), fault, shown, *values, " on both commits" * was_wrong))
    return found


def _change(name: Name, old: Value | None, new: Value | None) -> Finding | None:
    track = series.track_title(name.track)
    if new is None:
        return Finding((2, 0), STOPPED if old else NEVER_RAN, name, old, new)
    if new.median is None or (name.track == SPILLS and new.median >= WORST):
        return Finding((2, 1), f"{track} failed", name, old, new)
    if old is None and name.track == SPILLS:
        old = Value(1, unit=new.unit)  # A new kernel has no history, but should not spill either.
    if old is None or not has_risen(name, old, new):
        return None
    values = old.median, new.median, new.unit
    return Finding((1, units.ratio(*values)), track, name, old, new, f" {units.change(*values)}")


def ranked(found: list[Finding]) -> list[Finding]:
    """Worst first, less those that only repeat another finding of the same case."""
    wrong = {each.name.of_track("") for each in found if each.fault in (CRASHES, NAN, WRONG)}
    erring = {each.name.of_track(SHARE) for each in found if each.name.track.endswith("_error")}
    kept = [
        each
        for each in found
        if each.fault in (CRASHES, NAN, WRONG)
        or not (each.name.of_track("") in wrong or each.name in erring)
    ]
    return sorted(kept, key=lambda finding: finding.severity, reverse=True)


def findings(before: Series, after: Series, expected: Collection[Name] = ()) -> list[Finding]:
    """Both commits run today's suite, so only `expected` shows what the suite itself skips."""
    names = sorted({*before, *after, *expected})
    changes = (_change(name, before.get(name), after.get(name)) for name in names)
    return ranked([*wrong_results(before, after), *filter(None, changes)])


def grouped(found: list[Finding]) -> list[list[Finding]]:
    """By op and fault, so that one broken op cannot crowd out the others."""
    groups = defaultdict(list)
    for finding in found:
        groups[finding.name.op, finding.fault].append(finding)
    return list(groups.values())


def table(rows: Collection[Collection[object]], headers: Collection[str]) -> str:
    """In Markdown."""
    cells = [[" ".join(str(cell).split()).replace("|", "\\|") for cell in row] for row in rows]
    return tabulate(cells, list(headers), "github", disable_numparse=bool(cells))


def markdown(found: list[Finding], scope: str) -> str:
    if not found:
        return f"**No regression** in {scope}"
    groups, rows = grouped(found), []
    for worst, *others in groups[:_MAX_ROWS]:
        cells = worst.name.op, worst.fault + worst.remark, 1 + len(others), f"`{worst.name}`"
        rows.append((*cells, series.shown(worst.before), series.shown(worst.after)))
    parts = [f"**{len(groups)} regression{'s' * (len(groups) > 1)}** in {scope}"]
    parts.append(table(rows, ("op", "fault", "series", "worst of them", "before", "after")))
    if len(groups) > _MAX_ROWS:
        parts.append(f"And {len(groups) - _MAX_ROWS} more.")
    return "\n\n".join(parts)
