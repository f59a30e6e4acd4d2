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

from benchmarks.harness import errors, machine, memory, timers
from benchmarks.harness.case import FLOOR, Calls, Case, Inputs, Unsupported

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
    ours, truth = case.ours(inputs), case.truth(inputs)
    results = [call() for call in ours.each()]
    found = [errors.measure(case.comparable(result), truth) for result in results]
    used = max(min(case.tolerance_used(each, inputs, truth), errors.WORST / 2) for each in found)
    if any(each.relative_l2 == errors.WORST for each in found):
        used = errors.WORST
    record = Record(max(each.max_ulp for each in found), used, case.metrics(results[0], found[0]))
    del truth, results
    if used > 1:
        return record._replace(failure=f"out of tolerance: {found}")
    if device.type != "cuda":
        return record
    ours.allocating()
    return record._replace(peak_bytes=memory.peak_bytes(ours.allocating))


def _taken(clock: timers.Clock) -> list[float]:
    return timers.interleave({0: clock}, warmup=1, samples=SAMPLES_PER_VISIT)[0]


def _wall_ratios(ours: timers.Call, yardstick: timers.Call, device: torch.device) -> list[float]:
    clocks = {call: timers.wall_clock(call, device) for call in (ours, yardstick)}
    taken = timers.interleave(clocks, warmup=1, samples=SAMPLES_PER_VISIT)
    return [round(a / b, 4) for a, b in zip(taken[ours], taken[yardstick], strict=True)]


def _gpu_clock(case: Case, inputs: Inputs, ours: Calls, device: torch.device) -> timers.Clock:
    if not case.is_cold:
        return timers.warm_gpu_clock(ours.allocating)
    copies = case.cold_copies(inputs, device)
    return timers.cold_gpu_clock([case.ours(copy).allocating for copy in copies])


def _cpu_samples(case: Case, inputs: Inputs, ours: Calls) -> Samples:
    for bind in filter(None, (case.eager, case.yardsticks().get(FLOOR))):
        with contextlib.suppress(Unsupported):
            ratio = functools.partial(timers.cpu_ratio, ours.allocating, bind(inputs).allocating)
            return {"wall ratio": _taken(ratio)}
    return {}


def _latency_samples(ours: Calls, device: torch.device) -> Samples:
    runs = _taken(lambda: timers.latencies(ours.allocating, device, timers.CALLS_PER_LATENCY))
    return {
        "median latency": [statistics.median(run) for run in runs],
        "p95 latency": [statistics.quantiles(run, n=20, method="inclusive")[-1] for run in runs],
    }


def sample(case: Case, device: torch.device) -> Samples:
    """A few samples of each of the case's clocks."""
    inputs = case.inputs(device)
    ours = case.ours(inputs)
    if device.type == "cpu":
        return _cpu_samples(case, inputs, ours)
    if ours.waits:
        return {"wall time": _taken(timers.wall_clock(ours.allocating, device))}
    found = {}
    if device.type == "cuda":
        found["GPU time"] = _taken(_gpu_clock(case, inputs, ours, device))
    if case.has_latency:
        return found | _latency_samples(ours, device)
    floor = case.yardsticks()[FLOOR](inputs)
    found["wall ratio"] = _wall_ratios(ours.allocating, floor.allocating, device)
    if ours.with_out:
        found["wall ratio with out"] = _wall_ratios(ours.with_out, floor.with_out, device)
    return found


def _simulator(name: str) -> ModuleType:
    if not importlib.util.find_spec("triton"):
        raise Unsupported("Triton is missing")
    return importlib.import_module(f"benchmarks.simulators.{name}")


def simulate(case: Case, device: torch.device) -> Record:
    with _simulator("interpreter").every_op() as launched:
        record = verify(case, device)
    if not launched:
        raise RuntimeError("the case launched no kernel")
    return record


def compiled_kernels(case: Case) -> list[Any]:
    """The `machine_code.Resources` of all that the case may launch on an H100."""
    machine_code = _simulator("machine_code")
    if not machine_code.can_compile():
        raise Unsupported("Triton or NVRTC is missing")
    with machine_code.only_planning() as launches:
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
