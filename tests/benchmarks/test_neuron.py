"""The harness on a Neuron machine, as far as mocks show it."""

import sys
from types import SimpleNamespace
from unittest import mock

import torch

from benchmarks.cases import mamba3
from benchmarks.harness import contest, machine, measuring


def test_machine_facts(monkeypatch, tmp_path):
    (tmp_path / "name").write_text("Trainium2\n")
    monkeypatch.setattr(machine, "_NEURON_NAME", tmp_path / "name")
    monkeypatch.setattr(machine, "default_device", lambda: SimpleNamespace(type="neuron"))
    facts = machine.series_facts.__wrapped__()
    assert (facts["device"], "neuronx-cc" in facts) == ("Trainium2", True)


def test_needs_both_the_device_and_the_sdk(monkeypatch, tmp_path):
    monkeypatch.setattr(machine, "_NEURON_DEVICE", tmp_path / "neuron0")
    monkeypatch.setitem(sys.modules, "torch_neuronx", SimpleNamespace(__spec__=object()))
    assert not machine.has_neuron()
    (tmp_path / "neuron0").touch()
    assert machine.has_neuron()


def test_latency_waits_for_the_device_and_nothing_asks_for_cuda(monkeypatch):
    neuron, case = SimpleNamespace(type="neuron"), mamba3.named("decode 1x2 SISO fp32")
    monkeypatch.setitem(mamba3.LAYER, "d_model", 32)
    inputs = case.inputs(torch.device("cpu"))
    monkeypatch.setattr(type(case), "inputs", lambda *_: inputs)
    monkeypatch.setattr(torch, "neuron", mock.Mock(), raising=False)
    assert not measuring.verify(case, neuron).failure
    assert set(measuring.sample(case, neuron)) == {"median latency", "p95 latency"}
    assert torch.neuron.synchronize.call_count > 64
    timings = (
        contest.run(case, contest.Settings(neuron, False, False, 0, 1)).rows["fastkern"].timings
    )
    assert set(timings) == {contest.WALL, contest.LATENCY}


def test_stand_in_counts():
    record = measuring.verify(mamba3.named("nki_stand_in 1x70 SISO fp32"), torch.device("cpu"))
    assert not record.failure
    assert (record.metrics["matmuls"], record.metrics["DMAs"]) == (32 * 2 * 4, 32 * (2 * 8 + 2))
