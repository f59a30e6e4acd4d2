"""How fastkern stands against its peers and the floor, in a stored snapshot."""

from __future__ import annotations

import statistics
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from history import verdict

# The clocks, the yardstick and a library's own model, as a snapshot names them.
GPU, WALL, LATENCY, FLOOR = "gpu", "wall", "latency", "floor"
STOCK_MODELS = {"eager", "stock"}
SPEEDUP_HEADERS = "speed-up in GPU time", "speed-up in wall time"
Snapshot = dict[str, Any]


class Standing(NamedTuple):
    """Ratios of time over some cases."""

    mean: float
    min: float
    max: float
    cases: int


def in_order(families: Collection[str]) -> list[str]:
    return sorted(families)


def op(case: dict[str, Any]) -> str:
    return case["key"][0].split()[0]


def best_peer(case: dict[str, Any], clock: str) -> tuple[float, str] | None:
    """How many times faster fastkern is, and than whom."""
    ours = case["ours"].get(clock)
    times = [(each[clock], name) for name, each in case["peers"].items() if clock in each]
    return (min(times)[0] / ours, min(times)[1]) if ours and times else None


def over_floor(case: dict[str, Any]) -> float | None:
    clock = GPU if GPU in case["floor"] else WALL
    is_timed = clock in case["ours"] and clock in case["floor"]
    return case["ours"][clock] / case["floor"][clock] if is_timed else None


def standing(ratios: Iterable[float | None]) -> Standing | None:
    known = [ratio for ratio in ratios if ratio]
    if not known:
        return None
    return Standing(statistics.geometric_mean(known), min(known), max(known), len(known))


def of_family(snapshot: Snapshot, family: str) -> dict[str, Standing | None]:
    cases = [case for case in snapshot["cases"] if case["family"] == family]
    by_clock = {
        clock: standing(found[0] for case in cases if (found := best_peer(case, clock)))
        for clock in (GPU, WALL)
    }
    return by_clock | {FLOOR: standing(map(over_floor, cases))}


def cell(found: Standing | None) -> str:
    if not found:
        return "no peer"
    spread = f" ({found.min:.2f} to {found.max:.2f}, {found.cases} cases)" * (found.cases > 1)
    return f"{found.mean:.2f}\N{MULTIPLICATION SIGN}{spread}"


def speedups(snapshot: Snapshot) -> dict[str, tuple[str, str]]:
    """Each family's cells under `SPEEDUP_HEADERS`."""
    cells = {}
    for family in in_order({case["family"] for case in snapshot["cases"]}):
        found = of_family(snapshot, family)
        cells[family] = cell(found[GPU]), cell(found[WALL])
    return cells


def headline(snapshot: Snapshot) -> str:
    rows = [(family, *cells) for family, cells in speedups(snapshot).items()]
    return verdict.table(rows, ("family", *SPEEDUP_HEADERS))
