"""The `track_` methods that families share. Each reads the record that `setup` looked up.

Lower is better in every series, and each value is finite. None is a failure.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from benchmarks.harness.suite import Recorded

Samples = dict[str, Any]
_Method = TypeVar("_Method", bound=Callable[..., Any])


def in_unit(unit: str, timed: bool = False) -> Callable[[_Method], _Method]:
    """Gives a track its unit. A case is timed only if one of its selected tracks is `timed`."""

    def mark(method: _Method) -> _Method:
        method.unit, method.is_timed = unit, timed
        return method

    return mark


@in_unit("passed")
def within_tolerance(self: Recorded, *_: object) -> int | None:
    """Fails when the error is out of tolerance, even for an op that has no history."""
    return None if self.record.failure else 1


@in_unit("1 + share")
def tolerance_used(self: Recorded, *_: object) -> float | None:
    """The error as a share of its tolerance, so 2 is the limit. Fails after a crash."""
    used = self.record.tolerance_used
    return None if used is None else round(1 + used, 4)


@in_unit("1 + ULP")
def error(self: Recorded, *_: object) -> float:
    """The worst error against float64. The 1 keeps ratios finite for exact results."""
    return round(1 + self.record.max_ulp, 4)


@in_unit("1 + bytes")
def spills(self: Recorded, *_: object) -> float:
    """Local memory per thread, summed over the kernels that the case compiles for sm_90."""
    return 1 + self.metric("spilled bytes")


@in_unit("bytes")
def peak_memory(self: Recorded, *_: object) -> int | None:
    """The peak extra memory that an allocating call holds, its output included."""
    return self.record.peak_bytes


@in_unit("seconds", timed=True)
def gpu_time(self: Recorded, *_: object) -> Samples | None:
    """Time per call, replayed from a CUDA graph. L2 is warm unless the case is of weights."""
    return self.samples("GPU time")


@in_unit("ratio", timed=True)
def wall_ratio(self: Recorded, *_: object) -> Samples | None:
    """Wall time over that of the floor, both allocating."""
    return self.samples("wall ratio")


@in_unit("ratio", timed=True)
def wall_ratio_with_out(self: Recorded, *_: object) -> Samples | None:
    """Wall time over that of the floor, both writing to a given `out`."""
    return self.samples("wall ratio with out")


@in_unit("ratio^0.25", timed=True)
def damped_wall_ratio(self: Recorded, *_: object) -> Samples | None:
    """Wall time over that of eager PyTorch, or else of the floor, as its fourth root.

    On shared cores the ratio itself moves by up to 1.4x between runs. The root turns asv's one
    threshold of 1.1x into 1.46x.
    """
    return self.samples("wall ratio", lambda ratio: round(ratio**0.25, 4))


@in_unit("seconds", timed=True)
def wall_time(self: Recorded, *_: object) -> Samples | None:
    """Wall time per call, for calls that wait for the GPU, which no graph can hold."""
    return self.samples("wall time")


@in_unit("seconds", timed=True)
def median_latency(self: Recorded, *_: object) -> Samples | None:
    """The median time of single calls, each with its own synchronise."""
    return self.samples("median latency")


@in_unit("seconds", timed=True)
def p95_latency(self: Recorded, *_: object) -> Samples | None:
    """The 95th percentile of single calls, each with its own synchronise."""
    return self.samples("p95 latency")
