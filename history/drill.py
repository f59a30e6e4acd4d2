"""Plants faults in a throw-away clone, to prove that the verdict names them and nothing else."""

from __future__ import annotations

import argparse
import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.harness import machine
from history import checkout, faults, register, verdict
from history.checkout import Refusal
from history.faults import Fault

_PARTS = ("faults", "identical", "find")
_EXTRA_PARTS = ("cpu-time", "plain")
_HARMLESS_BEFORE, _HARMLESS_AFTER = 3, 4
# By whether there is a GPU: a fault's op, and the series that `asv find` follows.
_HUNTS = {
    True: ("pruning.sketch_rank", r"pruning\.GpuRank\.track_gpu_time.*8x77x196 uniform"),
    False: ("activation.gelu_quick", r"activation\.Simulated\.track_error.*gelu_quick.*fp16"),
}


class Outcome(NamedTuple):
    trial: str
    has_passed: bool
    detail: str


class Clone:
    def __init__(self, root: Path) -> None:
        self.root, self.base = root, checkout.commit("HEAD")
        checkout.git("clone", "--no-checkout", checkout.ROOT, root)

    def git(self, *arguments: str) -> str:
        identity = "-c", "user.name=drill", "-c", "user.email=drill@example.com"
        return checkout.git(*identity, "-c", "commit.gpgsign=false", *arguments, cwd=self.root)

    def reset(self) -> None:
        self.git("checkout", "--force", "--detach", self.base)

    def commit(self, *planted: Fault) -> str:
        for fault in planted:
            fault.plant(self.root)
        message = ", ".join(fault.name for fault in planted) or "no change"
        self.git("commit", "--all", "--allow-empty", "--no-verify", "--message", message)
        return self.git("rev-parse", "HEAD")

    def run(self, *arguments: Any) -> subprocess.CompletedProcess[str]:
        command = [sys.executable, "-m", *arguments]
        done = subprocess.run(command, cwd=self.root, stdout=subprocess.PIPE, text=True)
        print(done.stdout, file=sys.stderr, flush=True)
        return done

    def check(self, bench: str) -> dict[str, Any]:
        report = self.root / ".asv-report.json"
        done = self.run(
            "history.check", "--base", self.base, f"--bench={bench}", "--output", report
        )
        found = json.loads(report.read_text() or "{}") if report.exists() else {}
        if not found or done.returncode != bool(found["findings"]):
            raise Refusal(f"the check gave no verdict, and exited with {done.returncode}")
        return found

    def plain_asv(self, bench: str) -> list[str]:
        """The rows that plain `asv continuous` marks as worse."""
        done = self.run("asv", "continuous", f"--bench={bench}", self.base, "HEAD")
        worse = [row for row in done.stdout.splitlines() if row.startswith(("| +", "| !"))]
        if done.returncode != bool(worse):
            raise Refusal(f"asv continuous gave no verdict, and exited with {done.returncode}")
        return [" ".join(row.replace("|", " ").split()) for row in worse]


def _false_alarms(trial: str, report: dict[str, Any], harmed: set[str]) -> Outcome:
    alarms = [row["series"] for row in report["findings"] if row["op"] not in harmed]
    counts = f"{len(alarms)} in {report['series']} series; {report['dismissed']} did not repeat"
    return Outcome(trial, not alarms, "; ".join([counts, *alarms]))


def planted_faults(clone: Clone, chosen: list[Fault], bench: str) -> Iterator[Outcome]:
    clone.reset()
    clone.commit(*chosen)
    report = clone.check(bench)
    for fault in chosen:
        own = [row for row in report["findings"] if row["op"] == fault.op]
        named = [row for row in own if row["fault"].startswith(fault.verdict)]
        detail = "{op}: {fault}{remark}".format(**(named or own)[0]) if own else "not seen"
        yield Outcome(fault.name, bool(named), detail)
    harmed = {op for fault in chosen for op in (fault.op, *fault.also_harms)}
    yield _false_alarms("false alarms beside the faults", report, harmed)


def identical_code(clone: Clone, comparisons: int, bench: str) -> Iterator[Outcome]:
    clone.reset()
    clone.commit()
    for number in range(1, comparisons + 1):
        yield _false_alarms(f"false alarms, identical code {number}", clone.check(bench), set())


def cpu_time(clone: Clone, bench: str) -> Iterator[Outcome]:
    """A threefold slowdown must fail both `make check` and plain asv."""
    chosen = [fault for fault in faults.cpu_slowdowns() if re.search(bench, fault.op)]
    families = {fault.name: fault.op.partition(".")[0] for fault in chosen}
    loops = rf"^({'|'.join(families.values())})\.CpuLoop"
    yield from planted_faults(clone, chosen, loops.removeprefix("^"))
    worse = clone.plain_asv(loops)
    for name, family in families.items():
        own = [row for row in worse if f" {family}.CpuLoop" in row]
        yield Outcome(f"plain asv: {name}", bool(own), own[0] if own else "not seen")


def plain_false_alarms(clone: Clone, comparisons: int, bench: str) -> Iterator[Outcome]:
    """Counts them. It cannot fail the drill: plain asv measures no suspect again."""
    clone.reset()
    clone.commit()
    alarms = [clone.plain_asv(bench) for _ in range(comparisons)]
    count = f"in {sum(map(bool, alarms))} of {comparisons} comparisons"
    detail = "; ".join([count, *(row for rows in alarms for row in rows)])
    yield Outcome("false alarms of plain asv (counted only)", True, detail)


def bisection(clone: Clone, chosen: list[Fault], has_gpu: bool) -> Iterator[Outcome]:
    op, pattern = _HUNTS[has_gpu]
    fault = next(each for each in chosen if each.op == op)
    clone.reset()
    changes = [()] * _HARMLESS_BEFORE + [(fault,)] + [()] * _HARMLESS_AFTER
    culprit = [clone.commit(*planted) for planted in changes][_HARMLESS_BEFORE][:8]
    log = clone.run("asv", "find", f"{clone.base}..HEAD", pattern).stdout
    found = "".join(re.findall(r"Greatest regression found: (\w+)", log))
    where = "the planted commit" if found == culprit else f"{found or 'nothing'}, not {culprit},"
    yield Outcome(f"asv find: {fault.name}", found == culprit, f"{where} among {len(changes)}")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m history.drill", description=__doc__)
    add = parser.add_argument
    add("--only", choices=_PARTS + _EXTRA_PARTS, action="append", help="may be repeated")
    add("--comparisons", type=int, choices=range(1, 11), default=3, metavar="1..10")
    add("--bench", default="", metavar="REGEX", help="compare only the series that match")
    options = parser.parse_args(argv)
    checkout.require_committed_source()
    register.register()
    has_gpu = machine.default_device().type == "cuda"
    if has_gpu and "cpu-time" in (options.only or ()):
        raise Refusal("--only cpu-time needs a machine without a GPU; set CUDA_VISIBLE_DEVICES=")
    chosen = [fault for fault in faults.every_fault() if has_gpu or not fault.needs_gpu]

    outcomes: list[Outcome] = []
    with tempfile.TemporaryDirectory() as folder:
        clone = Clone(Path(folder).resolve())
        parts = {
            "faults": planted_faults(clone, chosen, options.bench),
            "identical": identical_code(clone, options.comparisons, options.bench),
            "find": bisection(clone, chosen, has_gpu),
            "cpu-time": cpu_time(clone, options.bench),
            "plain": plain_false_alarms(clone, options.comparisons, options.bench),
        }
        try:
            for part in options.only or _PARTS:
                outcomes.extend(parts[part])
        finally:
            print(f"The drill at {clone.base[:8]}, on {machine.series_facts()['device']}\n")
            rows = [(trial, "yes" if ok else "**no**", detail) for trial, ok, detail in outcomes]
            print(verdict.table(rows, ("trial", "passed", "what was reported")))
    return int(not all(each.has_passed for each in outcomes))


if __name__ == "__main__":
    checkout.exit_with(main)
