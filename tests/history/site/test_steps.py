import numpy as np
import pytest

from history.site import steps


def culprits(levels, noise, seed):
    values = np.array(levels) * np.random.default_rng(seed).uniform(
        1 - noise, 1 + noise, len(levels)
    )
    found = steps.levels(values, 0.1)
    return [found[index].start for index in steps.rises(found, 0.1)]


@pytest.mark.parametrize(
    ("before", "after"), [(1, 1), (2, 2), (9, 1), (8, 2), (20, 1), (99, 1), (50, 50)]
)
def test_a_rise_of_15_percent_is_always_found_at_its_commit(before, after):
    for seed in range(100):
        assert culprits([1] * before + [1.15] * after, 0.02, seed) == [before]


@pytest.mark.parametrize(
    "levels",
    [[1] * 12, [1] * 5 + [2] + [1] * 5, [1] * 5 + [0.5] + [1] * 5, [2] * 6 + [1] * 6, [1], []],
    ids=["noise", "spike", "dip", "improvement", "one", "none"],
)
def test_what_does_not_stay_worse_is_no_rise(levels):
    for seed in range(50):
        assert culprits(levels, 0.04, seed) == []


def test_a_slow_drift_adds_up():
    assert culprits(1.005 ** np.arange(100), 0.01, seed=0)


@pytest.mark.parametrize("levels", [[0, 0, 3, 3], [-4, -4, -2, -2], [1e-9, 1e-9, 2e-9, 2e-9]])
def test_zero_negative_and_tiny_values_can_rise(levels):
    assert culprits(levels, 0, seed=0) == [2]
