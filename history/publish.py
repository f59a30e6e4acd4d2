"""Adds this clone's measurements to the remote's results branch, then pushes the site to gh-pages.

No push is forced. One that loses a race starts again from what the winner left.
"""

from __future__ import annotations

import argparse
import random
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from history import checkout, store
from history.checkout import Refusal, git
from history.site import build

PAGES = "gh-pages"
_ATTEMPTS = 10
_IDENTITY = {
    f"GIT_{role}_{field}": value
    for role in ("AUTHOR", "COMMITTER")
    for field, value in (("NAME", "fastkern history"), ("EMAIL", "history@example.com"))
}


def _fetch(remote: str, branch: str) -> str | None:
    """The branch's tip, or None if the remote lacks it. A remote out of reach is an error."""
    if not git("ls-remote", "--heads", remote, f"refs/heads/{branch}"):
        return None
    git("fetch", "--no-tags", remote, f"+refs/heads/{branch}:refs/remotes/{remote}/{branch}")
    return checkout.commit(f"refs/remotes/{remote}/{branch}")


def _commit_of(folder: Path, parent: str | None, message: str) -> str | None:
    """None if nothing changed. The checkout's own index and files stay as they are."""
    with tempfile.TemporaryDirectory() as scratch:
        place = {"GIT_DIR": git("rev-parse", "--absolute-git-dir"), "GIT_WORK_TREE": str(folder)}
        place["GIT_INDEX_FILE"] = f"{scratch}/index"
        git("add", "--all", "--force", cwd=folder, **place)
        tree = git("write-tree", cwd=folder, **place)
    if not any(folder.iterdir()) or (parent and tree == git("rev-parse", f"{parent}^{{tree}}")):
        return None
    parents = ["-p", parent] if parent else []
    return git("commit-tree", "--no-gpg-sign", *parents, "-m", message, tree, **_IDENTITY)


def _update(remote: str, branch: str, make_commit: Callable[[str | None], str | None]) -> None:
    for attempt in range(_ATTEMPTS):
        parent = _fetch(remote, branch)
        if not (commit := make_commit(parent)):
            print(f"{branch} is up to date")
            return
        try:
            git("push", remote, f"{commit}:refs/heads/{branch}")
        except Refusal:
            if _fetch(remote, branch) == parent:
                raise  # Nobody else pushed, so trying again would not help.
            time.sleep(random.uniform(0, attempt))
        else:
            print(f"Pushed {branch}")
            return
    raise Refusal(f"others pushed {branch} first {_ATTEMPTS} times in a row; run this again")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m history.publish", description=__doc__)
    parser.add_argument("--remote", default="origin", help="default: %(default)s")
    parser.add_argument("--branch", default="main", help="whose history to show (default: main)")
    options = parser.parse_args(argv)
    remote = options.remote
    if remote not in git("remote").split():
        raise Refusal(f"--remote expected one of git's remotes, got {remote!r}")
    if git("rev-parse", "--is-shallow-repository") == "true":
        raise Refusal("a shallow clone would publish part of the history; git fetch --unshallow")
    if not _fetch(remote, options.branch):
        raise Refusal(f"--branch expected a branch of {remote}, got {options.branch!r}")
    for path in store.OWN.glob(store.RESULTS):
        store.load_results(path)

    def with_own_results(parent: str | None) -> str | None:
        with store.checked_out(parent) as folder:
            store.copy_missing(store.OWN, folder)
            return _commit_of(folder, parent, "Add measurements")

    def with_new_site(parent: str | None) -> str | None:
        # Fetched after the pages, these are at least as new as all that those show.
        results = _fetch(remote, store.BRANCH)
        _fetch(remote, options.branch)
        with store.checked_out(results) as folder, tempfile.TemporaryDirectory() as scratch:
            html = Path(scratch) / "html"
            build.build([store.SHIPPED, folder], html, f"{remote}/{options.branch}")
            (html / ".nojekyll").touch()
            return _commit_of(html, parent, "Publish the site")

    _update(remote, store.BRANCH, with_own_results)
    _update(remote, PAGES, with_new_site)


if __name__ == "__main__":
    checkout.exit_with(main)
