import os
import signal
import time
from functools import partial
from itertools import count
from types import SimpleNamespace

import pytest
import torch

from benchmarks.cases.activation import Activation
from benchmarks.harness import measuring, recording, turns, workers
from benchmarks.harness.case import Calls, find_op
from benchmarks.harness.errors import WORST

# The workers are forked, and touch no thread pool of the test process.
pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork.*:DeprecationWarning")

CALLS = count()
FAULTS = {
    "none": lambda result: result,
    "nan": lambda result: result * torch.nan,
    "exception": lambda result: result.no_such_method(),
    "death": lambda result: os.kill(os.getpid(), signal.SIGKILL),
    "hang": lambda result: time.sleep(60),
    "death when timed": lambda result: FAULTS["death" if next(CALLS) else "none"](result),
    "absent": lambda result: find_op("activation", "no_such_op"),
    "absent family": lambda result: find_op("no_such_family", "op"),
}


class Faulty(Activation):
    def ours(self, inputs):
        call = super().ours(inputs).allocating
        return Calls(lambda: FAULTS[self.variant](call()))


def record(*faults):
    cases = [Faulty("silu_and_mul", "bf16", "2x64", fault) for fault in faults]
    found = recording.record_all([recording.Job(case, measuring.PORTABLE, True) for case in cases])
    return dict(zip(faults, found, strict=True))


@pytest.mark.slow
def test_a_fault_costs_only_its_own_case(monkeypatch):
    monkeypatch.setattr(workers, "_TIMEOUT_SECONDS", 5)
    records = record(*reversed(FAULTS))

    healthy = records.pop("none")
    assert not healthy.failure
    assert 0.4 < healthy.max_ulp == healthy.tolerance_used <= 0.501
    assert len(healthy.samples["wall ratio"]) == recording.SAMPLES
    assert records.pop("absent") is records.pop("absent family") is None
    reasons = {
        "nan": "tolerance",
        "exception": "no_such_method",
        "death": "-9",
        "hang": "no result",
        "death when timed": "-9",
    }
    assert records.keys() == reasons.keys()
    for fault, reason in reasons.items():
        found = records[fault]
        assert (found.max_ulp, found.samples) == (WORST, None)
        assert found.tolerance_used == (WORST if fault == "nan" else None)
        assert reason in found.failure


def test_a_case_that_found_no_memory_beside_others_is_tried_alone(monkeypatch, tmp_path):
    def crowded(result):
        if not (tmp_path / "tried").exists():
            (tmp_path / "tried").touch()
            raise torch.OutOfMemoryError("CUDA out of memory")
        return result

    monkeypatch.setitem(FAULTS, "crowded", crowded)
    assert not record("crowded")["crowded"].failure


@pytest.mark.parametrize(
    ("cores", "gib", "wanted"), [(64, 80, 16), (6, 80, 6), (64, 24, 6), (64, 2, 1), (64, None, 1)]
)
def test_workers_fit_the_cores_and_the_gpu(monkeypatch, cores, gib, wanted):
    """Without a size, asking the GPU raises."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(cores), raising=False)
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda: SimpleNamespace(total_memory=gib * 2**30)
    )
    assert recording._worker_count([recording.Job(None, measuring.GPU, True)]) == wanted


def test_runs_take_turns_with_an_accelerator(monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    worker = workers.Worker()
    try:
        with turns.alone_on(torch.device("cuda")):
            assert worker.run(partial(take_turn, "cpu"))
            worker.start(partial(take_turn, "cuda"))
            assert not worker.connection.poll(0.5)
        assert worker.finish() is True
    finally:
        worker.stop()


def take_turn(device):
    with turns.alone_on(torch.device(device)):
        return True
