"""The statistics behind `cleanrl plot`, on numbers that can be worked by hand."""

import numpy as np
import pytest

from cleanrl.tools.plot.statistics import (
    estimate_improvement,
    estimate_iqm,
    interquartile_mean,
    probability_of_improvement,
)


def arrays(*lists):
    return [np.array(values, dtype=float) for values in lists]


@pytest.mark.parametrize(
    ("scores", "expected"),
    [
        ([7], 7),
        ([1, 2, 9], 4),  # a quarter of three is none, so this is the mean
        ([100, 1, 3, 2], 2.5),
        ([1000, 1, 2, 4, 9], 5),  # (2 + 4 + 9) / 3
        ([0, 1, 2, 3, 4, 10, 99], 4),  # (1 + 2 + 3 + 4 + 10) / 5
        ([-500, 8, 1, 2, 3, 4, 7, 900], 4),  # (2 + 3 + 4 + 7) / 4
    ],
)
def test_interquartile_mean(scores, expected):
    assert interquartile_mean(np.array(scores)) == expected


def test_iqm_pools_the_environments_before_it_trims():
    # Pooled: 0 0 | 0 0 1 2 | 3 10. The mean of the two environments' own IQMs would be 1.25.
    assert estimate_iqm(arrays([0, 0, 0, 0], [1, 2, 3, 10])).value == 0.75


def test_interval_of_two_seeds_spans_them():
    # The resamples' means are 0, 5 and 10, with chances 1/4, 1/2 and 1/4.
    assert estimate_iqm(arrays([0, 10])) == (5, 0, 10)


def test_interval_follows_the_binomial_distribution():
    # A resample holds k ones, k ~ Binomial(8, 1/8), and its IQM is (k - 2) / 4 from k = 2 on.
    # P(k <= 2) = 0.933 and P(k <= 3) = 0.989, so the 97.5th percentile lies at k = 3.
    assert estimate_iqm(arrays([0] * 7 + [1])) == (0, 0, 0.25)


def test_resampling_keeps_each_environments_share():
    assert estimate_iqm(arrays([0] * 4, [1] * 4)) == (0.5, 0.5, 0.5)
    assert estimate_iqm(arrays([0] * 4 + [1] * 4)) == (0.5, 0, 1)  # the same scores, unstratified


def test_environments_are_resampled_independently():
    # With the same draws in both, every resample would hold two zeros and two ones. Apart, four zeros have chance 1/16.
    assert estimate_iqm(arrays([0, 1], [1, 0])) == (0.5, 0, 1)


def test_the_order_of_the_seeds_does_not_matter():
    scores = np.random.default_rng(0).normal(size=9)
    assert estimate_iqm([scores]) == estimate_iqm([scores[::-1]])


def test_one_seed_has_no_interval():
    value, low, high = estimate_iqm(arrays([3]))
    assert value == 3 and np.isnan(low) and np.isnan(high)


def test_probability_of_improvement_counts_ties_as_half():
    scores, others = arrays([1, 2, 3], [2, 0])  # 1 wins once, 2 wins once and ties once, 3 wins twice
    assert probability_of_improvement(scores, others) == pytest.approx(4.5 / 6)
    assert probability_of_improvement(others, scores) == pytest.approx(1.5 / 6)
    assert probability_of_improvement(scores, scores) == pytest.approx(0.5)


def test_improvement_weighs_environments_equally_whatever_their_scale_and_seeds():
    ours, theirs = arrays([5000, 6000, 7000, 8000], [0.1, 0.3]), arrays([1000, 2000], [0.2, 0.4])
    assert estimate_improvement(ours, theirs).value == (1 + 0.25) / 2


def test_improvement_resamples_both_sides():
    assert estimate_improvement(arrays([5, 5]), arrays([0, 10])) == (0.5, 0, 1)
    assert estimate_improvement(arrays([0, 10]), arrays([5, 5])) == (0.5, 0, 1)


@pytest.mark.parametrize(("seeds", "coverage"), [(3, 0.75), (5, 0.90), (10, 0.94)])
def test_how_often_the_interval_holds_the_true_iqm(seeds, coverage):
    """These are the figures in docs/plotting.md."""
    rng = np.random.default_rng(1)
    estimates = [estimate_iqm([rng.normal(size=seeds)]) for _ in range(2000)]
    assert np.mean([low <= 0 <= high for _, low, high in estimates]) == pytest.approx(coverage, abs=0.006)
