"""The simulators depend on one interface, and say so loudly when it is gone."""

import re
import sys
from pathlib import Path

import pytest
import torch

from benchmarks.cases import pruning
from benchmarks.harness import measuring
from benchmarks.simulators import launches
from fastkern.runtime import simulation
from tests.backends import ops_interpreted

pytest.importorskip("triton")
CASE, CPU = pruning.Packing("pack_varlen_batch 48x12x1x30 fp32"), torch.device("cpu")


def test_the_simulators_import_nothing_of_fastkern():
    for path in Path(launches.__file__).parent.glob("*.py"):
        assert not re.search(r"^\s*(from|import) fastkern", path.read_text(), re.M), path


def test_a_renamed_interface_is_a_failure_and_not_absent(monkeypatch):
    monkeypatch.setattr(launches, "_INTERFACE", "fastkern.runtime.renamed")
    with pytest.raises(RuntimeError, match="is not an old one"):
        measuring.simulate(CASE, CPU)


def test_another_version_is_a_failure(monkeypatch):
    monkeypatch.setattr(simulation, "VERSION", 2)
    with pytest.raises(RuntimeError, match="must have version 1, got 2"):
        measuring.simulate(CASE, CPU)


def test_a_simulation_that_launches_nothing_fails(monkeypatch):
    pruning_module = sys.modules["fastkern.pruning"]
    monkeypatch.setattr(pruning_module, CASE.op, pruning_module.reference.pack_varlen_batch)
    with pytest.raises(RuntimeError, match="launched no kernel"):
        measuring.simulate(CASE, CPU)
    with pytest.raises(AssertionError, match="no kernel was launched"), ops_interpreted(True):
        pruning_module.pack_varlen_batch([torch.ones(2, 2)])
