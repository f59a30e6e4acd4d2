"""What the workflows tell GitHub: one comment on a pull request, and one issue for regressions.

This runs with a token that writes. So it needs only the standard library, and it treats what it
posts as plain text, which a pull request's own code may have written.
"""

from __future__ import annotations

import argparse
import itertools
import json
import os
import re
import sys
import urllib.request
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.parse import quote, urlencode

_BOT = "github-actions[bot]"
_VERDICT, _REGRESSIONS = "<!-- fastkern verdict -->", "<!-- fastkern regressions -->"
_SECTIONS = {"cpu": "Without a GPU", "gpu": "On a GPU"}
_PAGE_SIZE, _TIMEOUT_SECONDS = 100, 30
# GitHub takes 65,536 characters, and a comment has two sections.
_MAX_CHARACTERS, _MAX_REGRESSIONS = 25_000, 40


class Failure(Exception):
    """Needs no traceback."""


def _setting(name: str) -> str:
    if not os.environ.get(name):
        raise Failure(f"expected {name} in the environment, as GitHub Actions sets it")
    return os.environ[name]


def _call(method: str, path: str, **fields: Any) -> Any:
    url = f"{_setting('GITHUB_API_URL')}/repos/{_setting('GITHUB_REPOSITORY')}/{path}"
    headers = {"Accept": "application/vnd.github+json", "Content-Type": "application/json"}
    data = json.dumps(fields).encode() if fields else None
    request = urllib.request.Request(url, data, headers, method=method)
    request.add_unredirected_header("Authorization", f"Bearer {_setting('GITHUB_TOKEN')}")
    try:
        with urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS) as response:
            return json.load(response)
    except OSError as error:
        detail = error.read().decode(errors="replace") if isinstance(error, HTTPError) else ""
        raise Failure(f"{method} {url} failed: {error} {detail}") from error


def _listed(path: str, **query: str) -> Iterator[Any]:
    for page in itertools.count(1):
        items = _call("GET", f"{path}?{urlencode(query | {'per_page': _PAGE_SIZE, 'page': page})}")
        yield from items
        if len(items) < _PAGE_SIZE:
            return


def _ours(items: Iterator[Any], marker: str) -> Any:
    """Anyone can type the marker, but only the workflows write as the bot."""
    own = (each for each in items if (each["user"] or {}).get("login") == _BOT)
    return next((each for each in own if (each["body"] or "").startswith(marker)), None)


def _fenced(text: str) -> str:
    """Nothing in it can end the block, mention anyone, or pass for one of our markers."""
    if len(text) > _MAX_CHARACTERS:
        text = f"{text[:_MAX_CHARACTERS]}\n[cut short]"
    text = text.strip().replace("~~~", "~ ~ ~").replace("<!--", "< !--")
    return f"~~~~text\n{text}\n~~~~"


def _run_link(run: str) -> str:
    server, repository = _setting("GITHUB_SERVER_URL"), _setting("GITHUB_REPOSITORY")
    return f"[the run]({server}/{repository}/actions/runs/{run})"


def pull_requests_at(commit: str) -> list[int]:
    """The open ones whose newest commit this is."""
    if not re.fullmatch(r"[0-9a-f]{40}", commit):
        raise Failure(f"expected all 40 digits of a commit's hash, got {commit!r}")
    return [
        each["number"] for each in _listed("pulls", state="open") if each["head"]["sha"] == commit
    ]


def comment(commit: str, section: str, verdict: Path, run: str) -> str:
    """Sets one section of the pull request's comment, and keeps the other."""
    text = verdict.read_text("utf-8", "replace") if verdict.is_file() else ""
    shown = _fenced(text) if text.strip() else "There is no verdict: the check did not finish."
    new = f"### {_SECTIONS[section]}\n\nFor {commit}, from {_run_link(run)}.\n\n{shown}\n"
    numbers = pull_requests_at(commit)
    for number in numbers:
        old = _ours(_listed(f"issues/{number}/comments"), _VERDICT)
        parts = re.split(r"<!-- (\w+) -->\s*", old["body"] if old else "")
        sections = dict(zip(parts[1::2], parts[2::2], strict=True)) | {section: new}
        kept = (f"<!-- {name} -->\n{sections[name]}" for name in _SECTIONS if name in sections)
        body = "\n\n".join([_VERDICT, *map(str.strip, kept)])
        if old:
            _call("PATCH", f"issues/comments/{old['id']}", body=body)
        else:
            _call("POST", f"issues/{number}/comments", body=body)
    return f"Commented on {numbers}" if numbers else f"No open pull request is at {commit}"


def _code(text: str) -> str:
    return "`" + " ".join(text.replace("`", "'").split()) + "`"


def _identity(regression: dict[str, str]) -> str:
    """It stays the same while values wander and a bisection narrows the range."""
    return _code("{op}: {fault}, on {machine}".format(**regression))


def _described(regression: dict[str, str], site: str) -> str:
    values = _code("{series}: {before} to {after}".format(**regression))
    commits = f"{regression['good'][:8]}..{regression['bad'][:8]}"
    page = quote(regression["page"], safe="/#?=&%+")
    link = f" ([graph]({site.rstrip('/')}/{page}))" if site else ""
    return f"- {_identity(regression)}\n  {values}, in {_code(commits)}{link}"


def issue(listing: Path, site: str) -> str:
    """Keeps one issue in step with the site's open regressions."""
    groups: dict[str, dict[str, str]] = {}
    for regression in json.loads(listing.read_text("utf-8")):
        groups.setdefault(_identity(regression), regression)  # The worst comes first.
    found = list(groups.values())
    issues = _listed("issues", state="all", creator=_BOT)
    old = _ours((each for each in issues if "pull_request" not in each), _REGRESSIONS)
    if not old and not found:
        return "No open regression"
    rows = [_described(each, site) for each in found[:_MAX_REGRESSIONS]]
    others = [f"- {_identity(each)}" for each in found[_MAX_REGRESSIONS:]]
    advice = "`make bisect` narrows a range, and `benchmarks/accepted.toml` accepts a rise."
    text = "\n".join([*rows, *others, "", advice]) if found else "None is open."
    body = f"{_REGRESSIONS}\n{text}"[: 2 * _MAX_CHARACTERS]
    if not old:
        return "Opened issue {number}".format(
            **_call("POST", "issues", title="Regressions on main", body=body)
        )
    path = f"issues/{old['number']}"
    new = [name for name in groups if name not in old["body"]]
    # An issue that someone closed stays so until there is news.
    state = "open" if new else old["state"] if found else "closed"
    if (body, state) != (old["body"], old["state"]):
        _call("PATCH", path, body=body, state=state)
    if new:  # An edit notifies nobody.
        news = "\n".join(f"- {name}" for name in new[:_MAX_REGRESSIONS])
        _call("POST", f"{path}/comments", body=f"New on main:\n\n{news}")
    return f"Issue {old['number']} is {state}"


def main(argv: Sequence[str] | None = None) -> str:
    parser = argparse.ArgumentParser(prog="python -m history.github", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("reviewed", help="fail unless $COMMIT is an open pull request's newest")
    posting = commands.add_parser("comment", help="post the verdict on $COMMIT, from the run $RUN")
    posting.add_argument("section", choices=_SECTIONS)
    posting.add_argument("file", type=Path)
    listing = commands.add_parser("issue", help="list the open regressions, with links to $SITE")
    listing.add_argument("file", type=Path, help="the site's open-regressions.json")
    options = parser.parse_args(argv)
    if options.command == "issue":
        return issue(options.file, os.environ.get("SITE", ""))
    commit = _setting("COMMIT")
    if options.command == "comment":
        return comment(commit, options.section, options.file, _setting("RUN"))
    if not pull_requests_at(commit):
        raise Failure(f"no open pull request is at {commit}; review its newest commit")
    return f"{commit} is the newest commit of a pull request"


if __name__ == "__main__":
    try:
        print(main())
    except (Failure, OSError) as failure:
        sys.exit(f"error: {failure}")
