"""What all whole models share, on a toy that is added as a user would add one."""

import importlib
import json
import sys

import pytest
import torch

from benchmarks import compare, models
from benchmarks.harness import measuring, suite
from benchmarks.harness.case import Unsupported, find_op
from benchmarks.models import common

TOY = """
import torch
from benchmarks.harness.case import find_op
from benchmarks.models import common


class Toy(common.Model):
    libraries = ("tabulate",)
    max_error, bytes_moved = 0.02, 1

    def inputs(self, device):
        return self.normal(device, *self.size), self.normal(device, 16, 16, seed=2)

    def truth(self, inputs):
        return common.exact(self._stock(*(each.double() for each in inputs)), self.dtype)

    def ours(self, inputs):
        gate = find_op("activation", "silu_and_mul")
        return common.whole(lambda: gate(inputs[0] @ inputs[1]))

    def eager(self, inputs):
        return common.whole(lambda: self._stock(*inputs))

    def _stock(self, x, weight):
        gate, value = (x @ weight).chunk(2, -1)
        return torch.nn.functional.silu(gate) * value


class Gpu(common.OnGpu):
    case, params = Toy, (("toy_forward 2x16",),)


class Cpu(common.OnCpu):
    case, params = Toy, (("toy_forward 2x16",),)


def compare_cases(full, on_gpu):
    return [Toy("toy_forward 4x16")]
"""
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture
def toy(monkeypatch, tmp_path):
    (tmp_path / "toy.py").write_text(TOY)
    monkeypatch.setattr(models, "__path__", [str(tmp_path)])
    monkeypatch.setitem(sys.modules, "benchmarks.models.common", common)
    yield importlib.import_module("benchmarks.models.toy")
    del sys.modules["benchmarks.models.toy"], models.toy


def test_asv_finds_a_model_and_records_its_error_and_time(toy):
    ((cls, case, tracks),) = suite.selected([r"^models\."])
    assert cls.prefix() == f"models.toy.{'Gpu' if DEVICE == 'cuda' else 'Cpu'}"
    device = torch.device(DEVICE)
    benchmark = cls()
    record = measuring.verify(case, device)._replace(samples=measuring.sample(case, device))
    benchmark.setup({(cls.prefix(), *case.key): record}, *case.key)
    assert 0 < benchmark.track_relative_error() < 0.02
    assert all(getattr(benchmark, track)() is not None for track in tracks)


def test_compare_runs_the_models_only_when_asked(toy, tmp_path):
    output = tmp_path / "out.json"
    assert compare.main(["models", "--iters", "1", "--output", str(output)]) == 0
    (case,) = json.loads(output.read_text())["cases"]
    assert (case["family"], case["case"]) == ("models", ["toy_forward 4x16"])
    assert [list(row["timings"]) for row in case["rows"].values()] == [["wall"], ["wall"]]
    assert "models" not in {case.family for case in compare._parse([]).cases}
    assert [case.op for case in compare._parse(["--ops", "toy_forward"]).cases] == ["toy_forward"]


def test_a_wrong_model_fails(toy, monkeypatch):
    monkeypatch.setattr("fastkern.activation.silu_and_mul", lambda x: x[:, :8])
    assert compare.main(["models", "--verify_only"]) == 1


def test_without_its_library_a_model_is_not_available(toy, monkeypatch, capsys):
    monkeypatch.setattr(toy.Toy, "libraries", ("no_such_library",))
    assert not list(suite.selected([r"^models\."]))
    assert compare.main(["models"]) == 1
    assert "toy_forward 4x16: n/a, because it needs no_such_library" in capsys.readouterr().out
    monkeypatch.setattr("benchmarks.cases.layout_peers.PEERS", {})
    assert compare.main(["--ops", "toy_forward,time_unshuffle2", "--verify_only"]) == 0


@pytest.mark.parametrize("family", ["no_such.package", "integrations.no_such", "layout"])
def test_an_old_commit_lacks_a_feature(family):
    with pytest.raises(Unsupported, match=f"this commit has no fastkern.{family}.patch"):
        find_op(family, "patch")
