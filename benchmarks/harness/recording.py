"""Measures one commit: every case is compiled and verified in parallel, then timed alone."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple, TextIO

import torch

from benchmarks.harness import measuring, workers
from benchmarks.harness.case import Case
from benchmarks.harness.measuring import Record, Venue
from benchmarks.harness.progress import open_terminal, with_progress
from benchmarks.harness.workers import Crash, Worker

# A case's samples are spread over the run, so a busy moment of the host spoils a minority.
VISITS = 3
# With this many, asv's 99% interval leaves out two outliers at either end.
SAMPLES = VISITS * measuring.SAMPLES_PER_VISIT
_MAX_WORKERS = 16
# For a worker's CUDA context and a usual case. A larger case is tried again alone.
_GPU_BYTES_PER_WORKER = 4 * 2**30
# Neighbouring cases share kernels, which one worker then compiles once.
_NEIGHBOURS = 4


class Job(NamedTuple):
    case: Case
    venue: Venue
    is_timed: bool

    def call(self, step: Callable[[Case, torch.device], object]) -> workers.Call:
        return partial(step, self.case, torch.device(self.venue.device))


def _gpu_bytes() -> int:
    return torch.cuda.get_device_properties().total_memory


def _workers_that_fit_the_gpu() -> int:
    worker = Worker()
    total = worker.run(_gpu_bytes)
    worker.stop()
    # Where CUDA cannot start, each case reports why.
    return 1 if isinstance(total, Crash) else max(1, total // _GPU_BYTES_PER_WORKER)


def _worker_count(jobs: Sequence[Job]) -> int:
    # A Neuron core serves one process at a time.
    if any(job.venue is measuring.NEURON for job in jobs):
        return 1
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    count = min(_MAX_WORKERS, cores or 1)
    needs_gpu = any(job.venue is measuring.GPU for job in jobs)
    return min(count, _workers_that_fit_the_gpu()) if needs_gpu else count


def _examined(jobs: Sequence[Job], owners: list[Worker], terminal: TextIO) -> list[Record | None]:
    calls = [job.call(job.venue.examine) for job in jobs]
    shares = {w: [i for i, owner in enumerate(owners) if owner is w] for w in owners}
    arrivals = workers.in_parallel(calls, shares)
    answers = dict(with_progress(arrivals, len(jobs), "verified", terminal))
    for index, answer in answers.items():
        if isinstance(answer, Crash) and "out of memory" in answer.reason:
            answers[index] = owners[index].run(calls[index])
    return [
        Record(failure=answer.reason) if isinstance(answer, Crash) else answer
        for _, answer in sorted(answers.items())
    ]


def _with_samples(record: Record, answer: measuring.Samples | Crash | None) -> Record:
    if isinstance(answer, Crash):
        return Record(failure=answer.reason)
    earlier = record.samples or {}
    joined = {name: earlier.get(name, []) + values for name, values in (answer or {}).items()}
    return record._replace(samples=joined)


def record_all(jobs: Sequence[Job]) -> list[Record | None]:
    """None for a case that this commit lacks. The caller must not have started CUDA."""
    pool = [Worker() for _ in range(_worker_count(jobs))]
    owners = [pool[index // _NEIGHBOURS % len(pool)] for index in range(len(jobs))]
    with ExitStack() as stack:
        for worker in pool:
            stack.callback(worker.stop)
        terminal = stack.enter_context(open_terminal())
        records = _examined(jobs, owners, terminal)
        visits = [index for index, job in enumerate(jobs) if job.is_timed] * VISITS
        for index in with_progress(visits, len(visits), "timed", terminal):
            if (record := records[index]) and not record.failure:
                answer = owners[index].run(jobs[index].call(measuring.sample))
                records[index] = _with_samples(record, answer)
    return records
