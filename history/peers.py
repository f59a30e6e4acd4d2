"""Stores a snapshot for the site: the tracked cases beside their peers, and each kernel's size.

Neither is an asv series, because a peer's release or one more register is no regression.
"""

from __future__ import annotations

import argparse
import json
import sys
import tempfile
from collections.abc import Sequence
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Any

from benchmarks import compare, kernels
from benchmarks.harness import machine
from benchmarks.harness.case import FLOOR, OURS, Unsupported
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
    rivals = {n: each for n, each in times.items() if n != OURS and not rows[n]["is_yardstick"]}
    own = {"ours": times.get(OURS, {}), "floor": times.get(FLOOR, {}), "peers": rivals}
    return {"family": case["family"], "key": case["case"], **own}


def take(compare_flags: Sequence[str]) -> Snapshot:
    with tempfile.NamedTemporaryFile() as file, redirect_stdout(sys.stderr):
        compare.main(["--tracked", "--backend", "source", "--output", file.name, *compare_flags])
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
        snapshot["kernels"] = kernels.rows()
    return snapshot


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m history.peers", description=__doc__)
    parser.epilog = "Other arguments go to benchmarks.compare."
    parser.add_argument("--store", type=Path, default=store.OWN, help="default: .asv/history")
    options, compare_flags = parser.parse_known_args(argv)
    checkout.require_committed_source()
    name = Path(register.register(), f"{checkout.commit('HEAD')[:8]}.peers.gz")
    with store.every_store() as stores:
        stored = [folder / name for folder in (options.store, *stores) if (folder / name).exists()]
        snapshot = store.load_snapshot(stored[0]) if stored else take(compare_flags)
    if wrong := [" ".join(case["key"]) for case in snapshot["cases"] if not case["ours"]]:
        raise Refusal(f"nothing was stored, because fastkern is wrong in {', '.join(wrong)}")
    store.add_packed(options.store / name, snapshot)
    print(headline(store.load(options.store / name)))


if __name__ == "__main__":
    checkout.exit_with(main)
