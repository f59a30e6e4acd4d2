import pytest
import torch

from benchmarks import activation
from benchmarks.harness import measuring, recording, suite
from fastkern import activation as ops


class Loop(suite.GpuLoop):
    case, venue = activation.Activation, measuring.ANY_CPU


@pytest.fixture(autouse=True)
def forget_calls():
    yield
    suite._prepared.clear()
    suite._until_exit.close()


def test_the_loop_prepares_once_and_times_100_calls(monkeypatch):
    calls = []
    monkeypatch.setattr(ops, "silu_and_mul", calls.append)
    loop = Loop()
    for _ in range(3):
        loop.setup("silu_and_mul", "bf16", "2x8")
    loop.time_100_calls()
    assert [x.shape for x in calls] == [torch.Size([2, 16])] * 101


def test_the_loop_leaves_a_crash_to_the_tracks(monkeypatch):
    monkeypatch.setattr(ops, "silu_and_mul", lambda x: 1 / 0)
    with pytest.raises(NotImplementedError, match="division by zero"):
        Loop().setup("silu_and_mul", "bf16", "2x8")
    loops, tracks = activation.GpuLoop.params, activation.Gpu.params
    assert all(set(some) <= set(every) for some, every in zip(loops, tracks, strict=True))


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
    plugin.setup()
    suite.measure()
    assert {job.case.key[0]: job.is_timed for job in asked} == expected
