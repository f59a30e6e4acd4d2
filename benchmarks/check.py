"""Runs `asv continuous` on fresh results, adds what asv cannot see, and prints the verdict."""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from asv.results import Results

from benchmarks.compare import FAMILIES
from benchmarks.harness import register, verdict

_CHECKOUT = Path(__file__).parents[1]


def _git(*arguments: str) -> str:
    done = subprocess.run(["git", *arguments], cwd=_CHECKOUT, capture_output=True, text=True)
    return done.stdout.strip()


def _commit(*names: str) -> str:
    """The first of the names that exists."""
    for name in names:
        if found := _git("rev-parse", "--quiet", "--verify", f"{name}^{{commit}}"):
            return found
    raise ValueError(f"expected a commit, but git knows no {' or '.join(names)}")


def _measure(base: str, head: str, selection: str) -> list[verdict.Series]:
    """Stored results never take part: asv would compare them with the new ones."""
    settings = json.loads((_CHECKOUT / "asv.conf.json").read_text())
    with (
        tempfile.TemporaryDirectory() as results,
        # asv works in the folder of its configuration.
        tempfile.NamedTemporaryFile("w", prefix=".asv-", suffix=".json", dir=_CHECKOUT) as file,
    ):
        json.dump(settings | {"results_dir": results}, file)
        file.flush()
        options = ["--config", file.name, "--record-samples", "--bench", selection, base, head]
        command = [sys.executable, "-m", "asv", "continuous", *options]
        subprocess.run(command, cwd=_CHECKOUT, stdout=sys.stderr)
        paths = (
            next(Path(results).glob(f"*/{commit[:8]}-*.json"), None) for commit in (base, head)
        )
        return [verdict.series_in(Results.load(str(path))) if path else {} for path in paths]


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.check", description=__doc__)
    parser.add_argument("family", nargs="?", choices=FAMILIES, help="default: every family")
    parser.add_argument("--base", help="default: main, or else origin/main")
    parser.add_argument("--bench", default="", metavar="REGEX", help="only the series that match")
    options = parser.parse_args(argv)
    try:
        base = _commit(options.base) if options.base else _commit("main", "origin/main")
        head = _commit("HEAD")
    except ValueError as error:
        parser.error(str(error))
    if _git("status", "--porcelain", "--", "src"):
        parser.error("src/ has uncommitted changes, which asv would not measure; commit them first")

    register.register()
    family = f"{options.family}\\." if options.family else ""
    before, after = _measure(base, head, f"^{family}.*(?:{options.bench})")
    findings = verdict.findings(before, after)
    print(verdict.markdown(findings, f"{head[:8]} against {base[:8]}", len(verdict.ran(after))))
    return int(bool(findings))


if __name__ == "__main__":
    sys.exit(main())
