"""Quantiles of a number, with no assumption about the shape of its noise."""

import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from statistics import NormalDist
from typing import NoReturn, Self, final

import numpy as np
import torch
from torch import Tensor

from dubito.core.distributions import Distribution, align
from dubito.core.errors import UnavailableError
from dubito.core.forecast import DerivedForecast, DrawsForecast, Forecast
from dubito.core.likelihood import Likelihood, Probe, constant
from dubito.core.storage import saved


def _unavailable(what: str) -> NoReturn:
    raise UnavailableError(
        f"A few quantiles give no {what}. Use `quantile` or `interval`, or fit with "
        "Heteroscedastic() or Mixture()."
    )


@final
@dataclass(frozen=True)
class Pinball(Distribution):
    """The loss of quantile regression, as a product of asymmetric Laplace densities that share a
    scale (Yu and Moyeed, 2001). It serves for fitting, and is no density of the target."""

    points: Tensor  # (draws, rows, *event, levels)
    scale: Tensor  # (draws, rows, *event)
    levels: tuple[float, ...]

    def at(self, level: float) -> Tensor:
        """Linear between the levels. Sorting undoes any crossing (Chernozhukov et al., 2010)."""
        shares = [np.interp(level, self.levels, row) for row in np.eye(len(self.levels))]
        weights = constant(tuple(map(float, shares)), self.points.dtype, self.points.device)
        return (self.points.sort(-1).values * weights).sum(-1)

    @property
    def shape(self) -> torch.Size:
        return self.points.shape[:-1]

    @cached_property
    def mean(self) -> Tensor:
        """The median stands in for it."""
        return self.at(0.5)

    @property
    def variance(self) -> Tensor:
        """That of a normal distribution with the same outermost quantiles."""
        span = NormalDist().inv_cdf(self.levels[-1]) - NormalDist().inv_cdf(self.levels[0])
        return ((self.points.amax(-1) - self.points.amin(-1)) / span).square()

    def losses(self, y: Tensor) -> Tensor:
        errors = y.unsqueeze(-1) - self.points
        levels = constant(self.levels, errors.dtype, errors.device)
        return (errors * levels - errors.clamp_max(0)).mean(-1)

    def log_prob(self, y: Tensor) -> Tensor:
        return -self.losses(y) / self.scale - self.scale.log()

    def sample(self, generator: torch.Generator) -> Tensor:
        _unavailable("samples")


@final
@dataclass(frozen=True)
class QuantilesForecast(DerivedForecast):
    """Each quantile is the mean of the draws' own."""

    draws: Pinball

    @property
    def known_levels(self) -> tuple[float, ...]:
        return self.draws.levels

    def quantiles(self, levels: Sequence[float]) -> Tensor:
        low, high = self.draws.levels[0], self.draws.levels[-1]
        if outside := [q for q in levels if not low - 1e-6 <= q <= high + 1e-6]:
            raise UnavailableError(
                f"The quantiles run from {low} to {high}, which leaves out {outside[0]:g}. Add it "
                "to the levels, or use `dubito.calibrate`, whose intervals take any level."
            )
        return torch.stack([self.draws.at(level).mean(0) for level in levels])

    def log_prob(self, y: Tensor) -> Tensor:
        _unavailable("density")

    def cdf(self, y: Tensor) -> Tensor:
        _unavailable("distribution function")


@saved
@final
@dataclass(frozen=True)
class Quantiles(Likelihood):
    """The last axis of the output holds one quantile for each of `levels`, for each target.

    Predictions have `quantile` and `interval`. Their `mean` is the median, and their `aleatoric` is
    the variance of a normal distribution with the same outermost quantiles.
    """

    levels: tuple[float, ...] = (0.05, 0.5, 0.95)
    offset: tuple[float, ...] = field(default=(0.0,), kw_only=True, repr=False)
    unit: tuple[float, ...] = field(default=(1.0,), kw_only=True, repr=False)
    spread: tuple[float, ...] = field(default=(1.0,), kw_only=True, repr=False)  # the targets'

    def __post_init__(self) -> None:
        object.__setattr__(self, "levels", tuple(np.ravel(self.levels).astype(float).tolist()))
        if len(self.levels) < 2 or not all(
            a < b for a, b in itertools.pairwise((0, *self.levels, 1))
        ):
            raise ValueError(
                f"levels must be two or more rising numbers between 0 and 1, got {self.levels}."
            )

    def adapt(self, probe: Probe) -> Self:
        if probe.outputs.numel() != len(self.levels) * probe.y.numel():
            raise ValueError(
                f"A row's output has shape {tuple(probe.outputs.shape[1:])}, but each target needs "
                f"{len(self.levels)} outputs, one for each of the levels {self.levels}. Change the "
                "last layer, or the levels."
            )
        spread = _columns(probe.targets).std(0, correction=0)
        spread = spread.where(spread > 0, 1.0)
        return dataclasses.replace(super().adapt(probe), spread=tuple(spread.tolist()))

    def standardized(self, targets: Tensor) -> Self:
        offset = tuple(_columns(targets).mean(0).tolist())
        return dataclasses.replace(self, offset=offset, unit=self.spread)

    def noise_prior(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """Of the log of the loss's scale, in units of the targets' spread."""
        return (-2.0,) * len(self.spread), (2.5,) * len(self.spread)

    def initial_noise(self, outputs: Tensor, y: Tensor) -> Tensor:
        pinball = self.distribution(outputs[None], outputs.new_zeros(1, self.noise_size))
        losses = pinball.losses(self.targets(y, pinball)).reshape(-1, self.noise_size).mean(0)
        return (losses / losses.new_tensor(self.spread)).clamp_min(1e-4).log().to(outputs.dtype)

    def targets(self, y: Tensor, distribution: Distribution) -> Tensor:
        assert isinstance(distribution, Pinball)  # whose `mean` would sort the quantiles
        return align(y, distribution.shape[1:]).to(distribution.points)

    def distribution(self, outputs: Tensor, noise: Tensor) -> Pinball:
        if any(abs(o) > 1e3 * u for o, u in zip(self.offset, self.unit, strict=True)):
            outputs = outputs.double()  # single precision would round the noise away
        offset, unit, spread = (
            constant(values, outputs.dtype, outputs.device).reshape(-1, 1)
            for values in (self.offset, self.unit, self.spread)
        )
        points = self.shaped(outputs.unflatten(-1, (-1, len(self.levels))), trailing=1)
        scale = (noise.exp() + 1e-4).view(len(noise), *[1] * (points.ndim - 3), -1) * spread[:, 0]
        return Pinball(offset + unit * points, scale.expand(points.shape[:-1]), self.levels)

    def forecast(self, outputs: Tensor, noise: Tensor) -> Forecast:
        draws = self.distribution(outputs, noise)
        return QuantilesForecast(DrawsForecast(draws), draws)


def _columns(targets: Tensor) -> Tensor:
    return (targets if targets.ndim == 2 else targets.reshape(-1, 1)).double().cpu()
