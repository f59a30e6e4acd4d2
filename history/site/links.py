"""The public addresses of the repository and of the site. Each is empty where it is unknown."""

from __future__ import annotations

import contextlib
import os
import re
from typing import Any, NamedTuple

from history import checkout
from history.checkout import Refusal

# https://user:token@host:8443/path, ssh://git@host:22/path and git@host:path
_WEB_REMOTE = re.compile(r"(https?)://(?:[^/]*@)?([^/@]+)/(.+)")
_SSH_REMOTE = re.compile(r"(?:ssh|git)://(?:[^/]*@)?([^/:@]+)(?::\d+)?/(.+)")
_SCP_REMOTE = re.compile(r"(?:[^/@]+@)?([^/:@]+\.[^/:@]+):/?([^/].*)")


class Links(NamedTuple):
    commit: str = ""
    """A commit's hash follows it."""
    github: str = ""
    """The repository, if it is on GitHub, whose pages of files and of diffs are known."""
    site: str = ""

    @property
    def compare(self) -> str:
        return self.github and f"{self.github}/compare/"


def web_address(remote: str) -> str:
    """That of a git remote, without any user name or token. A local path has none."""
    remote = remote.rstrip("/").removesuffix(".git")
    if found := _WEB_REMOTE.fullmatch(remote):
        return "{}://{}/{}".format(*found.groups())
    found = _SSH_REMOTE.fullmatch(remote) or _SCP_REMOTE.fullmatch(remote)
    return "https://{}/{}".format(*found.groups()) if found else ""


def _repository(branch: str) -> str:
    server, name = map(os.environ.get, ("GITHUB_SERVER_URL", "GITHUB_REPOSITORY"))
    if server and name:
        return f"{server}/{name}"
    remotes = checkout.git("remote").split()
    for remote in (branch.partition("/")[0], "origin", *remotes):
        with contextlib.suppress(Refusal):
            if remote in remotes:
                return web_address(checkout.git("config", f"remote.{remote}.url"))
    return ""


def find(conf: Any, branch: str = "HEAD") -> Links:
    """From `show_commit_url` and `site_url` in asv.conf.json, or else from the git remote."""
    commit = (conf.show_commit_url or "").strip("#")
    if not commit and (repository := _repository(branch)):
        commit = f"{repository}/commit/"
    github = re.fullmatch(r"(https://github\.com/([^/]+)/([^/]+))/commit/", commit)
    site = getattr(conf, "site_url", "")
    if github and not site:
        host = f"{github[2].lower()}.github.io"
        site = f"https://{host}" if github[3].lower() == host else f"https://{host}/{github[3]}"
    return Links(commit, github[1] if github else "", site and f"{site.rstrip('/')}/")
