"""Priors that expect most weights to be small and a few to be large."""

import math
from dataclasses import dataclass
from functools import reduce
from typing import final

import torch
from torch import Tensor

from dubito.core.errors import check_level, check_positive
from dubito.core.storage import saved
from dubito.priors.shrinkage import Shrinkage

# Abramowitz and Stegun 5.1.53 and 5.1.56, highest power first; both are good to 2e-7.
_SERIES = (0.00107857, -0.00976004, 0.05519968, -0.24991055, 0.99999193, -0.57721566)
_NUMERATOR = (1.0, 8.5733287401, 18.0590169730, 8.6347608925, 0.2677737343)
_DENOMINATOR = (1.0, 9.5733223454, 25.6329561486, 21.0996530827, 3.9584969228)
_DIFFERENCE = tuple(d - n for d, n in zip(_DENOMINATOR, _NUMERATOR, strict=True))


@saved
@final
@dataclass(frozen=True)
class DoubleExponential(Shrinkage):
    """Laplace's distribution, exp(-|w| / scale) / (2 scale). Its mode is the lasso's."""

    def terms(self, z: Tensor) -> tuple[Tensor, Tensor]:
        size = z.abs()
        return -size - math.log(2), size.clamp_min(1e-12).reciprocal()

    def variances(self, like: Tensor, generator: torch.Generator) -> Tensor:
        return torch.empty_like(like).exponential_(0.5, generator=generator)


@saved
@final
@dataclass(frozen=True)
class StudentTPrior(Shrinkage):
    """Student's t with `df` degrees of freedom. With one it is Cauchy's distribution."""

    df: float = 3.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_positive("df", self.df)

    def __repr__(self) -> str:
        """By its public name. Files know it by the class's, apart from the likelihood."""
        return f"priors.StudentT(scale={self.scale!r}, df={self.df!r})"

    def terms(self, z: Tensor) -> tuple[Tensor, Tensor]:
        power, ratio = (self.df + 1) / 2, z.square() / self.df
        constant = math.lgamma(power) - math.lgamma(power - 0.5) - math.log(math.pi * self.df) / 2
        return constant - power * ratio.log1p(), (2 * power / self.df) / (1 + ratio)

    def variances(self, like: Tensor, generator: torch.Generator) -> Tensor:
        return self.df / 2 / torch._standard_gamma(torch.full_like(like, self.df / 2), generator)


@saved
@final
@dataclass(frozen=True)
class Horseshoe(Shrinkage):
    """Normal, with standard deviation `scale` · λ for a half-Cauchy λ (Carvalho et al. 2010).

    λ is integrated out: p(z) ∝ eˣ E₁(x) with x = z² / 2. That has a pole at zero, which would trap
    an optimiser and stall a sampler, so λ's density is damped by exp(-floor² / 2λ²). This adds
    floor² / 2 to x, and leaves the density as it was for |z| well above `floor`.
    """

    floor: float = 0.05

    def __post_init__(self) -> None:
        super().__post_init__()
        check_level("floor", self.floor)

    def terms(self, z: Tensor) -> tuple[Tensor, Tensor]:
        shift = self.floor**2 / 2
        x = z.square() / 2 + shift
        small, inverse = x.clamp_max(1), x.clamp_min(1).reciprocal()
        near = (_polynomial(_SERIES, small) - small.log()) * small.exp()
        numerator = _polynomial(_NUMERATOR[::-1], inverse)
        difference = _polynomial(_DIFFERENCE[::-1], inverse)
        values = near.where(x < 1, inverse * numerator / (numerator + difference))
        precision = (1 / (small * near) - 1).where(x < 1, difference / numerator)
        constant = math.log(2 * math.pi**3) / 2 + shift + math.log(math.erfc(math.sqrt(shift)))
        return values.log() - constant, precision

    def variances(self, like: Tensor, generator: torch.Generator) -> Tensor:
        result = like.new_empty(like.numel())
        pending = torch.arange(like.numel(), device=like.device)
        while len(pending):  # rejection from the half-Cauchy
            proposed = like.new_empty(len(pending)).cauchy_(generator=generator).square_()
            allowed = torch.empty_like(proposed).exponential_(generator=generator)
            result[pending] = proposed
            pending = pending[allowed * proposed < self.floor**2 / 2]
        return result.view_as(like)


def _polynomial(coefficients: tuple[float, ...], x: Tensor) -> Tensor:
    first, second, *rest = coefficients
    return reduce(lambda total, coefficient: total * x + coefficient, rest, first * x + second)
