"""Narrows one series' regression to one commit, and stores every measurement that it takes."""

from __future__ import annotations

import argparse
import itertools
from collections.abc import Sequence

from benchmarks.harness import selection
from history import asv_compat, checkout, record, register, series, store, verdict
from history.checkout import Refusal
from history.series import RIGHT, SHARE, Value


class Probe:
    """One series on this machine, from the stores or else measured."""

    def __init__(self, text: str, environment: str | None) -> None:
        self.suite = asv_compat.discover()
        try:
            self.name = series.find(text, asv_compat.names(self.suite))
        except ValueError as error:
            raise Refusal(str(error)) from error
        known = asv_compat.environment_names()
        if (environment or known[0]) not in known or (len(known) > 1 and not environment):
            raise Refusal(f"--environment expected one of {', '.join(known)}, got {environment!r}")
        self.place = register.register(), environment or known[0]
        # With these two, the site can tell a wrong result from a large error.
        names = self.name, self.name.of_track(RIGHT), self.name.of_track(SHARE)
        self.pattern = "|".join(selection.exactly(str(name)) for name in dict.fromkeys(names))
        self.values: dict[str, Value | None] = {}
        self._read_stores()

    def _read_stores(self) -> None:
        with store.every_store() as stores:
            for run in store.runs(stores):
                if asv_compat.place(run) != self.place:
                    continue
                value = asv_compat.read(run, self.suite).get(self.name)
                if value or self.pattern in (asv_compat.selection(run) or ()):
                    self.values[run["commit_hash"]] = value

    def can_measure(self, commit: str) -> bool:
        if commit not in self.values and record.measure(commit, store.OWN, self.pattern):
            self._read_stores()
        known = commit in self.values
        shown = series.shown(self.values[commit]) if known else "could not be measured"
        print(f"{commit[:8]} {shown}", flush=True)
        return known

    def has_regressed(self, good: str, bad: str) -> bool:
        old, new = self.values[good], self.values[bad]
        return _is_number(old) and (not _is_number(new) or verdict.has_risen(self.name, old, new))


def _is_number(value: Value | None) -> bool:
    return bool(value) and value.median is not None


def _is_bad(value: Value | None, good: Value, bad: Value | None) -> bool | None:
    """Whether the value is nearer the bad end's. None if it is like neither."""
    if not _is_number(bad):
        return not _is_number(value)
    return value.median > (good.median + bad.median) / 2 if _is_number(value) else None


def _ends(probe: Probe, revisions: str | None) -> tuple[str, str]:
    if revisions:
        good, dots, bad = revisions.partition("..")
        if not dots:
            raise Refusal(f"expected a range such as GOOD..BAD, got {revisions!r}")
        return checkout.commit(good), checkout.commit(bad or "HEAD")
    measured = [each for each in checkout.first_parents("HEAD") if each in probe.values]
    for bad, good in itertools.pairwise(measured):
        if probe.has_regressed(good, bad):
            return good, bad
    raise Refusal(f"this machine has stored no rise of {probe.name}; give a range, GOOD..BAD")


def narrow(probe: Probe, good: str, bad: str) -> list[str]:
    """The commits that may be to blame: one, unless some before it cannot be measured."""
    line = checkout.first_parents(bad)
    if good not in line[1:]:
        raise Refusal(f"expected {good[:8]} among the first parents of {bad[:8]}")
    line = line[line.index(good) :: -1]
    if not all(map(probe.can_measure, (good, bad))) or not probe.has_regressed(good, bad):
        raise Refusal(f"{probe.name} does not get worse from {good[:8]} to {bad[:8]} here")
    left, ends = list(line), (probe.values[good], probe.values[bad])
    while len(left) > 2:
        middle = len(left) // 2
        commit = left[middle]
        is_bad = _is_bad(probe.values[commit], *ends) if probe.can_measure(commit) else None
        if is_bad is None:
            del left[middle]
        else:
            left = left[: middle + 1] if is_bad else left[middle:]
    return line[line.index(left[0]) + 1 : line.index(left[1]) + 1]


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m history.bisect", description=__doc__)
    add = parser.add_argument
    add("series", help="as the verdict and the site print it")
    add("range", nargs="?", metavar="GOOD..BAD", help="default: around its latest stored rise")
    add("--environment", help="which one, if asv.conf.json has a matrix")
    options = parser.parse_args(argv)
    store.require_sound(store.OWN)
    probe = Probe(options.series, options.environment)
    *others, last = narrow(probe, *_ends(probe, options.range))
    print("It came with one of these:" if others else "It came with this commit:")
    print(checkout.git("log", "--no-walk=unsorted", "--format=%h %s", "--abbrev=8", *others, last))
    return int(bool(others))


if __name__ == "__main__":
    checkout.exit_with(main)
