"""Predictive, metrics, calibration, conformal sets, unfamiliar inputs and pictures."""

import io
from functools import cache

import numpy as np
import torch
from scipy import stats
from sklearn import metrics as scores

from benchmarks.features import feature
from benchmarks.suites.calibration import mapie_sets
from dubito import Predictive, calibration, conformal, metrics, ood
from dubito.core.distributions import Bell
from dubito.core.forecast import DrawsForecast

ROWS = (100, 10_000, 100_000)
FEWER = (100, 2_000, 20_000)


@cache
def labels(rows, seed=0):
    """An overconfident classifier's logits for 10 classes, and the labels."""
    rng = np.random.default_rng(seed)
    logits = 2 * rng.standard_normal((rows, 10), np.float32)
    return 1.5 * logits, (logits + rng.gumbel(size=logits.shape)).argmax(1)


@cache
def numbers(rows, draws=1):
    """Means and scales (draws, rows), and the targets."""
    rng = np.random.default_rng(0)
    center = 3 * rng.standard_normal(rows, np.float32)
    means = center + 0.4 * rng.standard_normal((draws, rows), np.float32)
    scales = np.exp(0.3 * rng.standard_normal((draws, rows), np.float32))
    return means, scales, center + rng.standard_normal(rows, np.float32)


def mixture(means, scales, df=None):
    blocks = zip(*(torch.from_numpy(part).split(2**14, 1) for part in (means, scales)), strict=True)
    return Predictive([DrawsForecast(Bell(*block, df)) for block in blocks])


def softmax(logits):
    return torch.from_numpy(logits).softmax(1).numpy()


def label_metric(name, peer, theirs):
    @feature(f"metrics.{name}", ROWS, peer=peer)
    def prepare(rows):
        logits, y = labels(rows)
        ours = getattr(metrics, name)
        return lambda: ours(Predictive.from_logits(logits), y), lambda: theirs(logits, y)

    return prepare


def their_ece(logits, y):
    from torchmetrics.functional.classification import multiclass_calibration_error

    return multiclass_calibration_error(torch.from_numpy(logits), torch.from_numpy(y), 10)


LABEL_METRICS = [
    label_metric("nll", "scikit-learn", lambda z, y: scores.log_loss(y, softmax(z))),
    label_metric("brier", "scikit-learn", lambda z, y: scores.brier_score_loss(y, softmax(z))),
    label_metric("accuracy", "scikit-learn", lambda z, y: scores.accuracy_score(y, z.argmax(1))),
    label_metric("ece", "torchmetrics", their_ece),
]


@feature("metrics.rmse", ROWS, peer="scikit-learn")
def rmse(rows):
    (mean,), (std,), y = numbers(rows)
    return (
        lambda: metrics.rmse(Predictive.from_gaussian(mean, std), y),
        lambda: scores.root_mean_squared_error(y, mean),
    )


@feature("metrics.auroc", ROWS, peer="scikit-learn")
def auroc(rows):
    (usual,), _, odd = numbers(rows)
    sides = np.arange(2 * rows) >= rows
    return lambda: metrics.auroc(usual, odd), lambda: scores.roc_auc_score(sides, np.r_[usual, odd])


@feature("metrics.bootstrap", FEWER, peer="SciPy")
def bootstrap(rows):
    logits, y = labels(rows)

    def theirs():
        terms = -np.log(softmax(logits)[np.arange(rows), y])
        return stats.bootstrap([terms], np.mean, n_resamples=1000, method="percentile", batch=50)

    return lambda: metrics.bootstrap(metrics.nll, Predictive.from_logits(logits), y), theirs


def of_a_mixture(name, ours, df):
    @feature(name, FEWER, baseline="one SciPy density of each draw")
    def prepare(rows):
        means, scales, y = numbers(rows, 120)
        law = stats.norm if df is None else stats.t(df)
        return lambda: ours(mixture(means, scales, df), y), lambda: law.pdf((y - means) / scales)

    return prepare


MIXTURES = [
    of_a_mixture("log_prob, 120 Student-t draws", Predictive.log_prob, 8),
    of_a_mixture("interval, 120 Student-t draws", lambda p, _: p.interval(0.9), 8),
    of_a_mixture("the same, 5 degrees of freedom", lambda p, _: p.interval(0.9), 5),
    of_a_mixture("interval, 120 normal draws", lambda p, _: p.interval(0.9), None),
    of_a_mixture("sample(100), 120 Student-t draws", lambda p, _: p.sample(100), 8),
    of_a_mixture("metrics.crps, 120 Student-t draws", metrics.crps, 8),
    of_a_mixture("metrics.crps, 120 normal draws", metrics.crps, None),
    of_a_mixture("calibration.fit, 120 Student-t draws", calibration.fit, 8),
]


@feature("Predictive.decide", ROWS, baseline="softmax, product and argmax")
def decide(rows):
    logits, utility = labels(rows)[0], np.random.default_rng(0).random((4, 10), np.float32)
    return (
        lambda: Predictive.from_logits(logits).decide(utility),
        lambda: (softmax(logits) @ utility.T).argmax(1),
    )


def correction(name, method):
    @feature(f"calibration.{name}", ROWS, peer="scikit-learn")
    def prepare(rows):
        from sklearn.base import BaseEstimator, ClassifierMixin
        from sklearn.calibration import CalibratedClassifierCV
        from sklearn.frozen import FrozenEstimator

        class Logits(ClassifierMixin, BaseEstimator):
            def fit(self, x, y):
                self.classes_ = np.arange(10)
                return self

            def decision_function(self, x):
                return x

            predict = decision_function

        (logits, y), (new, _) = labels(rows), labels(rows, 1)
        once = [(np.arange(rows), np.arange(rows))]
        theirs = CalibratedClassifierCV(
            FrozenEstimator(Logits().fit(logits, y)), method=method, cv=once
        )

        def ours():
            fitted = getattr(calibration, name).fit(Predictive.from_logits(logits), y)
            return fitted(Predictive.from_logits(new)).probs

        return ours, lambda: theirs.fit(logits, y).predict_proba(new)

    return prepare


CORRECTIONS = [
    correction("Temperature", "temperature"),
    correction("Platt", "sigmoid"),
    correction("VectorScaling", "sigmoid"),
    correction("Isotonic", "isotonic"),
    correction("HistogramBinning", "isotonic"),
]


def sets(score):
    @feature(f"conformal.Sets, {score}", ROWS, peer="MAPIE")
    def prepare(rows):
        (logits, y), (new, _) = labels(rows), labels(rows, 1)

        def ours():
            rule = conformal.Sets.fit(Predictive.from_logits(logits), y, score=score)
            return rule(Predictive.from_logits(new), 0.9)

        return ours, lambda: mapie_sets(logits, y, new, 0.9, score)

    return prepare


SETS = [sets("threshold"), sets("adaptive")]


@feature("conformal.Intervals", ROWS, peer="MAPIE")
def intervals(rows):
    from mapie.regression import SplitConformalRegressor
    from sklearn.linear_model import LinearRegression

    (mean,), (std,), y = numbers(rows)
    x, y = mean[:, None].astype(float), y.astype(float)
    identity = LinearRegression().fit(x, mean)

    def ours():
        rule = conformal.Intervals.fit(Predictive.from_gaussian(mean, std), y)
        return rule(Predictive.from_gaussian(mean, std), 0.9)

    return ours, lambda: SplitConformalRegressor(identity).conformalize(x, y).predict_interval(x)


def points(rows, seed):
    return np.random.default_rng(seed).standard_normal((rows, 64), np.float32)


@feature("ood.Neighbors, of 2,000 rows", ROWS, peer="scikit-learn")
def neighbors(rows):
    from sklearn.neighbors import NearestNeighbors

    known, new = points(2000, 0), points(rows, 1)
    return (
        lambda: ood.Neighbors.fit(known)(new),
        lambda: NearestNeighbors(n_neighbors=1).fit(known).kneighbors(new),
    )


@feature("ood.Mahalanobis", ROWS, peer="scikit-learn")
def mahalanobis(rows):
    from sklearn.covariance import EmpiricalCovariance

    known, new = points(rows, 0), points(rows, 1)
    return (
        lambda: ood.Mahalanobis.fit(known)(new),
        lambda: EmpiricalCovariance().fit(known).mahalanobis(new),
    )


@feature("ood.TableDetector", ROWS, peer="scikit-learn's isolation forest")
def table_detector(rows):
    from sklearn.ensemble import IsolationForest

    known, new = points(rows, 0), points(rows, 1)
    return (
        lambda: ood.TableDetector.fit(known)(new),
        lambda: IsolationForest().fit(known).predict(new),
    )


def drawn(draw):
    from matplotlib.figure import Figure

    figure = Figure()
    draw(figure.subplots())
    figure.savefig(io.BytesIO(), format="png")


def picture(name):
    @feature(f"plots.{name}", ROWS, baseline="a Matplotlib scatter")
    def prepare(rows):
        from dubito import plots

        (mean,), (std,), y = numbers(rows)
        ours = getattr(plots, name)
        return (
            lambda: drawn(lambda ax: ours(Predictive.from_gaussian(mean, std), y, ax=ax)),
            lambda: drawn(lambda ax: ax.plot(mean, y, ".")),
        )

    return prepare


PICTURES = [
    picture(name)
    for name in ("reliability", "predictive_check", "risk_coverage", "predicted_against_observed")
]
