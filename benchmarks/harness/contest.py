"""Verifies and times every implementation of one case, side by side."""

from __future__ import annotations

import functools
import itertools
import statistics
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

from benchmarks.harness import bare, memory, neuron, trial
from benchmarks.harness.case import EAGER, FLOOR, OURS, Binder, Calls, Case, Inputs, Unsupported
from benchmarks.harness.errors import Errors, Truth
from benchmarks.harness.trial import GPU, LATENCY, WALL, WALL_WITH_OUT

OK, WRONG, ABSENT, UNSUPPORTED = "ok", "wrong", "absent", "unsupported"


class Settings(NamedTuple):
    device: torch.device
    verify_only: bool
    cold: bool
    warmup: int
    iters: int


class Timing(NamedTuple):
    """In seconds per call. The spread is the interquartile range."""

    median: float
    spread: float
    p95: float

    @classmethod
    def of(cls, samples: list[float]) -> Timing:
        low, high, p95 = np.percentile(samples, [25, 75, 95]).tolist()
        return cls(statistics.median(samples), high - low, p95)


@dataclass
class Row:
    name: str
    is_yardstick: bool
    status: str = OK
    note: str = ""
    errors: Errors | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    peak_bytes: int | None = None
    timings: dict[str, Timing] = field(default_factory=dict)


class Outcome(NamedTuple):
    case: Case
    rows: dict[str, Row]

    @property
    def is_launch_bound(self) -> bool:
        """Whether the floor spends less than half of its wall time on the GPU."""
        floor = self.rows[FLOOR].timings if FLOOR in self.rows else {}
        return GPU in floor and floor[GPU].median < floor.get(WALL_WITH_OUT, floor[WALL]).median / 2

    def best_peer(self, clock: str) -> Row | None:
        rivals = [row for row in self.rows.values() if row.name != OURS and not row.is_yardstick]
        timed = [row for row in rivals if clock in row.timings]
        return min(timed, key=lambda row: row.timings[clock].median, default=None)

    def speedup(self, over: Row | None, clock: str) -> float | None:
        """How many times faster fastkern is, if both were timed."""
        ours = self.rows[OURS].timings.get(clock)
        if ours is None or over is None or clock not in over.timings:
            return None
        return over.timings[clock].median / ours.median


def _enter(
    row: Row, bind: Binder, case: Case, inputs: Inputs, truth: Truth, device: torch.device
) -> Calls | None:
    """Binds and verifies one implementation. Returns its calls if they deserve a timing."""
    try:
        calls = bind(inputs)
        if not row.is_yardstick:
            with neuron.without_fallback(device.type):
                verified = trial.verify(case, calls, inputs, truth, row.name != OURS)
            row.errors, row.metrics, used = verified
            row.status = OK if used <= 1 else WRONG
    except Unsupported:
        row.status = UNSUPPORTED
    except Exception as error:
        is_absent = isinstance(error, ImportError) and row.name != OURS
        row.status, row.note = ABSENT if is_absent else WRONG, f"{type(error).__name__}: {error}"
    return calls if row.status == OK else None


def run(case: Case, settings: Settings) -> Outcome:
    device = settings.device
    inputs = case.inputs(device)
    truth = case.truth(inputs)
    yardsticks = {} if settings.verify_only else case.yardsticks()
    if yardsticks and device.type == "cuda":
        yardsticks[bare.NAME] = functools.partial(bare.bind, case)
    binders = {OURS: case.ours, EAGER: case.eager, **case.peers(), **yardsticks}
    rows = {name: Row(name, is_yardstick=name in yardsticks) for name in binders}
    entered = {
        name: _enter(rows[name], bind, case, inputs, truth, device)
        for name, bind in binders.items()
    }
    del truth
    if settings.verify_only:
        return Outcome(case, rows)

    entrants = {n: trial.Entrant(binders[n], calls) for n, calls in entered.items() if calls}
    rounds = [[GPU]] * (device.type == "cuda") + [[WALL, WALL_WITH_OUT]]
    rounds += [[LATENCY]] * (case.has_latency and device.type != "cpu")
    method = device, settings.warmup, settings.iters, settings.cold
    for kinds in rounds:
        with neuron.without_fallback(device.type):
            taken = trial.sample(case, inputs, entrants, kinds, *method)
        for (name, kind), samples in taken.items():
            # A bare launch allocates nothing, so it is no rival to an allocating call.
            if (name, kind) != (bare.NAME, WALL):
                times = list(itertools.chain(*samples)) if kind == LATENCY else samples
                rows[name].timings[kind] = Timing.of(times)
    for name, entrant in entrants.items() if device.type == "cuda" else ():
        rows[name].peak_bytes = memory.peak_bytes(entrant.calls.allocating)
    return Outcome(case, rows)
