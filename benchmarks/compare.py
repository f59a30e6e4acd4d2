"""Prints fastkern beside eager PyTorch, torch.compile, the installed peers and the floor."""

from __future__ import annotations

import argparse
import gc
import importlib.util
import json
import os
import sys
from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, TypeVar

import torch
from tqdm import tqdm

from benchmarks.harness import (
    backend,
    contest,
    gate,
    machine,
    measuring,
    plot,
    report,
    suite,
    turns,
)
from benchmarks.harness.case import DTYPES, OURS, Case, Unsupported, choose
from benchmarks.harness.progress import with_progress

_Item = TypeVar("_Item")
_MODELS = "models"


def __getattr__(name: str) -> Any:
    # Found late: an ordinary benchmark may import fastkern, which `--backend` must choose first.
    if name == "FAMILIES":
        return suite.families()
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def _at_least(minimum: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.strip().isdecimal() or int(text) < minimum:
            raise argparse.ArgumentTypeError(
                f"expected an integer of {minimum} or more, got {text!r}"
            )
        return int(text)

    return parse


def _one_of(allowed: Collection[str]) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.strip() not in allowed:
            raise argparse.ArgumentTypeError(f"expected one of {', '.join(allowed)}, got {text!r}")
        return text.strip()

    return parse


def _comma_list(parse: Callable[[str], _Item]) -> Callable[[str], list[_Item]]:
    return lambda text: list(dict.fromkeys(parse(item) for item in text.split(",")))


def _writable(text: str) -> Path:
    path = Path(text)
    if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"expected a file in a writable folder, got {text!r}")
    return path


def _tracked(family: str | None, kind: str) -> list[Case]:
    venue = {"cuda": measuring.GPU, "neuron": measuring.NEURON}.get(kind, measuring.PORTABLE)
    return [case for case in suite.cases_at(venue) if family in (None, case.family)]


def _cases(options: argparse.Namespace) -> list[Case]:
    kind, cases = machine.default_device().type, []
    grid = options.batch_sizes, options.seq_lens, options.dims
    for name, family in suite.families().items():
        if options.family not in (None, name):
            continue
        # At full depth a model takes minutes, so it must be asked for.
        if name == _MODELS and not (options.family or options.ops or options.tracked):
            continue
        if kind == "neuron" and hasattr(family, "neuron_cases") and not options.tracked:
            cases += family.neuron_cases(options.full, options.dtypes, options.ops)
        elif options.tracked or kind == "neuron" or not hasattr(family, "compare_cases"):
            cases += choose(_tracked(name, kind), options.dtypes, options.ops, *grid)
        elif (ops := [op for op in options.ops or () if op in family.OPS]) or not options.ops:
            on_gpu = kind == "cuda"
            cases += family.compare_cases(options.full, on_gpu, options.dtypes, ops or None, *grid)
    return cases


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    program = "python -m benchmarks.compare"
    first = argparse.ArgumentParser(program, add_help=False)
    add = first.add_argument
    add("--backend", choices=("source", "installed"), help="the checkout, or a built package")
    add("--artifact", type=Path, metavar="PATH", help="that package: a wheel or a folder")
    chosen = first.parse_known_args(argv)[0]
    try:
        package = backend.select(chosen.backend, chosen.artifact)
    except ValueError as error:
        first.error(str(error))

    parser = argparse.ArgumentParser(program, description=__doc__, parents=[first])
    add, sizes, families = parser.add_argument, _comma_list(_at_least(1)), suite.families()
    listed = [op for family in families.values() for op in getattr(family, "OPS", ())]
    tracked = [case.op for case in _tracked(None, machine.default_device().type)]
    every_op = dict.fromkeys(listed + tracked)
    add("family", nargs="?", choices=families, help=f"default: every family but {_MODELS}")
    add("--ops", type=_comma_list(_one_of(every_op)), help="comma list")
    add("--dtypes", type=_comma_list(_one_of(DTYPES)), help="comma list of fp16, bf16, fp32")
    add("--batch_sizes", type=sizes, help="comma list")
    add("--seq_lens", type=sizes, help="comma list")
    add("--dims", type=sizes, help="comma list of output widths")
    add("--full", action="store_true", help="the whole grid; the lists above replace its axes")
    add("--tracked", action="store_true", help="the cases that asv tracks on this machine")
    add("--verify_only", action="store_true", help="check errors and time nothing")
    add("--cold", action="store_true", help="GPU time with the inputs out of L2")
    add("--warmup", type=_at_least(0), default=2, help="discarded samples (default: %(default)s)")
    add("--iters", type=_at_least(1), default=15, help="kept samples (default: %(default)s)")
    add("--output", type=_writable, metavar="FILE.json", help="save every figure")
    add("--plot", type=_writable, metavar="FILE.png", help="draw time against size")
    add("--gate", action="store_true", help="exit non-zero unless every case is accepted")
    options = parser.parse_args(argv)
    options.cases = _cases(options)
    if not options.cases:
        parser.error("no case matches; --batch_sizes, --seq_lens and --dims select activations")
    if options.cold and not torch.cuda.is_available():
        parser.error("--cold needs a CUDA GPU, and there is none")
    if options.plot and options.verify_only:
        parser.error("--plot needs timings, which --verify_only leaves out")
    if options.plot and options.plot.suffix not in (".png", ".svg", ".pdf"):
        parser.error(f"--plot expected a .png, .svg or .pdf file, got {str(options.plot)!r}")
    if options.plot and not importlib.util.find_spec("matplotlib"):
        parser.error('--plot needs matplotlib: pip install ".[plot]"')
    options.package = package
    return options


def _run(case: Case, settings: contest.Settings) -> contest.Outcome:
    if case.missing_libraries:
        raise Unsupported(f"it needs {' and '.join(case.missing_libraries)}")
    # A model holds reference cycles, so the last case's may still fill the GPU.
    if case.family == _MODELS:
        gc.collect()
    return contest.run(case, settings)


def main(argv: Sequence[str] | None = None) -> int:
    options = _parse(argv)
    device = machine.default_device()
    settings = contest.Settings(
        device, options.verify_only, options.cold, options.warmup, options.iters
    )
    facts = machine.series_facts() | {"cpu": machine.cpu_model()}
    title = "{device}, torch {torch}, Triton {triton}".format(**facts)
    if device.type == "cuda":
        print(f"{title}, L2 {'cold' if options.cold else 'warm'}")
    else:
        print(f"{title}: no GPU, so this is the portable path" if device.type == "cpu" else title)
    print(f"fastkern from {options.package}")
    print("Times are median ±interquartile range (p95). Speed-up is fastkern's over that row.")

    outcomes = []
    with nullcontext() if options.verify_only else turns.alone_on(device):
        for case in with_progress(options.cases, len(options.cases), "compared", sys.stderr):
            try:
                outcomes.append(_run(case, settings))
            except Unsupported as reason:
                tqdm.write(f"\n{' '.join(case.key)}: n/a, because {reason}")
                continue
            tqdm.write("\n".join(["", *report.table(outcomes[-1])]))
            sys.stdout.flush()
            torch.cuda.empty_cache()
    print("", *report.summary(outcomes), sep="\n")

    if options.output:
        method = settings._asdict() | {"device": device.type}
        data = {"machine": facts, "settings": method, "cases": list(map(report.as_data, outcomes))}
        options.output.write_text(json.dumps(data, indent=1, allow_nan=False))
    if options.plot:
        plot.save(outcomes, title, options.plot)
    any_wrong = any(row.status == contest.WRONG for o in outcomes for row in o.rows.values())
    # A machine may lack a model's library, but not the commit one of its own ops.
    expected = [case for case in options.cases if not case.missing_libraries] or options.cases
    any_missing = sum(o.rows[OURS].status == contest.OK for o in outcomes) < len(expected)
    return int(any_wrong or any_missing or (options.gate and any(map(gate.objections, outcomes))))


if __name__ == "__main__":
    sys.exit(main())
