"""The comment and the issue, against a local stand-in for GitHub's API."""

import json
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qsl, urlsplit

import pytest

from history import github
from tests.history.project import ROOT

COMMIT, BOT = "a" * 40, {"login": "github-actions[bot]"}


class Api(BaseHTTPRequestHandler):
    def answer(self):
        url, lists = urlsplit(self.path), self.server.lists
        path, query = url.path.removeprefix("/repos/owner/name/"), dict(parse_qsl(url.query))
        sent = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "{}")
        self.server.writes += self.command != "GET"
        if self.headers["Authorization"] != "Bearer token" or len(sent.get("body", "")) > 65536:
            return self.send_error(403)
        if self.command == "GET":
            size, page = int(query["per_page"]), int(query["page"])
            states = ("open", "closed") if query.get("state") == "all" else ("open",)
            shown = [each for each in lists.get(path, []) if each.get("state", "open") in states]
            reply = shown[(page - 1) * size : page * size]
        elif self.command == "POST":
            number = 1000 + self.server.writes
            reply = {"id": number, "number": number, "user": BOT, "state": "open"} | sent
            lists.setdefault(path, []).append(reply)
        else:
            number = int(re.fullmatch(r"issues/(?:comments/)?(\d+)", path)[1])
            (reply,) = [each for own in lists.values() for each in own if each.get("id") == number]
            reply.update(sent)
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    do_GET = do_POST = do_PATCH = answer

    def log_message(self, *_):
        pass


@pytest.fixture
def api(monkeypatch):
    with HTTPServer(("127.0.0.1", 0), Api) as server:
        server.lists, server.writes = {"pulls": [{"number": 7, "head": {"sha": COMMIT}}]}, 0
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        settings = {
            "GITHUB_API_URL": f"http://127.0.0.1:{server.server_port}",
            "GITHUB_SERVER_URL": "https://example.com",
            "GITHUB_REPOSITORY": "owner/name",
            "GITHUB_TOKEN": "token",
            "COMMIT": COMMIT,
            "RUN": "5",
            "SITE": "https://example.com/site/",
            "no_proxy": "127.0.0.1",
        }
        for name, value in settings.items():
            monkeypatch.setenv(name, value)
        yield server
        server.shutdown()


@pytest.fixture
def send(tmp_path):
    def run(*arguments, content):
        (tmp_path / "file").write_text(content)
        return github.main([*arguments, str(tmp_path / "file")])

    return run


def test_the_verdict_is_one_comment_with_a_section_for_each_runner(api, send):
    lookalike = {"id": 1, "user": {"login": "visitor"}, "body": "<!-- fastkern verdict -->"}
    comments = api.lists["issues/7/comments"] = [lookalike.copy() for _ in range(150)]
    for section, text in (("gpu", "from the GPU"), ("cpu", "first try"), ("cpu", "second try")):
        send("comment", section, content=text)
    assert comments[:-1] == [lookalike] * 150
    body = comments[-1]["body"]
    assert re.findall(r"text\n(.*)\n", body) == ["second try", "from the GPU"]
    assert (
        body.count(f"{COMMIT}, from [the run](https://example.com/owner/name/actions/runs/5)") == 2
    )


def test_a_verdict_stays_text_and_within_the_limit(api, send):
    for section in ("cpu", "gpu"):
        send("comment", section, content="~~~~~~~~\n@someone <!-- gpu -->\n" * 9000)
    body = api.lists["issues/7/comments"][0]["body"]
    assert (body.count("~~~~"), body.count("<!-- gpu -->"), body.count("cut short")) == (4, 1, 2)


def test_a_check_that_did_not_finish_is_no_pass(api, send):
    send("comment", "cpu", content="")
    assert "There is no verdict" in api.lists["issues/7/comments"][0]["body"]


@pytest.mark.parametrize(("commit", "complaint"), [("b" * 40, "review its"), ("main", "40 digits")])
def test_only_a_pull_requests_newest_commit_counts(api, send, monkeypatch, commit, complaint):
    assert "is the newest" in github.main(["reviewed"])
    monkeypatch.setenv("COMMIT", commit)
    with pytest.raises(github.Failure, match=complaint):
        github.main(["reviewed"])
    monkeypatch.setenv("COMMIT", "b" * 40)
    assert ("No open pull request" in send("comment", "cpu", content="late"), api.writes) == (
        True,
        0,
    )


def test_one_issue_follows_the_open_regressions(api, send):
    def report(*ops, after="2 µs"):
        shared = {"machine": "box", "fault": "GPU time", "before": "1 µs", "after": after}
        shared |= {"good": "1" * 40, "bad": "2" * 40, "page": "case.html#a b)"}
        send("issue", content=json.dumps([shared | {"op": op, "series": op} for op in ops]))
        return [each["state"] for each in api.lists.get("issues", [])]

    assert report() == []
    assert report("first") == report("first", "first") == ["open"]
    (issue,), news = api.lists["issues"], f"issues/{api.lists['issues'][0]['number']}/comments"
    assert api.writes == 1
    assert "(https://example.com/site/case.html#a%20b%29)" in issue["body"]
    report("first", after="3 µs")
    assert ("3 µs" in issue["body"], news in api.lists) == (True, False)
    issue["state"] = "closed"
    assert report("first") == ["closed"]
    assert report("first", "`@second") == ["open"]
    assert [each["body"] for each in api.lists[news]] == [
        "New on main:\n\n- `'@second: GPU time, on box`"
    ]
    assert report() == ["closed"]


def test_it_needs_no_package_and_names_a_refusal(api, monkeypatch):
    monkeypatch.setenv("GITHUB_TOKEN", "expired")
    command = [sys.executable, "-S", "-m", "history.github", "reviewed"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stderr[:10], "403" in done.stderr) == (1, "error: GET", True)
