"""Corrections of predictive distributions over numbers."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, final

import numpy as np
import torch
from torch import Tensor

from dubito.conformal.ranks import as_parts, row_weights
from dubito.core.errors import UnavailableError
from dubito.core.forecast import DerivedForecast, Forecast, Summary
from dubito.core.predictive import Predictive, check_predictive
from dubito.core.storage import saved
from dubito.metrics.honesty import pit


def has_density(predictive: Predictive) -> bool:
    first = predictive.blocks[0]
    return not (first.classes or first.whole_numbers or first.known_levels)


def _check_density(predictive: Predictive, name: str) -> None:
    check_predictive(predictive, numbers=name)
    if not has_density(predictive):
        raise UnavailableError(
            f"`{name}` needs a density, which counts and bare quantiles lack. "
            "Use `conformal.Intervals`."
        )


@saved
@final
@dataclass(frozen=True, eq=False)
class VarianceScaling:
    """Stretches each distribution about its mean by the factor of highest likelihood (Levi et al.,
    2022): one for each column of the targets, or one in all for larger shapes."""

    factors: tuple[float, ...]  # of the standard deviation

    @classmethod
    def fit(cls, predictive: Predictive, y: Any) -> "VarianceScaling":
        """From a model's predictions for held-out rows, and their targets."""
        return cls.pooled([(predictive, y)])

    @classmethod
    def pooled(cls, parts: Iterable[Any], least_gain: float = 0.0) -> "VarianceScaling":
        """From several `(predictive, y)`. A factor stays at one unless another raises the total
        log likelihood by `least_gain`."""
        blocks = []
        for predictive, y, weights in as_parts(parts):
            _check_density(predictive, "VarianceScaling")
            counted = torch.from_numpy(row_weights(weights, len(predictive)) > 0)
            masks = counted.split([block.shape[0] for block in predictive.blocks])
            pairs = zip(predictive.with_targets(y), masks, strict=True)
            blocks += [(block, targets, mask) for (block, targets), mask in pairs if mask.any()]

        def likelihood(logs: Tensor) -> Tensor:
            """Map trials (trials, columns) to totals. A deferred block is computed once for all."""
            totals = torch.zeros_like(logs)
            for block, y, mask in blocks:
                resolved = block.resolve()
                for total, factors in zip(totals, logs.exp().tolist(), strict=True):
                    values = StretchedForecast(resolved, tuple(factors)).log_prob(y)
                    total += _columns(values[mask]).sum(0)
            return totals

        errors = torch.cat([_columns(_standard_errors(b, y)[mask]) for b, y, mask in blocks])
        # The root mean square is the answer for normal distributions. Heavy tails want less.
        normal = errors.square().mean(0).sqrt().clamp(1e-6, 1e15).log()
        robust = errors.median(0).values.log().clamp(normal - 12, normal)
        best = _maximum(likelihood, robust - 2, normal + 2)
        gain = likelihood(torch.stack([torch.zeros_like(best), best])).diff(dim=0)[0]
        return cls(tuple(best.where(gain > least_gain, 0.0).exp().tolist()))

    def __call__(self, predictive: Predictive) -> Predictive:
        _check_density(predictive, "VarianceScaling")
        shape = predictive.blocks[0].shape
        if len(self.factors) != (shape[1] if len(shape) == 2 else 1):
            raise ValueError(
                f"These predictions have the shape {tuple(shape[1:])} for a row, but the held-out "
                f"ones had {len(self.factors)} columns. Calibrate on the outputs of the same model."
            )
        blocks = [StretchedForecast(block, self.factors) for block in predictive.blocks]
        return dataclasses.replace(predictive, blocks=blocks, conformal=None)


def _columns(values: Tensor) -> Tensor:
    return (values if values.ndim == 2 else values.reshape(-1, 1)).double().cpu()


def _standard_errors(block: Forecast, y: Tensor) -> Tensor:
    mean, epistemic, aleatoric = block.summary
    return (y - mean).abs() / (epistemic + aleatoric).sqrt()


def _maximum(function: Callable[[Tensor], Tensor], low: Tensor, high: Tensor) -> Tensor:
    """For each column apart: three ever finer grids, then the top of a parabola."""
    for _ in range(3):
        step = (high - low) / 6
        values = function(low + step * torch.arange(7)[:, None])
        index = values.argmax(0).clamp(1, 5)
        low, high = low + step * (index - 1), low + step * (index + 1)
    left, middle, right = values.gather(0, index + torch.arange(-1, 2)[:, None])
    shift = ((right - left) / (4 * middle - 2 * left - 2 * right)).nan_to_num().clamp(-1, 1)
    return low + step * (1 + shift)


@final
@dataclass(frozen=True)
class StretchedForecast(DerivedForecast):
    """mean + factor (Y - mean), for Y from the base."""

    factors: tuple[float, ...]

    @cached_property
    def _factor(self) -> Tensor:
        return self.base.summary.center.new_tensor(self.factors)

    @cached_property
    def summary(self) -> Summary:
        mean, epistemic, aleatoric = self.base.summary
        return Summary(mean, epistemic * self._factor**2, aleatoric * self._factor**2)

    def resolve(self) -> Forecast:
        return StretchedForecast(self.base.resolve(), self.factors)

    def _moved(self, values: Tensor, factor: Tensor) -> Tensor:
        mean = self.base.summary.center
        return mean + factor * (values - mean)

    def log_prob(self, y: Tensor) -> Tensor:
        return self.base.log_prob(self._moved(y, 1 / self._factor)) - self._factor.log()

    def cdf(self, y: Tensor) -> Tensor:
        return self.base.cdf(self._moved(y, 1 / self._factor))

    def quantiles(self, levels: Sequence[float]) -> Tensor:
        return self._moved(self.base.quantiles(levels), self._factor)

    def sample_functions(self, n: int, seed: int) -> Tensor:
        return self._moved(self.base.sample_functions(n, seed), self._factor)

    def sample(self, n: int, seed: int, noise: torch.Generator) -> Tensor:
        return self._moved(self.base.sample(n, seed, noise), self._factor)


@saved
@final
@dataclass(frozen=True, eq=False, repr=False)
class QuantileRecalibration:
    """Replaces the distribution function F by R(F), where R is the distribution of the held-out
    F(y) (Kuleshov, Fenner and Ermon, 2018). It corrects bias and skew as well as width.

    R is a broken line through about √n points, so that there is still a density.
    """

    stated: np.ndarray
    observed: np.ndarray

    @classmethod
    def fit(cls, predictive: Predictive, y: Any) -> "QuantileRecalibration":
        """From a model's predictions for held-out rows, and their targets."""
        _check_density(predictive, "QuantileRecalibration")
        values = pit(predictive, y).flatten().double().cpu().numpy()
        observed = np.linspace(0, 1, min(math.isqrt(len(values)), 50) + 1)[1:-1]
        knots = np.quantile(values, observed, method="weibull").clip(1e-6, 1 - 1e-6)
        stated, first = np.unique(knots, return_index=True)
        return cls(np.r_[0, stated, 1], np.r_[0, observed[first], 1])

    def __call__(self, predictive: Predictive) -> Predictive:
        _check_density(predictive, "QuantileRecalibration")
        warp = partial(WarpedForecast, stated=self.stated, observed=self.observed)
        return dataclasses.replace(predictive.map(warp), conformal=None)


@final
@dataclass(frozen=True)
class WarpedForecast(DerivedForecast):
    stated: np.ndarray
    observed: np.ndarray

    @cached_property
    def summary(self) -> Summary:
        """Moments from 64 quantiles. The two parts of the variance keep their shares."""
        nodes, masses = np.polynomial.legendre.leggauss(64)
        points = self.quantiles(((nodes + 1) / 2).tolist())
        weights = points.new_tensor(masses / 2)
        mean = torch.tensordot(weights, points, 1)
        _, epistemic, aleatoric = self.base.summary
        ratio = torch.tensordot(weights, (points - mean).square(), 1) / (epistemic + aleatoric)
        return Summary(mean, epistemic * ratio, aleatoric * ratio)

    def cdf(self, y: Tensor) -> Tensor:
        values = self.base.cdf(y)
        return values.new_tensor(np.interp(values.cpu().numpy(), self.stated, self.observed))

    def log_prob(self, y: Tensor) -> Tensor:
        piece = self.stated[1:-1].searchsorted(self.base.cdf(y).cpu().numpy())
        slopes = np.diff(self.observed) / np.diff(self.stated)
        values = self.base.log_prob(y)
        return values + values.new_tensor(np.log(slopes)[piece])

    def quantiles(self, levels: Sequence[float]) -> Tensor:
        stated = np.interp(levels, self.observed, self.stated).clip(1e-15, 1 - 1e-15)
        return self.base.quantiles(stated.tolist())

    def sample_functions(self, n: int, seed: int) -> Tensor:
        old, new = self.base.summary, self.summary
        factor = ((new.epistemic + new.aleatoric) / (old.epistemic + old.aleatoric)).sqrt()
        return new.center + factor * (self.base.sample_functions(n, seed) - old.center)

    def sample(self, n: int, seed: int, noise: torch.Generator) -> Tensor:
        """Each of the base's samples keeps its rank, read off a grid of 255 quantiles."""
        grid = self.quantiles((np.arange(1, 256) / 256).tolist())
        ranks = torch.stack([self.base.cdf(draw) for draw in self.base.sample(n, seed, noise)])
        place = (ranks * 256 - 1).clamp(0, 254)
        below = place.long().clamp_max(253)
        return grid.gather(0, below).lerp(grid.gather(0, below + 1), place - below)
