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


def _fetch(remote: str, branch: str) -> str | None:
    """The branch's tip, or None if the remote lacks it. A remote out of reach is an error."""
    if not git("ls-remote", "--heads", remote, f"refs/heads/{branch}"):
        return None
    git("fetch", "--no-tags", remote, f"+refs/heads/{branch}:refs/remotes/{remote}/{branch}")
    return checkout.commit(f"refs/remotes/{remote}/{branch}")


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
    parser.add_argument("--keep", action="store_true", help="leave the site in .asv/html too")
    options = parser.parse_args(argv)
    remote = options.remote
    if remote not in git("remote").split():
        raise Refusal(f"--remote expected one of git's remotes, got {remote!r}")
    if git("rev-parse", "--is-shallow-repository") == "true":
        raise Refusal("a shallow clone would publish part of the history; git fetch --unshallow")
    if not _fetch(remote, options.branch):
        raise Refusal(f"--branch expected a branch of {remote}, got {options.branch!r}")
    own = store.require_sound(store.OWN)

    def with_own_results(parent: str | None) -> str | None:
        with store.checked_out(parent) as folder:
            for path in own:
                store.add(folder / path.relative_to(store.OWN), path.read_bytes())
            return checkout.commit_of(folder, parent, "Add measurements", "--force")

    def with_new_site(parent: str | None) -> str | None:
        # Fetched after the pages, these are at least as new as all that those show.
        results = _fetch(remote, store.BRANCH)
        _fetch(remote, options.branch)
        with (
            store.checked_out(results, store.BRANCH) as folder,
            tempfile.TemporaryDirectory() as scratch,
        ):
            html = store.HTML if options.keep else Path(scratch) / "html"
            build.build([store.SHIPPED, folder], html, f"{remote}/{options.branch}")
            (html / ".nojekyll").touch()
            return checkout.commit_of(html, parent, "Publish the site", "--force")

    _update(remote, store.BRANCH, with_own_results)
    _update(remote, PAGES, with_new_site)


if __name__ == "__main__":
    checkout.exit_with(main)
