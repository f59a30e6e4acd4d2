"""The codec's cases on the byte grid, and its low-bit peers."""

import torch

from benchmarks.cases import codec
from benchmarks.cases.codec_peers import DENSE, INT4
from benchmarks.harness import contest
from benchmarks.harness.case import OURS
from fastkern.codec import grid

SMALL = "QuantizedLinear 3x256x64 4bit grid bf16"


def statuses(device):
    settings = contest.Settings(torch.device(device), True, False, 0, 1)
    return {
        name: row.status for name, row in contest.run(codec.named(SMALL), settings).rows.items()
    }


def test_the_cases_lie_on_fastkerns_grid():
    _, codebooks, _, scales, *_ = codec.named(SMALL).inputs(torch.device("cpu"))
    assert grid.is_on_grid(codebooks, scales)


def test_a_peer_is_checked_against_its_own_rounding(device):
    found = statuses(device)
    assert [found[name] for name in (OURS, DENSE, INT4)] == [contest.OK] * 3
    assert contest.WRONG not in found.values()


def test_a_peer_that_is_off_by_less_than_its_rounding_is_wrong(monkeypatch):
    product = torch._weight_int4pack_mm_for_cpu
    monkeypatch.setattr(torch, "_weight_int4pack_mm_for_cpu", lambda *each: 1.03 * product(*each))
    assert statuses("cpu")[INT4] == contest.WRONG


def test_the_full_comparison_holds_what_asv_tracks():
    names = {case.key[0] for case in codec.compare_cases(True, True, ["bf16"], ["QuantizedLinear"])}
    assert len(names) == 5 * 9 * 3
    assert names > set(codec.TRACKED_GRID_PRODUCTS)
