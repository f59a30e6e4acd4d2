"""A comparison as text and as JSON."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Sequence
from typing import Any

from tabulate import tabulate

from benchmarks.harness import gate
from benchmarks.harness.case import FLOOR, OURS, Case
from benchmarks.harness.contest import (
    ABSENT,
    GPU,
    LATENCY,
    OK,
    UNSUPPORTED,
    WALL,
    WALL_WITH_OUT,
    WRONG,
    Outcome,
    Row,
    Timing,
)

CLOCK_TITLES = {GPU: "GPU", WALL: "wall", WALL_WITH_OUT: "wall out=", LATENCY: "latency"}


def main_clock(row: Row) -> str:
    return GPU if GPU in row.timings else WALL


def _throughputs(case: Case, row: Row) -> dict[str, float]:
    timing = row.timings.get(main_clock(row))
    if timing is None or (row.is_yardstick and row.name != FLOOR):
        return {}
    amounts = {"GB/s": case.bytes_moved / 1e9} if row.is_yardstick else case.rates
    return {unit: amount / timing.median for unit, amount in amounts.items()}


def _microseconds(timing: Timing) -> str:
    return f"{timing.median * 1e6:.2f} ±{timing.spread * 1e6:.2f} ({timing.p95 * 1e6:.2f})"


def _cells(outcome: Outcome, row: Row) -> dict[str, str]:
    cells = {"": row.name if row.status == OK else f"{row.name} {row.status.upper()}"}
    for clock, timing in row.timings.items():
        cells[f"{CLOCK_TITLES[clock]} µs"] = _microseconds(timing)
        speedup = outcome.speedup(row, clock)
        cells[f"{CLOCK_TITLES[clock]} speed-up"] = f"{speedup:.2f}x" if speedup else ""
    cells |= {unit: f"{rate:.1f}" for unit, rate in _throughputs(outcome.case, row).items()}
    cells |= {name: f"{value:.4g}" for name, value in row.metrics.items()}
    if row.peak_bytes is not None:
        cells["peak bytes"] = str(row.peak_bytes)
    if row.errors:
        cells["max ULP"] = f"{row.errors.max_ulp:.3g}"
        cells["mean ULP"] = f"{row.errors.mean_ulp:.3g}"
        cells["p99 ULP"] = f"{row.errors.p99_ulp:.3g}"
        cells["cosine"] = f"{row.errors.cosine:.7f}"
    return cells


def table(outcome: Outcome) -> Iterator[str]:
    shown = [
        row
        for row in outcome.rows.values()
        if row.name == OURS or row.status not in (ABSENT, UNSUPPORTED)
    ]
    lines = [_cells(outcome, row) for row in shown]
    objections = gate.objections(outcome)
    verdict = f"not accepted: {'; '.join(objections)}" if objections else "accepted"
    is_cold = outcome.case.is_cold and GPU in outcome.rows[OURS].timings
    note = " (GPU time with cold weights)" if is_cold else ""
    yield f"{' '.join(outcome.case.key)}{note}: {verdict}"
    yield tabulate(lines, "keys", "plain", stralign="right", disable_numparse=True)
    yield from (f"{row.name}: {row.note}" for row in shown if row.note)


def _speedups(outcomes: Sequence[Outcome], rivals: list[str], clock: str) -> Iterator[str]:
    for rival in (None, *rivals):
        found = []
        for outcome in outcomes:
            row = outcome.rows.get(rival) if rival else outcome.best_peer(clock)
            if speedup := outcome.speedup(row, clock):
                found.append((speedup, " ".join(outcome.case.key)))
        if found:
            mean = statistics.geometric_mean(speedup for speedup, _ in found)
            slowest, where = min(found)
            yield (
                f"  over {rival or 'the best peer'}: geometric mean {mean:.2f}x "
                f"of {len(found)} cases, min {slowest:.2f}x ({where})"
            )


def summary(outcomes: Sequence[Outcome]) -> Iterator[str]:
    rows = [row for outcome in outcomes for row in outcome.rows.values()]
    rivals = list(dict.fromkeys(row.name for row in rows if row.name != OURS))
    launch_bound = [outcome for outcome in outcomes if outcome.is_launch_bound]
    for title, chosen, clock in (
        ("GPU time", outcomes, GPU),
        ("wall time", outcomes, WALL),
        ("latency", outcomes, LATENCY),
        ("wall time, launch-bound cases", launch_bound, WALL),
        ("wall time with out=, launch-bound cases", launch_bound, WALL_WITH_OUT),
    ):
        if lines := list(_speedups(chosen, rivals, clock)):
            yield from (f"Speed-up in {title}", *lines)
    for rival in rivals:
        own = [row for row in rows if row.name == rival]
        if all(row.status == ABSENT for row in own):
            yield f"{rival}: absent ({own[0].note})"
        elif unsupported := sum(row.status == UNSUPPORTED for row in own):
            yield f"{rival}: does not offer {unsupported} of {len(own)} cases"
    accepted = sum(not gate.objections(outcome) for outcome in outcomes)
    wrong = sum(row.status == WRONG for row in rows)
    yield f"{len(outcomes)} cases, {accepted} accepted, {wrong} wrong results"


def as_data(outcome: Outcome) -> dict[str, Any]:
    """Plain data for JSON, with times in seconds."""
    return {
        "family": outcome.case.family,
        "runs_on": outcome.case.runs_on,
        "case": outcome.case.key,
        "accepted": not gate.objections(outcome),
        "objections": gate.objections(outcome),
        "bytes_moved": outcome.case.bytes_moved,
        "flops": outcome.case.flops,
        "rows": {
            name: {
                "status": row.status,
                "note": row.note,
                "is_yardstick": row.is_yardstick,
                "errors": row.errors and row.errors._asdict(),
                "metrics": row.metrics,
                "peak_bytes": row.peak_bytes,
                "timings": {clock: timing._asdict() for clock, timing in row.timings.items()},
            }
            for name, row in outcome.rows.items()
        },
    }
