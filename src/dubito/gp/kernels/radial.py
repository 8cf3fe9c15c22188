"""Kernels of the scaled distance r = |(x - x') / lengthscale|."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, final

import numpy as np
import torch
from scipy import special
from torch import Tensor

from dubito.core.errors import check_choice
from dubito.core.storage import saved
from dubito.gp.kernels.distances import FAR, bell_profile, radial_matrix, scaled, squared_distances
from dubito.gp.kernels.kernel import Spectrum, Stationary, Value
from dubito.gp.kernels.sample import Sample
from dubito.gp.kernels.spectra import bell_mixture, bell_spectrum, radial_spectrum, waves


@dataclass(frozen=True, eq=False)
class Radial(Stationary):
    """k = variance profile(r²). `lengthscale` is one number for all inputs, or one for each, which
    is the default. A subclass that writes `profile` works with every solver:

    >>> class Cauchy(Radial):
    ...     def profile(self, squares):
    ...         return 1 / (1 + squares)
    >>> Cauchy(lengthscale=2.0, variance=3.0)([0.0], [0.0, 2.0])
    tensor([[3.0000, 1.5000]], dtype=torch.float64)
    """

    hyperparameters: ClassVar[tuple[str, ...]] = ("lengthscale", "variance")
    lengthscale: Value = None
    variance: Value = None

    def profile(self, squares: Tensor) -> Tensor:
        """The correlation at each squared distance r², which is one at zero."""
        raise TypeError(f"{type(self).__name__} has no formula. Give it a method `profile`.")

    def matrix(self, x1: Tensor, x2: Tensor) -> Tensor:
        squares = squared_distances(*scaled(x1, x2, self.lengthscale))
        return self.variance * self.profile(squares.clamp_min_(1e-100))  # a root has no slope at 0

    def spectrum(self, x: Tensor, count: int, generator: torch.Generator) -> Spectrum:
        """Any hyperparameters of the profile are held at their present values."""
        if (mixture := bell_mixture(self.profile, x)) is None:
            return super().spectrum(x, count, generator)
        precisions, weights = mixture
        drawn = precisions[weights.multinomial(count, replacement=True, generator=generator)]
        frequencies, *others = bell_spectrum(x, x[0].numel(), count, generator)
        return frequencies * drawn.sqrt().to(x), *others

    def features(self, x: Tensor, spectrum: Spectrum) -> Tensor:
        return waves(self.coordinates(x), self.variance, spectrum)

    def coordinates(self, x: Tensor) -> Tensor:
        return x.flatten(1) / self.lengthscale


@saved
@final
@dataclass(frozen=True, eq=False)
class SquaredExponential(Radial):
    """k = variance exp(-r² / 2).

    >>> SquaredExponential(lengthscale=2.0, variance=3.0)([0.0], [0.0, 2.0])
    tensor([[3.0000, 1.8196]], dtype=torch.float64)
    """

    def matrix(self, x1: Tensor, x2: Tensor) -> Tensor:
        return radial_matrix(x1, x2, self.lengthscale, self.variance, bell_profile)

    def spectrum(self, x: Tensor, count: int, generator: torch.Generator) -> Spectrum:
        return bell_spectrum(x, x[0].numel(), count, generator)


@saved
@final
@dataclass(frozen=True, eq=False)
class Matern(Radial):
    """k = variance p(s) exp(-s) with s = √(2ν) r, where p is 1, 1 + s or 1 + s + s²/3 for a
    `smoothness` ν of 0.5, 1.5 or 2.5."""

    smoothness: float = 2.5

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("smoothness", self.smoothness, (0.5, 1.5, 2.5))

    def matrix(self, x1: Tensor, x2: Tensor) -> Tensor:
        # The roughest is linear in r at zero, where the root magnifies any error in r².
        length = self.lengthscale / math.sqrt(2 * self.smoothness)
        return radial_matrix(
            x1, x2, length, self.variance, self._with_slope, self.smoothness == 0.5
        )

    def _with_slope(self, squares: Tensor, sloped: bool) -> tuple[Tensor, Tensor | None]:
        s = squares.clamp_(0, FAR**2).sqrt()
        decay = s.neg().exp_()
        if self.smoothness == 0.5:
            return decay, (decay / s).masked_fill_(s < 1e-9, 0) if sloped else None
        once = torch.addcmul(decay, s, decay, out=s)
        if self.smoothness == 1.5:
            return once, decay
        values = torch.addcmul(once, squares, decay, value=1 / 3, out=squares)
        return values, once.div_(3) if sloped else None

    def spectrum(self, x: Tensor, count: int, generator: torch.Generator) -> Spectrum:
        width = x[0].numel()

        def squared_radius(share: np.ndarray) -> np.ndarray:  # of a Student-t with 2ν degrees
            return (
                2
                * self.smoothness
                * (1 / special.betaincinv(self.smoothness, width / 2, share) - 1)
            )

        return radial_spectrum(squared_radius, x, width, count, generator)


@saved
@final
@dataclass(frozen=True, eq=False)
class RationalQuadratic(Radial):
    """k = variance (1 + r² / 2α)^-α: squared exponentials of many length scales. The
    smaller `alpha` is, the wider their range."""

    hyperparameters = ("lengthscale", "variance", "alpha")
    alpha: Value = None

    def defaults(self, sample: Sample) -> dict[str, Any]:
        return {**super().defaults(sample), "alpha": 2.0}

    def profile(self, squares: Tensor) -> Tensor:
        logs = (squares * (0.5 / self.alpha)).log1p_().mul_(-self.alpha)
        return logs.clamp_min_(-FAR).exp_()

    def matrix(self, x1: Tensor, x2: Tensor) -> Tensor:
        tensors = (x1, x2, self.lengthscale, self.variance)
        if any(tensor.requires_grad for tensor in (*tensors, self.alpha)):
            return super().matrix(x1, x2)
        return radial_matrix(*tensors, lambda squares, _: (self.profile(squares.relu_()), None))

    def spectrum(self, x: Tensor, count: int, generator: torch.Generator) -> Spectrum:
        """The mixture's precisions are Gamma(α, α). They are drawn at the present α, and weighted
        to follow it when it is tuned."""
        alpha = float(self.alpha)
        shares = torch.rand(count, generator=generator, dtype=torch.float64).numpy()
        precisions = x.new_tensor(special.gammaincinv(alpha, shares) / alpha).clamp_min(1e-300)
        return bell_spectrum(x, x[0].numel(), count, generator), precisions, alpha

    def features(self, x: Tensor, spectrum: Spectrum) -> Tensor:
        (frequencies, phases, amplitudes), precisions, alpha = spectrum
        weights = ((self.alpha - alpha) * (precisions.log() - precisions)).softmax(0)
        amplitudes = amplitudes * (len(weights) * weights + 1e-300).sqrt()
        return super().features(x, (frequencies * precisions.sqrt(), phases, amplitudes))
