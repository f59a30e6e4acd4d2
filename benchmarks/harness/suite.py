"""Bases for the asv classes. asv skips them because they are abstract.

A family's class adds `params` and `case`. All tracks share one `setup_cache`, which measures the
commit; each then only reads its record.
"""

from __future__ import annotations

import functools
import importlib
import inspect
import itertools
import os
import pkgutil
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, nullcontext
from typing import Any, ClassVar, TypeVar

import benchmarks
from benchmarks.harness import errors, machine, measuring, recording, selection, timers, turns
from benchmarks.harness.case import Case
from benchmarks.harness.measuring import Record, Venue

VERSION = "1"
"""Raising this ends every stored series. Do so only if old and new values cannot be compared."""

Cache = dict[tuple[str, ...], Record]
Samples = dict[str, Any]
_Method = TypeVar("_Method", bound=Callable[..., Any])


def in_unit(unit: str, timed: bool = False) -> Callable[[_Method], _Method]:
    def mark(method: _Method) -> _Method:
        method.unit, method.is_timed = unit, timed
        return method

    return mark


class Benchmark(ABC):
    params: ClassVar[tuple[tuple[str, ...], ...]]
    param_names: ClassVar[tuple[str, ...]] = ("case",)
    venue: ClassVar[Venue]
    version = VERSION
    timeout = 3600

    @staticmethod
    @abstractmethod
    def case(*key: str) -> Case: ...

    @classmethod
    def prefix(cls) -> str:
        """As in asv's names: `codec.Gpu`."""
        return f"{cls.__module__.removeprefix('benchmarks.')}.{cls.__name__}"

    @classmethod
    def cases(cls) -> list[Case]:
        return [cls.case(*key) for key in itertools.product(*cls.params)]


def tracked_classes() -> Iterator[type[Tracks]]:
    """Those of every family."""
    for found in pkgutil.iter_modules(benchmarks.__path__, "benchmarks."):
        for name, cls in vars(importlib.import_module(found.name)).items():
            is_public = inspect.isclass(cls) and not name.startswith("_")
            if is_public and issubclass(cls, Tracks) and not inspect.isabstract(cls):
                yield cls


def cases_at(venue: Venue) -> list[Case]:
    return [case for cls in tracked_classes() if cls.venue is venue for case in cls.cases()]


def selected(patterns: Sequence[str]) -> Iterator[tuple[type[Tracks], Case, list[str]]]:
    """Each case that suits this machine, with its tracks that match, if any does."""
    kind = machine.default_device().type
    for cls in tracked_classes():
        names = {t: f"{cls.prefix()}.{t}" for t in dir(cls) if t.startswith("track_")}
        for case in cls.cases() if kind in cls.venue.machines else ():
            if chosen := [t for t in names if selection.includes(patterns, names[t], case.key)]:
                yield cls, case, chosen


def measure() -> Cache:
    # Asked this way, torch does not start CUDA, and the process can still fork its workers.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    device, jobs = machine.default_device(), {}
    for cls, case, tracks in selected(selection.exported()):
        is_timed = any(getattr(cls, track).is_timed for track in tracks)
        jobs[cls.prefix(), *case.key] = recording.Job(case, cls.venue, is_timed)
    needs_device = any(job.venue.device != "cpu" for job in jobs.values())
    with turns.alone_on(device) if needs_device else nullcontext():
        records = recording.record_all(list(jobs.values()))
    return {name: record for name, record in zip(jobs, records, strict=True) if record}


class Tracks(Benchmark):
    def setup_cache(self) -> Cache:
        return measure()

    def setup(self, cache: Cache, *key: str) -> None:
        if (self.prefix(), *key) not in cache:
            raise NotImplementedError("not on this machine, or not at this commit")
        self.record = cache[self.prefix(), *key]
        if self.record.failure:
            print(self.record.failure, file=sys.stderr)

    def metric(self, name: str) -> float:
        """One of `Case.metrics`. A crash counts as the worst."""
        return float(f"{(self.record.metrics or {}).get(name, errors.WORST):.4g}")

    def samples(self, clock: str, scale: Callable[[float], float] = float) -> Samples | None:
        """asv tests this form for significance as it does a timing. None is a failure."""
        values = (self.record.samples or {}).get(clock)
        return {"samples": [scale(value) for value in values], "number": 1} if values else None


class SpillTracks(Tracks):
    venue = measuring.SM_90

    @in_unit("1 + bytes")
    def track_spills(self, *_: Any) -> float:
        """Local memory per thread, summed over the kernels that the case compiles for sm_90."""
        return 1 + self.metric("spilled bytes")


class Verdict(Tracks):
    @in_unit("passed")
    def track_within_tolerance(self, *_: Any) -> int | None:
        """Fails when the error is out of tolerance, even for an op that has no history."""
        return None if self.record.failure else 1

    @in_unit("1 + share")
    def track_tolerance_used(self, *_: Any) -> float | None:
        """The error as a share of its tolerance, so 2 is the limit. Fails after a crash."""
        used = self.record.tolerance_used
        return None if used is None else round(1 + used, 4)


class ErrorTracks(Verdict):
    @in_unit("1 + ULP")
    def track_error(self, *_: Any) -> float:
        """The worst error against float64. The 1 keeps ratios finite for exact results."""
        return round(1 + self.record.max_ulp, 4)


class SimulatedTracks(ErrorTracks):
    """The kernels themselves, in Triton's interpreter or the CUDA emulator."""

    venue = measuring.SIMULATORS


class CpuTimeTracks(Verdict):
    venue = measuring.PORTABLE

    @in_unit("ratio^0.25", timed=True)
    def track_damped_wall_ratio(self, *_: Any) -> Samples | None:
        """Wall time over that of eager PyTorch, or else of the floor, as its fourth root.

        On shared cores the ratio itself moves by up to 1.4x between runs. The root turns asv's
        one threshold of 1.1x into 1.46x.
        """
        return self.samples("wall ratio", lambda ratio: round(ratio**0.25, 4))


class PortableTracks(ErrorTracks, CpuTimeTracks):
    pass


class _GpuMemory(Verdict):
    venue = measuring.GPU

    @in_unit("bytes")
    def track_peak_memory(self, *_: Any) -> int | None:
        """The most extra memory that an allocating call holds, its output included."""
        return self.record.peak_bytes


class GpuTimeTracks(_GpuMemory):
    @in_unit("seconds", timed=True)
    def track_gpu_time(self, *_: Any) -> Samples | None:
        """Time per call, replayed from a CUDA graph. L2 is warm unless the case is of weights."""
        return self.samples("GPU time")


class AllocatingGpuTracks(ErrorTracks, GpuTimeTracks):
    """For calls that take no `out`."""

    @in_unit("ratio", timed=True)
    def track_wall_ratio(self, *_: Any) -> Samples | None:
        """Wall time over that of the floor, both allocating."""
        return self.samples("wall ratio")


class GpuTracks(AllocatingGpuTracks):
    @in_unit("ratio", timed=True)
    def track_wall_ratio_with_out(self, *_: Any) -> Samples | None:
        """Wall time over that of the floor, both writing to a given `out`."""
        return self.samples("wall ratio with out")


class WaitingGpuTracks(_GpuMemory):
    """For calls that wait for the GPU, which no graph can hold."""

    @in_unit("seconds", timed=True)
    def track_wall_time(self, *_: Any) -> Samples | None:
        """Wall time per call."""
        return self.samples("wall time")


class LatencyTracks(Verdict):
    @in_unit("seconds", timed=True)
    def track_median_latency(self, *_: Any) -> Samples | None:
        """Of single calls, each with its own synchronise."""
        return self.samples("median latency")

    @in_unit("seconds", timed=True)
    def track_p95_latency(self, *_: Any) -> Samples | None:
        """Of single calls, each with its own synchronise."""
        return self.samples("p95 latency")


_until_exit = ExitStack()


@functools.cache
def _warm_call(make_case: Callable[..., Case], *key: str) -> timers.Call:
    case, device = make_case(*key), machine.default_device()
    call = case.ours(case.inputs(device)).allocating
    call()
    timers.synchronize(device)
    _until_exit.enter_context(turns.alone_on(device))
    return call


class GpuLoop(Benchmark):
    """Raw wall time, for a few tracked cases that the GPU bounds, and that are steady for it.

    The CPU has no such class: on shared cores, raw time doubles and halves by itself.
    """

    venue = measuring.GPU
    number = 1
    repeat = recording.SAMPLES
    rounds = 1

    def setup(self, *key: str) -> None:
        self.device = machine.default_device()
        if self.device.type not in self.venue.machines:
            raise NotImplementedError("not on this machine")
        try:
            self.call = _warm_call(self.case, *key)
        except Exception as error:
            # The tracks report a crash. Raising it here would suppress asv's whole table.
            raise NotImplementedError(f"absent or broken at this commit: {error}") from error

    def time_100_calls(self, *_: Any) -> None:
        for _ in range(100):
            self.call()
        timers.synchronize(self.device)
