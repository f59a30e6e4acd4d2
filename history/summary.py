"""One screen about one commit's results: each op's times and errors, and what changed."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from tabulate import tabulate

from history import series, units, verdict
from history.series import SHARE, Name, Series, Value

_MAX_OPS, _MAX_CHANGES = 40, 6
# An op shows the first of these that it has, or else whatever it has in seconds.
_TIME_TRACKS = ("track_gpu_time", "track_median_latency", "track_damped_wall_ratio")


def _span(values: list[Value]) -> str:
    ends = (pick(values, key=lambda each: each.median) for pick in (min, max))
    return " to ".join(dict.fromkeys(map(series.shown, ends)))


def _time(own: Series) -> str:
    in_seconds = [name.track for name, value in own.items() if value.unit == "seconds"]
    for track in (*_TIME_TRACKS, *in_seconds):
        if values := [value for name, value in own.items() if name.track == track]:
            return f"{_span(values)} ({series.track_title(track)})"
    return ""


def _worst(own: Series, ending: str) -> str:
    values = [value for name, value in own.items() if name.track.endswith(ending)]
    alike = [value for value in values if value.unit == values[0].unit]
    return series.shown(max(alike, key=lambda each: each.median)) if alike else ""


def _ops(now: Series) -> Iterator[str]:
    by_op: dict[str, Series] = defaultdict(dict)
    for name, value in sorted(now.items()):
        if value.median is not None:
            by_op[name.op][name] = value
    rows = [
        (op, _time(own), _worst(own, "error"), _worst(own, SHARE).removesuffix(" of tolerance"))
        for op, own in by_op.items()
    ]
    headers = "op", "time, over its cases", "worst error", "tolerance used"
    yield tabulate(rows[:_MAX_OPS], headers, disable_numparse=True)
    if len(rows) > _MAX_OPS:
        yield f"And {len(rows) - _MAX_OPS} more."


def _changes(earlier: Series, now: Series) -> list[tuple[str, str, Name]]:
    """Faults and rises first, then gains. Each op appears once for each kind of change."""
    common = {name: earlier[name] for name in earlier.keys() & now.keys()}
    worse = [group[0] for group in verdict.grouped(verdict.findings(common, now))]
    rows = [(each.name.op, each.fault + each.remark, each.name) for each in worse]
    for gain, *_ in verdict.grouped([f for f in verdict.findings(now, common) if f.is_rise]):
        if gain.name in now:
            change = units.change(gain.after.median, gain.before.median, gain.after.unit)
            rows.append((gain.name.op, f"{gain.fault} {change}", gain.name))
    return rows


def lines(earlier: Series, now: Series) -> Iterator[str]:
    """`earlier` has each series' latest value before this commit."""
    yield from (*_ops(now), "")
    changes = _changes(earlier, now)
    rows = [
        (op, change, name.case, series.shown(earlier.get(name)), series.shown(now[name]))
        for op, change, name in changes[:_MAX_CHANGES]
    ]
    if rows:
        yield tabulate(rows, ("op", "change", "case", "before", "now"), disable_numparse=True)
    elif earlier.keys() & now.keys():
        yield "No change since these series were last measured."
    else:
        yield "No earlier commit has these series on this machine, so nothing is compared."
    if len(changes) > _MAX_CHANGES:
        yield f"And {len(changes) - _MAX_CHANGES} more changes."
