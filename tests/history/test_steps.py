import random

import pytest
from asv import step_detect

from history.site.steps import Reading, with_plain_rises


def culprits(levels, noise, seed):
    """Where asv alone, and then the site, put the series' regressions."""
    draw = random.Random(seed)
    values = [level * draw.uniform(1 - noise, 1 + noise) for level in levels]
    weights = [draw.uniform(1, 3) for _ in levels]
    own = step_detect.detect_steps(values, weights)
    amended = with_plain_rises(own, list(map(Reading, range(len(levels)), values, weights)))
    jumps = (step_detect.detect_regressions(steps, 0.1)[2] or [] for steps in (own, amended))
    return [[jump[1] for jump in each] for each in jumps]


@pytest.mark.parametrize(("before", "after"), [(2, 2), (9, 1), (8, 2), (20, 1)])
def test_a_rise_of_15_percent_is_always_found_at_its_commit(before, after):
    found = [culprits([1] * before + [1.15] * after, 0.02, seed) for seed in range(100)]
    assert all(site == [before] for _, site in found)
    assert not all(alone for alone, _ in found), "asv needs no help any more"


@pytest.mark.parametrize("levels", [[1] * 12, [1] * 5 + [2] + [1] * 5, [2] * 6 + [1] * 6, [1], []])
def test_noise_a_spike_and_an_improvement_add_nothing(levels):
    for seed in range(50):
        alone, site = culprits(levels, 0.04, seed)
        assert site == alone
