"""Measures a family's cases once per commit, in a worker that a faulty kernel may take down."""

from __future__ import annotations

import contextlib
import functools
import multiprocessing
import os
import traceback
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import NamedTuple, TextIO

import torch

from benchmarks.harness import errors, memory, timers
from benchmarks.harness.case import FLOOR, Calls, Case, Inputs, Unsupported
from benchmarks.harness.progress import with_progress

# With this many, asv's 99% interval leaves out two outliers at either end.
SAMPLES = 15
_CASE_TIMEOUT_SECONDS = 300


class Record(NamedTuple):
    """A wrong result gets no timing."""

    max_ulp: float
    accepted: bool
    gpu_seconds: list[float] | None = None
    wall_ratio: list[float] | None = None
    wall_ratio_with_out: list[float] | None = None
    peak_bytes: int | None = None
    failure: str = ""
    wall_seconds: list[float] | None = None
    metrics: dict[str, float] | None = None
    latencies: list[list[float]] | None = None


Records = dict[tuple[str, ...], Record]


def _wall_ratios(ours: timers.Call, yardstick: timers.Call, device: torch.device) -> list[float]:
    clocks = {call: timers.wall_clock(call, device) for call in (ours, yardstick)}
    taken = timers.interleave(clocks, warmup=1, samples=SAMPLES)
    return [round(a / b, 4) for a, b in zip(taken[ours], taken[yardstick], strict=True)]


def _gpu_seconds(case: Case, inputs: Inputs, ours: Calls, device: torch.device) -> list[float]:
    if case.is_cold:
        copies = case.cold_copies(inputs, device)
        clock = timers.cold_gpu_clock([case.ours(copy).allocating for copy in copies])
    else:
        clock = timers.warm_gpu_clock(ours.allocating)
    return [clock() for _ in range(SAMPLES)]


def _cpu_ratios(case: Case, inputs: Inputs, ours: Calls) -> list[float] | None:
    for bind in filter(None, (case.eager, case.yardsticks().get(FLOOR))):
        with contextlib.suppress(Unsupported):
            other = bind(inputs).allocating
            return [timers.cpu_ratio(ours.allocating, other) for _ in range(SAMPLES)]
    return None


def record_case(case: Case, device: torch.device) -> Record:
    inputs = case.inputs(device)
    ours, truth = case.ours(inputs), case.truth(inputs)
    results = [call() for call in ours.each()]
    found = [errors.measure(case.comparable(result), truth) for result in results]
    accepted = all(case.accepts(each, inputs, truth) for each in found)
    metrics = case.metrics(results[0], found[0])
    record = Record(max(each.max_ulp for each in found), accepted, metrics=metrics)
    del truth, results
    if not accepted:
        return record._replace(failure=f"out of tolerance: {found}")
    if device.type == "cpu":
        return record._replace(wall_ratio=_cpu_ratios(case, inputs, ours))
    if case.has_latency:
        batch = functools.partial(
            timers.latencies, ours.allocating, device, timers.CALLS_PER_LATENCY
        )
        record = record._replace(latencies=[batch() for _ in range(SAMPLES)])
    if device.type != "cuda":
        return record
    record = record._replace(peak_bytes=memory.peak_bytes(ours.allocating))
    if ours.waits:
        clock = timers.wall_clock(ours.allocating, device)
        return record._replace(wall_seconds=[clock() for _ in range(SAMPLES)])
    floor = case.yardsticks()[FLOOR](inputs)
    return record._replace(
        gpu_seconds=_gpu_seconds(case, inputs, ours, device),
        wall_ratio=_wall_ratios(ours.allocating, floor.allocating, device),
        wall_ratio_with_out=ours.with_out and _wall_ratios(ours.with_out, floor.with_out, device),
    )


def _crash(reason: str) -> Record:
    return Record(errors.WORST, accepted=False, failure=reason)


def _serve(connection: Connection, device: torch.device) -> None:
    """Answers each case with its record, or None if it has none, and whether this worker is fit."""
    timers.steady_cpu()
    while True:
        case = connection.recv()
        try:
            connection.send((record_case(case, device), True))
        except Unsupported:
            connection.send((None, True))
        except Exception:
            # A CUDA fault spoils the process for every later case.
            connection.send((_crash(traceback.format_exc()), device.type == "cpu"))
        torch.cuda.empty_cache()


class _Worker:
    def __init__(self, device: torch.device) -> None:
        self._connection, other_end = multiprocessing.Pipe()
        self._process = multiprocessing.get_context("fork").Process(
            target=_serve, args=(other_end, device), daemon=True
        )
        self._process.start()
        other_end.close()

    def record(self, case: Case) -> tuple[Record | None, bool]:
        try:
            self._connection.send(case)
            if not self._connection.poll(_CASE_TIMEOUT_SECONDS):
                return _crash(f"no result in {_CASE_TIMEOUT_SECONDS} s"), False
            return self._connection.recv()
        except (EOFError, OSError):
            self._process.join()
            return _crash(f"the process died with exit code {self._process.exitcode}"), False

    def stop(self) -> None:
        self._process.kill()
        self._process.join()


def _terminal() -> TextIO:
    """asv captures the standard streams, so progress goes to the terminal if there is one."""
    try:
        return open("/dev/tty", "w")
    except OSError:
        return open(os.devnull, "w")


def record_all(cases: Sequence[Case], device: torch.device) -> Records:
    """The caller must not have started CUDA, which does not survive a fork."""
    records: Records = {}
    worker = _Worker(device)
    try:
        with _terminal() as terminal:
            for case in with_progress(cases, terminal):
                record, is_fit = worker.record(case)
                if record is not None:
                    records[case.key] = record
                if not is_fit:
                    worker.stop()
                    worker = _Worker(device)
    finally:
        worker.stop()
    return records
