"""asv from end to end, with no GPU and no package index, on a copy of the project."""

import json
import math
import re
import shutil

import pytest
import torch

from history import units
from tests.history.project import Project

pytestmark = pytest.mark.slow

SELECTION = r"activation\.PortableCpu\.track.*'bf16', '1x4096'"


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """Two commits on main, the first without any op, after `make bench`."""
    project = Project(tmp_path_factory.mktemp("asv"))
    project.package.rename(project.home / "aside")
    project.package.mkdir()
    (project.package / "__init__.py").touch()
    project.commit()
    shutil.copytree(project.home / "aside", project.package, dirs_exist_ok=True)
    project.commit()
    assert "asv preview" in project.make("bench", "ASV_ARGS=--bench Portable")
    return project


def test_make_bench_measures_and_publishes(project):
    stored = project.results("main")
    assert stored["params"]["torch"] == torch.__version__
    assert {"device", "triton"} < stored["params"].keys()
    values = {name.removeprefix("activation."): row[0] for name, row in stored["results"].items()}
    assert set(values["PortableCpu.track_within_tolerance"]) == {1}
    assert set(values["layout.PortableCpu.track_within_tolerance"]) == {1}
    assert all(math.isfinite(value) and value > 0 for row in values.values() for value in row)
    for track, unit in (("track_error", "1 + ULP"), ("track_damped_wall_ratio", "ratio^0.25")):
        name = f"PortableCpu.{track}"
        real = [units.of(unit).real(value) for value in values[name]]
        graphs = project.root.glob(f".asv/html/graphs/*/**/torch-*/**/activation.{name}.json")
        assert json.loads(next(graphs).read_text())[0][1] == pytest.approx(real, rel=1e-4)
    assert not list(project.root.glob(".*/**/site-packages/torch"))


def test_a_commit_before_the_ops_is_not_applicable(project):
    done = project.asv("run", "--bench", SELECTION, "main~1^!")
    assert done.returncode == 0, done.stdout
    rows = [row[0] for row in project.results("main~1")["results"].values()]
    assert len(rows) == 4
    assert all(math.isnan(value) for row in rows for value in row)


def test_continuous_passes_a_harmless_change(project):
    project.git("switch", "--create", "harmless", "main")
    project.commit()
    done = project.asv(
        "continuous", "--bench", r"Portable.*(error|within).*'1x4096'", "main", "HEAD"
    )
    assert done.returncode == 0, done.stdout


def test_continuous_names_each_fault(project):
    project.git("switch", "--create", "faulty", "main")
    project.plant_faults()
    project.commit()
    done = project.asv("continuous", "--bench", SELECTION, "main", "HEAD")
    assert done.returncode == 1, done.stdout
    worse = "\n".join(line for line in done.stdout.splitlines() if line.startswith(("| +", "| !")))
    for series in (
        "track_damped_wall_ratio('silu_and_mul', 'bf16'",
        "track_error('gelu_and_mul', 'bf16'",
        "track_error('gelu_tanh_and_mul', 'bf16'",
        "track_within_tolerance('gelu_tanh_and_mul', 'bf16'",
        "track_error('gelu_quick', 'bf16'",
    ):
        assert series in worse
    assert "track_error('silu_and_mul" not in worse
    assert project.asv("publish").returncode == 0
    html = project.root / ".asv" / "html"
    assert "gives NaN" in (html / "index.html").read_text()
    assert not re.search(r'src="http|href="http[^"]*\.css', (html / "graphs.html").read_text())


@pytest.mark.parametrize("others", [[], ["mine"], ["first", "second"]])
def test_registering_keeps_what_asv_knows(project, others):
    path = project.home / ".asv-machine.json"
    original = path.read_text()
    entries = {name: {"machine": name} for name in others}
    path.write_text(json.dumps(entries | {"version": 1}))
    try:
        for _ in range(2):
            done = project.run(".venv/bin/python", "-m", "history.register")
            assert done.returncode == 0, done.stderr
        known = json.loads(path.read_text())
    finally:
        path.write_text(original)
    assert entries.items() <= known.items()
    assert len(known) - 1 == {0: 1, 1: 1, 2: 3}[len(others)]


def test_check_sees_what_asv_cannot_in_a_clone_without_main(project):
    def check(*arguments):
        selection = r"""--bench "Portable.*within.*bf16.*1x4096" """ + " ".join(arguments)
        return project.run("make", "-s", "check", "FAMILY=activation", f"CHECK_ARGS={selection}")

    family = project.package / "activation" / "__init__.py"
    project.git("switch", "--detach", "main")
    project.plant_faults()
    assert "uncommitted changes" in check().stderr
    project.commit()
    project.git("update-ref", "refs/remotes/origin/main", "HEAD")
    family.write_text(family.read_text() + "del silu_and_mul_quant\n")
    project.commit()
    project.git("branch", "--move", "main", "aside")
    try:
        done, harmless = check(), check("--base aside --bench \"within.*'silu_and_mul'\"")
    finally:
        project.git("branch", "--move", "aside", "main")
    assert done.returncode != 0
    assert re.search(r"gelu_quick +\| out of tolerance on both commits", done.stdout), done.stderr
    assert re.search(r"silu_and_mul_quant +\| stopped running", done.stdout)
    assert (harmless.returncode, harmless.stdout[:17]) == (0, "**No regression**")


def test_check_sees_a_benchmark_that_an_edit_of_the_suite_switched_off(project):
    project.git("switch", "--detach", "main")
    path = project.root / "benchmarks" / "cases" / "activation.py"
    misspelt = (
        "find_op = lambda family, op, real=find_op: real(family, op.replace('quick', 'qick'))"
    )
    path.write_text(f"{path.read_text()}\n{misspelt}\n")
    project.commit()
    series = "CHECK_ARGS=--bench Portable.*within.*bf16.*1x4096"
    done = project.run("make", "-s", "check", "FAMILY=activation", series)
    project.git("switch", "--detach", "main")
    assert done.returncode != 0
    assert done.stdout.startswith("**1 regression**"), done.stderr
    assert "activation.gelu_quick | runs on neither commit" in done.stdout


def test_a_check_that_measures_nothing_is_no_pass(project):
    done = project.run("make", "-s", "check", "CHECK_ARGS=--bench GpuRank.track_error")
    assert (done.returncode, done.stdout, "nothing was measured" in done.stderr) == (2, "", True)
