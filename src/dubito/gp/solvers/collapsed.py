"""Features whose weights are integrated out in closed form: n m² time for m features."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, final

import torch
from torch import Tensor

from dubito.core.errors import require_count
from dubito.core.posterior import Evidence
from dubito.core.randomness import stream
from dubito.gp.kernels.sample import Sample
from dubito.gp.posterior import GaussianProcess, Solver
from dubito.gp.problem import Problem
from dubito.gp.solvers.ascent import maximize
from dubito.gp.solvers.bases import (
    MOST_FEATURES,
    Basis,
    FeatureWeights,
    FourierBasis,
    InducingBasis,
    Statistics,
    check_inducing,
    inducing_points,
    is_points,
    with_noise_for,
)
from dubito.gp.solvers.evidence import leaf, pull_back, with_gradient
from dubito.gp.solvers.sparse import SparseLatent, block_statistics, feature_spans
from dubito.gp.solvers.tuning import tune_roughly

_KEPT_VALUES = 2**23  # of features, past which they are computed again for the gradient


def collapsed_bound(
    problem: Problem, build: Callable[[Tensor], Basis], vector: Tensor, noise: Tensor
) -> Tensor:
    """The bound for the basis `build(vector)`, differentiable in `vector` and the log `noise`.

    It depends on the rows only through Ψ = ΦᵀΦ / σ² and b = Φᵀy / σ². One pass sums those, and
    a second carries the gradient back through each block of features, so memory is bounded.
    """
    own = leaf(vector)
    basis, rows = build(own), problem.replace(noise=noise.detach())
    inducing = basis if isinstance(basis, InducingBasis) else None
    size = basis.raw(rows.x[:1]).shape[1] if inducing is None else len(inducing.factor)
    parts = [rows.take(span) for span in feature_spans(rows.rows, size, rows.y)]
    kept = [basis.raw(part.x) for part in parts] if rows.rows * size <= _KEPT_VALUES else None

    def summed(i: int) -> Statistics:
        features = basis.whitened(kept[i] if kept else basis.raw(parts[i].x))
        residual = basis.residual(parts[i].x, features)
        return block_statistics(parts[i], features, residual, parts[i].residuals)

    variances, outputs = rows.noise_variances, rows.outputs
    with torch.no_grad():
        statistics = functools.reduce(Statistics.plus, map(summed, range(len(parts))))
        prior = FeatureWeights.standard(size, outputs, rows.y)
        weights, value = prior.given(statistics)
        by_projection = weights.mean
        by_gram = -(weights.mean @ weights.mean.T + outputs * weights.covariance[0]) / 2
        squares = (rows.residuals.square().sum(1) / variances).sum()
        if inducing:
            by_gram.diagonal().add_(outputs / 2)
            squares += outputs * (inducing.kernel.diagonal(rows.x) / variances).sum()
        both = by_gram @ statistics.gram + by_projection @ statistics.projection.T
        by_log_noise = (squares - rows.rows * outputs) / 2 - both.trace()
        if inducing:  # from whitened features back to k(Z, x) and k(Z, Z)
            back = functools.partial(torch.linalg.solve_triangular, inducing.factor.T, upper=True)
            by_prior = -back(back(both - by_projection @ statistics.projection.T / 2).T)
            by_gram, by_projection = back(back(by_gram).T), back(by_projection)
    if inducing:
        diagonal = inducing.kernel.diagonal(rows.x)
        pull_back([(inducing.prior, by_prior), (diagonal, -outputs / 2 / variances)])
    for i, part in enumerate(parts):
        raw = kept[i] if kept else basis.raw(part.x)
        by_raw = (part.residuals @ by_projection.T).addmm_(raw.detach(), by_gram, alpha=2)
        pull_back([(raw, by_raw.div_(part.noise_variances[:, None]))])
    log_noise = problem.replace(noise=noise).noise_variances[0].log()
    return with_gradient(value, (vector, own.grad), (log_noise, by_log_noise))


def conditioned(problem: Problem, basis: Basis, kind: str) -> GaussianProcess:
    prior = FeatureWeights.standard(basis.raw(problem.x[:1]).shape[1], problem.outputs, problem.y)
    latent = SparseLatent(basis, prior, Evidence(0.0, kind)).given(problem)
    return GaussianProcess.of(problem, latent)


@dataclass(frozen=True, kw_only=True)
class _Closed(Solver):
    iterations: int = 100
    tuning_rows: ClassVar[int] = 16_000

    def __post_init__(self) -> None:
        require_count("iterations", self.iterations)

    def started(self, problem: Problem) -> Problem:
        self.require_gaussian(problem)
        problem = problem.started(self.optimize)
        return tune_roughly(problem) if self.optimize else problem

    def tuned(
        self, problem: Problem, build: Callable[[Problem, Tensor], Basis], others: Tensor
    ) -> tuple[Problem, Basis]:
        """`build` takes the problem with its hyperparameters, and `others`, which are tuned too."""
        if not self.optimize:
            return problem, build(problem, others)
        part, size = problem.subset(self.tuning_rows), len(problem.vector)

        def basis(vector: Tensor) -> Basis:
            return build(part.with_vector(vector[:size]), vector[size:])

        def objective(vector: Tensor) -> Tensor:
            bound = collapsed_bound(part, basis, vector, part.split(vector[:size])[1])
            return bound + part.log_prior(vector[:size])

        start = torch.cat([problem.vector, others])
        best = maximize(objective, start, part, self.iterations, 1e-6 * part.rows)
        return problem.with_vector(best[:size]), basis(best)


@final
@dataclass(frozen=True, kw_only=True)
class Collapsed(_Closed):
    """Titsias's (2009) bound, for Gaussian noise. Tuning sees at most 16,000 random rows, and the
    posterior sees them all.

    Args:
        inducing: How many inducing points, or the points themselves, which then stay where they
            are.
        iterations: Of L-BFGS, at most.
    """

    inducing: Any = 256

    def __post_init__(self) -> None:
        super().__post_init__()
        check_inducing(self.inducing)

    def fit(self, problem: Problem) -> GaussianProcess:
        problem = self.started(problem)
        points = inducing_points(problem, self.inducing)
        if self.optimize:
            problem = with_noise_for(points, problem)
        moving = len(points) < problem.rows and not (
            is_points(self.inducing) or problem.kernel.costly
        )
        # A point answers to about 1 / m of the rows, so these units even out the curvature.
        unit = len(points) ** 0.5 / 2 * Sample(problem.subset(2048).x).spread

        def build(own: Problem, moves: Tensor) -> Basis:
            moved = (
                points + (moves.view(len(points), -1) * unit).view_as(points) if moving else points
            )
            return InducingBasis(own.kernel, moved)

        moves = points.new_zeros(points.numel() if moving else 0)
        return conditioned(*self.tuned(problem, build, moves), "ELBO")


@final
@dataclass(frozen=True, kw_only=True)
class RandomFeatures(_Closed):
    """Bayesian linear regression on random Fourier features, for Gaussian noise. Its variances are
    too small where the rows far outnumber the features and the function is rough. Tuning sees at
    most 4,000 random rows, and the posterior sees them all.

    Args:
        features: How many.
        iterations: Of L-BFGS, at most.
    """

    features: int = 1024
    iterations: int = 20
    tuning_rows = 4000

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count("features", self.features, least=16)
        if self.features > MOST_FEATURES:
            raise ValueError(f"features must be at most {MOST_FEATURES:,}, got {self.features:,}.")

    def fit(self, problem: Problem) -> GaussianProcess:
        problem = self.started(problem)
        spectrum = problem.kernel.spectrum(problem.x, self.features, stream(problem.seed, "basis"))
        tuned = self.tuned(
            problem, lambda own, _: FourierBasis(own.kernel, spectrum), problem.y.new_empty(0)
        )
        return conditioned(*tuned, "random features")
