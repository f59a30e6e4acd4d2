"""The open regressions for programs: an Atom feed, and a JSON list."""

from __future__ import annotations

import json
from datetime import UTC, datetime
from html import escape
from pathlib import Path

from asv import feed

from history.site.machines import Machine
from history.site.regressions import OPEN, Regression
from history.site.story import Story


def _entry(story: Story, machine: Machine, group: list[Regression]) -> feed.FeedEntry:
    worst, (good, bad, *_) = group[0], group[0].ranges[0]
    commit, page = story.commits[bad], story.links.site + story.regression_url(machine, worst)
    named = f"<code>{commit.hash[:8]}</code>"
    if story.links.commit:
        named = f'<a href="{escape(story.links.commit + commit.hash)}">{named}</a>'
    where = "At" if bad - good == 1 else f"In one of the {bad - good} commits up to"
    case = f'<a href="{escape(page)}">{escape(story.suite.case_of[worst.column].title)}</a>'
    more = f", and {len(group) - 1} more" if group[1:] else ""
    values = escape(f"{worst.before} before, {worst.after} now")
    content = f"{case}: {values}{more}.<br>{where} {named} {escape(commit.subject)}"
    op, time = worst.finding.name.op, datetime.fromtimestamp(commit.time, UTC)
    identity = [machine.id, op, worst.finding.fault, commit.hash]
    return feed.FeedEntry(f"{op}: {worst.text} on {machine.label}", time, page, content, identity)


def write(story: Story, html: Path, project: str) -> None:
    groups = list(story.groups(OPEN))
    entries = sorted(
        (_entry(story, *each) for each in groups), key=lambda e: e.updated, reverse=True
    )
    title, site = f"{project} regressions", story.links.site or None
    feed.write_atom(
        str(html / "regressions.xml"), entries, project, title, f"{project}.asv", link=site
    )
    listing = [
        {
            "machine": machine.label,
            "series": str(each.finding.name),
            "op": each.finding.name.op,
            "fault": each.finding.fault,
            "change": each.finding.remark.strip(),
            "before": each.before,
            "after": each.after,
            "good": story.commits[max(each.ranges[0].good, 0)].hash,
            "bad": story.commits[each.ranges[0].bad].hash,
            "page": story.regression_url(machine, each),
        }
        for machine, group in groups
        for each in group
    ]
    (html / "open-regressions.json").write_text(json.dumps(listing, indent=1))
