"""Bases for the asv classes. asv skips them because they are abstract.

All `Recorded` classes share one `setup_cache`, which measures the commit in a few processes
instead of one for each value. Each track then only reads its record.
"""

from __future__ import annotations

import importlib
import inspect
import itertools
import os
import pkgutil
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, nullcontext
from importlib.util import find_spec
from types import ModuleType
from typing import ClassVar

import torch

import benchmarks
from benchmarks.harness import (
    errors,
    machine,
    measuring,
    recording,
    selection,
    timers,
    tracks,
    trial,
    turns,
)
from benchmarks.harness.case import Case
from benchmarks.harness.measuring import Record, Venue
from benchmarks.harness.tracks import in_unit as in_unit

VERSION = "1"
"""Raising this ends every stored series. Do so only if old and new values cannot be compared."""

Cache = dict[tuple[str, ...], Record]


class Recorded(ABC):
    """Tracks of the cases that `case` makes from `params`, as `venue` measures them."""

    params: ClassVar[tuple[tuple[str, ...], ...]]
    param_names: ClassVar[tuple[str, ...]] = ("case",)
    venue: ClassVar[Venue]
    version = VERSION
    timeout = 3600
    record: Record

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

    def setup_cache(self) -> Cache:
        return measure()

    def look_up(self, cache: Cache, key: tuple[str, ...]) -> Record:
        """The case's record. Without one, asv shows n/a."""
        if (record := cache.get((self.prefix(), *key))) is None:
            raise NotImplementedError("not on this machine, or not at this commit")
        if record.failure:
            print(record.failure, file=sys.stderr)
        return record

    def metric(self, name: str) -> float:
        """One of `Case.metrics`. A crash counts as the worst."""
        return float(f"{(self.record.metrics or {}).get(name, errors.WORST):.4g}")

    def samples(self, clock: str, scale: Callable[[float], float] = float) -> tracks.Samples | None:
        """asv tests this form for significance as it does a timing. None is a failure."""
        values = (self.record.samples or {}).get(clock)
        return {"samples": [scale(value) for value in values], "number": 1} if values else None


def tracked_classes() -> Iterator[type[Recorded]]:
    """Those of every module in benchmarks/, as asv finds them."""
    for found in pkgutil.walk_packages(benchmarks.__path__, "benchmarks.", lambda _: None):
        try:
            module = importlib.import_module(found.name)
        except Exception:
            # An ordinary benchmark may import what an old commit lacks. asv fails it alone.
            continue
        for name, cls in vars(module).items():
            is_own = inspect.isclass(cls) and cls.__module__ == found.name and name[0] != "_"
            if is_own and issubclass(cls, Recorded) and not inspect.isabstract(cls):
                yield cls


def families() -> dict[str, ModuleType]:
    """Each family with a tracked class, and the module that declares its cases."""
    names = {cls.prefix().partition(".")[0] for cls in tracked_classes()}
    places = {name: f"benchmarks.cases.{name}" for name in sorted(names)}
    return {
        name: importlib.import_module(place if find_spec(place) else f"benchmarks.{name}")
        for name, place in places.items()
    }


def cases_at(venue: Venue) -> list[Case]:
    return [case for cls in tracked_classes() if cls.venue is venue for case in cls.cases()]


def selected(patterns: Sequence[str]) -> Iterator[tuple[type[Recorded], Case, list[str]]]:
    """Each case that suits this machine, with its tracks that match, if any does."""
    kind = machine.default_device().type
    for cls in tracked_classes():
        names = {t: f"{cls.prefix()}.{t}" for t in dir(cls) if t.startswith("track_")}
        for case in cls.cases() if kind in cls.venue.machines else ():
            params = f"({', '.join(map(repr, case.key))})"
            chosen = [t for t in names if selection.includes(patterns, names[t] + params)]
            if chosen and not case.missing_libraries:
                yield cls, case, chosen


def measure() -> Cache:
    # Asked this way, torch does not start CUDA, and the process can still fork its workers.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    device, jobs = machine.default_device(), {}
    for cls, case, chosen in selected(selection.exported()):
        is_timed = any(getattr(getattr(cls, track), "is_timed", False) for track in chosen)
        jobs[cls.prefix(), *case.key] = recording.Job(case, cls.venue, is_timed)
    needs_device = any(job.venue.device != "cpu" for job in jobs.values())
    with turns.alone_on(device) if needs_device else nullcontext():
        records = recording.record_all(list(jobs.values()))
    return {name: record for name, record in zip(jobs, records, strict=True) if record}


_until_exit = ExitStack()
_prepared: dict[tuple[object, ...], timers.Call] = {}


class _Timed(ABC):
    """For asv's own `time_` benchmarks."""

    param_names: ClassVar[tuple[str, ...]] = ("case",)
    venue: ClassVar[Venue]
    version = VERSION
    timeout = 3600
    number = 1

    @abstractmethod
    def setup(self, *key: str) -> None: ...

    def prepare(self, case: Case) -> timers.Call:
        """The case's call, verified and warm. It is made once, though each sample runs `setup`."""
        if (key := (type(case), *case.key)) in _prepared:
            return _prepared[key]
        if machine.default_device().type not in self.venue.machines:
            raise NotImplementedError("not on this machine")
        device = torch.device(self.venue.device)
        timers.steady_cpu()
        _until_exit.enter_context(turns.alone_on(device))
        try:
            inputs = case.inputs(device)
            calls = case.ours(inputs)
            used = trial.verify(case, calls, inputs, case.truth(inputs)).tolerance_used
        except Exception as error:
            # The tracks report a crash. Raising it here would suppress asv's whole table.
            raise NotImplementedError(f"absent or broken at this commit: {error}") from error
        if used > 1:
            raise NotImplementedError("a wrong result gets no timing")
        return _prepared.setdefault(key, calls.allocating)


class GpuTimed(_Timed):
    """Wall time on a GPU, which is steady only for cases that the GPU bounds."""

    venue = measuring.GPU
    repeat, rounds = recording.SAMPLES, 1


class CpuTimed(_Timed):
    """Wall time on one CPU thread, less any time that other programs held its core."""

    venue = measuring.PORTABLE
    timer = staticmethod(timers.unpreempted_seconds)
    # Samples of one process share its luck, and asv's test takes them for independent. So each
    # gets its own process, and seven are the fewest that the test can tell apart. Where this class
    # is n/a, the rounds would only make `asv continuous` install each commit seven times.
    repeat, rounds = (7, 1) if machine.seems_accelerated() else (1, 7)
    min_run_count, warmup_time = 1, 0.01


# Shortcuts, for which a class needs only `case` and `params`.


class Tracks(Recorded):
    def setup(self, cache: Cache, *key: str) -> None:
        self.record = self.look_up(cache, key)


class SpillTracks(Tracks):
    venue = measuring.SM_90
    track_spills = tracks.spills


class Verdict(Tracks):
    track_within_tolerance = tracks.within_tolerance
    track_tolerance_used = tracks.tolerance_used


class ErrorTracks(Verdict):
    track_error = tracks.error


class SimulatedTracks(ErrorTracks):
    venue = measuring.SIMULATORS


class CpuTimeTracks(Verdict):
    venue = measuring.PORTABLE
    track_damped_wall_ratio = tracks.damped_wall_ratio


class PortableTracks(CpuTimeTracks):
    track_error = tracks.error


class GpuTimeTracks(Verdict):
    venue = measuring.GPU
    track_peak_memory = tracks.peak_memory
    track_gpu_time = tracks.gpu_time


class AllocatingGpuTracks(GpuTimeTracks):
    track_error = tracks.error
    track_wall_ratio = tracks.wall_ratio


class GpuTracks(AllocatingGpuTracks):
    track_wall_ratio_with_out = tracks.wall_ratio_with_out


class WaitingGpuTracks(Verdict):
    venue = measuring.GPU
    track_peak_memory = tracks.peak_memory
    track_wall_time = tracks.wall_time


class LatencyTracks(Verdict):
    track_median_latency = tracks.median_latency
    track_p95_latency = tracks.p95_latency


class GpuLoop(GpuTimed):
    @staticmethod
    @abstractmethod
    def case(*key: str) -> Case: ...

    def setup(self, *key: str) -> None:
        self.call = self.prepare(self.case(*key))

    def time_100_calls(self, *_: str) -> None:
        for _ in range(100):
            self.call()
        timers.synchronize(torch.device(self.venue.device))
