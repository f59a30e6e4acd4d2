"""Whether a case's outcome is good enough to ship."""

from __future__ import annotations

import math
from collections.abc import Iterator

from benchmarks.harness import bare
from benchmarks.harness.case import COMPILED, EAGER, FLOOR, OURS
from benchmarks.harness.contest import GPU, OK, UNSUPPORTED, WALL, WALL_WITH_OUT, Outcome

_OF_PYTORCH = 0.98
_OF_FLOOR = 1.03
_OVER_BARE_SHARE = 0.05
_OVER_BARE_SECONDS = {WALL_WITH_OUT: 0.75e-6, GPU: 0.5e-6}


def _medians(outcome: Outcome, clock: str) -> dict[str, float]:
    rows = outcome.rows.values()
    return {row.name: row.timings[clock].median for row in rows if clock in row.timings}


def _slower_than_pytorch(outcome: Outcome) -> Iterator[str]:
    rivals = [outcome.rows[name] for name in (EAGER, COMPILED) if name in outcome.rows]
    rivals = [row for row in rivals if row.status != UNSUPPORTED]
    for clock in (WALL, GPU):
        times = _medians(outcome, clock)
        if OURS not in times or times[OURS] <= _OF_FLOOR * times.get(FLOOR, 0):
            continue
        # A rival that waits for the GPU has no GPU time.
        best = min((times[row.name] for row in rivals if row.name in times), default=math.inf)
        if missing := [row.name for row in rivals if not row.timings]:
            yield f"no {clock} time for {' or '.join(missing)}"
        elif (share := times[OURS] / best) > _OF_PYTORCH:
            yield f"{clock} time is {share:.2f}x PyTorch's and above the floor"


def _costlier_than_bare(outcome: Outcome) -> Iterator[str]:
    for clock, allowance in _OVER_BARE_SECONDS.items():
        times = _medians(outcome, clock)
        ours = times.get(OURS)
        if ours is None and not outcome.rows[OURS].peak_bytes:
            # An op that works in place allocates nothing, like the bare launch.
            ours = _medians(outcome, WALL).get(OURS)
        if ours and bare.NAME in times:
            extra = ours - times[bare.NAME]
            if extra > max(allowance, _OVER_BARE_SHARE * times[bare.NAME]):
                yield f"{clock} time is {extra * 1e6:.2f} µs over a bare launch"


def objections(outcome: Outcome) -> list[str]:
    """Empty if the case is accepted. Clocks that were not read raise none."""
    if (status := outcome.rows[OURS].status) != OK:
        return [f"the result is {status}"]
    return [*_slower_than_pytorch(outcome), *_costlier_than_bare(outcome)]
