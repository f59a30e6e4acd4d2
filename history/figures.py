"""Writes the README's tables from the newest snapshot of the peers in the shipped history."""

from __future__ import annotations

import argparse
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from history import checkout, standings, store, verdict
from history.checkout import Refusal
from history.standings import GPU, LATENCY, STOCK_MODELS, WALL, Snapshot

README = checkout.ROOT / "README.md"
_MODELS = "models"
# A smaller difference is within the timers' noise.
_LEAST_LOSS = 1.03
_CLOCKS = {GPU: "GPU time", WALL: "wall time", LATENCY: "latency"}
Cases = Sequence[dict[str, Any]]


def newest(folder: Path) -> tuple[Snapshot, Cases]:
    """The tracked cases' snapshot at the newest commit that has one, and the cases of its parts."""
    for run in sorted(store.runs([folder]), key=lambda run: -run["date"]):
        machine, commit = folder / run["params"]["machine"], run["commit_hash"]
        if (path := machine / store.snapshot_name(commit)).exists():
            parts = map(store.load_snapshot, sorted(machine.glob(store.snapshot_name(commit, "*"))))
            return store.load_snapshot(path), [case for part in parts for case in part["cases"]]
    raise Refusal(f"expected a snapshot of the peers in {folder}; `make peers` stores one")


def _names(peers: Iterable[str]) -> str:
    return "; ".join(sorted(set(peers), key=str.lower))


def _kernels(tracked: Snapshot) -> str:
    rows = []
    for family, cells in standings.speedups(tracked).items():
        own = (case for case in tracked["cases"] if case["family"] == family)
        if family != _MODELS:
            rows.append((family, *cells, _names(peer for case in own for peer in case["peers"])))
    return verdict.table(rows, ("kernels", *standings.SPEEDUP_HEADERS, "peers"))


def _over_quickest(cases: Iterable[dict[str, Any]]) -> tuple[str, str]:
    """The speed-up over each case's quickest peer, by GPU time if it has one, and their names."""
    bests = (standings.best_peer(case, GPU) or standings.best_peer(case, WALL) for case in cases)
    found = [best for best in bests if best]
    speedup = standings.cell(standings.standing(ratio for ratio, _ in found))
    return speedup, _names(peer for _, peer in found)


def _with_stock_alone(case: dict[str, Any]) -> dict[str, Any]:
    stock = {name: times for name, times in case["peers"].items() if name in STOCK_MODELS}
    return case | {"peers": stock}


def _models(cases: Cases) -> str:
    by_model = defaultdict(list)
    for case in cases:
        if case["family"] == _MODELS and case["peers"]:
            by_model[case["runs_on"], standings.op(case)].append(case)
    rows = []
    for (family, op), own in sorted(by_model.items()):
        over_stock, _ = _over_quickest(map(_with_stock_alone, own))
        rows.append((f"`{op}`", family, over_stock, *_over_quickest(own)))
    headers = "whole model", "family", "over the stock model", "over the quickest peer", "which is"
    return verdict.table(rows, headers) if rows else ""


def _losses(cases: Cases) -> str:
    """For each op and each peer that beats it somewhere, the worst case."""
    by_kind = defaultdict(list)
    for case in {tuple(case["key"]): case for case in cases}.values():
        for peer, times in case["peers"].items():
            clocks = _CLOCKS.keys() & times.keys() & case["ours"].keys()
            if ratios := [(case["ours"][clock] / times[clock], clock) for clock in clocks]:
                by_kind[standings.op(case), peer].append((*max(ratios), " ".join(case["key"])))
    rows = []
    for (op, peer), found in sorted(by_kind.items(), key=lambda item: -max(item[1])[0]):
        if lost := sum(ratio > _LEAST_LOSS for ratio, *_ in found):
            ratio, clock, name = max(found)
            worst = f"{ratio:.2f}\N{MULTIPLICATION SIGN} the {_CLOCKS[clock]}"
            where = name.removeprefix(op).strip()
            rows.append((f"`{op}`", peer, f"{lost} of {len(found)}", worst, where))
    return verdict.table(rows, ("op", "loses to", "in cases", "at worst", "on")) if rows else ""


def tables(tracked: Snapshot, parts: Cases) -> dict[str, str]:
    """By the name that marks each one's place."""
    device, torch = tracked["facts"]["device"].replace("_", " "), tracked["facts"]["torch"]
    versions = ", ".join([f"torch {torch}", *map(" ".join, tracked["packages"].items())])
    return {
        "source": f"Stored at `{tracked['commit'][:7]}` on one {device}, with {versions}.",
        "models": _models(parts),
        "kernels": _kernels(tracked),
        "losses": _losses([*tracked["cases"], *parts]),
    }


def filled(page: str, texts: dict[str, str]) -> str:
    for name, text in texts.items():
        start, end = f"<!-- {name}: written by make docs -->\n", "<!-- end -->"
        if not (place := re.search(f"{start}(.*?){end}", page, re.DOTALL)):
            raise Refusal(f"expected the lines {start.strip()} and {end} in {README.name}")
        page = page[: place.start(1)] + (text and f"\n{text}\n\n") + page[place.end(1) :]
    return page


def main(argv: Sequence[str] | None = None) -> None:
    argparse.ArgumentParser(prog="python -m history.figures", description=__doc__).parse_args(argv)
    page = filled(README.read_text(encoding="utf-8"), tables(*newest(store.SHIPPED)))
    README.write_text(page, encoding="utf-8")


if __name__ == "__main__":
    checkout.exit_with(main)
