import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from benchmarks.cases import layout, layout_conv_input, layout_peers
from benchmarks.harness import contest, errors
from fastkern import layout as ops

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("name", "dtype"),
    [(n, d) for n in layout.CPU_CASES for d in ("fp16", "bf16", "fp32") if layout.takes(n, d)],
)
def test_the_tolerance_refuses_two_wrong_bits(name, dtype):
    case = layout.named(name, dtype)
    inputs = case.inputs(CPU)
    truth, result = case.truth(inputs), case.comparable(case.ours(inputs).allocating())
    assert case.accepts(errors.measure(result, truth), inputs, truth)
    # The norm is not exact, and has 8 ULP in fp32.
    bit = 64 if name in layout_conv_input.CPU_CASES and dtype == "fp32" else 2
    result.view(-1)[-1:].view(torch.uint8)[0] ^= bit
    assert not case.accepts(errors.measure(result, truth), inputs, truth)


@pytest.mark.parametrize("name", layout.GPU_CASES)
def test_gpu_cases_are_valid_calls(name):
    case = layout.named(name, "bf16")
    inputs = case.inputs(torch.device("meta"))
    result, wanted = (
        case.comparable(bind(inputs).allocating()) for bind in (case.ours, case.eager)
    )
    assert (result.shape, result.dtype) == (wanted.shape, wanted.dtype)
    assert wanted.is_contiguous()
    assert case.bytes_moved > result.nbytes


@pytest.fixture
def get_kernel(monkeypatch):
    """Stands in for the `kernels` package. Our ops have FlashRT's names, and run on any device."""
    stand_in = mock.Mock(return_value=ops)
    monkeypatch.setitem(sys.modules, "kernels", SimpleNamespace(get_kernel=stand_in))
    monkeypatch.setattr(layout_peers, "PEERS", {"FlashRT": layout_peers.PEERS["FlashRT"]})
    monkeypatch.setattr(layout_peers, "_flashrt_takes", lambda op, x: True)
    layout_peers._flashrt_ops.cache_clear()
    yield stand_in
    layout_peers._flashrt_ops.cache_clear()


def flashrt_rows():
    settings = contest.Settings(CPU, verify_only=True, cold=False, warmup=0, iters=1)
    cases = (layout.Layout(name, "bf16") for name in layout.CPU_CASES[:14])
    return [contest.run(case, settings).rows["FlashRT"] for case in cases]


def test_flashrt_is_loaded_as_its_readme_says(get_kernel):
    assert [row.status for row in flashrt_rows()] == ["ok"] * 13 + ["unsupported"]
    name = "flashrt/flashrt-spatiotemporal-layout"
    get_kernel.assert_called_once_with(name, version=1, trust_remote_code=True)


def test_flashrt_is_absent_if_it_cannot_be_loaded(get_kernel):
    get_kernel.side_effect = FileNotFoundError("no build for this torch")
    rows = flashrt_rows()
    assert {row.status for row in rows} == {"absent"}
    assert "no build for this torch" in rows[0].note
    get_kernel.assert_called_once()
