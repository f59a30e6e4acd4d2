"""asv's own commands and `make bench`, as someone who knows asv would use them."""

# ruff: noqa: RUF001
import re
import shutil
from pathlib import Path

import pytest

from tests.history.standin import SITE_PACKAGES, StandIn, new_python

pytestmark = pytest.mark.slow


@pytest.fixture
def project(tmp_path):
    project = StandIn(tmp_path)
    project.name_machine("mine")
    project.commit_level(1)
    return project


@pytest.fixture
def pipx_python(tmp_path):
    """It has asv, but no torch."""
    python = new_python(tmp_path / "pipx")
    for path in Path(pytest.importorskip("asv").__file__).parents[1].iterdir():
        if not path.name.startswith(("torch", "fastkern", "jinja2")) and path.suffix != ".pth":
            (tmp_path / "pipx" / SITE_PACKAGES / path.name).symlink_to(path)
    return python


def complaint(done):
    assert done.returncode == 1
    line = " ".join((done.stdout + done.stderr).split())
    assert "Traceback" not in line
    return line


def test_asv_from_pipx_hands_over_to_the_projects_python(project, pipx_python):
    config = project.root / "asv.conf.json"
    assert "1.00μs" in project.succeed(pipx_python, "-m", "asv", "run", "--config", config)
    assert "torch0.0" in project.results("HEAD")["env_name"]
    shutil.rmtree(project.root / ".venv")
    for command in ("run", "show"):
        assert "run `make setup`" in complaint(project.run(pipx_python, "-m", "asv", command))


def test_other_environments_work_or_say_what_to_do(project, pipx_python):
    assert re.search("would lack .*torch", complaint(project.asv("run", "-E", "virtualenv")))
    assert "lacks torch, fastkern" in complaint(project.asv("run", "-E", f"existing:{pipx_python}"))
    project.write("src/fastkern/__init__.py", "LEVEL = 7\n")
    assert "7.00μs" in project.asv("run", "-E", f"existing:{project.python}").stdout


def test_plain_commands_see_the_shipped_history(project, tmp_path):
    first, second = project.git("rev-parse", "HEAD"), project.commit_level(3)
    project.name_machine("reference")
    project.make("history", f"COMMITS={first} {second}", "HISTORY_ARGS=--store history/results")
    project.name_machine("mine")
    project.commit_level(3)
    assert project.asv("run").returncode == 0

    assert all(name in project.asv("show").stdout for name in ("reference", "mine", first[:8]))
    assert "3.00" in project.asv("compare", first, second).stdout
    assert [path.parent.name for path in project.root.glob(".asv/results/*/*-*")] == ["mine"]
    project.git("clone", "--bare", ".", tmp_path / "remote.git")
    project.git("remote", "add", "origin", tmp_path / "remote.git")
    project.git("config", "--global", "user.email", "test@example.com")
    project.git("config", "--global", "user.name", "test")
    for _ in range(2):
        done = project.asv("gh-pages")
        assert done.returncode == 0, done.stdout + done.stderr
        assert "reference" in project.git("show", "origin/gh-pages:index.json")
        project.git("branch", "--delete", "--force", "gh-pages")  # As in a fresh clone.


def test_make_bench_ends_with_times_and_changes(project):
    assert "nothing is compared" in project.make("bench")
    project.commit_level(2)
    lines = [" ".join(line.split()) for line in project.make("bench", "ASV_ARGS=-b 2").splitlines()]
    assert "plain.Levels 4 µs (time)" in lines
    assert lines[-1] == "plain.Levels time 2.00× worse 2 2 µs 4 µs"
    assert "Benchmarking" in (project.root / ".asv/bench.log").read_text()
    project.commit_level("None")
    done = project.run("make", "-s", "bench")
    assert (done.returncode != 0, "time failed" in done.stdout) == (True, True)
