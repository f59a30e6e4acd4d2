"""What got worse between two commits' results."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

from asv.commands.compare import _is_result_better

from benchmarks.harness.errors import WORST
from history import series
from history.series import Name, Series, Value

FACTOR = 1.1
CRASHES, NAN, WRONG, STOPPED = "crashes", "gives NaN", "out of tolerance", "stopped running"
NEVER_RAN = "runs on neither commit"
RIGHT, SHARE, SPILLS = "track_within_tolerance", "track_tolerance_used", "track_spills"
_MOST_ROWS = 20


class Finding(NamedTuple):
    severity: tuple[int, float]
    fault: str
    name: Name
    before: Value | None
    after: Value | None
    remark: str = ""

    @property
    def may_be_noise(self) -> bool:
        return bool(self.after and self.after.statistics)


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
        old = Value(1)  # A new kernel has no history, but should not spill either.
    if old is None or old.median is None:
        return None
    if not _is_result_better(old.median, new.median, old[1:], new[1:], FACTOR):
        return None
    ratio = new.median / old.median if old.median else math.inf
    return Finding((1, ratio), track, name, old, new, f" {ratio:.2f}x worse")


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


def markdown(found: list[Finding], scope: str) -> str:
    if not found:
        return f"**No regression** in {scope}"
    groups = grouped(found)
    lines = [f"**{len(groups)} regression{'s' * (len(groups) > 1)}** in {scope}", ""]
    lines += ["| op | fault | series | worst of them | before | after |", "|---" * 6 + "|"]
    for worst, *others in groups[:_MOST_ROWS]:
        values = (series.shown(worst.name, value) for value in (worst.before, worst.after))
        cells = worst.name.op, worst.fault + worst.remark, 1 + len(others), f"`{worst.name}`"
        lines.append(f"| {' | '.join(map(str, (*cells, *values)))} |")
    if len(groups) > _MOST_ROWS:
        lines += ["", f"And {len(groups) - _MOST_ROWS} more."]
    return "\n".join(lines)
