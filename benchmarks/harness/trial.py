"""The two steps of every measurement, for asv and `compare` alike: verify, and only then time."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from benchmarks.harness import errors, timers
from benchmarks.harness.case import Binder, Calls, Case, Inputs
from benchmarks.harness.errors import Errors, Truth

GPU, WALL, WALL_WITH_OUT, LATENCY = "gpu", "wall", "wall_with_out", "latency"


class Verified(NamedTuple):
    errors: Errors
    """Of the worse call, with or without `out`."""
    metrics: dict[str, float]
    tolerance_used: float
    """Above 1 for a wrong result, and `errors.WORST` for NaN."""


class Entrant(NamedTuple):
    """An implementation that has earned a timing."""

    bind: Binder
    calls: Calls


def verify(
    case: Case, calls: Calls, inputs: Inputs, truth: Truth, is_peer: bool = False
) -> Verified:
    """A peer may give another shape, and has the looser tolerance of `Case.accepts_peer`."""
    verified = []
    for call in calls.each():
        raw = call()
        result = case.comparable(raw)
        if is_peer and result.numel() == truth.values.numel():
            result = result.reshape(truth.values.shape)
        found = errors.measure(result, truth)
        if is_peer:
            used = 0.0 if case.accepts_peer(found, truth) else errors.WORST
        elif found.relative_l2 == errors.WORST:
            used = errors.WORST
        else:
            used = min(case.tolerance_used(found, inputs, truth), errors.WORST / 2)
        verified.append(Verified(found, case.metrics(raw, found), used))
    worst = max(verified, key=lambda each: each.errors.max_ulp)
    return worst._replace(tolerance_used=max(each.tolerance_used for each in verified))


def _clock(kind: str, entrant: Entrant, copies: list[Inputs], device: torch.device) -> Any:
    """None if the implementation has no such time."""
    bind, calls = entrant
    if kind == WALL:
        return timers.wall_clock(calls.allocating, device, calls.in_a_row)
    if kind == WALL_WITH_OUT:
        return calls.with_out and timers.wall_clock(calls.with_out, device)
    if kind == LATENCY:
        count = timers.CALLS_PER_LATENCY
        return functools.partial(timers.latencies, calls.allocating, device, count)
    if calls.waits:
        return None
    if copies:
        return timers.cold_gpu_clock([bind(inputs).allocating for inputs in copies])
    return timers.warm_gpu_clock(calls.allocating)


def sample(
    case: Case,
    inputs: Inputs,
    entrants: Mapping[str, Entrant],
    kinds: Sequence[str],
    device: torch.device,
    warmup: int,
    count: int,
    cold: bool = False,
) -> dict[tuple[str, str], list[Any]]:
    """Samples by entrant and kind of clock, taken in turns. One of `LATENCY` is a list of times."""
    copies = case.cold_copies(inputs, device) if GPU in kinds and (cold or case.is_cold) else []
    clocks = {
        (name, kind): clock
        for name, entrant in entrants.items()
        for kind in kinds
        if (clock := _clock(kind, entrant, copies, device))
    }
    return timers.interleave(clocks, warmup, count)
