import numpy as np
import pytest
from scipy.stats import binomtest
from sklearn.metrics import f1_score

from scoreguard.evaluation import rates


def test_auroc_counts_the_pairs_in_order_and_ties_as_half():
    assert rates.auroc(np.array([0.0, 1, 2]), np.array([2.0, 3])) == pytest.approx(5.5 / 6)
    assert rates.auroc(np.zeros(3), np.zeros(0)) is None


def test_f1_and_the_interval_equal_the_libraries():
    rng = np.random.default_rng(0)
    truth = rng.random(300) < 0.5
    called = rng.normal(truth) > 0.5
    assert rates.accuracy_and_f1(called, truth)[1] == pytest.approx(f1_score(~truth, ~called))
    interval = binomtest(int(truth.sum()), 300).proportion_ci(method="wilson")
    assert (rates.rate(truth).low, rates.rate(truth).high) == pytest.approx(interval)


def test_rows_that_share_an_image_do_not_narrow_the_interval():
    hits, sources = np.arange(100) < 80, np.arange(100)
    assert rates.mean_rate([hits] * 3, [sources] * 3).low == pytest.approx(rates.rate(hits).low)


@pytest.mark.parametrize("shares", [(0.8, 0.6), (0.8, 0.99)])
def test_a_small_group_widens_the_interval(shares):
    rng, sources = np.random.default_rng(0), [np.arange(6), np.arange(6, 106)]

    def covers():
        hits = [rng.random(len(rows)) < share for rows, share in zip(sources, shares, strict=True)]
        found = rates.mean_rate(hits, sources)
        return found.low <= np.mean(shares) <= found.high

    assert np.mean([covers() for _ in range(500)]) > 0.85
