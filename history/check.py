"""Runs `asv continuous` on fresh results, adds what asv cannot see, and prints the verdict."""

from __future__ import annotations

import argparse
import json
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks.harness import selection, suite
from history import accepted, asv_compat, checkout, register, series, store, verdict
from history.checkout import Refusal
from history.series import Name, Series
from history.verdict import Finding

_REPEATS = 2
_MAX_ENTRIES = 8
_TO_ACCEPT = Path(".asv", "to-accept.toml")


class Comparison(NamedTuple):
    device: str
    before: Series
    after: Series


def _finished_runs(folder: Path, patterns: Sequence[str]) -> Iterator[asv_compat.Run]:
    names = asv_compat.names(asv_compat.load_suite(folder))
    wanted = {name.benchmark for name in names if selection.includes(patterns, str(name))}
    for path in folder.glob(store.RESULTS):
        if wanted <= store.load(path)["results"].keys():
            yield store.load_results(path)


def measure(base: str, head: str, patterns: Sequence[str]) -> dict[str, Comparison]:
    """By environment. Stored results never take part: asv would compare them with the new ones."""
    with tempfile.TemporaryDirectory() as name:
        folder, sides = Path(name), {}
        options = ["--record-samples", "--show-stderr", *(f"--bench={each}" for each in patterns)]
        checkout.asv("continuous", *options, base, head, results_dir=folder)
        for run in _finished_runs(folder, patterns) if any(folder.glob(store.RESULTS)) else ():
            if run["commit_hash"] == base != head and asv_compat.never_started(run):
                raise Refusal(f"the base {base[:8]} could not be built or run; give another --base")
            values = asv_compat.read(run, asv_compat.load_suite(folder))
            sides[run["env_name"], run["commit_hash"]] = values, run["params"].get("device", "")
    found = {}
    for name in asv_compat.environment_names():
        if (name, base) not in sides or (name, head) not in sides:
            raise Refusal("nothing was measured: asv failed, or no series matches")
        (before, _), (after, device) = sides[name, base], sides[name, head]
        if not before and not after:
            raise Refusal("nothing was measured: no selected series runs on this machine")
        found[name] = Comparison(device, before, after)
    return found


def expected(patterns: Sequence[str]) -> tuple[list[Name], list[Name]]:
    """A series of each case that HEAD must run here, and of each excused for want of Triton."""
    # Every case has one of these. Other tracks may not apply to it, as `out=` to an op in place.
    signs_of_life, found = (series.RIGHT, series.SPILLS), ([], [])
    for cls, case, tracks in suite.selected(patterns):
        for track in filter(signs_of_life.__contains__, tracks):
            name = Name.of(f"{cls.prefix()}.{track}", map(repr, case.key))
            found[cls.venue.lacks_triton()].append(name)
    return found


def confirmed(found: dict[str, list[Finding]], base: str, head: str) -> dict[str, list[Finding]]:
    """Among hundreds of timings, some rise by chance. A regression rises every time."""
    for _ in range(_REPEATS):
        suspects = {each.name for own in found.values() for each in own if each.may_be_noise}
        if not suspects:
            break
        again = measure(base, head, [selection.exactly(str(name)) for name in sorted(suspects)])
        found = dict(found)
        for environment, (_, before, after) in again.items():
            # Only a good value on both sides clears a suspect.
            cleared = {
                name
                for name in suspects & before.keys() & after.keys()
                if None not in (before[name].median, after[name].median)
                and not verdict.has_risen(name, before[name], after[name])
            }
            own = found[environment]
            found[environment] = [f for f in own if not (f.may_be_noise and f.name in cleared)]
    return found


def _base(name: str | None, head: str) -> str:
    """Where HEAD left that branch: what the branch has gained since is not HEAD's loss."""
    if name:
        named = checkout.commit(name)
        common = checkout.merge_base(head, named)
        return named if common in (None, head) else common
    checkout.commit("main", "origin/main")
    tips = filter(None, map(checkout.find_commit, ("main", "origin/main")))
    if common := checkout.merge_base(head, *tips):
        return common
    raise Refusal("HEAD and main have no common commit here; git fetch --unshallow, or give --base")


def _notes(comparison: Comparison, dismissed: int, excused: list[Name]) -> Iterator[str]:
    _, before, after = comparison
    unknown = [
        n for n, v in before.items() if v.median is None and after.get(n, v).median is not None
    ]
    counts = {
        "Timings that rose once but not when measured again": dismissed,
        "Series that failed on the base, and so had nothing to compare with": len(unknown),
        "Cases left out, because spills and simulated errors need Triton": sum(
            name not in after for name in excused
        ),
    }
    yield from (f"{text}: {count}." for text, count in counts.items() if count)


def _how_to_accept(templates: list[str]) -> Iterator[str]:
    if not templates:
        return
    yield "If a rise is deliberate, add its entry to `benchmarks/accepted.toml` with the reason:"
    yield "```toml\n" + "\n\n".join(templates[:_MAX_ENTRIES]) + "\n```"
    if len(templates) > _MAX_ENTRIES:
        (checkout.ROOT / _TO_ACCEPT).write_text("\n\n".join(templates) + "\n", "utf-8")
        yield f"All {len(templates)} entries are in `{_TO_ACCEPT}`."


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m history.check", description=__doc__)
    add = parser.add_argument
    add("family", nargs="?", help="a module of benchmarks/; default: every one")
    add("--base", help="default: main, or else origin/main; HEAD is compared with the merge base")
    add("--bench", type=selection.pattern, default="", metavar="REGEX", help="only these series")
    add("--uncommitted", action="store_true", help="measure the working tree in place of HEAD")
    add("--output", type=argparse.FileType("w"), metavar="FILE.json", help="save every finding")
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> int:
    options = _parse(argv)
    if not options.uncommitted:
        checkout.require_committed_source("commit them, or pass --uncommitted")
    head = checkout.commit("HEAD")
    base = _base(options.base, head)
    if options.uncommitted:
        head = checkout.commit_of(checkout.ROOT, head, "Uncommitted edits") or head
    described = asv_compat.discover()
    families = sorted({Name(benchmark).family for benchmark in described})
    if options.family not in (None, *families):
        raise Refusal(
            f"expected one of {', '.join(families)} as the family, got {options.family!r}"
        )
    entries = accepted.load(described)

    host = register.register()
    family = f"(?={options.family}\\.)" if options.family else ""
    patterns = [f"^{family}.*(?:{options.bench})"]
    comparisons = measure(base, head, patterns)
    required, excused = expected(patterns)
    suspected, excuses = {}, {}
    for environment, (device, before, after) in comparisons.items():
        every = verdict.findings(before, after, required)
        excuses[environment] = {
            f.name: (f, entry)
            for f in every
            if (
                entry := accepted.covering(entries, f.name, f.after, device, verdict.factor(f.name))
            )
        }
        suspected[environment] = [f for f in every if f.name not in excuses[environment]]
    found = confirmed(suspected, base, head)

    parts, templates = [], []
    # An environment with a regression goes first, so that the first line is true of them all.
    for environment in sorted(comparisons, key=lambda each: not found[each]):
        comparison, own = comparisons[environment], found[environment]
        where = f"{host}, {environment}" if len(comparisons) > 1 else host
        scope = f"{len(comparison.after)} series on {where}: {head[:8]} against {base[:8]}"
        parts.append(verdict.markdown(own, scope))
        parts += [
            f"Accepted: `{name}` at {series.shown(finding.after)}. {entry.reason}"
            for name, (finding, entry) in excuses[environment].items()
        ]
        parts += _notes(comparison, len(suspected[environment]) - len(own), excused)
        templates += [
            accepted.template(each.name, each.after, comparison.device)
            for each in own
            if each.is_rise and accepted.can_accept(each.name, each.after)
        ]
    print(*parts, *_how_to_accept(templates), sep="\n\n")

    rows = [
        {"op": f.name.op, "fault": f.fault, "remark": f.remark, "series": str(f.name)}
        for own in found.values()
        for f in own
    ]
    if options.output:
        count = sum(len(each.after) for each in comparisons.values())
        dismissed = sum(map(len, suspected.values())) - len(rows)
        with options.output as file:
            json.dump({"series": count, "dismissed": dismissed, "findings": rows}, file)
    return int(bool(rows))


if __name__ == "__main__":
    checkout.exit_with(main)
