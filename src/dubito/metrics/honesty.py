"""Whether stated probabilities come true as often as they say."""

from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dubito.core.errors import check_choice, check_count
from dubito.core.predictive import Predictive, checked_targets
from dubito.core.randomness import stream
from dubito.metrics.tally import Metric, Tally

Binning = Literal["width", "mass"]


class Reliability(NamedTuple):
    """For each bin that has targets: the mean stated probability, how often it came true, and
    the number of targets."""

    stated: np.ndarray
    observed: np.ndarray
    count: np.ndarray  # type: ignore[assignment]


def reliability(
    predictive: Predictive, y: Any, bins: int = 15, binning: Binning = "width"
) -> Reliability:
    """The most probable class's probability against how often that class is right, with `bins`
    and `binning` as in `ece`."""
    stated, right = ece.tally(predictive, y, bins, binning).known.T
    return _binned(stated, right, bins, binning)


@Metric
def ece(
    predictive: Predictive,
    y: Any,
    bins: int = 15,
    binning: Binning = "width",
    *,
    debiased: bool = False,
    classwise: bool = False,
) -> Tally:
    """Expected calibration error: the mean gap between confidence and accuracy, over bins.

    Args:
        binning: Bins of equal "width", or of equal "mass" (numbers of targets).
        debiased: The root mean square gap, less what chance alone would give (Kumar, Liang and
            Ma, 2019). The plain figure is above zero even for a perfect model.
        classwise: The mean over classes of the error in each one's probability, in place of the
            error in the top class's.
    """
    check_count("bins", bins)
    check_choice("binning", binning, ("width", "mass"))
    targets = checked_targets(predictive, y, labels="ece")

    def gap(stated: np.ndarray, happened: np.ndarray) -> float:
        said, seen, count = _binned(stated, happened, bins, binning)
        if not debiased:
            return float(np.average(abs(said - seen), weights=count))
        excess = (said - seen) ** 2 - seen * (1 - seen) / np.maximum(count - 1, 1)
        return float(np.sqrt(max(np.average(excess * (count > 1), weights=count), 0)))

    def mean_gap(terms: np.ndarray) -> float:
        *columns, labels = np.ascontiguousarray(terms.T)
        return float(np.mean([gap(column, labels == k) for k, column in enumerate(columns)]))

    if classwise:
        terms = torch.cat([predictive.probs, targets.unsqueeze(-1)], -1)
        return Tally.of(predictive, targets, terms, mean_gap)
    confidence, guess = predictive.top
    terms = torch.stack([confidence, guess == targets], -1)
    return Tally.of(predictive, targets, terms, lambda terms: gap(*terms.T))


def bin_edges(values: np.ndarray, bins: int, binning: Binning) -> np.ndarray:
    """The inner edges of bins (a, b] on the unit interval. Tied values share a bin."""
    shares = np.arange(1, bins) / bins
    if binning == "width":
        return shares
    return np.unique(np.quantile(values, shares, method="inverted_cdf"))


def _binned(stated: np.ndarray, happened: np.ndarray, bins: int, binning: Binning) -> Reliability:
    index = bin_edges(stated, bins, binning).searchsorted(stated)
    count = np.bincount(index)
    used = count > 0
    said, seen = (np.bincount(index, values)[used] / count[used] for values in (stated, happened))
    return Reliability(said, seen, count[used])


def pit(predictive: Predictive, y: Any, seed: int = 0) -> Tensor:
    """The probability of a value below each target, which is uniform for a calibrated model.

    A count gets a random point of its own step of the distribution function (Smith, 1985).
    """
    targets = checked_targets(predictive, y, numbers="pit")
    upper = predictive.cdf(targets)
    if not predictive.blocks[0].whole_numbers:
        return upper
    shares = torch.rand(upper.shape, generator=stream(seed, "pit")).to(upper)
    return predictive.cdf(targets - 1).lerp(upper, shares)


@Metric
def calibration_error(predictive: Predictive, y: Any) -> Tally:
    """For numbers: the mean gap between q and the share of targets under the q quantile, for q
    from 0.01 to 0.99 (after Kuleshov, Fenner and Ermon, 2018)."""
    targets = checked_targets(predictive, y, numbers="calibration_error")
    levels = np.arange(1, 100) / 100

    def gap(values: np.ndarray) -> float:
        below = np.sort(values).searchsorted(levels, "right") / len(values)
        return float(abs(below - levels).mean())

    return Tally.of(predictive, targets, pit(predictive, targets), gap)
