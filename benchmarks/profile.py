"""Profiles one case of the working tree: prints its kernels and ops, and saves their trace."""

from __future__ import annotations

import argparse
import difflib
from collections.abc import Sequence
from pathlib import Path

from tabulate import tabulate
from torch import profiler
from torch.autograd import DeviceType

from benchmarks.harness import backend, machine, measuring, suite, timers
from benchmarks.harness.case import Case

_CALLS, _MAX_ROWS, _NAME_WIDTH = 10, 15, 70


def find_case(text: str) -> Case:
    """A tracked case, by its words in any order. Raises LookupError."""
    known = {
        " ".join(case.key): case
        for cls in suite.tracked_classes()
        if cls.venue.examine is measuring.verify
        for case in cls.cases()
    }
    for name, case in known.items():
        if sorted(name.split()) == sorted(text.split()):
            return case
    nearest = ", ".join(map(repr, difflib.get_close_matches(text, known, cutoff=0)))
    raise LookupError(f"expected a tracked case, got {text!r}; the nearest are {nearest}")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.profile", description=__doc__)
    add = parser.add_argument
    add("case", nargs="+", help="as in `silu_and_mul bf16 1x4096`")
    add("--output", type=Path, default=Path(".asv/trace.json"), help="default: %(default)s")
    options = parser.parse_args(argv)
    backend.select("source", None)
    try:
        case = find_case(" ".join(options.case))
        options.output.parent.mkdir(parents=True, exist_ok=True)
        options.output.open("a").close()
    except (LookupError, OSError) as error:
        parser.error(str(error))
    device = machine.default_device()
    call = case.ours(case.inputs(device)).allocating
    # The first call compiles, and the second may still allocate.
    timers.latencies(call, device, 2)
    on_gpu = device.type == "cuda"
    activities = [profiler.ProfilerActivity.CPU, *[profiler.ProfilerActivity.CUDA] * on_gpu]
    with profiler.profile(activities=activities, record_shapes=True) as recorded:
        timers.latencies(call, device, _CALLS - 1)
    recorded.export_chrome_trace(str(options.output))

    rows = [
        ("GPU", event.key, event.count, event.self_device_time_total)
        if event.device_type == DeviceType.CUDA
        else ("host", event.key, event.count, event.self_cpu_time_total)
        for event in recorded.key_averages()
    ]
    rows.sort(key=lambda row: (row[0], -row[3]))
    cells = [
        (where, name[:_NAME_WIDTH], n / _CALLS, t / _CALLS)
        for where, name, n, t in rows[:_MAX_ROWS]
    ]
    print(f"{' '.join(case.key)} on {machine.series_facts()['device']}, per call\n")
    print(
        tabulate(cells, ("on", "kernel or op", "count", "self µs"), floatfmt=("", "", "g", ".2f"))
    )
    print(f"\nThe trace of {_CALLS} calls is in {options.output}; ui.perfetto.dev opens it.")


if __name__ == "__main__":
    main()
