"""Peers get their best settings."""

import sys
from types import ModuleType, SimpleNamespace

import pytest

from benchmarks.harness import peers


def test_a_peers_autotuner_chooses_once_for_each_shape(monkeypatch):
    triton = pytest.importorskip("triton")
    costs = []

    def launch(length, block, **_):
        costs.append(abs(length - block))

    def trial(call, quantiles):
        call()
        return [costs[-1]] * len(quantiles)

    configs = [triton.Config({"block": block}) for block in (64, 4096)]
    module = ModuleType("rival.kernels")
    module.kernel = triton.autotune(configs, key=[], do_bench=trial)(
        SimpleNamespace(fn=launch, run=launch, arg_names=["length", "block"])
    )
    monkeypatch.setitem(sys.modules, module.__name__, module)
    for length in (64, 4096, 64, 4096):
        peers.autotune_for("rival", length)
        module.kernel[(1,)](length)
        assert costs[-1] == 0
    assert len(costs) == 4 + 2 * len(configs)
