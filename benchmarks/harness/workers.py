"""Runs calls in forked processes, which a faulty kernel may take down."""

from __future__ import annotations

import multiprocessing
import os
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

import torch

from benchmarks.harness import timers
from benchmarks.harness.case import Unsupported

_TIMEOUT_SECONDS = 600
Call = Callable[[], Any]


class Crash(NamedTuple):
    reason: str


def _serve(connection: Connection) -> None:
    timers.steady_cpu()
    # Inductor's own pool would start in the background, while other cases are timed.
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    while connection in wait([connection, multiprocessing.parent_process().sentinel]):
        call = connection.recv()
        try:
            answer = call()
            torch.cuda.empty_cache()
        except Unsupported:
            answer = None
        except Exception:
            answer = Crash(traceback.format_exc())
        connection.send(answer)


class Worker:
    """Its parent must not have started CUDA, which does not survive a fork."""

    def __init__(self) -> None:
        self._process: Any = None

    def start(self, call: Call) -> None:
        if self._process is None or not self._process.is_alive():
            self.connection, other_end = multiprocessing.Pipe()
            fork = multiprocessing.get_context("fork")
            self._process = fork.Process(target=_serve, args=(other_end,), daemon=True)
            self._process.start()
            other_end.close()
        self.connection.send(call)
        self.deadline = time.monotonic() + _TIMEOUT_SECONDS

    def finish(self) -> Any:
        """The call's result, None if it is unsupported, or a `Crash`."""
        try:
            is_ready = self.connection.poll(max(self.deadline - time.monotonic(), 0))
            late = Crash(f"no result in {_TIMEOUT_SECONDS} s")
            answer = self.connection.recv() if is_ready else late
        except (EOFError, OSError):
            self._process.join()
            answer = Crash(f"the process died with exit code {self._process.exitcode}")
        if isinstance(answer, Crash):
            self.stop()  # A CUDA fault spoils the process for every later call.
        return answer

    def run(self, call: Call) -> Any:
        self.start(call)
        return self.finish()

    def stop(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.join()


def in_parallel(calls: Sequence[Call], shares: Mapping[Worker, list[int]]) -> Iterator[Any]:
    """Each worker takes the calls at its indices. Yields each index and answer as they come."""
    queues = {worker: iter(indices) for worker, indices in shares.items()}
    busy: dict[Worker, int] = {}

    def feed(worker: Worker) -> None:
        if (index := next(queues[worker], None)) is not None:
            worker.start(calls[index])
            busy[worker] = index

    for worker in queues:
        feed(worker)
    while busy:
        ready = wait([worker.connection for worker in busy], timeout=1)
        for worker in list(busy):
            if worker.connection in ready or time.monotonic() > worker.deadline:
                yield busy.pop(worker), worker.finish()
                feed(worker)
