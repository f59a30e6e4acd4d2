"""Weights on the byte grid, and their product."""

import pytest
import torch

from fastkern import codec
from fastkern.codec import grid

ONES = torch.ones(3, 1, dtype=torch.float16)


@pytest.mark.parametrize("bits", [2, 3, 4])
def test_the_default_codebooks_are_on_the_grid(bits):
    assert grid.is_on_grid(codec.default_codebooks(bits), ONES)


def test_trained_codebooks_are_on_the_grid():
    assert grid.is_on_grid(codec.train_codebooks(2, rounds=0, samples=512, progress=False), ONES)


def test_any_sum_on_the_grid_fits_a_byte():
    assert grid.round_to_grid(torch.full((4, 256, 8), 9.0)).sum(0).max() == 127 * grid.STEP


@pytest.mark.parametrize("value", [1 / 32, 20 / 16, -20 / 16, torch.inf, torch.nan])
def test_one_entry_takes_a_weight_off_the_grid(value):
    codebooks = codec.default_codebooks(4)
    codebooks[3, 255, 7] = value
    assert not grid.is_on_grid(codebooks, ONES)


def test_one_scale_takes_a_weight_off_the_grid():
    assert not grid.is_on_grid(codec.default_codebooks(4), torch.cat([ONES, -ONES[:1]]))
