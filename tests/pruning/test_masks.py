"""A padded item gives exactly what it gives alone, wherever its padding lies."""

import pytest
import torch
import torch.nn.functional as F

from fastkern.pruning import prune_visual_tokens, select_raters
from tests.pruning.test_step import make


def scattered_mask(device, lengths, size):
    return torch.stack([torch.randperm(size, device=device) < length for length in lengths])


def test_raters(device):
    visual, text = (0.3 * torch.randn(4, n, 32, device=device) for n in (64, 16))
    visual_mask = scattered_mask(device, [64, 20, 0, 9], 64)
    text_mask = scattered_mask(device, [8, 16, 5, 0], 16)
    visual[~visual_mask], text[~text_mask] = torch.nan, torch.inf
    found = select_raters(visual, text, visual_mask=visual_mask, text_mask=text_mask)
    assert not found[~text_mask].any()
    for i in range(3):
        alone = select_raters(visual[None, i, visual_mask[i]], text[None, i, text_mask[i]])
        assert torch.equal(found[i, text_mask[i]], alone[0])
    assert torch.equal(select_raters(visual[:1], text[:1], text_mask=text_mask[:1]), found[:1])
    assert torch.equal(select_raters(visual[1:2], text[1:2], visual_mask[1:2]), found[1:2])


@pytest.mark.parametrize("options", [{}, {"keep": 9, "merge": "mean"}], ids=str)
def test_the_step(backend_device, options):
    visual, attention, raters = make(backend_device, tokens=50)
    mask = scattered_mask(backend_device, [31, 12], 50)
    visual[~mask], attention.mT[~mask] = torch.nan, torch.inf
    found = prune_visual_tokens(visual, attention, raters, visual_mask=mask, **options)
    for i, real in enumerate(mask):
        inputs = visual[None, i, real], attention[None, i][..., real], raters[None, i]
        alone = prune_visual_tokens(*inputs, **options)
        rows = slice(*found.cu_seqlens[i : i + 2].tolist())
        assert torch.equal(found.tokens[rows], alone.tokens)
        assert torch.equal(found.positions[rows], real.nonzero()[alone.positions, 0])


def test_the_threshold_counts_real_tokens(backend_device):
    attention = F.pad(torch.tensor([1, 2e-6], device=backend_device).diag(), (0, 58))[None]
    visual, raters = make(backend_device, batch=1)[0], attention[..., 0] >= 0
    mask = torch.arange(60, device=backend_device)[None] < 4
    options = {"prune_fraction": 1, "recycle_fraction": 0}
    found = prune_visual_tokens(visual, attention, raters, mask, **options)
    assert found.positions.tolist() == [0, 1]


def test_items_that_stay_whole_still_lose_their_padding(backend_device):
    visual, attention, raters = make(backend_device, batch=4, tokens=20)
    mask = scattered_mask(backend_device, [15, 15, 15, 0], 20)
    attention[0], raters[1], visual[2] = -torch.inf, False, torch.inf
    found = prune_visual_tokens(visual, attention, raters, mask)
    assert found.cu_seqlens.tolist() == [0, 15, 30, 45, 45]
    assert torch.equal(found.tokens, visual[mask])
    assert torch.equal(found.positions, mask.nonzero()[:, 1])
