"""A metric as terms and their reduction, from which batches and bootstrap intervals follow."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, ParamSpec

import numpy as np
from torch import Tensor

from dubito.core.errors import check_count, check_level
from dubito.core.predictive import Predictive

_DRAWN_ROWS = 2**16  # of a bootstrap, at a time

Arguments = ParamSpec("Arguments")


class Estimate(NamedTuple):
    """A metric's value, and an interval for it."""

    value: float
    lower: float
    upper: float


def _mean(terms: np.ndarray) -> float:
    return float(terms.mean(dtype=np.float64))


@dataclass(frozen=True)
class Tally:
    terms: np.ndarray  # (targets, ...), in the order of the rows
    counts: np.ndarray  # how many targets each row has
    reduce: Callable[[np.ndarray], float] = _mean

    @classmethod
    def of(
        cls,
        predictive: Predictive,
        targets: Tensor,
        terms: Tensor,
        reduce: Callable[[np.ndarray], float] = _mean,
    ) -> "Tally":
        """From terms (rows, *event, ...), less those of ignored labels."""
        labels = targets.reshape(len(targets), -1).cpu().numpy()
        flat = terms.flatten(0, targets.ndim - 1).cpu().numpy()
        if not predictive.classes or (known := labels >= 0).all():
            return cls(flat, np.broadcast_to(labels.shape[1], len(labels)), reduce)
        return cls(flat[known.ravel()], known.sum(1), reduce)

    @property
    def known(self) -> np.ndarray:
        if not len(self.terms):
            raise ValueError("Every label is ignored (-100), so there is nothing to measure.")
        return self.terms

    def value(self) -> float:
        return self.reduce(self.known)

    def estimate(self, level: float = 0.95, resamples: int = 1000, seed: int = 0) -> Estimate:
        """Percentile bootstrap (Efron, 1979). Whole rows are drawn, since the pixels or tokens of
        one row are not independent."""
        check_level("level", level)
        check_count("resamples", resamples)
        value, generator = self.value(), np.random.default_rng(seed)
        counts = self.counts[self.counts > 0]
        positions = np.arange(len(self.terms))
        values: list[float] = []
        at_once = max(1, _DRAWN_ROWS // len(counts))
        for first in range(0, resamples, at_once):
            drawn = generator.integers(
                len(counts), size=(min(at_once, resamples - first), len(counts))
            )
            if len(positions) > len(counts):
                times = (np.bincount(rows, minlength=len(counts)).repeat(counts) for rows in drawn)
                values += [self.reduce(self.terms[positions.repeat(each)]) for each in times]
            elif self.reduce is _mean:
                values += self.terms.take(drawn).mean(1, np.float64).tolist()
            else:
                values += map(self.reduce, self.terms.take(drawn, 0))
        tails = [(1 - level) / 2, (1 + level) / 2]
        lower, upper = np.nanquantile(values, tails, method="nearest")
        return Estimate(value, float(lower), float(upper))


class Metric(Generic[Arguments]):
    """Makes a function that gives a `Tally` give its value."""

    def __init__(self, tally: Callable[Arguments, Tally]) -> None:
        self.tally = tally
        functools.update_wrapper(self, tally)

    def __call__(self, *arguments: Arguments.args, **options: Arguments.kwargs) -> float:
        return self.tally(*arguments, **options).value()

    def __reduce__(self) -> str:
        return self.tally.__name__


class Accumulator:
    """A metric over batches, equal to its value on all of their rows at once.

    >>> from dubito import metrics
    >>> accuracy = Accumulator(metrics.accuracy)
    >>> accuracy.update(Predictive.from_logits([[2.0, 0.0]]), [0])
    >>> accuracy.update(Predictive.from_logits([[2.0, 0.0]] * 3), [0, 0, 1])
    >>> accuracy.value()
    0.75
    """

    def __init__(self, metric: Metric[...], **options: Any) -> None:
        if not isinstance(metric, Metric):
            raise TypeError(f"Give one of dubito.metrics, such as metrics.nll; got {metric!r}.")
        self._tally = functools.partial(metric.tally, **options)
        self._batches: list[Tally] = []

    def update(self, *batch: Any) -> None:
        """Add one batch, given as the metric takes it."""
        self._batches.append(self._tally(*batch))

    def value(self) -> float:
        """The metric on all rows so far."""
        return self._joined().value()

    def bootstrap(self, confidence: float = 0.95, resamples: int = 1000, seed: int = 0) -> Estimate:
        """The value, and an interval for it that allows for the luck of the rows."""
        return self._joined().estimate(confidence, resamples, seed)

    def _joined(self) -> Tally:
        if not self._batches:
            raise ValueError("No rows have been added. Call `update(predictive, y)` first.")
        terms = np.concatenate([batch.terms for batch in self._batches])
        counts = np.concatenate([batch.counts for batch in self._batches])
        return Tally(terms, counts, self._batches[0].reduce)


def bootstrap(
    metric: Metric[...],
    *arguments: Any,
    confidence: float = 0.95,
    resamples: int = 1000,
    seed: int = 0,
    **options: Any,
) -> Estimate:
    """`metric(*arguments, **options)`, and an interval at `confidence` that allows for the luck
    of the rows, from `resamples` draws of them."""
    accumulator = Accumulator(metric, **options)
    accumulator.update(*arguments)
    return accumulator.bootstrap(confidence, resamples, seed)
