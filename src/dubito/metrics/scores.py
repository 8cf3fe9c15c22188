"""Errors and proper scoring rules (Gneiting and Raftery, 2007)."""

from typing import Any

import numpy as np
import torch

from dubito.core.distributions import pick_labels
from dubito.core.predictive import Predictive, checked_targets
from dubito.core.softmax import likeliest, softmax
from dubito.metrics.ranked_probability import ranked_probability
from dubito.metrics.tally import Metric, Tally


@Metric
def nll(predictive: Predictive, y: Any) -> Tally:
    """The negative log probability or density of a target, in nats."""
    return Tally.of(predictive, checked_targets(predictive, y), -predictive.log_prob(y))


@Metric
def accuracy(predictive: Predictive, y: Any) -> Tally:
    """How often the most probable class is the label."""
    targets = checked_targets(predictive, y, labels="accuracy")
    guesses = torch.cat([likeliest(block.class_scores()) for block in predictive.blocks])
    return Tally.of(predictive, targets, guesses == targets)


@Metric
def brier(predictive: Predictive, y: Any) -> Tally:
    """The squared error of the probabilities, summed over the classes: from 0 to 2. With one
    logit it is (probability of a one - label)², from 0 to 1."""
    targets = checked_targets(predictive, y, labels="brier")
    parts = []
    for block, labels in predictive.with_targets(y):
        errors = softmax(block.class_scores())
        index = labels.clamp_min(0).unsqueeze(-1)
        parts.append(errors.scatter_(-1, index, errors.gather(-1, index) - 1).square_().sum(-1))
    return Tally.of(predictive, targets, torch.cat(parts) / (2 if predictive.binary else 1))


@Metric
def rmse(predictive: Predictive, y: Any) -> Tally:
    """The root of the mean squared error of the predictive mean."""
    targets = checked_targets(predictive, y, numbers="rmse")
    squares = (predictive.mean - targets).double().square_()
    return Tally.of(predictive, targets, squares, lambda terms: float(np.sqrt(terms.mean())))


@Metric
def crps(predictive: Predictive, y: Any) -> Tally:
    """The continuous ranked probability score, in the target's units."""
    targets = checked_targets(predictive, y, numbers="crps")
    parts = [ranked_probability(block, part) for block, part in predictive.with_targets(y)]
    return Tally.of(predictive, targets, torch.cat(parts))


@Metric
def coverage(predictive: Predictive, y: Any, level: float = 0.9) -> Tally:
    """How often the interval at `level`, or for labels the prediction set, holds the target."""
    targets = checked_targets(predictive, y)
    if predictive.classes:
        inside = pick_labels(predictive.prediction_set(level), targets)
        return Tally.of(predictive, targets, inside)
    lower, upper = predictive.interval(level)
    return Tally.of(predictive, targets, (lower <= targets) & (targets <= upper))


@Metric
def width(predictive: Predictive, y: Any, level: float = 0.9) -> Tally:
    """The length of the interval at `level`, or for labels the number of classes in the set."""
    targets = checked_targets(predictive, y)
    if predictive.classes:
        return Tally.of(predictive, targets, predictive.prediction_set(level).count_nonzero(-1))
    lower, upper = predictive.interval(level)
    return Tally.of(predictive, targets, upper - lower)


@Metric
def interval_score(predictive: Predictive, y: Any, level: float = 0.9) -> Tally:
    """The interval's length, plus 2 / (1 - level) times the distance by which it misses."""
    targets = checked_targets(predictive, y, numbers="interval_score")
    lower, upper = predictive.interval(level)
    miss = (lower - targets).clamp_min(0) + (targets - upper).clamp_min(0)
    return Tally.of(predictive, targets, upper - lower + 2 / (1 - level) * miss)
