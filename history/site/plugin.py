"""Makes `asv publish` and `asv gh-pages` build this site in place of asv's plain one."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from asv import util
from asv.commands.publish import Publish
from asv.console import log
from asv.repo import get_repo

from history.checkout import Refusal


def _publish(conf: Any, range_spec: str | list[str] | None = None, pull: bool = True) -> None:
    # Imported late, because every asv command loads this module, even in a Python without Jinja.
    from history.site import build

    repo = get_repo(conf)
    if pull:
        repo.pull()
    only = repo.get_hashes_from_range(range_spec) if isinstance(range_spec, str) else range_spec
    branches = list(map(repo.get_branch_name, conf.branches))
    try:
        build.write(conf, [Path(conf.results_dir)], Path(conf.html_dir).resolve(), branches, only)
    except Refusal as error:
        raise util.UserError(str(error)) from error
    log.info(f"The site is in {conf.html_dir}")


def setup() -> None:
    """asv calls this when it loads the plugin.

    Its hooks for publishing only run after it has read every result and searched every series for
    steps, which is most of the cost and fails on a damaged file.
    """
    Publish.run = staticmethod(_publish)
