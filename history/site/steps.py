"""Adds the steps that asv's detector takes for correlated noise, though anyone can see them."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

from asv import step_detect

_RISE = 1.1
_BASELINE_COMMITS = 5
Step = tuple[int, int, float, float, float]
"""asv's form: the first revision, one past the last, and the values' median, least and spread."""


class Reading(NamedTuple):
    revision: int
    value: float
    weight: float | None


def _plain_rises(values: Sequence[float]) -> list[int]:
    """Where a series leaves its recent level, and never returns."""
    least_since = list(itertools.accumulate(reversed(values), min))[::-1]
    return [
        index
        for index in range(1, len(values))
        if values[index - 1]
        <= _RISE * statistics.median(values[max(index - _BASELINE_COMMITS, 0) : index])
        < least_since[index]
    ]


def with_plain_rises(steps: list[Step], readings: Sequence[Reading]) -> list[Step]:
    """If asv's steps miss a rise, its detector runs on the stretches between the rises instead."""
    rises = _plain_rises([each.value for each in readings])
    if {readings[index].revision for index in rises} <= {step[0] for step in steps}:
        return steps
    found = []
    for start, end in itertools.pairwise([0, *rises, len(readings)]):
        revisions, values, weights = zip(*readings[start:end], strict=True)
        for left, right, *level in step_detect.detect_steps(values, weights):
            found.append((revisions[left], revisions[right - 1] + 1, *level))
    return found


def amend(graph: Any) -> None:
    if graph.scalar_series:  # No benchmark of ours lacks parameters.
        return
    points, every_series = graph.get_data(), graph.get_steps()
    for index, steps in enumerate(every_series):
        readings = (Reading(at, values[index], weights[index]) for at, values, weights in points)
        every_series[index] = with_plain_rises(steps, [r for r in readings if r.value is not None])
