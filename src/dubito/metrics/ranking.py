"""Whether a score puts the doubtful rows first: unfamiliar ones, or those predicted wrongly."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch

from dubito.core.distributions import align
from dubito.core.inputs import as_tensor
from dubito.core.predictive import Predictive, checked_targets
from dubito.metrics.tally import Metric, Tally


class RiskCoverage(NamedTuple):
    """The mean loss when only the surest share `coverage` of the targets is answered."""

    coverage: np.ndarray
    risk: np.ndarray


@Metric
def auroc(familiar: Any, unfamiliar: Any) -> Tally:
    """The chance that an unfamiliar row scores above a familiar one. A tie counts as half."""

    def area(usual: np.ndarray, odd: np.ndarray) -> float:
        beaten = usual.searchsorted(odd, "left") + usual.searchsorted(odd, "right")
        return float(beaten.mean() / (2 * len(usual)))

    return _two_samples(familiar, unfamiliar, area)


@Metric
def fpr_at_95(familiar: Any, unfamiliar: Any) -> Tally:
    """The share of unfamiliar rows that pass, at the threshold that passes 95% of familiar ones."""

    def missed(usual: np.ndarray, odd: np.ndarray) -> float:
        return float((odd <= usual[math.ceil(len(usual) * 19 / 20) - 1]).mean())

    return _two_samples(familiar, unfamiliar, missed)


def _two_samples(familiar: Any, unfamiliar: Any, compare: Any) -> Tally:
    usual, odd = (
        as_tensor(scores, "scores").double().flatten().cpu().numpy()
        for scores in (familiar, unfamiliar)
    )
    scores = np.concatenate([usual, odd])
    if not (len(usual) and len(odd)) or np.isnan(scores).any():
        raise ValueError(
            f"Got {len(usual)} familiar and {len(odd)} unfamiliar scores, "
            f"{np.isnan(scores).sum()} of them NaN. Give at least one of each, and no NaN."
        )

    def reduce(terms: np.ndarray) -> float:
        usual, odd = (np.sort(terms[terms[:, 1] == side, 0]) for side in (0, 1))
        return compare(usual, odd) if len(usual) and len(odd) else math.nan

    terms = np.stack([scores, np.arange(len(scores)) >= len(usual)], 1)
    return Tally(terms, np.ones(len(terms), int), reduce)


def risk_coverage(predictive: Predictive, y: Any, doubt: Any = None) -> RiskCoverage:
    """What abstaining gains (Geifman and El-Yaniv, 2017).

    The loss is the error rate, or for numbers the squared error. `doubt` orders the targets; by
    default it is one less the top probability, or the standard deviation.
    """
    return _curve(aurc.tally(predictive, y, doubt).known)


@Metric
def aurc(predictive: Predictive, y: Any, doubt: Any = None) -> Tally:
    """The area under `risk_coverage`, with the targets ordered by `doubt`. Lower is better."""
    targets = checked_targets(predictive, y)
    if predictive.classes:
        confidence, guess = predictive.top
        usual, loss = -confidence, guess != targets
    else:
        usual, loss = predictive.std, (predictive.mean - targets).square()
    order = usual if doubt is None else align(as_tensor(doubt, "doubts"), targets.shape)
    terms = torch.stack([order.to(targets.device, torch.float64), loss.double()], -1)
    return Tally.of(predictive, targets, terms, lambda terms: float(_curve(terms).risk.mean()))


def _curve(terms: np.ndarray) -> RiskCoverage:
    # Tied targets share their mean loss, so that the order of the rows does not matter.
    _, group, sizes = np.unique(terms[:, 0], return_inverse=True, return_counts=True)
    losses = (np.bincount(group, terms[:, 1]) / sizes).repeat(sizes)
    answered = np.arange(1, len(losses) + 1)
    return RiskCoverage(answered / len(losses), losses.cumsum() / answered)
