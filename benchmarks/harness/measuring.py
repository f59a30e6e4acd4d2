"""What asv records of one case: its errors, its timings, and its kernels' spills."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import statistics
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import torch

from benchmarks.harness import errors, machine, memory, neuron, timers, trial
from benchmarks.harness.case import FLOOR, OURS, Calls, Case, Inputs, Unsupported

SAMPLES_PER_VISIT = 5
Samples = dict[str, list[float]]


class Record(NamedTuple):
    max_ulp: float = errors.WORST
    tolerance_used: float | None = None
    """None after a crash, and `errors.WORST` for NaN."""
    metrics: dict[str, float] | None = None
    peak_bytes: int | None = None
    samples: Samples | None = None
    """A wrong result gets no timing."""
    failure: str = ""


def verify(case: Case, device: torch.device) -> Record:
    inputs = case.inputs(device)
    ours = case.ours(inputs)
    with neuron.without_fallback(device.type):
        found = trial.verify(case, ours, inputs, case.truth(inputs))
    record = Record(found.errors.max_ulp, found.tolerance_used, found.metrics)
    if found.tolerance_used > 1:
        return record._replace(failure=f"out of tolerance: {found.errors}")
    if device.type != "cuda":
        return record
    ours.allocating()
    return record._replace(peak_bytes=memory.peak_bytes(ours.allocating))


def _cpu_samples(case: Case, inputs: Inputs, ours: Calls) -> Samples:
    for bind in filter(None, (case.eager, case.yardsticks().get(FLOOR))):
        with contextlib.suppress(Unsupported):
            ratio = functools.partial(timers.cpu_ratio, ours.allocating, bind(inputs).allocating)
            return timers.interleave({"wall ratio": ratio}, warmup=1, samples=SAMPLES_PER_VISIT)
    return {}


def sample(case: Case, device: torch.device) -> Samples:
    """A few samples of each of the case's clocks."""
    inputs = case.inputs(device)
    ours = case.ours(inputs)
    entrants = {OURS: trial.Entrant(case.ours, ours)}

    def taken(kind: str) -> list[list[Any]]:
        """Each entrant's samples."""
        with neuron.without_fallback(device.type):
            samples = trial.sample(case, inputs, entrants, [kind], device, 1, SAMPLES_PER_VISIT)
        return [*samples.values()]

    def over_floor(kind: str) -> list[float]:
        return [round(own / floor, 4) for own, floor in zip(*taken(kind), strict=True)]

    if device.type == "cpu":
        return _cpu_samples(case, inputs, ours)
    if ours.waits:
        return {"wall time": taken(trial.WALL)[0]}
    found = {"GPU time": taken(trial.GPU)[0]} if device.type == "cuda" else {}
    if case.has_latency:
        (runs,) = taken(trial.LATENCY)
        p95 = [statistics.quantiles(run, n=20, method="inclusive")[-1] for run in runs]
        return found | {"median latency": [*map(statistics.median, runs)], "p95 latency": p95}
    bind = case.yardsticks()[FLOOR]
    entrants[FLOOR] = trial.Entrant(bind, bind(inputs))
    found["wall ratio"] = over_floor(trial.WALL)
    if ours.with_out:
        found["wall ratio with out"] = over_floor(trial.WALL_WITH_OUT)
    return found


def _simulator(name: str) -> ModuleType:
    if not importlib.util.find_spec("triton"):
        raise Unsupported("Triton is missing")
    return importlib.import_module(f"benchmarks.simulators.{name}")


def _other_gpu(case: Case) -> Any:
    return _simulator("launches").A100 if case.is_for_ampere else None


def simulate(case: Case, device: torch.device) -> Record:
    with _simulator("interpreter").every_op(_other_gpu(case)) as launched:
        record = verify(case, device)
    if not launched:
        raise RuntimeError("the case launched no kernel")
    return record


def compiled_kernels(case: Case) -> list[Any]:
    """The `machine_code.Resources` of all that the case may launch on an H100."""
    machine_code = _simulator("machine_code")
    if not machine_code.can_compile():
        raise Unsupported("Triton or NVRTC is missing")
    with machine_code.only_planning(_other_gpu(case) or machine_code.H100) as launches:
        case.ours(case.inputs_to_plan()).allocating()
    if not launches:
        raise RuntimeError("the case planned no launch")
    return machine_code.resources(launches)


def count_spills(case: Case, device: torch.device) -> Record:
    spilled = sum(kernel.spilled_bytes for kernel in compiled_kernels(case))
    return Record(metrics={"spilled bytes": spilled})


class Venue(NamedTuple):
    """Where and how an asv class measures its cases."""

    device: str
    machines: tuple[str, ...]
    """The default devices of the machines that run it."""
    examine: Callable[[Case, torch.device], Record] = verify

    def lacks_triton(self) -> bool:
        """Whether this venue needs Triton, and it is not installed."""
        return self.examine is not verify and machine.package_version("triton") == "none"


_ANYWHERE = ("cpu", "cuda", "neuron")
GPU, NEURON, PORTABLE = (Venue(kind, (kind,)) for kind in ("cuda", "neuron", "cpu"))
ANY_CPU = Venue("cpu", _ANYWHERE)
SIMULATORS = Venue("cpu", ("cpu",), simulate)
SM_90 = Venue("cpu", _ANYWHERE, count_spills)
