"""Builds the whole site from stored results."""

from __future__ import annotations

import shutil
import sys
import tempfile
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from asv import config, util

from history import checkout
from history.checkout import Refusal
from history.site import asv_data, asv_pages, data, feed, pages
from history.site.story import Story
from history.site.suite import Suite

_MAX_PRINTED = 20


def _report(story: Story) -> None:
    for heading, items in story.notices.items():
        more = [f"and {len(items) - _MAX_PRINTED} more"] if items[_MAX_PRINTED:] else []
        print(f"{heading}:", *items[:_MAX_PRINTED], *more, sep="\n  ", file=sys.stderr)


def write(
    conf: Any,
    stores: Sequence[Path],
    html: Path,
    branches: Sequence[str],
    only: Collection[str] | None = None,
) -> Story:
    """asv's pages show every branch, and the others the first. An old site stays if this fails."""
    # An ordinary benchmark imports fastkern at its top.
    sys.path.append(str(checkout.ROOT / "src"))
    suite = Suite(checkout.ROOT / conf.benchmark_dir)
    story, *others = (Story(conf, suite, stores, branch, only) for branch in branches)
    _report(story)
    if not story.machines:
        raise Refusal(f"no commit of {story.branch} has results; `make bench` measures one")
    html.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=html.parent, prefix=".site-") as scratch:
        draft = Path(scratch, "html")
        draft.mkdir()
        asv_pages.write(draft)
        asv_data.Writer(conf, [story, *(each for each in others if each.machines)], draft).write()
        pages.write(story, draft)
        data.write(story, draft)
        feed.write(story, draft, conf.project)
        if html.exists():
            shutil.rmtree(html)
        draft.rename(html)
    return story


def build(stores: Sequence[Path], html: Path, branch: str) -> None:
    """With the settings of asv.conf.json. Where two stores hold a value, the first counts."""
    try:
        conf = config.Config.load(str(checkout.ROOT / "asv.conf.json"))
    except util.UserError as error:
        raise Refusal(str(error)) from error
    write(conf, stores, html, [branch])
