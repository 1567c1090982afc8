import numpy as np
import pytest
from scipy import stats

from bertjax.lab.significance import paired_difference, steps_to_reach


@pytest.mark.parametrize("seeds", [2, 3, 10])
def test_the_interval_is_that_of_scipys_paired_test(seeds):
    arm, baseline = np.random.default_rng(seeds).normal(size=(2, seeds))
    found = paired_difference(arm, baseline, True)
    assert found[1:3] == pytest.approx(stats.ttest_rel(arm, baseline).confidence_interval())


def test_equal_arms_are_called_different_one_time_in_twenty():
    trials = np.random.default_rng(0).normal(size=(4000, 2, 3))
    verdicts = [paired_difference(*trial, True).verdict for trial in trials]
    assert verdicts.count("no detectable difference") / len(trials) == pytest.approx(0.95, abs=0.012)


@pytest.mark.parametrize(
    ("arm", "lower_is_better", "verdict"),
    [
        ([0.9, 1.91, 2.9], True, "better"),
        ([0.9, 1.91, 2.9], False, "worse"),
        ([0.9, 1.91, 2.9], None, "lower"),
        ([1, 2, 3], True, "no detectable difference"),
        ([1.1, 2.1, 3.1], True, "the seeds show no spread to judge by"),
        ([0], True, "one seed cannot tell"),
    ],
)
def test_pairing_finds_a_gap_far_smaller_than_the_seeds_spread(arm, lower_is_better, verdict):
    assert paired_difference(arm, [1, 2, 3][: len(arm)], lower_is_better).verdict == verdict


@pytest.mark.parametrize(("target", "steps"), [(9, -np.inf), (4.5, 150), (4, 200), (3.5, 375), (2, np.inf)])
def test_steps_to_a_loss_count_to_its_first_crossing(target, steps):
    assert steps_to_reach(target, [100, 200, 300, 400], [5, 4, 5, 3]) == steps
