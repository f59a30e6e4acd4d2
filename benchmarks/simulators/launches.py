"""The simulators' view of a call: plain data from whichever commit of fastkern is installed."""

from __future__ import annotations

import importlib
import importlib.util
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

VERSION = 1
_INTERFACE = "fastkern.runtime.simulation"


class Gpu(NamedTuple):
    arch: int
    multiprocessors: int
    l2_bytes: int
    shared_bytes: int


A100 = Gpu(80, 108, 40 * 2**20, 163 * 1024)
H100 = Gpu(90, 132, 50 * 2**20, 227 * 1024)


class Launch(NamedTuple):
    """fastkern's `runtime/simulation.py` describes the fields."""

    name: str
    grid: tuple[int, int, int]
    warps: int
    cluster: int
    min_blocks: int | None
    constants: dict[str, Any]
    kernel: Any
    source: str | None
    headers: Path
    arguments: dict[str, Any]
    parameters: bytes
    readable: list[Tensor]
    writable: list[Tensor]
    variant: Hashable
    compile: Callable[[], tuple[bytes, int]]

    @property
    def is_cuda_cpp(self) -> bool:
        return self.source is not None


class Plan(NamedTuple):
    launches: list[Launch]
    alternatives: list[Launch]
    scratch: Tensor


class Call:
    def __init__(self, fields: dict[str, Any]) -> None:
        self.fresh: list[Tensor] = fields["fresh"]
        self._plan = fields["plan"]

    def plan(self, gpu: Gpu) -> Plan:
        found = self._plan(**{name: getattr(gpu, name) for name in Gpu._fields})
        launches, alternatives = (
            [Launch(*(fields[name] for name in Launch._fields)) for fields in found[kind]]
            for kind in ("launches", "alternatives")
        )
        return Plan(launches, alternatives, found["scratch"])


def intercept(handler: Callable[[Call], None]) -> AbstractContextManager[None]:
    """Makes every op on CPU or meta tensors call `handler`, which must fill its outputs."""
    if importlib.util.find_spec(_INTERFACE):
        interface = importlib.import_module(_INTERFACE)
        if interface.VERSION != VERSION:
            raise RuntimeError(f"{_INTERFACE} must have version {VERSION}, got {interface.VERSION}")
    else:
        interface = importlib.import_module("benchmarks.simulators.legacy")
    return interface.intercept(lambda fields: handler(Call(fields)))
