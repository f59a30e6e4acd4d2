"""Stores a snapshot for the site: the tracked cases beside their peers, and each kernel's size.

Neither is an asv series, because a peer's release or one more register is no regression.
"""

from __future__ import annotations

import argparse
import json
import re
import sys
import tempfile
from collections.abc import Sequence
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Any

from benchmarks import compare, kernels
from benchmarks.harness import machine
from benchmarks.harness.case import FLOOR, OURS, STOCK, Unsupported
from history import checkout, register, store
from history.checkout import Refusal
from history.standings import Snapshot, headline

_PACKAGES = (
    *("flashinfer-python", "liger-kernel", "vllm", "sgl-kernel"),
    *("humming-kernels", "mamba-ssm", "sparsevlm"),
)


def _medians(case: dict[str, Any]) -> dict[str, Any]:
    rows = case["rows"]
    times = {
        name: {clock: timing["median"] for clock, timing in row["timings"].items()}
        for name, row in rows.items()
        if row["timings"]
    }
    is_rival = {n: n == STOCK or (n != OURS and not rows[n]["is_yardstick"]) for n in times}
    rivals = {name: each for name, each in times.items() if is_rival[name]}
    own = {"ours": times.get(OURS, {}), "floor": times.get(FLOOR, {}), "peers": rivals}
    return {"family": case["family"], "runs_on": case["runs_on"], "key": case["case"], **own}


def take(compare_flags: Sequence[str], part: str | None = None) -> Snapshot:
    flags = ["--tracked"] * (not part) + ["--backend", "source", *compare_flags]
    with tempfile.NamedTemporaryFile() as file, redirect_stdout(sys.stderr):
        compare.main(["--output", file.name, *flags])
        cases = list(map(_medians, json.load(file)["cases"]))
    versions = {name: machine.package_version(name) for name in _PACKAGES}
    snapshot = {
        "commit": checkout.commit("HEAD"),
        "facts": machine.asv_facts(),
        "packages": {name: version for name, version in versions.items() if version != "none"},
        "cases": cases,
        "kernels": [],
    }
    with suppress(Unsupported):
        snapshot["kernels"] = [] if part else kernels.rows()
    return snapshot


def _part_name(text: str) -> str:
    if not re.fullmatch(r"\w{1,40}", text, re.ASCII):
        raise argparse.ArgumentTypeError(f"expected up to 40 letters, digits or _, got {text!r}")
    return text


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m history.peers", description=__doc__)
    parser.epilog = "Other arguments go to benchmarks.compare."
    parser.add_argument("--store", type=Path, default=store.OWN, help="default: .asv/history")
    purpose = "store compare's own cases under this name, not the tracked ones"
    parser.add_argument("--part", type=_part_name, metavar="NAME", help=purpose)
    options, compare_flags = parser.parse_known_args(argv)
    checkout.require_committed_source()
    name = Path(register.register(), store.snapshot_name(checkout.commit("HEAD"), options.part))
    with store.every_store() as stores:
        stored = [folder / name for folder in (options.store, *stores) if (folder / name).exists()]
        snapshot = store.load_snapshot(stored[0]) if stored else take(compare_flags, options.part)
    if wrong := [" ".join(case["key"]) for case in snapshot["cases"] if not case["ours"]]:
        raise Refusal(f"nothing was stored, because fastkern is wrong in {', '.join(wrong)}")
    store.add_packed(options.store / name, snapshot)
    print(headline(store.load(options.store / name)))


if __name__ == "__main__":
    checkout.exit_with(main)
