import pytest
import torch

from benchmarks.harness import measuring
from benchmarks.models.vlm import Prefill

prompt = pytest.importorskip("fastkern.integrations.transformers").pruning.prompt


@pytest.mark.parametrize("op", ["llava_prefill", "qwen_vl_prefill"])
def test_the_prefill_is_right_and_its_cache_is_counted(op, device):
    record = measuring.verify(Prefill(f"{op} 2x40x10 tiny attention"), torch.device(device))
    assert record.tolerance_used <= 1
    assert record.metrics["cache bytes"] == 2 * (50 + 30 + 24 + 18) * 2 * 256 * 2
    assert record.metrics["of stock's cache"] == pytest.approx(122 / 200)


def test_a_prefill_that_loses_its_positions_is_wrong(monkeypatch):
    def first_rows(rows, index):
        is_rotary = rows.shape[-1] == 128
        return rows[:, : index.shape[1]] if is_rotary else prompt.take(rows, index)

    monkeypatch.setattr("fastkern.integrations.transformers.pruning.forward.take", first_rows)
    record = measuring.verify(Prefill("llava_prefill 2x40x10 tiny"), torch.device("cpu"))
    assert record.tolerance_used > 1
