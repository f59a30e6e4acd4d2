"""What got worse between two commits' asv results."""

from __future__ import annotations

import itertools
import math
from typing import Any, NamedTuple

from asv.commands.compare import _is_result_better

FACTOR = 1.1
_MOST_ROWS = 20


class Value(NamedTuple):
    median: float | None
    """None if it failed, and NaN if it was skipped."""
    statistics: Any = None

    def __str__(self) -> str:
        if self.median is None:
            return "failed"
        return "n/a" if math.isnan(self.median) else f"{self.median:.4g}"


Series = dict[str, Value]
_ABSENT = Value(math.nan)


class Finding(NamedTuple):
    severity: tuple[int, float]
    fault: str
    name: str
    before: Value
    after: Value


def series_in(results: Any) -> Series:
    found = {}
    for name in results.get_all_result_keys():
        axes = results.get_result_params(name)
        columns = results.get_result_value, results.get_result_stats, results.get_result_samples
        rows = zip(itertools.product(*axes), *(get(name, axes) for get in columns), strict=True)
        for key, median, *statistics in rows:
            found[f"{name}({', '.join(key)})"] = Value(median, statistics)
    return found


def ran(series: Series) -> Series:
    return {name: value for name, value in series.items() if str(value) != str(_ABSENT)}


def _judge(name: str, old: Value, new: Value) -> tuple[tuple[int, float], str] | None:
    if new.median is None:
        is_wrong = ".track_within_tolerance(" in name
        fault = "wrong" if is_wrong else "failed"
        return (3 if is_wrong else 0, 0), fault + " on both commits" * (old.median is None)
    if new is _ABSENT:
        return (2, 0), "stopped running"
    if old.median is None or old is _ABSENT:
        return None
    if not _is_result_better(old.median, new.median, old.statistics, new.statistics, FACTOR):
        return None
    ratio = new.median / old.median if old.median else math.inf
    return (1, ratio), f"{ratio:.2f}x worse"


def findings(before: Series, after: Series) -> list[Finding]:
    """Worst first. A commit with no results at all cannot pass."""
    if not before or not ran(after):
        return [Finding((4, 0), "nothing was measured", "every series", _ABSENT, _ABSENT)]
    before, after, found = ran(before), ran(after), []
    for name in sorted(before | after):
        values = before.get(name, _ABSENT), after.get(name, _ABSENT)
        if judged := _judge(name, *values):
            found.append(Finding(*judged, name, *values))
    return sorted(found, key=lambda finding: finding.severity, reverse=True)


def markdown(found: list[Finding], title: str, measured: int) -> str:
    if not found:
        return f"**No regression** in {measured} series: {title}"
    lines = [f"**{len(found)} regressions** in {measured} series: {title}", ""]
    lines += ["| fault | series | before | after |", "|---|---|---|---|"]
    lines += [f"| {f.fault} | `{f.name}` | {f.before} | {f.after} |" for f in found[:_MOST_ROWS]]
    if len(found) > _MOST_ROWS:
        lines += ["", f"And {len(found) - _MOST_ROWS} more."]
    return "\n".join(lines)
