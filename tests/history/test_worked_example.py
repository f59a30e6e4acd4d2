import re
import sys

import pytest

from benchmarks.simulators import machine_code
from tests.history.project import ROOT, Project

PAGE = (ROOT / "docs" / "adding-a-kernel.md").read_text()


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path)
    project.commit()
    for name, code in re.findall(r'```python title="(.*?)"\n(.*?)```', PAGE, re.S):
        (project.root / name).parent.mkdir(exist_ok=True)
        (project.root / name).write_text(code)
    project.commit()
    return project


@pytest.mark.slow
@pytest.mark.skipif(not machine_code.can_compile(), reason="needs Triton and NVRTC")
def test_the_new_kernel_is_measured_and_published(project):
    project.make("bench", "ASV_ARGS=--bench ^relu")
    values = {name: row[0][0] for name, row in project.results("HEAD")["results"].items()}
    assert values["relu.Simulated.track_error"] == pytest.approx(1.5, abs=0.01)
    assert values["relu.Sm90.track_spills"] == 1
    assert 'data-family="relu"' in (project.root / ".asv/html/index.html").read_text()
    assert project.make("check", "CHECK_ARGS=--base HEAD~1 --bench ^relu").startswith(
        "**No regression**"
    )


@pytest.mark.gpu
@pytest.mark.unsanitized
def test_the_new_kernel_runs_on_a_gpu(project):
    code = "import sys; sys.path.insert(0, 'src'); from benchmarks import relu;"
    code += "from benchmarks.harness.measuring import torch, verify;"
    code += "print([verify(case, torch.device('cuda')).failure for case in relu.Gpu.cases()])"
    assert (
        project.succeed("env", "-u", "CUDA_VISIBLE_DEVICES", sys.executable, "-c", code)
        == "['', '']"
    )
