"""The language models' cases, at their tiny sizes."""

from functools import partial

import pytest
import torch

from benchmarks.harness import contest, measuring
from benchmarks.harness.case import Unsupported
from benchmarks.models import llm
from fastkern import codec

pytest.importorskip("transformers")

CPU = torch.device("cpu")


def rows_of(name, device=CPU):
    return contest.run(llm.named(name), contest.Settings(device, True, False, 0, 0)).rows


@pytest.mark.unsanitized
@pytest.mark.parametrize(
    ("device", "compiled"),
    [("cpu", ""), pytest.param("cuda", "compiled", marks=[pytest.mark.gpu, pytest.mark.slow])],
)
@pytest.mark.parametrize("name", llm.Cpu.params[0][::2])
def test_fastkern_and_transformers_agree_with_the_truth(name, compiled, device):
    rows = rows_of(f"{name} {compiled}", torch.device(device))
    assert [row.note for row in rows.values() if row.status == contest.WRONG] == []
    for row in (rows["fastkern"], rows["eager"]):
        assert 0 < row.errors.relative_l2 < llm.named(name).max_error


@pytest.mark.parametrize("name", llm.Cpu.params[0][:2])
def test_every_call_meets_the_same_context(name):
    case = llm.named(name)
    call = case.ours(case.inputs(CPU)).allocating
    first = call()
    assert all(torch.equal(call(), first) for _ in range(2))


@pytest.mark.parametrize("name", llm.Cpu.params[0])
def test_a_layer_that_is_a_tenth_off_fails(name, monkeypatch):
    assert not measuring.verify(llm.named(name), CPU).failure
    exact = codec.reference.sum_entries
    monkeypatch.setattr(codec.reference, "sum_entries", lambda *stored: 1.1 * exact(*stored))
    assert measuring.verify(llm.named(name), CPU).failure


@pytest.mark.slow
def test_a_worse_search_raises_the_tracked_divergence(monkeypatch):
    case = llm.CpuEncoder.cases()[0]
    good = measuring.verify(case, CPU)
    monkeypatch.setattr(codec, "quantize_model", partial(codec.quantize_model, beam=1))
    assert not good.failure
    assert measuring.verify(case, CPU).metrics["KL"] > 1.1 * good.metrics["KL"] > 0


@pytest.mark.slow
def test_calibration_lowers_the_tracked_divergence():
    plain, calibrated = (measuring.verify(case, CPU) for case in llm.CpuEncoder.cases())
    assert 0 < 1.1 * calibrated.metrics["KL"] < plain.metrics["KL"]


def test_an_old_commit_has_no_calibration(monkeypatch):
    monkeypatch.setattr(codec, "quantize_model", lambda model, bits, skip: None)
    with pytest.raises(Unsupported, match="takes no calibration"):
        llm.CpuEncoder.cases()[1].inputs(CPU)
