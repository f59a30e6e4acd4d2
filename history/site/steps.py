"""Cuts a series into stretches of one level.

This is asv's solver with a fixed penalty for each step. asv searches for the penalty, which costs
six times as much, and often takes a plain rise in the newest commits for correlated noise.
"""

from __future__ import annotations

import functools
import itertools
import math
from typing import NamedTuple

import numpy as np
from asv import step_detect

# Below 1, so that a rise by the threshold pays for its step even in a single commit.
_PENALTY = 0.75


class Level(NamedTuple):
    """In the order of asv's steps."""

    start: int
    end: int
    median: float
    least: float
    spread: float


def levels(values: np.ndarray, threshold: float) -> list[Level]:
    """Of finite values. `threshold` is the least relative rise that matters."""
    return list(_levels(values.astype(float).tobytes(), threshold)) if len(values) else []


# The landing page and asv's list ask for the same series.
@functools.lru_cache(maxsize=10_000)
def _levels(content: bytes, threshold: float) -> tuple[Level, ...]:
    values, penalty = np.frombuffer(content), _PENALTY * math.log1p(max(threshold, 0.01))
    # A logarithm that also takes zero and negative values.
    scaled = np.arcsinh(values / (1e-3 * np.abs(values[values != 0]).min(initial=1)))
    if np.ptp(scaled) < penalty / 2:
        ends = [len(values)]
    else:
        ends = step_detect.solve_potts_approx(scaled.tolist(), [1.0] * len(values), penalty)[0]
    found = []
    for start, end in itertools.pairwise([0, *ends]):
        part = values[start:end]
        median = float(np.median(part))
        spread = float(np.abs(part - median).mean())
        found.append(Level(start, end, median, float(part.min()), spread))
    return tuple(found)


def rises(found: list[Level], threshold: float) -> list[int]:
    """The index of each level that rose, if the series has not come back since."""
    jumps = step_detect.detect_regressions(found, threshold)[2] or []
    starts = [level.start for level in found]
    return [starts.index(start) for _, start, *_ in jumps]
