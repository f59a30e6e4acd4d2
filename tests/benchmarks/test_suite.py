import importlib
import itertools
import json

import pytest
import torch

from benchmarks import activation, profile
from benchmarks.harness import measuring, recording, suite
from fastkern import activation as ops


class Loop(suite.GpuLoop):
    case, venue = activation.Activation, measuring.ANY_CPU


@pytest.fixture(autouse=True)
def forget_calls(monkeypatch):
    monkeypatch.setattr(suite.timers, "steady_cpu", list)
    yield
    suite._prepared.clear()
    suite._until_exit.close()


def test_the_loop_prepares_once_and_times_100_calls(monkeypatch):
    calls = []
    real = ops.silu_and_mul
    monkeypatch.setattr(ops, "silu_and_mul", lambda x, out=None: calls.append(x) or real(x, out))
    loop = Loop()
    for _ in range(3):
        loop.setup("silu_and_mul", "bf16", "2x8")
    loop.time_100_calls()
    assert [x.shape for x in calls] == [torch.Size([2, 16])] * 102


def test_the_loop_leaves_a_crash_to_the_tracks(monkeypatch):
    monkeypatch.setattr(ops, "silu_and_mul", lambda x, out=None: 1 / 0)
    with pytest.raises(NotImplementedError, match="division by zero"):
        Loop().setup("silu_and_mul", "bf16", "2x8")
    loops, tracks = activation.GpuLoop.params, activation.Gpu.params
    assert all(set(some) <= set(every) for some, every in zip(loops, tracks, strict=True))


def test_a_wrong_result_gets_no_timing(monkeypatch):
    monkeypatch.setattr(ops, "silu_and_mul", lambda x, out=None: x[..., :8])
    with pytest.raises(NotImplementedError, match="wrong result"):
        Loop().setup("silu_and_mul", "bf16", "2x8")


@pytest.mark.parametrize("family", suite.families())
def test_each_family_is_timed_on_a_cpu(monkeypatch, family):
    monkeypatch.setattr(suite.machine, "default_device", lambda: torch.device("cpu"))
    classes = vars(importlib.import_module(f"benchmarks.{family}")).values()
    for cls in (c for c in classes if isinstance(c, type) and issubclass(c, suite.CpuTimed)):
        benchmark = cls()
        for key in itertools.product(*cls.params):
            benchmark.setup(*key)
            assert benchmark.call() is not None
        assert any(name.startswith("time_") for name in vars(cls))
        return
    assert family not in ("activation", "codec", "layout", "mamba3", "pruning")


def test_a_module_that_an_old_commit_cannot_import_costs_no_other(monkeypatch, tmp_path):
    every = list(suite.tracked_classes())
    (tmp_path / "newer.py").write_text("from fastkern.activation import no_such_op")
    monkeypatch.setattr("benchmarks.__path__", [*suite.benchmarks.__path__, str(tmp_path)])
    assert list(suite.tracked_classes()) == every


def test_a_profile_has_the_ops_of_the_case(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(profile.backend, "select", lambda *_: None)
    profile.main(["bf16 silu_and_mul 1x4096", "--output", str(tmp_path / "trace.json")])
    expected = "GPU " if torch.cuda.is_available() else "aten::silu"
    assert expected in capsys.readouterr().out.partition("kernel or op")[2]
    assert json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    with pytest.raises(SystemExit):
        profile.main(["silu_and_mul bf16 1x409"])
    assert "the nearest are 'silu_and_mul bf16 1x4096'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["run", "-b", "codec.CpuEncoder.*2bit"], {"encode 128x2048 2bit": False}),
        (
            [
                "continuous",
                "--bench=Port.*error.*fwht",
                "--bench",
                "Port.*wall.*32768 3bit",
                "a",
                "b",
            ],
            {"fwht 4x2048 fp32": False, "decode 32768 3bit": True},
        ),
        (["run", "-b", r"\.Gpu"], {}),
        (["run", "--ben", "codec.CpuEncoder.*2bit"], {"encode 128x2048 2bit": False}),
        (["find", "-e", "a..b", "Port.*wall.*32768 3bit"], {"decode 32768 3bit": True}),
    ],
)
def test_only_selected_cases_are_measured(monkeypatch, arguments, expected):
    plugin, asked = pytest.importorskip("history.asv_plugin"), []
    monkeypatch.setattr("os.environ", {})
    monkeypatch.setattr("sys.argv", ["asv", *arguments])
    monkeypatch.setattr(suite.machine, "default_device", lambda: torch.device("cpu"))
    monkeypatch.setattr(recording, "record_all", lambda jobs: asked.extend(jobs) or jobs)
    monkeypatch.setattr(plugin.Results, "save", plugin.Results.save)
    for command in plugin.util.iter_subclasses(plugin.commands.Command):
        monkeypatch.setattr(command, "run_from_conf_args", command.run_from_conf_args)
    plugin.setup()
    suite.measure()
    assert {job.case.key[0]: job.is_timed for job in asked} == expected
