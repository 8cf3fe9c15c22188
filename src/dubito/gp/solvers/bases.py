"""Latent functions as weighted sums of features, f(x) = φ(x)ᵀ w, with a standard normal prior on w.

Inducing points Z give φ(x) = L⁻¹ k(Z, x), where L Lᵀ = k(Z, Z), and leave a part of the kernel,
k - φᵀφ, that stays at its prior. Random features leave nothing.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, final

import torch
from torch import Tensor

from dubito.core.errors import require_count
from dubito.core.inputs import check_finite
from dubito.core.randomness import stream
from dubito.core.storage import saved
from dubito.gp.factors import inducing_matrix, pivoted_cholesky, root, solve, whiten
from dubito.gp.kernels import Kernel
from dubito.gp.kernels.kernel import Spectrum
from dubito.gp.kernels.sample import as_points
from dubito.gp.paths import normal, prior_functions
from dubito.gp.problem import Problem

MOST_FEATURES = 8192


@saved
@final
@dataclass(frozen=True, eq=False)
class InducingBasis:
    kernel: Kernel
    points: Tensor

    @cached_property
    def prior(self) -> Tensor:
        return inducing_matrix(self.kernel, self.points)

    @cached_property
    def factor(self) -> Tensor:
        return root(self.prior)

    def raw(self, x: Tensor) -> Tensor:
        return self.kernel.matrix(x, self.points)

    def whitened(self, raw: Tensor) -> Tensor:
        return whiten(self.factor, raw.T).T

    def features(self, x: Tensor) -> Tensor:
        return self.whitened(self.raw(x))

    def residual(self, x: Tensor, features: Tensor) -> Tensor:
        return self.kernel.diagonal(x) - torch.linalg.vecdot(features, features)

    def functions(self, weights: Tensor, seed: int) -> Callable[[Tensor], Tensor]:
        """For each column of weights, its function plus a draw of what the features leave out."""
        values, prior = prior_functions(self.kernel, self.points, weights.shape[1], seed)
        rest = weights - whiten(self.factor, values)
        coefficients = torch.linalg.solve_triangular(self.factor.T, rest, upper=True)
        return lambda x: prior(x) + self.raw(x) @ coefficients


@saved
@final
@dataclass(frozen=True, eq=False)
class FourierBasis:
    kernel: Kernel
    spectrum: Spectrum

    def raw(self, x: Tensor) -> Tensor:
        return self.kernel.features(x, self.spectrum)

    features = raw

    def whitened(self, raw: Tensor) -> Tensor:
        return raw

    def residual(self, x: Tensor, features: Tensor) -> Tensor:
        return features.new_zeros(len(x))

    def functions(self, weights: Tensor, seed: int) -> Callable[[Tensor], Tensor]:
        return lambda x: self.raw(x) @ weights


Basis = InducingBasis | FourierBasis


def is_points(inducing: Any) -> bool:
    return hasattr(inducing, "__len__")


def check_inducing(inducing: Any) -> None:
    count = len(inducing) if is_points(inducing) else inducing
    require_count("inducing", count)
    if count > MOST_FEATURES:
        raise ValueError(
            f"At most {MOST_FEATURES:,} inducing points can be used, got {count:,}. "
            "For more detail, use gp.FullScale()."
        )


def inducing_points(problem: Problem, inducing: Any, enough: float = 0.0) -> Tensor:
    """The user's own points, or so many of the rows."""
    if is_points(inducing):
        points = as_points(inducing, problem.y.device).detach().clone()
        check_finite(points, "inducing points")
        if points.shape[1:] != problem.x.shape[1:]:
            raise ValueError(
                f"The inducing points have shape {tuple(points.shape)} and the inputs "
                f"{tuple(problem.x.shape)}. Give rows like the inputs', or just their number."
            )
        return points
    if problem.kernel.costly or (inducing >= problem.rows and not enough):
        return problem.subset(inducing).x
    x = problem.subset(max(2048, 4 * inducing)).x
    return x[
        pivoted_cholesky(problem.kernel, x, inducing, stream(problem.seed, "pivots"), enough)[0]
    ]


def with_noise_for(points: Tensor, problem: Problem) -> Problem:
    """A start for tuning, whose noise takes in the variance that the points leave out."""
    if not len(problem.noise):
        return problem
    x, basis = problem.subset(1024).x, InducingBasis(problem.kernel, points)
    left = basis.residual(x, basis.features(x)).mean().clamp_min(0)
    return problem.replace(noise=((2 * problem.noise).exp() + left).log() / 2)


class Statistics(NamedTuple):
    """log p(y | w) = constant + wᵀ projection - wᵀ gram w / 2, summed over the outputs."""

    gram: Tensor  # (features, features)
    projection: Tensor  # (features, outputs)
    constant: Tensor

    @classmethod
    def of(cls, features: Tensor, y: Tensor, log_scales: Tensor) -> "Statistics":
        """From features and targets that are already divided by the noise's scales."""
        logs = log_scales.sum() + len(y) * math.log(2 * math.pi) / 2
        return cls(features.T @ features, features.T @ y, -y.square().sum() / 2 - y.shape[1] * logs)

    def plus(self, other: "Statistics") -> "Statistics":
        return Statistics(*map(Tensor.add_, self, other))


@saved
@final
@dataclass(frozen=True, eq=False)
class FeatureWeights:
    """A Gaussian over each output's weights."""

    mean: Tensor  # (features, outputs)
    precision: Tensor  # (outputs or 1, features, features)

    @classmethod
    def standard(cls, features: int, outputs: int, like: Tensor) -> "FeatureWeights":
        prior = cls(like.new_zeros(features, outputs), like.new_ones(1, features).diag_embed())
        vars(prior)["factor"] = prior.precision
        return prior

    @cached_property
    def factor(self) -> Tensor:
        return root(self.precision)

    @cached_property
    def covariance(self) -> Tensor:
        return torch.cholesky_inverse(self.factor)

    @property
    def log_determinant(self) -> Tensor:
        """Of the precision, summed over the outputs."""
        return 2 * self.mean.shape[1] * self.factor.diagonal(dim1=1, dim2=2).log().sum(1).mean()

    def variances(self, features: Tensor) -> Tensor:
        """(rows, outputs or 1)."""
        return torch.stack([whiten(f, features.T).square().sum(0) for f in self.factor], 1)

    def weigh(self, columns: Tensor) -> Tensor:
        """Each output's precision times its column."""
        return (self.precision @ columns.T[:, :, None])[:, :, 0].T

    def solve(self, columns: Tensor) -> Tensor:
        if len(self.factor) == 1:
            return solve(self.factor[0], columns)
        return solve(self.factor, columns.T[:, :, None])[:, :, 0].T

    def draw(self, n: int, seed: int) -> Tensor:
        """(features, n * outputs)."""
        noise = normal((*self.mean.T.shape, n), self.mean, seed, "weights")
        offsets = torch.linalg.solve_triangular(self.factor.mT, noise, upper=True)
        return (self.mean[:, None] + offsets.permute(1, 2, 0)).flatten(1)

    def divergence(self, prior: "FeatureWeights") -> Tensor:
        gap, outputs = self.mean - prior.mean, self.mean.shape[1]
        trace = outputs * (prior.precision * self.covariance).sum((1, 2)).mean()
        squares = (gap * prior.weigh(gap)).sum() - gap.numel()
        return (trace + squares + self.log_determinant - prior.log_determinant) / 2

    def given(self, statistics: Statistics) -> tuple["FeatureWeights", Tensor]:
        """The posterior with this as its prior, and the log evidence."""
        gram, projection, constant = statistics
        pull = projection - gram @ self.mean
        after = FeatureWeights(self.mean.clone(), self.precision + gram)
        change = after.solve(pull)
        after.mean.add_(change)
        at_prior = constant + (self.mean * (projection + pull)).sum() / 2
        gain = (pull * change).sum() + self.log_determinant - after.log_determinant
        return after, at_prior + gain / 2
