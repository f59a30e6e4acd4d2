"""The per-op cache of programs, and the Python twin of the one in `launcher.cpp`."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, Protocol

import torch

from fastkern.runtime import driver, memory, torch_compat
from fastkern.runtime.plan import MAX_ALIGNMENT, SCRATCH_SLOT, output_slot
from fastkern.runtime.program import NO_SLOT, Program

CAPACITY = 4096
"""Programs kept per op. An evicted one is planned again, without compiling."""


class Routes(NamedTuple):
    """What a launcher must know of its op. `launcher.cpp` reads these fields by position."""

    route: Callable[..., Any]
    """Takes `out` and the inputs of any call that the launcher cannot replay."""
    differentiate: Callable[..., Any]
    """Takes the inputs of a known call that needs a gradient."""
    written: int = 0
    """A bit for the slot of each input that is updated in place."""
    routed: int = 0
    """A bit for the slot of each input that sends a call to `route` unless it is None."""


class Launcher(Protocol):
    """Programs keyed by everything that checking and planning can depend on.

    A call that matches a key has therefore passed its checks before. The key holds each tensor's
    dtype, device, shape, strides and alignment, each scalar's value, and the distance from each
    written tensor to any other whose span meets its own. A result is a tensor, or a tuple of them.
    """

    def __call__(self, out: torch.Tensor | None, *inputs: Any) -> Any:
        """Replays the call if it may skip the dispatcher, and otherwise hands it to the op."""

    def replay(self, out: torch.Tensor | None, *inputs: Any) -> Any:
        """Runs the program stored for this call. Returns None if there is none."""

    def record(self, program: Program, out: torch.Tensor | None, *inputs: Any) -> Any:
        """Stores `program` for calls like this one, and runs it."""

    def __len__(self) -> int: ...


def _describe(value: Any, written: list[torch.Tensor]) -> Hashable:
    if not isinstance(value, torch.Tensor):
        return repr(value)
    address = value.data_ptr()
    return (
        (value.dtype, value.device, value.shape, value.stride()),
        address % MAX_ALIGNMENT,
        memory.bytes_needed(value) <= value.untyped_storage().nbytes(),
        *(address - t.data_ptr() if memory.spans_intersect(t, value) else None for t in written),
    )


def _run(program: Program, arguments: tuple[Any, ...], written: list[torch.Tensor]) -> Any:
    slots, outputs = dict(enumerate(arguments)), arguments[:1]
    if arguments[0] is None:
        outputs = tuple(allocate() for _, allocate in program.outputs)
        slots |= {output_slot(position): tensor for position, tensor in enumerate(outputs)}
    if program.scratch:
        slots[SCRATCH_SLOT] = program.scratch[1]()
    torch_compat.increment_version(written)
    device_index = outputs[0].get_device()
    stream = torch_compat.current_stream(device_index)
    words = memoryview(program.words).cast("q").tolist()
    with driver.on_device(device_index, program.context):
        while words:
            kernel, x, y, z, threads, shared_bytes, start_early, count, *words = words
            pairs, words = words[: 2 * count], words[2 * count :]
            values = [
                value if slot == NO_SLOT else value + slots[slot].data_ptr()
                for slot, value in zip(pairs[::2], pairs[1::2], strict=True)
            ]
            launch = driver.Configuration(kernel, (x, y, z), threads, shared_bytes, start_early > 0)
            driver.check("a kernel launch", driver.bind_launch(launch, stream, values)())
    return outputs[0] if len(outputs) == 1 else outputs


class PythonLauncher:
    """The `Launcher` for machines where the C++ one cannot be built."""

    def __init__(self, routes: Routes, capacity: int) -> None:
        self._routes = routes
        self._capacity = capacity
        self._programs: dict[Hashable, Program] = {}
        self._lock = threading.Lock()

    def _identify(self, arguments: tuple[Any, ...]) -> tuple[Hashable, list[torch.Tensor]]:
        """The call's key, and the tensors that it writes to."""
        bits = self._routes.written | 1
        written = [t for slot, t in enumerate(arguments) if bits >> slot & 1 and t is not None]
        return tuple(_describe(value, written) for value in arguments), written

    def __call__(self, out: torch.Tensor | None, *inputs: Any) -> Any:
        return self._routes.route(out, *inputs)

    def replay(self, out: torch.Tensor | None, *inputs: Any) -> Any:
        key, written = self._identify((out, *inputs))
        program = self._programs.get(key)
        return None if program is None else _run(program, (out, *inputs), written)

    def record(self, program: Program, out: torch.Tensor | None, *inputs: Any) -> Any:
        key, written = self._identify((out, *inputs))
        with self._lock:
            self._programs[key] = program
            if len(self._programs) > self._capacity:
                del self._programs[next(iter(self._programs))]
        return _run(program, (out, *inputs), written)

    def __len__(self) -> int:
        return len(self._programs)
