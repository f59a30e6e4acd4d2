"""Clocks. Each is a function that takes one sample, in seconds per call."""

from __future__ import annotations

import ctypes
import functools
import gc
import itertools
import math
import platform
import statistics
import time
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import torch

Call = Callable[[], object]
Clock = Callable[[], float]
Key = TypeVar("Key", bound=Hashable)

CALLS_PER_GRAPH = 20
CALLS_PER_LATENCY = 32
_WALL_SAMPLE_SECONDS = 1e-3
_SLOW_CALL_SECONDS = 2e-3
_GPU_SAMPLE_SECONDS = 2e-4
_MAX_REPLAYS = 10
_CPU_PAIRS, _CPU_SAMPLE_SECONDS = 15, 0.05
# About 0.15 ms: the host queues a whole sample meanwhile, so the GPU never waits for it.
_HEAD_START_CYCLES = 300_000
_L2_MULTIPLE = 3
_SCHEDULER = Path("/proc/thread-self/schedstat")


def synchronize(device: torch.device) -> None:
    # Without an argument, which would cost microseconds to parse.
    if device.type != "cpu":
        getattr(torch, device.type).synchronize()


def wall_clock(call: Call, device: torch.device, slow_calls: int = 1) -> Clock:
    """Back-to-back calls with one synchronise at the end: what a Python loop pays."""

    def measure(calls: int) -> float:
        synchronize(device)
        start = time.perf_counter()
        for _ in itertools.repeat(None, calls):
            call()
        synchronize(device)
        return (time.perf_counter() - start) / calls

    if measure(1) > _SLOW_CALL_SECONDS and measure(1) > _SLOW_CALL_SECONDS:
        return functools.partial(measure, slow_calls)
    # On a GPU, enough calls that the synchronise is a small share of the sample.
    min_calls = CALLS_PER_GRAPH if device.type == "cuda" else 1
    estimate = min(measure(min_calls), measure(min_calls))
    return functools.partial(measure, max(min_calls, round(_WALL_SAMPLE_SECONDS / estimate)))


def latencies(call: Call, device: torch.device, count: int) -> list[float]:
    """Single calls, each with its own synchronise."""
    taken = []
    for _ in range(count + 1):
        start = time.perf_counter()
        call()
        synchronize(device)
        taken.append(time.perf_counter() - start)
    return taken[1:]


def steady_cpu() -> None:
    """One thread, and a heap that never shrinks: page faults would otherwise vary by process."""
    torch.set_num_threads(1)
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(trim_threshold, 2**30)
        ctypes.CDLL(None).mallopt(mmap_threshold, 2**25)


def unpreempted_seconds() -> float:
    """A wall clock that stops while this thread waits for a core, where Linux tells how long.

    Unlike CPU time, it still counts sleeping and waiting for other threads.
    """
    if not _SCHEDULER.exists():
        return time.perf_counter()
    while True:
        before, now, after = _queued_ns(), time.perf_counter(), _queued_ns()
        if before == after:
            return now - after * 1e-9


def _queued_ns() -> int:
    return int(_SCHEDULER.read_bytes().split()[1])


def cpu_ratio(first: Call, second: Call) -> float:
    """The time of `first` over that of `second`. Single calls alternate, to outvote preemption."""
    ratios: list[float] = []
    deadline = time.perf_counter() + _CPU_SAMPLE_SECONDS
    while len(ratios) < _CPU_PAIRS and (not ratios or time.perf_counter() < deadline):
        start = time.perf_counter()
        first()
        middle = time.perf_counter()
        second()
        ratios.append((middle - start) / (time.perf_counter() - middle))
    return statistics.median(ratios)


@functools.cache
def _capture_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def _capture(calls: Sequence[Call]) -> torch.cuda.CUDAGraph:
    # `torch.cuda.graph` would also collect garbage, which takes longer than the measurement.
    graph = torch.cuda.CUDAGraph()
    graph.calls = calls  # They own the tensors that the graph reads.
    torch.cuda.synchronize()
    with torch.cuda.stream(_capture_stream()):
        calls[0]()
        # Twenty calls of a slow rival would add minutes and no precision.
        is_slow = min(latencies(calls[0], torch.device("cuda"), 2)) > _SLOW_CALL_SECONDS
        graph.count = 1 if is_slow else CALLS_PER_GRAPH
        graph.capture_begin()
        try:
            for call in itertools.islice(itertools.cycle(calls), graph.count):
                call()
        finally:
            graph.capture_end()
    torch.cuda.synchronize()
    return graph


def _replay(graph: torch.cuda.CUDAGraph, prepare: Call, replays: int) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(_HEAD_START_CYCLES)
    prepare()
    start.record()
    for _ in range(replays):
        graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e-3 / (replays * graph.count)


def warm_gpu_clock(call: Call) -> Clock:
    """The call replayed from a CUDA graph, with its data in L2 as far as it fits."""
    graph = _capture([call])
    sample = functools.partial(_replay, graph, graph.replay)
    replays = math.ceil(_GPU_SAMPLE_SECONDS / (sample(1) * graph.count))
    return functools.partial(sample, min(replays, _MAX_REPLAYS))


def _eviction_bytes() -> int:
    return _L2_MULTIPLE * torch.cuda.get_device_properties().L2_cache_size


@functools.cache
def _evictor() -> torch.Tensor:
    return torch.zeros(_eviction_bytes() // 4, device="cuda")


def copies_to_stay_cold(input_bytes: int) -> int:
    """How many copies of the inputs a graph must cycle through so that no call finds them in L2."""
    return min(CALLS_PER_GRAPH, 1 + math.ceil(_eviction_bytes() / max(input_bytes, 1)))


def cold_gpu_clock(calls: Sequence[Call]) -> Clock:
    """Like `warm_gpu_clock`, for the same call on `copies_to_stay_cold` copies of its inputs."""
    # Evicting by reading leaves no dirty lines for the measured kernels to write back.
    clock = functools.partial(_replay, _capture(calls), _evictor().sum, 1)
    clock()
    return clock


@contextmanager
def no_garbage_collection() -> Iterator[None]:
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


def interleave(clocks: Mapping[Key, Clock], warmup: int, samples: int) -> dict[Key, list[float]]:
    """Samples the clocks in turn, so that a drift in the machine's speed reaches all alike."""
    taken: dict[Key, list[float]] = {key: [] for key in clocks}
    with no_garbage_collection():
        for _ in range(warmup + samples):
            for key, clock in clocks.items():
                taken[key].append(clock())
    return {key: values[warmup:] for key, values in taken.items()}
