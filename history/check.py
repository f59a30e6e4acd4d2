"""Runs `asv continuous` on fresh results, adds what asv cannot see, and prints the verdict."""

from __future__ import annotations

import argparse
import json
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

from asv.results import Results

from benchmarks.compare import FAMILIES
from benchmarks.harness import machine, measuring, register, suite
from history import checkout, series, verdict
from history.checkout import Refusal
from history.series import Name, Series
from history.verdict import Finding

_REPEATS = 2
# Every case has one of these. Other tracks may not apply to it, as `out=` to an op in place.
_SIGNS_OF_LIFE = (verdict.RIGHT, verdict.SPILLS)


def measure(base: str, head: str, patterns: Sequence[str]) -> list[Series]:
    """Stored results never take part: asv would compare them with the new ones."""
    with tempfile.TemporaryDirectory() as folder:
        options = ["--record-samples", "--show-stderr", *(f"--bench={each}" for each in patterns)]
        checkout.asv("continuous", *options, base, head, results_dir=folder)
        files = [next(Path(folder).glob(f"*/{each[:8]}-*.json"), None) for each in (base, head)]
        sides = [series.read(Results.load(str(file))) for file in files if file]
    if len(sides) < 2 or not any(sides):
        raise Refusal(
            "nothing was measured: asv failed, or no selected series runs on this machine"
        )
    return sides


def expected(patterns: Sequence[str]) -> tuple[list[Name], list[Name]]:
    """A series of each case that HEAD must run here, and of each excused for want of Triton."""
    has_triton = machine.package_version("triton") != "none"
    required, excused = [], []
    for cls, case, tracks in suite.selected(patterns):
        is_required = has_triton or cls.venue not in (measuring.SM_90, measuring.SIMULATORS)
        names = (Name(*cls.prefix().split("."), t, case.key) for t in tracks if t in _SIGNS_OF_LIFE)
        (required if is_required else excused).extend(names)
    return required, excused


def confirmed(found: list[Finding], base: str, head: str) -> list[Finding]:
    """Among hundreds of timings, some rise by chance. A regression rises every time."""
    for _ in range(_REPEATS):
        if suspects := [f"^{re.escape(str(each.name))}$" for each in found if each.may_be_noise]:
            again = {each.name for each in verdict.findings(*measure(base, head, suspects))}
            found = [each for each in found if not each.may_be_noise or each.name in again]
    return found


def _pattern(text: str) -> str:
    try:
        re.compile(text)
    except re.error as error:
        raise argparse.ArgumentTypeError(f"expected a regular expression, got {text!r}") from error
    return text


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m history.check", description=__doc__)
    add = parser.add_argument
    add("family", nargs="?", choices=FAMILIES, help="default: every family")
    add("--base", help="default: main, or else origin/main")
    add("--bench", type=_pattern, default="", metavar="REGEX", help="only the series that match")
    add("--output", type=argparse.FileType("w"), metavar="FILE.json", help="save every finding")
    options = parser.parse_args(argv)
    base = checkout.commit(*([options.base] if options.base else ["main", "origin/main"]))
    head = checkout.commit("HEAD")
    checkout.require_committed_source()

    host = register.register()
    family = f"(?={options.family}\\.)" if options.family else ""
    patterns = [f"^{family}.*(?:{options.bench})"]
    before, after = measure(base, head, patterns)
    required, excused = expected(patterns)
    suspected = verdict.findings(before, after, required)
    found = confirmed(suspected, base, head)
    scope = f"{len(after)} series on {host}: {head[:8]} against {base[:8]}"
    print(verdict.markdown(found, scope))
    if dismissed := len(suspected) - len(found):
        print(f"\nTimings that rose once but not when measured again: {dismissed}.")
    if unmeasured := sum(name not in after for name in excused):
        print(f"\nCases left out, because spills and simulated errors need Triton: {unmeasured}.")
    if options.output:
        rows = [
            {"op": f.name.op, "fault": f.fault, "remark": f.remark, "series": str(f.name)}
            for f in found
        ]
        with options.output as file:
            json.dump({"series": len(after), "dismissed": dismissed, "findings": rows}, file)
    return int(bool(found))


if __name__ == "__main__":
    checkout.exit_with(main)
