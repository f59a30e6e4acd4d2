"""`make check` from end to end, on ordinary benchmarks of a stand-in project."""

# ruff: noqa: RUF001
import json
import re
import zipfile

import pytest

from tests.history.standin import TORCH, StandIn, rows

pytestmark = pytest.mark.slow

EVERY_KIND = """
import itertools, fastkern

ticks = itertools.count()

class Odd:
    def __repr__(self):
        return "<odd | one>"

class Mixed:
    params = [[256], [(1, 2.5), None, Odd()]]

    def track_error(self, width, other):
        return fastkern.LEVEL * 1e-7

class NoParameters:
    # A clock that the package sets, so that a busy host changes nothing.
    timer = staticmethod(lambda: next(ticks) * fastkern.LEVEL * 1e-3)
    warmup_time, number = 0, 1

    def time_call(self):
        pass

    def mem_list(self):
        return [0] * 1000 * fastkern.LEVEL

    def peakmem_bytes(self):
        b"x" * 50_000_000 * fastkern.LEVEL

    def track_negative(self):
        return -5

def timeraw_sleep():
    return "time.sleep(0.5 * (fastkern.LEVEL - 1))", "import fastkern, time"

timeraw_sleep.warmup_time, timeraw_sleep.repeat, timeraw_sleep.rounds = 0, 1, 1
"""


def check(project, *arguments):
    return project.run("make", "-s", "check", f"CHECK_ARGS={' '.join(arguments)}")


@pytest.fixture
def project(tmp_path):
    project = StandIn(tmp_path)
    project.commit_level(2)
    project.git("switch", "--create", "branch")
    return project


def test_every_kind_of_benchmark_is_judged_stored_and_shown(tmp_path):
    project = StandIn(tmp_path, suite=EVERY_KIND)
    project.write("benchmarks/deep/__init__.py", "")
    deep = "import fastkern\ndef track_new(): return fastkern.NEW\n"
    project.write("benchmarks/deep/er.py", f"{deep}def track_level(): return fastkern.LEVEL\n")
    first = project.commit_level(1)
    project.write("src/fastkern/__init__.py", "LEVEL = 2\nNEW = 1\n")
    project.commit()
    done = check(project, "--base HEAD~1")
    assert {tuple(row[:3]) for row in rows(done.stdout)} >= {
        ("plain.Mixed", "error 2.00× worse", "3"),
        ("plain.NoParameters", "time of call 2.00× worse", "1"),
        ("deep.er", "level 2.00× worse", "1"),
    }, done.stderr
    assert {row[3].strip("`").split("(")[0].rpartition(".")[2] for row in rows(done.stdout)} == {
        *("track_error", "time_call", "mem_list", "peakmem_bytes", "timeraw_sleep", "track_level")
    }
    assert "failed on the base, and so had nothing to compare with: 1." in done.stdout
    assert done.returncode != 0

    assert project.make("history", f"COMMITS={first} HEAD").count("stored") == 2
    project.make("site")
    listing = project.root / ".asv/html/open-regressions.json"
    assert {"plain.Mixed", "plain.NoParameters", "plain.timeraw_sleep", "deep.er"} == {
        each["op"] for each in json.loads(listing.read_text())
    }


def test_a_branch_is_not_blamed_for_what_main_gained(project):
    project.write("README.md", "words")
    project.commit()
    project.git("switch", "main")
    project.commit_level(1)
    project.git("switch", "branch")
    assert project.asv("continuous", "HEAD~1", "HEAD").returncode == 0
    # The second time as in a clone that has no local main.
    for arguments in (["--base main"], []):
        done = check(project, *arguments)
        project.run("git", "update-ref", "refs/remotes/origin/main", "main")
        project.run("git", "branch", "--delete", "--force", "main")
        assert done.stdout.startswith("**No regression** in 2 series"), done.stderr
        assert f"against {project.git('rev-parse', 'HEAD~1')[:8]}" in done.stdout


def test_the_printed_entry_accepts_a_rise_but_no_further_one(project):
    project.commit_level(3)
    done = check(project, "--bench '1\\)'")
    assert [row[1:2] + row[4:] for row in rows(done.stdout)] == [
        ["time 1.50× worse", "2 µs", "3 µs"]
    ]
    entry = re.search(r"```toml\n(.*)```", done.stdout, re.S)[1]
    project.write("benchmarks/accepted.toml", entry)
    assert "some text as the reason" in check(project).stderr

    project.write("benchmarks/accepted.toml", entry.replace('""', '"It is now exact."'))
    done = check(project, "--bench '1\\)'")
    assert done.returncode == 0
    assert "Accepted: `plain.Levels.track_time(1)` at 3 µs. It is now exact." in done.stdout
    project.commit_level(4)
    assert rows(check(project, "--bench '1\\)'").stdout)[0][5] == "4 µs"


def test_uncommitted_edits_are_measured_on_request(project):
    project.write("src/fastkern/new.py", "LEVEL = 6\n")
    project.write("src/fastkern/__init__.py", "from .new import LEVEL\n")
    status = project.git("status", "--porcelain")
    assert "pass --uncommitted" in check(project).stderr
    assert rows(check(project, "--uncommitted").stdout)[0][1] == "time 3.00× worse"
    assert project.git("status", "--porcelain") == status


def test_a_base_that_cannot_be_built_gives_no_verdict(project):
    project.git("rm", "-r", "src")
    project.commit()
    project.commit_level(9)
    done = check(project, "--base HEAD~1")
    assert (done.stdout, "could not be built" in done.stderr) == ("", True)
    assert "could not be measured" in project.run("make", "history", "COMMITS=HEAD~1").stdout


def test_a_check_that_measures_nothing_is_no_pass(project):
    project.write("benchmarks/skipped.py", "def track_nothing(): return float('nan')")
    for arguments, complaint in (
        ("--bench no_such_series", "no series matches"),
        ("skipped", "no selected series runs on this machine"),
        ("no_such_family", "one of plain, skipped"),
    ):
        done = check(project, arguments)
        assert (done.returncode, done.stdout, complaint in done.stderr) == (2, "", True)


def test_each_torch_of_a_matrix_is_installed_and_judged(project):
    for version in ("1.0", "2.0"):
        with zipfile.ZipFile(project.home / f"torch-{version}-py3-none-any.whl", "w") as wheel:
            info = f"torch-{version}.dist-info"
            wheel.writestr("torch.py", TORCH.format(version=version))
            wheel.writestr(
                f"{info}/METADATA", f"Metadata-Version: 2.1\nName: torch\nVersion: {version}\n"
            )
            wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
            wheel.writestr(f"{info}/RECORD", "")
    project.configure(matrix={"req": {"torch": ["1.0", "2.0"]}})
    project.commit_level("2 * float(__import__('torch').__version__)")
    done = check(project)
    slower, same = re.findall(r"^\*\*(.*)\*\*.*torch(\S+):", done.stdout, re.M)
    assert (slower, same) == (("1 regression", "2.0"), ("No regression", "1.0")), done.stderr
    assert rows(done.stdout)[0][1] == "time 2.00× worse"
    assert "stored" in project.make("history")
    assert project.make("history") == "No commit is new."
    assert len(list(project.root.glob(".asv/history/*/*torch[12].0.json.gz"))) == 2

    project.configure(matrix={"req": {"torch": ["3.0"]}})
    assert project.asv("run").returncode != 0
