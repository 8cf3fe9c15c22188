import numpy as np
import pytest
import torch
from scipy import stats

from dubito import Predictive, metrics
from dubito.core.forecast import DrawsForecast
from dubito.likelihoods.poisson import Counts


def test_ece_by_hand():
    ones = np.array([0.6, 0.7, 0.72, 0.9])
    p, y = Predictive.from_logits(np.log(np.stack([1 - ones, ones], 1))), [1, 0, 1, 1]
    assert metrics.ece(p, y, bins=4) == pytest.approx((abs(2.02 - 2) + 0.1) / 4)
    assert metrics.ece(p, y, 2, "mass") == pytest.approx((abs(1.3 - 1) + abs(1.62 - 2)) / 4)
    assert metrics.ece(p, y, bins=4, classwise=True) == pytest.approx(0.03)
    assert metrics.reliability(p, y, bins=4).count.tolist() == [3, 1]


def test_debiased_ece_finds_the_true_gap_where_the_plain_one_overshoots():
    rng = np.random.default_rng(0)
    stated = rng.uniform(0.6, 0.9, 1000)
    p = Predictive.from_logits(np.log(stated / (1 - stated)))

    def mean(gap, **options):
        labels = rng.random((40, 1000)) < stated - gap
        return np.mean([metrics.ece(p, y, 20, "mass", **options) for y in labels])

    assert mean(0) > 0.04
    assert mean(0, debiased=True) < 0.025
    assert mean(0.1, debiased=True) == pytest.approx(0.1, abs=0.008)


def test_ece_of_the_published_logits(shared_data):
    arrays = np.load(shared_data / "logits" / "cifar10_resnet50_cross_entropy.npz")
    p = Predictive.from_logits(arrays["logits_test"])
    assert metrics.ece(p, arrays["labels_test"]) == pytest.approx(0.0435, abs=1e-4)


def test_calibration_error_of_a_normal_that_is_too_narrow():
    y, levels = 2 * stats.norm.ppf((np.arange(4000) + 0.5) / 4000), np.arange(1, 100) / 100
    expected = abs(stats.norm.cdf(stats.norm.ppf(levels) / 2) - levels).mean()
    narrow, right = (Predictive.from_gaussian(np.zeros(4000), std) for std in (1, 2))
    assert metrics.calibration_error(narrow, y) == pytest.approx(expected, abs=3e-4)
    assert metrics.calibration_error(right, y) < 3e-4


def test_pit_of_counts_is_uniform():
    y = np.random.default_rng(0).poisson(1.0, 3000)
    values = metrics.pit(Predictive([DrawsForecast(Counts(torch.zeros(1, 3000)))]), y)
    assert stats.kstest(values.numpy(), "uniform").pvalue > 1e-3
