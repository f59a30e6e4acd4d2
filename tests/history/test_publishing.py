"""`make history` and `make publish`, from fresh clones of a local bare remote."""

import gzip
import os
import shlex
import signal
import subprocess

import pytest

from tests.history.standin import StandIn

pytestmark = pytest.mark.slow


@pytest.fixture
def remote(tmp_path):
    """A bare repository whose main has three commits."""
    author, bare = StandIn(tmp_path / "author"), tmp_path / "remote.git"
    author.commits = [author.commit_level(1, f"Commit number {number}") for number in range(3)]
    author.git("clone", "--bare", ".", bare)
    author.git("remote", "add", "origin", bare)
    author.bare = bare
    return author


def clone(remote, machine):
    project = StandIn(remote.bare.parent / machine, cloned_from=remote.bare)
    project.name_machine(machine)
    return project


def stored(project):
    return {
        path.name[:8]: path.read_bytes() for path in project.root.glob(".asv/history/*/*.json.gz")
    }


def on_branch(remote, *arguments):
    return remote.git("--git-dir", remote.bare, *arguments)


def test_an_interrupted_run_keeps_its_commits_and_resumes(remote):
    project, first = clone(remote, "runner"), remote.commits[0]
    command = ["make", "--silent", "history", f"COMMITS={first} {first}..main"]
    options = {"cwd": project.root, "env": project.environment, "start_new_session": True}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options) as run:
        assert run.stdout.readline() == f"{first[:8]} stored (1 of 3)\n"
        os.killpg(run.pid, signal.SIGKILL)
    finished = stored(project)
    assert list(finished) == [first[:8]]

    assert project.make("history").count("stored") == 2
    assert stored(project).keys() == {commit[:8] for commit in remote.commits}
    assert finished.items() <= stored(project).items()
    assert project.make("history", "COMMITS=main") == "No commit is new."
    assert "no-such" in project.run("make", "history", "COMMITS=no-such").stderr


def test_publishing_twice_and_from_a_second_fresh_clone(remote):
    first = clone(remote, "runner")
    assert "(1 of 1)" in first.make("history")
    assert first.make("publish") == "Pushed asv-results\nPushed gh-pages"
    assert first.make("publish").startswith("asv-results is up to date")
    assert first.git("status", "--porcelain") == ""

    newer = remote.commit("A later commit")
    remote.git("push", "origin", "main")
    second = clone(remote, "second")
    second.name_machine("runner")
    assert second.make("history") == f"{newer[:8]} stored (1 of 1)"
    second.make("publish")
    # The first clone is now behind, and must not take the later commit off the site.
    first.make("publish", "PUBLISH_ARGS=--keep")
    page = on_branch(remote, "show", "gh-pages:index.html")
    assert page == (first.root / ".asv/html/index.html").read_text().strip()
    assert all(subject in page for subject in ("Commit number 2", "A later commit"))
    assert on_branch(remote, "ls-tree", "-r", "asv-results").count(".json.gz") == 2


@pytest.mark.parametrize("branch", ["asv-results", "gh-pages"])
def test_a_publish_that_is_overtaken_loses_nothing(remote, branch):
    slow, quick = clone(remote, "slow-machine"), clone(remote, "quick-machine")
    for project in (slow, quick):
        project.make("history")
    # Just before its first push to the branch, the other clone publishes from start to end.
    hook, folder = slow.root / ".git/hooks/pre-push", shlex.quote(str(quick.root))
    hook.write_text(
        f"#!/bin/sh\ngrep -q {branch} || exit 0\nrm $0\nunset GIT_DIR\nmake -C {folder} publish\n"
    )
    hook.chmod(0o755)
    slow.make("publish")
    assert not hook.exists()
    for listing in (("ls-tree", "asv-results"), ("show", "gh-pages:index.html")):
        assert all(
            name in on_branch(remote, *listing) for name in ("slow-machine", "quick-machine")
        )


def test_a_remote_out_of_reach_is_an_error(remote):
    project = clone(remote, "runner")
    project.git("remote", "set-url", "origin", remote.bare.with_name("gone.git"))
    done = project.run("make", "publish")
    assert (done.returncode, "gone.git" in done.stderr, "Traceback" in done.stderr) == (
        2,
        True,
        False,
    )


def test_a_damaged_file_is_never_pushed_and_one_already_there_is_skipped(remote):
    project, name = clone(remote, "runner"), "runner/0badf11e-env.json.gz"
    project.make("history")
    (project.root / ".asv/history" / name).write_bytes(gzip.compress(b"{}"))
    for target in ("publish", "history"):
        done = project.run("make", target)
        assert (done.returncode, name in done.stderr) == (2, True)
    assert on_branch(remote, "branch", "--format=%(refname:short)") == "main"

    remote.git("switch", "--orphan", "asv-results")
    (remote.root / "runner").mkdir()
    (project.root / ".asv/history" / name).rename(remote.root / name)
    remote.git("add", "runner")
    remote.git("commit", "--message", "Damage")
    remote.git("push", "origin", "asv-results")
    done = project.run("make", "publish")
    assert (done.returncode, name in done.stdout + done.stderr) == (0, True), done.stderr
    assert "Commit number 2" in on_branch(remote, "show", "gh-pages:index.html")
