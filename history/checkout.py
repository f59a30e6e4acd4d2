"""Runs git and asv in this checkout."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

ROOT = Path(__file__).resolve().parents[1]


class Refusal(Exception):
    """A fault that the user can mend, and that needs no traceback."""


def git(*arguments: Any, cwd: Path = ROOT, **variables: str) -> str:
    command, environment = ["git", *map(str, arguments)], os.environ | variables
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise Refusal(f"{' '.join(command)} failed: {done.stderr.strip()}")
    return done.stdout.strip()


def find_commit(name: str) -> str | None:
    try:
        return git("rev-parse", "--verify", "--end-of-options", f"{name}^{{commit}}")
    except Refusal:
        return None


def commit(*names: str) -> str:
    """The first of the names that exists."""
    for found in filter(None, map(find_commit, names)):
        return found
    raise Refusal(f"expected a commit, but git knows no {' or '.join(names)}")


def require_committed_source() -> None:
    if git("status", "--porcelain", "--", "src"):
        raise Refusal("src/ has uncommitted changes, and only commits are measured; commit them")


def asv(command: str, *arguments: Any, **settings: Any) -> int:
    """With these settings in place of those in asv.conf.json. Its log goes to standard error."""
    configuration = json.loads((ROOT / "asv.conf.json").read_text()) | settings
    # asv works in the folder of its configuration.
    with tempfile.NamedTemporaryFile("w", prefix=".asv-", suffix=".json", dir=ROOT) as file:
        json.dump(configuration, file, default=str)
        file.flush()
        line = [sys.executable, "-m", "asv", command, "--config", file.name, *map(str, arguments)]
        return subprocess.run(line, cwd=ROOT, stdout=sys.__stderr__).returncode


def exit_with(main: Callable[[], int | None]) -> NoReturn:
    try:
        sys.exit(main())
    except Refusal as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
