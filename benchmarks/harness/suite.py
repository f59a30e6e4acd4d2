"""Bases for the asv classes. asv skips them because they are abstract.

A family adds `params`, `param_names` and `case`. Its tracks also need a `setup_cache` of its own:
asv keys that cache by the line that defines it, so families that inherited one would share records.
"""

from __future__ import annotations

import functools
import itertools
import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch

from benchmarks.harness import errors, machine, recording, timers
from benchmarks.harness.case import Case
from benchmarks.harness.recording import Records

VERSION = "1"
"""Raising this ends every stored series. Do so only if old and new values cannot be compared."""

Cache = dict[str, Records]
Samples = dict[str, Any]
_Method = TypeVar("_Method", bound=Callable[..., Any])


def in_unit(unit: str) -> Callable[[_Method], _Method]:
    def mark(method: _Method) -> _Method:
        method.unit = unit
        return method

    return mark


def _samples(values: list[float] | None) -> Samples | None:
    """In this form asv tests a track for significance as it does a timing. None is a failure."""
    return {"samples": values, "number": 1} if values else None


class Benchmark(ABC):
    params: ClassVar[tuple[tuple[str, ...], ...]]
    device_type: ClassVar[str]
    runs_anywhere = False
    """Whether its cases take the CPU of machines with an accelerator too."""
    version = VERSION
    timeout = 1800

    @staticmethod
    @abstractmethod
    def case(*key: str) -> Case: ...


def measure(*classes: type[Benchmark]) -> Cache:
    """Records the cases of those classes that suit this machine."""
    # Asked this way, torch does not start CUDA, and the process can still fork its workers.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    own, cache = machine.default_device(), {}
    for device in dict.fromkeys([own, torch.device("cpu")]):
        kind = device.type
        suited = [
            c for c in classes if c.device_type == kind and (device == own or c.runs_anywhere)
        ]
        if cases := [cls.case(*key) for cls in suited for key in itertools.product(*cls.params)]:
            cache[kind] = recording.record_all(cases, device)
    return cache


class Verdict(Benchmark):
    """The base of all tracks: it finds the case's record."""

    @abstractmethod
    def setup_cache(self) -> Cache: ...

    def setup(self, cache: Cache, *key: str) -> None:
        if key not in cache.get(self.device_type, {}):
            raise NotImplementedError("not on this device, or not at this commit")
        self.record = cache[self.device_type][key]
        if self.record.failure:
            print(self.record.failure, file=sys.stderr)

    def metric(self, name: str) -> float:
        """One of `Case.metrics`. A crash counts as the worst."""
        return float(f"{(self.record.metrics or {}).get(name, errors.WORST):.4g}")

    @in_unit("passed")
    def track_within_tolerance(self, *_: Any) -> int | None:
        """Fails when the error is out of tolerance, even for an op that has no history."""
        return 1 if self.record.accepted else None


class ErrorTracks(Verdict):
    @in_unit("1 + ULP")
    def track_error(self, *_: Any) -> float:
        """The worst error against float64. The 1 keeps ratios finite for exact results."""
        return round(1 + self.record.max_ulp, 4)


class _GpuMemory(Verdict):
    device_type = "cuda"

    @in_unit("bytes")
    def track_peak_memory(self, *_: Any) -> int | None:
        """The most extra memory that an allocating call holds, its output included."""
        return self.record.peak_bytes


class CpuTimeTracks(Verdict):
    device_type = "cpu"

    @in_unit("ratio^0.25")
    def track_damped_wall_ratio(self, *_: Any) -> Samples | None:
        """Wall time over that of eager PyTorch, or else of the floor, as its fourth root.

        On shared cores the ratio itself moves by up to 1.4x between runs. The root turns asv's
        one threshold of 1.1x into 1.46x.
        """
        return _samples([round(ratio**0.25, 4) for ratio in self.record.wall_ratio or ()])


class PortableTracks(ErrorTracks, CpuTimeTracks):
    pass


class GpuTimeTracks(_GpuMemory):
    @in_unit("seconds")
    def track_gpu_time(self, *_: Any) -> Samples | None:
        """Time per call, replayed from a CUDA graph. L2 is warm unless the case is of weights."""
        return _samples(self.record.gpu_seconds)


class AllocatingGpuTracks(ErrorTracks, GpuTimeTracks):
    """For calls that take no `out`."""

    @in_unit("ratio")
    def track_wall_ratio(self, *_: Any) -> Samples | None:
        """Wall time over that of the floor, both allocating."""
        return _samples(self.record.wall_ratio)


class GpuTracks(AllocatingGpuTracks):
    @in_unit("ratio")
    def track_wall_ratio_with_out(self, *_: Any) -> Samples | None:
        """Wall time over that of the floor, both writing to a given `out`."""
        return _samples(self.record.wall_ratio_with_out)


class WaitingGpuTracks(_GpuMemory):
    """For calls that wait for the GPU, which no graph can hold."""

    @in_unit("seconds")
    def track_wall_time(self, *_: Any) -> Samples | None:
        """Wall time per call."""
        return _samples(self.record.wall_seconds)


class LatencyTracks(Verdict):
    def _percentile(self, percent: int) -> Samples | None:
        return _samples([np.percentile(run, percent).item() for run in self.record.latencies or ()])

    @in_unit("seconds")
    def track_median_latency(self, *_: Any) -> Samples | None:
        """Of single calls, each with its own synchronise."""
        return self._percentile(50)

    @in_unit("seconds")
    def track_p95_latency(self, *_: Any) -> Samples | None:
        """Of single calls, each with its own synchronise."""
        return self._percentile(95)


@functools.cache
def _warm_call(case: Case, device: torch.device) -> timers.Call:
    call = case.ours(case.inputs(device)).allocating
    call()
    timers.synchronize(device)
    return call


class GpuLoop(Benchmark):
    """Raw wall time, for a few tracked cases that the GPU bounds, and that are steady for it.

    The CPU has no such class: on shared cores, raw time doubles and halves by itself.
    """

    device_type = "cuda"
    number = 1
    repeat = recording.SAMPLES
    rounds = 1

    def setup(self, *key: str) -> None:
        self.device = machine.default_device()
        if self.device.type != self.device_type:
            raise NotImplementedError("not on this device")
        try:
            self.call = _warm_call(self.case(*key), self.device)
        except Exception as error:
            # The tracks report a crash. Raising it here would suppress asv's whole table.
            raise NotImplementedError(f"absent or broken at this commit: {error}") from error

    def time_100_calls(self, *_: Any) -> None:
        for _ in range(100):
            self.call()
        timers.synchronize(self.device)
