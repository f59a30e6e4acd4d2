"""The real suite from end to end, with no GPU and no package index, on a copy of the project."""

import json
import math
import re
import shutil

import pytest
import torch

from history import store, units
from tests.history.project import ROOT, Project
from tests.history.standin import rows

pytestmark = pytest.mark.slow

SELECTION = r"activation\.PortableCpu\.track.*(silu_and_mul|gelu_\w+)', 'bf16', '1x4096'"
README = (ROOT / "README.md").read_text()
EXAMPLE = re.search(r'```python title="benchmarks/swiglu.py"\n(.*?)```', README, re.S)[1]


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """Two commits on main, the first without any op, and the README's benchmark."""
    project = Project(tmp_path_factory.mktemp("asv"))
    (project.root / "benchmarks" / "swiglu.py").write_text(EXAMPLE)
    project.package.rename(project.home / "aside")
    project.package.mkdir()
    (project.package / "__init__.py").touch()
    project.commit()
    shutil.copytree(project.home / "aside", project.package, dirs_exist_ok=True)
    project.commit()
    project.make(".venv/.has-bench")
    return project


def test_make_bench_measures_publishes_and_sums_up(project):
    project.git("switch", "--detach", "main")
    screen = project.make("bench", "ASV_ARGS=--bench 'Portable|CpuLoop|swiglu\\.Swiglu'")
    assert "asv preview" in screen
    assert len(screen.splitlines()) < 50
    assert re.search(r"^activation.gelu_quick .*wall ratio.* ULP .*%$", screen, re.M)
    assert re.search(r"^swiglu.Swiglu .*s \(time of call\) ", screen, re.M)
    stored = project.results("main")
    assert stored["params"]["torch"] == torch.__version__
    assert {"device", "triton"} < stored["params"].keys()
    values = {name.removeprefix("activation."): row[0] for name, row in stored["results"].items()}
    assert set(values["PortableCpu.track_within_tolerance"]) == {1}
    assert set(values["layout.PortableCpu.track_within_tolerance"]) == {1}
    assert sum("CpuLoop.time_" in name for name in values) >= 5
    assert all(math.isfinite(value) and value > 0 for row in values.values() for value in row)
    for track, unit in (("track_error", "1 + ULP"), ("track_damped_wall_ratio", "ratio^0.25")):
        name = f"PortableCpu.{track}"
        real = [units.of(unit).real(value) for value in values[name]]
        graphs = project.root.glob(f".asv/html/graphs/*/**/torch-*/**/activation.{name}.json")
        assert json.loads(next(graphs).read_text())[0][1] == pytest.approx(real, rel=1e-4)
    assert not list(project.root.glob(".*/**/site-packages/torch"))

    for _ in range(2):
        table = project.make("peers", "PEERS_ARGS=--ops pack_varlen_batch --iters 1")
        assert rows(table)[0][:2] == ["pruning", "no peer"]
    project.make("peers", "PEERS_ARGS=--part wan --ops wan21_encode --iters 1")
    (part,) = project.root.glob(".asv/history/*/*~wan.peers.gz")
    (case,) = store.load_snapshot(part)["cases"]
    assert (case["runs_on"], case["key"]) == ("layout", ["wan21_encode 9x32x32 tiny fp32"])
    project.make("site")
    assert "rank.cu" in (project.root / ".asv/html/index.html").read_text()


def test_a_commit_before_the_ops_is_not_applicable(project):
    project.git("switch", "--detach", "main")
    done = project.asv("run", "--bench", SELECTION, "main~1^!")
    assert done.returncode == 0, done.stdout
    values = [row[0] for row in project.results("main~1")["results"].values()]
    assert len(values) == 4
    assert all(math.isnan(value) for row in values for value in row)


def test_asv_profile_points_to_the_case(project):
    done = project.asv(
        "profile", r"activation.Gpu.track_gpu_time\('gelu_quick', 'fp16', '1x4096'\)"
    )
    assert done.returncode == 1
    assert 'make profile CASE="gelu_quick fp16 1x4096"' in " ".join(done.stdout.split())


def test_continuous_names_each_fault(project):
    project.git("switch", "--detach", "main")
    project.plant_faults()
    project.commit()
    series = "--bench", SELECTION, "--bench", "activation.CpuLoop"
    done = project.asv("continuous", "--no-interleave-rounds", *series, "main", "HEAD")
    assert done.returncode == 1, done.stdout
    worse = "\n".join(line for line in done.stdout.splitlines() if line.startswith(("| +", "| !")))
    for series in (
        "time_100_calls('silu_and_mul', 'bf16'",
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


def test_check_sees_what_asv_cannot(project):
    family = project.package / "activation" / "__init__.py"
    cases = project.root / "benchmarks" / "cases" / "activation.py"
    project.git("switch", "--detach", "main")
    project.plant_faults()
    project.commit()
    family.write_text(family.read_text() + "del silu_and_mul_quant\n")
    misspelt = "lambda family, op, real=find_op: real(family, op.replace('tanh', 'than'))"
    cases.write_text(f"{cases.read_text()}\nfind_op = {misspelt}\n")
    project.commit()
    series = "CHECK_ARGS=--base HEAD~1 --bench Portable.*within.*bf16.*1x4096"
    done = project.run("make", "-s", "check", "FAMILY=activation", series)
    assert done.returncode != 0
    assert {
        ("activation.gelu_quick", "out of tolerance on both commits"),
        ("activation.silu_and_mul_quant", "stopped running"),
        ("activation.gelu_tanh_and_mul", "runs on neither commit"),
    } <= {tuple(row[:2]) for row in rows(done.stdout)}, done.stderr
    assert "activation.silu_and_mul " not in done.stdout
