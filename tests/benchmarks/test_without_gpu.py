"""The series with which a machine that has no GPU watches the kernels."""

import re
from pathlib import Path

import pytest
import torch

from benchmarks import kernels
from benchmarks.cases import mamba3
from benchmarks.harness import measuring, suite
from benchmarks.simulators import machine_code
from tests.backends import interpreter
from tests.machine_code import A100

ROOT = Path(__file__).parents[2]
CPU = torch.device("cpu")
CUDA_CPP = {path.name for path in (ROOT / "src").rglob("*.cu")}
TRITON = {
    name
    for path in (ROOT / "src").rglob("*.py")
    for name in re.findall(r"@triton.jit\ndef (\w+_kernel)\(", path.read_text())
}

pytestmark = pytest.mark.skipif(not machine_code.can_compile(), reason="needs Triton and NVRTC")


@pytest.mark.slow
def test_every_kernel_is_compiled_for_some_series_and_none_spills(capsys):
    kernels.main([])
    lines = capsys.readouterr().out.splitlines()[2:]
    rows = [[cell.strip() for cell in line.strip("|").split("|")] for line in lines]
    assert {row[1]: row[4:] for row in rows} == {
        **{name: ["0", "emulator"] for name in CUDA_CPP},
        **{name: ["0", "interpreter"] for name in TRITON},
    }
    assert all(0 < int(row[2]) <= 255 for row in rows)


@pytest.mark.slow
def test_every_kernel_is_simulated_for_some_series_and_is_right():
    simulated = set()
    for case in suite.cases_at(measuring.SIMULATORS):
        with interpreter().every_op(A100 if case.is_for_ampere else None) as launched:
            assert not measuring.verify(case, CPU).failure, case.key
        assert launched, case.key
        simulated |= {launch.name for launch in launched}
    assert simulated == CUDA_CPP | TRITON


@pytest.mark.slow
def test_a_spill_is_counted(monkeypatch):
    monkeypatch.setattr("fastkern.mamba3.planning.step.streams", lambda *_: True)
    monkeypatch.setattr("fastkern.mamba3.planning.step.step_blocks", lambda _: 8)
    record = measuring.count_spills(mamba3.named("decode 1x1 MIMO"), CPU)
    assert record.metrics["spilled bytes"] > 0


def test_the_docs_list_the_kernels_that_the_interpreter_cannot_run():
    assert (
        set(re.findall(r"`(\w+\.cu)`", (ROOT / "docs" / "benchmarks.md").read_text())) == CUDA_CPP
    )
