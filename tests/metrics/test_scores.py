import math

import numpy as np
import pytest
import torch
from scipy import integrate, stats
from sklearn import metrics as reference

from dubito import Predictive, UnavailableError, metrics
from dubito.core.distributions import Bell
from dubito.core.forecast import DrawsForecast
from dubito.likelihoods.poisson import Counts


def test_label_scores_match_scikit_learn():
    rng = np.random.default_rng(0)
    logits, y = 2 * rng.normal(size=(300, 4)), rng.integers(4, size=300)
    p = Predictive.from_logits(logits)
    probs = p.probs.numpy()
    assert metrics.nll(p, y) == pytest.approx(reference.log_loss(y, probs))
    each = [reference.brier_score_loss(y == k, column) for k, column in enumerate(probs.T)]
    assert metrics.brier(p, y) == pytest.approx(sum(each))
    assert metrics.accuracy(p, y) == reference.accuracy_score(y, logits.argmax(1))
    binary = Predictive.from_logits(logits[:, 0])
    expected = reference.brier_score_loss(y % 2, binary.mean.numpy())
    assert metrics.brier(binary, y % 2) == pytest.approx(expected)


@pytest.mark.parametrize("name", ["nll", "accuracy", "brier", "ece", "coverage", "width", "aurc"])
def test_ignored_labels_are_left_out(name):
    rng = np.random.default_rng(1)
    logits, y = rng.normal(size=(20, 7, 3)), rng.integers(3, size=(20, 7))
    y[rng.random(y.shape) < 0.4] = -100
    metric = getattr(metrics, name)
    flat = metric(Predictive.from_logits(logits[y >= 0]), y[y >= 0])
    assert metric(Predictive.from_logits(logits), y) == pytest.approx(flat)
    with pytest.raises(ValueError, match="Every label is ignored"):
        metric(Predictive.from_logits(logits), np.full_like(y, -100))


def test_scores_of_a_normal_by_hand():
    p, y = Predictive.from_gaussian(np.zeros(2), 2.0), np.array([[0.0], [5.0]])
    half = 2 * stats.norm.ppf(0.95)
    assert metrics.rmse(p, y) == pytest.approx(math.sqrt(12.5))
    assert metrics.nll(p, y) == pytest.approx(-stats.norm.logpdf([0, 5], 0, 2).mean())
    assert metrics.coverage(p, y) == 0.5
    assert metrics.coverage(p, y, 0.99) == 1
    assert metrics.width(p, y) == pytest.approx(2 * half)
    assert metrics.interval_score(p, y) == pytest.approx(2 * half + 10 * (5 - half))


@pytest.mark.parametrize(("df", "tolerance"), [(None, 1e-7), (8.0, 1e-3), (3.0, 1e-3)])
@pytest.mark.parametrize("scale", [0.1, 2.0])
@pytest.mark.parametrize("y", [0.3, -40.0])
def test_crps_of_a_mixture_matches_its_integral(df, tolerance, scale, y):
    means, scales = np.array([-2.0, 0.1, 0.5, 3.0, 3.1]), scale * np.array([1, 2, 0.5, 1, 3])
    bell = Bell(torch.tensor(means)[:, None], torch.tensor(scales)[:, None], df)
    grid = np.unique(np.concatenate([np.linspace(-60, 60, 24001), y + np.array([-1e-9, 1e-9])]))
    cdf = stats.t.cdf((grid[:, None] - means) / scales, df or np.inf).mean(1)
    expected = integrate.trapezoid((cdf - (grid >= y)) ** 2, grid)
    actual = metrics.crps(Predictive([DrawsForecast(bell)]), [y])
    assert actual == pytest.approx(expected, rel=max(tolerance, 2e-5))


@pytest.mark.parametrize(("rate", "y"), [(0.2, 0), (4.0, 30), (50.0, 0), (40000.0, 40100)])
def test_crps_of_counts_matches_the_sum(rate, y):
    p = Predictive([DrawsForecast(Counts(torch.tensor([[math.log(rate)]], dtype=torch.float64)))])
    counts = np.arange(50000)
    expected = ((stats.poisson.cdf(counts, rate) - (counts >= y)) ** 2).sum()
    assert metrics.crps(p, [y]) == pytest.approx(expected, rel=1e-5 if rate < 100 else 3e-3)


def test_the_wrong_kind_of_prediction_is_named():
    with pytest.raises(UnavailableError, match="`rmse` is for numbers"):
        metrics.rmse(Predictive.from_logits([[0.0, 1.0]]), [0])
    with pytest.raises(UnavailableError, match="`ece` is for labels"):
        metrics.ece(Predictive.from_gaussian([0.0], 1.0), [0])
    with pytest.raises(TypeError, match="from_logits"):
        metrics.nll(torch.zeros(1, 2), [0])
    with pytest.raises(ValueError, match="label 2"):
        metrics.nll(Predictive.from_logits([[0.0, 1.0]]), [2])
