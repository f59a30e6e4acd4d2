"""The part of the drill that needs no GPU."""

import importlib
import re
import shutil
from itertools import product
from operator import attrgetter
from types import SimpleNamespace

import pytest

from benchmarks.simulators import machine_code
from history import drill, faults
from history.checkout import Refusal
from history.series import Name
from tests.history.project import ROOT, Project
from tests.history.standin import rows

# Each harmed op, and others of the same kernels and families beside it.
SERIES = r"(activation|layout|codec)\.Simulated.*(fp16|bf16|decode.*2bit|fwht)|Sm90.*1x1 SISO"
SERIES += r"|vae\.Cpu"


@pytest.mark.slow
@pytest.mark.skipif(not machine_code.can_compile(), reason="needs Triton and NVRTC")
def test_every_fault_is_named_and_nothing_else(tmp_path):
    project = Project(tmp_path)
    head = project.commit()
    table = project.make("drill", f"DRILL_ARGS=--comparisons 1 --bench '{SERIES}'")
    assert [row[0] for row in rows(table) if row[1] == "yes"] == [
        *("an extra rounding", "a wrong last element", "NaN", "a crash", "a deleted op"),
        *("a new spill", "only a whole model slower", "false alarms beside the faults"),
        *("false alarms, identical code 1", "asv find: a wrong last element"),
    ]
    assert (project.git("rev-parse", "HEAD"), project.git("status", "--porcelain")) == (head, "")


def test_the_faults_for_a_gpu_still_fit_the_source(tmp_path):
    shutil.copytree(ROOT / "src", tmp_path / "src")
    for fault in faults.every_fault():
        fault.plant(tmp_path)
        assert fault.addition in (tmp_path / "src" / "fastkern" / fault.file).read_text()
    with pytest.raises(Refusal, match="found 0"):
        fault._replace(anchor="no such line").plant(tmp_path)


def test_a_missed_fault_a_wrong_name_and_a_false_alarm_fail_the_drill():
    missed, misnamed = faults.every_fault()[:2]
    rows = [
        {"op": op, "fault": "crashes", "remark": "", "series": op} for op in (misnamed.op, "other")
    ]
    report = {"findings": rows, "series": 9, "dismissed": 0}
    clone = SimpleNamespace(reset=list, commit=lambda *_: None, check=lambda _: report)
    outcomes = drill.planted_faults(clone, [missed, misnamed], "")
    assert [each.has_passed for each in outcomes] == [False] * 3


@pytest.mark.parametrize("fault", faults.cpu_slowdowns(), ids=lambda fault: fault.op)
def test_each_slowdown_is_of_the_op_that_its_family_times(fault):
    family = fault.op.partition(".")[0]
    loop = importlib.import_module(f"benchmarks.{family}").CpuLoop
    keys = (Name.of(f"{family}.CpuLoop.time", map(repr, key)) for key in product(*loop.params))
    assert fault.op in {name.op for name in keys}
    target = re.search(r"_thrice\((.*)\)\n$", fault.addition)[1]
    assert callable(attrgetter(target)(importlib.import_module(f"fastkern.{family}")))
