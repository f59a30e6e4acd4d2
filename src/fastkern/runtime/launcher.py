"""The per-op cache of programs, and the Python twin of the one in `launcher.cpp`."""

from __future__ import annotations

import threading
from collections.abc import Hashable
from typing import Any, Protocol

import torch

from fastkern.runtime import driver, memory
from fastkern.runtime.plan import MAX_ALIGNMENT, SCRATCH_SLOT
from fastkern.runtime.program import NO_SLOT, Program

CAPACITY = 4096
"""Programs kept per op. An evicted one is planned again, without compiling."""


class Launcher(Protocol):
    """Programs keyed by everything that checking and planning can depend on.

    A call that matches a key has therefore passed its checks before. The key holds each tensor's
    dtype, device, shape, strides and alignment, each scalar's value, and the distance from `out`
    to any input whose span meets its own.
    """

    def __call__(self, out: torch.Tensor | None, *inputs: Any) -> torch.Tensor:
        """Replays the call if it may skip the dispatcher, and otherwise hands it to the op."""

    def replay(self, out: torch.Tensor | None, *inputs: Any) -> torch.Tensor | None:
        """Runs the program stored for this call. Returns None if there is none."""

    def record(self, program: Program, out: torch.Tensor | None, *inputs: Any) -> torch.Tensor:
        """Stores `program` for calls like this one, and runs it."""

    def __len__(self) -> int: ...


def _describe(value: Any, out: torch.Tensor | None) -> Hashable:
    if not isinstance(value, torch.Tensor):
        return repr(value)
    address = value.data_ptr()
    near_out = out is not None and memory.spans_intersect(out, value)
    return (
        (value.dtype, value.device, value.shape, value.stride()),
        address % MAX_ALIGNMENT,
        memory.bytes_needed(value) <= value.untyped_storage().nbytes(),
        address - out.data_ptr() if out is not None and near_out else None,
    )


def _key(out: torch.Tensor | None, inputs: tuple[Any, ...]) -> Hashable:
    return tuple(_describe(value, out) for value in (out, *inputs))


def _run(program: Program, out: torch.Tensor | None, inputs: tuple[Any, ...]) -> torch.Tensor:
    if out is None:
        out = program.allocate()
    else:
        torch._C._increment_version((out,))
    slots = dict(enumerate((out, *inputs)))
    if program.scratch:
        slots[SCRATCH_SLOT] = program.scratch[1]()
    stream = torch._C._cuda_getCurrentRawStream(out.device.index)
    words = memoryview(program.words).cast("q").tolist()
    with driver.inside(program.context):
        while words:
            function, x, y, z, threads, shared_bytes, start_early, count, *words = words
            pairs, words = words[: 2 * count], words[2 * count :]
            values = [
                value if slot == NO_SLOT else value + slots[slot].data_ptr()
                for slot, value in zip(pairs[::2], pairs[1::2], strict=True)
            ]
            launch = driver.bind_launch(
                function, (x, y, z), threads, shared_bytes, bool(start_early), stream, values
            )
            driver.check("a kernel launch", launch())
    return out


class PythonLauncher:
    """The `Launcher` for machines where the C++ one cannot be built."""

    def __init__(self, route: Any, capacity: int) -> None:
        self._route = route
        self._capacity = capacity
        self._programs: dict[Hashable, Program] = {}
        self._lock = threading.Lock()

    def __call__(self, out: torch.Tensor | None, *inputs: Any) -> torch.Tensor:
        result: torch.Tensor = self._route(out, *inputs)
        return result

    def replay(self, out: torch.Tensor | None, *inputs: Any) -> torch.Tensor | None:
        program = self._programs.get(_key(out, inputs))
        return None if program is None else _run(program, out, inputs)

    def record(self, program: Program, out: torch.Tensor | None, *inputs: Any) -> torch.Tensor:
        with self._lock:
            self._programs[_key(out, inputs)] = program
            if len(self._programs) > self._capacity:
                del self._programs[next(iter(self._programs))]
        return _run(program, out, inputs)

    def __len__(self) -> int:
        return len(self._programs)
