"""Verifies and times every implementation of one case, side by side."""

from __future__ import annotations

import functools
import itertools
import statistics
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

from benchmarks.harness import bare, errors, memory, timers
from benchmarks.harness.case import EAGER, FLOOR, OURS, Binder, Calls, Case, Inputs, Unsupported
from benchmarks.harness.errors import Errors, Truth

GPU, WALL, WALL_WITH_OUT, LATENCY = "gpu", "wall", "wall_with_out", "latency"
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


def _verify(row: Row, calls: Calls, case: Case, inputs: Inputs, truth: Truth) -> None:
    for call in calls.each():
        raw = call()
        result = case.comparable(raw)
        if row.name != OURS and result.numel() == truth.values.numel():
            result = result.reshape(truth.values.shape)
        row.errors = errors.measure(result, truth)
        row.metrics = case.metrics(raw, row.errors)
        if row.name == OURS:
            is_right = case.accepts(row.errors, inputs, truth)
        else:
            is_right = case.accepts_peer(row.errors, truth)
        if not is_right:
            row.status = WRONG
            return


def _enter(row: Row, bind: Binder, case: Case, inputs: Inputs, truth: Truth) -> Calls | None:
    """Binds and verifies one implementation. Returns its calls if they deserve a timing."""
    try:
        calls = bind(inputs)
        if not row.is_yardstick:
            _verify(row, calls, case, inputs, truth)
    except Unsupported:
        row.status = UNSUPPORTED
    except Exception as error:
        is_absent = isinstance(error, ImportError) and row.name != OURS
        row.status, row.note = ABSENT if is_absent else WRONG, f"{type(error).__name__}: {error}"
    return calls if row.status == OK else None


def _gpu_clock(bind: Binder, calls: Calls, copies: list[Inputs]) -> timers.Clock:
    if not copies:
        return timers.warm_gpu_clock(calls.allocating)
    return timers.cold_gpu_clock([bind(inputs).allocating for inputs in copies])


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
        name: _enter(rows[name], bind, case, inputs, truth) for name, bind in binders.items()
    }
    del truth
    if settings.verify_only:
        return Outcome(case, rows)

    is_cold = device.type == "cuda" and (settings.cold or case.is_cold)
    copies = case.cold_copies(inputs, device) if is_cold else []
    gpu_clocks, wall_clocks = {}, {}
    for name, calls in entered.items():
        if calls is None:
            continue
        if device.type == "cuda":
            if not calls.waits:
                gpu_clocks[name, GPU] = _gpu_clock(binders[name], calls, copies)
            rows[name].peak_bytes = memory.peak_bytes(calls.allocating)
        if name != bare.NAME:
            wall_clocks[name, WALL] = timers.wall_clock(calls.allocating, device)
        if calls.with_out:
            wall_clocks[name, WALL_WITH_OUT] = timers.wall_clock(calls.with_out, device)
    for clocks in (gpu_clocks, wall_clocks):
        taken = timers.interleave(clocks, settings.warmup, settings.iters)
        for (name, clock), samples in taken.items():
            rows[name].timings[clock] = Timing.of(samples)
    if case.has_latency and device.type != "cpu":
        count = timers.CALLS_PER_LATENCY
        batches = {
            name: functools.partial(timers.latencies, calls.allocating, device, count)
            for name, calls in entered.items()
            if calls
        }
        for name, lists in timers.interleave(batches, settings.warmup, settings.iters).items():
            rows[name].timings[LATENCY] = Timing.of(list(itertools.chain(*lists)))
    return Outcome(case, rows)
