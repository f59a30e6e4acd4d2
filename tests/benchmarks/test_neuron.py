"""The harness on a Neuron machine, as far as mocks show it."""

import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from benchmarks.cases import mamba3
from benchmarks.harness import contest, machine, measuring, trial
from benchmarks.simulators import nki_standin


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


@pytest.fixture
def mocked(monkeypatch):
    """A device, a case that really runs on the CPU, and an SDK that has seen no fallback."""
    neuron, case = SimpleNamespace(type="neuron"), mamba3.named("decode 1x2 SISO fp32")
    monkeypatch.setitem(mamba3.LAYER, "d_model", 32)
    inputs, sdk = case.inputs(torch.device("cpu")), mock.Mock()
    sdk.get_fallback_ops.return_value = []
    monkeypatch.setattr(type(case), "inputs", lambda *_: inputs)
    monkeypatch.setattr(torch, "neuron", mock.Mock(), raising=False)
    monkeypatch.setitem(sys.modules, "torch_neuronx", sdk)
    return neuron, case, sdk


def test_a_fallback_to_the_cpu_is_a_failure(mocked):
    neuron, case, sdk = mocked
    sdk.get_fallback_ops.return_value = ["aten::cumsum", "aten::cumsum"]
    for step in (measuring.verify, measuring.sample):
        with pytest.raises(RuntimeError, match=r"from Neuron to the CPU: aten::cumsum$"):
            step(case, neuron)
    sdk.get_fallback_ops.side_effect = [["aten::cumsum"]]
    row = contest.run(case, contest.Settings(neuron, True, False, 0, 1)).rows["fastkern"]
    assert (row.status, "aten::cumsum" in row.note) == (contest.WRONG, True)


def test_decoding_follows_the_new_cache_of_a_neuron_step():
    case, cpu = mamba3.named("decode 1x3 SISO narrow fp32"), torch.device("cpu")
    inputs = case.tokens(cpu, 67), case.layer(cpu, "NeuronMamba3Mixer")
    with nki_standin.as_neuron():
        assert trial.verify(case, case.ours(inputs), inputs, case.truth(inputs)).tolerance_used < 1


def test_latency_waits_for_the_device_and_nothing_asks_for_cuda(mocked):
    neuron, case, _ = mocked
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
