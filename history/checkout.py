"""Runs git and asv in this checkout."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, NoReturn

import json5

ROOT = Path(__file__).resolve().parents[1]
_IDENTITY = {
    f"GIT_{role}_{field}": value
    for role in ("AUTHOR", "COMMITTER")
    for field, value in (("NAME", "fastkern history"), ("EMAIL", "history@example.com"))
}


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


def first_parents(revisions: str) -> list[str]:
    """Newest first."""
    return git("rev-list", "--first-parent", "--end-of-options", revisions, "--").split()


def merge_base(*commits: str) -> str | None:
    try:
        return git("merge-base", *commits)
    except Refusal:
        return None


def commit_of(folder: Path, parent: str | None, message: str, *add_flags: str) -> str | None:
    """A commit of the folder, on no branch. None if nothing changed. The index stays as it is."""
    with tempfile.TemporaryDirectory() as scratch:
        place = {"GIT_DIR": git("rev-parse", "--absolute-git-dir"), "GIT_WORK_TREE": str(folder)}
        place["GIT_INDEX_FILE"] = f"{scratch}/index"
        git("add", "--all", *add_flags, cwd=folder, **place)
        tree = git("write-tree", cwd=folder, **place)
    if not any(folder.iterdir()) or (parent and tree == git("rev-parse", f"{parent}^{{tree}}")):
        return None
    parents = ["-p", parent] if parent else []
    return git("commit-tree", "--no-gpg-sign", *parents, "-m", message, tree, **_IDENTITY)


def require_committed_source(advice: str = "commit them") -> None:
    if git("status", "--porcelain", "--", "src"):
        raise Refusal(f"src/ has uncommitted changes, and only commits are measured; {advice}")


def asv(command: str, *arguments: Any, log: IO[str] | None = None, **settings: Any) -> int:
    """With these settings in place of asv.conf.json's. It logs to `log`, or standard error."""
    # asv allows comments in its configuration.
    configuration = json5.loads((ROOT / "asv.conf.json").read_text("utf-8-sig")) | settings
    if "results_dir" in settings:
        configuration["read_every_store"] = False
    # asv works in the folder of its configuration.
    with tempfile.NamedTemporaryFile("w", prefix=".asv-", suffix=".json", dir=ROOT) as file:
        json.dump(configuration, file, default=str)
        file.flush()
        line = [sys.executable, "-m", "asv", command, "--config", file.name, *map(str, arguments)]
        return subprocess.run(line, cwd=ROOT, stdout=log or sys.__stderr__, stderr=log).returncode


def exit_with(main: Callable[[], int | None]) -> NoReturn:
    try:
        sys.exit(main())
    except Refusal as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
