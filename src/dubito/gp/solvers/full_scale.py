"""Inducing points for the broad shape and nearest neighbours for the detail.

f = φᵀw + r, where r has the kernel that the inducing points leave, k - φᵀφ (Sang and Huang 2012).
That kernel is short in range. So w is inferred as if r were independent between blocks of nearby
rows, and r at a new input is inferred from its nearest rows alone. With enough of either inducing
points or neighbours, this is exact.
"""

import copy
import dataclasses
import functools
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, final

import torch
from torch import Tensor

from dubito.core.errors import check_count
from dubito.core.posterior import Evidence
from dubito.core.progress import progress_bar
from dubito.core.randomness import stream
from dubito.core.storage import saved
from dubito.gp.factors import (
    factorize,
    less_gram,
    lower_triangle,
    one_scipy_thread,
    root,
    solve,
    whiten,
)
from dubito.gp.kernels import Kernel
from dubito.gp.paths import by_draw, normal
from dubito.gp.posterior import GaussianProcess, Latent, Paths, Solver
from dubito.gp.problem import Problem
from dubito.gp.solvers.bases import (
    FeatureWeights,
    InducingBasis,
    Statistics,
    check_inducing,
    inducing_points,
)
from dubito.gp.solvers.collapsed import conditioned
from dubito.gp.solvers.neighbors import cells, neighbor_tree
from dubito.gp.solvers.tuning import tune

_CELL_ROWS = 512
_NEGLIGIBLE = 1e-4  # of the noise's variance
_NUGGET = 1e-12  # of the kernel's variance, against rounding in k - φᵀφ
_KEPT_VALUES = 2**27  # of the training rows' features, a GiB
_MOST_NEIGHBORS = 2048
_USUAL_NEIGHBORS = (128, 256, 512, 1024)
_PROBES = 24
_SETTLED = 0.007  # the mean fall in a standard deviation at which doubling the neighbours stops


class _Local(NamedTuple):
    """For some new inputs."""

    nearest: Tensor  # (rows, neighbours), of training rows
    weights: Tensor  # (rows, neighbours), which predict r from its noisy values there
    features: Tensor  # (rows, m): φ, less the same sum of the neighbours' φ
    variance: Tensor  # (rows,), of r given those values


@saved
@final
@dataclass(frozen=True, eq=False)
class FullScaleLatent(Latent):
    """Holds the training rows."""

    basis: InducingBasis
    weights: FeatureWeights
    x: Tensor
    y: Tensor
    noise: Tensor
    neighbors: int
    evidence: Evidence

    @property
    def kernel(self) -> Kernel:
        return self.basis.kernel

    @cached_property
    def _tree(self) -> Any:
        return neighbor_tree(self.kernel, self.x)

    @cached_property
    def _features(self) -> Tensor | None:
        if len(self.x) * len(self.basis.points) > _KEPT_VALUES:
            return None
        features = self.x.new_empty(len(self.x), len(self.basis.points))
        for part, x in zip(features.split(1024), self.x.split(1024), strict=True):
            part.copy_(self.basis.features(x))
        return features

    def _local(self, x: Tensor, count: int | None = None, skip: int = 0) -> _Local:
        """From the `count` nearest training rows after the first `skip`."""
        count = min((count or self.neighbors) + skip, len(self.x))
        found = self._tree.query(self.kernel.coordinates(x.detach()).cpu().numpy(), count)[1]
        nearest = torch.from_numpy(found).view(len(x), count)[:, skip:].to(x.device)
        own = self.basis.features(x)
        with one_scipy_thread():
            parts = zip(*map(self._from_neighbors, x.split(1), own, nearest), strict=True)
        weights, features, explained = map(torch.stack, parts)
        return _Local(nearest, weights, features, self.basis.residual(x, own) - explained)

    def _from_neighbors(self, x: Tensor, own: Tensor, index: Tensor) -> tuple[Tensor, ...]:
        points, kept = self.x[index], self._features
        near = self.basis.features(points) if kept is None else kept.index_select(0, index)
        cross = self.kernel.matrix(x, points)[0] - near @ own
        if x.is_cpu:
            factor = self._factor(points, near, self.noise[index])
        else:  # a search for jitter would wait for the GPU at every row
            noise = self.noise[index] + _NUGGET * self.kernel.diagonal(points)
            factor = root(less_gram(self.kernel.matrix(points, points) + noise.diag(), near))
        weights = solve(factor, cross[:, None])[:, 0]
        return weights, own - weights @ near, weights @ cross

    def _factor(self, x: Tensor, features: Tensor, noise: Tensor) -> Tensor:
        """Of the covariance of r plus the noise."""
        scale = self.kernel.diagonal(x) + noise
        return factorize(lambda: less_gram(lower_triangle(self.kernel, x), features), noise, scale)[
            0
        ]

    def _variances(self, local: _Local) -> Tensor:
        return local.variance[:, None] + self.weights.variances(local.features)

    def with_enough_neighbors(self, seed: int) -> "FullScaleLatent":
        """The fewest whose doubling hardly changes the standard deviation at some training rows,
        each left out of its own neighbours. What is then left is about twice that change."""
        rows = torch.randperm(len(self.x), generator=stream(seed, "probes"))[:_PROBES]
        x, noise = self.x[rows], self.noise[rows, None]

        def stds(count: int) -> Tensor:
            return (self._variances(self._local(x, count, skip=1)).clamp_min(0) + noise).sqrt()

        chosen, *larger = _USUAL_NEIGHBORS
        before = stds(chosen)
        for count in larger:
            if (before / (after := stds(count))).mean() < 1 + _SETTLED:
                break
            chosen, before = count, after
        latent = copy.copy(self)  # with the tree and the features
        vars(latent)["neighbors"] = chosen
        return latent

    def moments(self, x: Tensor) -> tuple[Tensor, Tensor]:
        local = self._local(x)
        nearby = (local.weights[:, None] @ self.y[local.nearest])[:, 0]
        return nearby + local.features @ self.weights.mean, self._variances(local)

    def paths(self, n: int, seed: int) -> Paths:
        functions = self.basis.functions(self.weights.draw(n, seed), seed)
        count = n * self.y.shape[1]

        def evaluate(x: Tensor) -> Tensor:
            local = self._local(x)
            used, places = local.nearest.unique(return_inverse=True)
            # Each training row's noise has to be the same whichever inputs ask for it.
            noise = torch.stack(
                [normal((len(self.x),), x, seed, "noise", k)[used] for k in range(count)], 1
            )
            drawn = torch.cat([functions(part) for part in self.x[used].split(2048)])
            gaps = self.y[used].repeat(1, n) - drawn - self.noise[used, None].sqrt() * noise
            nearby = torch.nn.functional.embedding_bag(
                places, gaps, per_sample_weights=local.weights, mode="sum"
            )
            return by_draw(functions(x) + nearby, n)

        return evaluate

    def updated(self, more: Problem) -> "FullScaleLatent":
        def summed(index: Tensor) -> Statistics:
            rows = more.take(index)
            features = self.basis.features(rows.x)
            factor = self._factor(rows.x, features, rows.noise_variances)
            advance(rows.rows)
            white = whiten(factor, features), whiten(factor, rows.residuals)
            return Statistics.of(*white, factor.diagonal().log())

        with progress_bar("FullScale", more.rows, more.progress) as advance:
            statistics = functools.reduce(Statistics.plus, map(summed, cells(more, _CELL_ROWS)))
        weights, gain = self.weights.given(statistics)
        return dataclasses.replace(
            self,
            weights=weights,
            x=torch.cat([self.x, more.x]),
            y=torch.cat([self.y, more.residuals]),
            noise=torch.cat([self.noise, more.noise_variances]),
            evidence=Evidence(self.evidence + float(gain), self.evidence.kind),
        )


@final
@dataclass(frozen=True, kw_only=True)
class FullScale(Solver):
    """Close to the exact posterior for Gaussian noise, in time and memory linear in the rows.

    Args:
        inducing: At most how many inducing points, or the points themselves; by default 2,048,
            falling to 512 as the rows grow. If they leave next to nothing of the kernel, no
            neighbours are used, and the posterior holds no rows.
        neighbors: How many training rows each prediction looks at; by default the fewest, from
            128 to 1,024, past which the standard deviations hardly change.
    """

    inducing: Any = None
    neighbors: int | None = None

    def __post_init__(self) -> None:
        if self.inducing is not None:
            check_inducing(self.inducing)
        check_count("neighbors", self.neighbors)
        if (self.neighbors or 0) > _MOST_NEIGHBORS:
            raise ValueError(f"neighbors must be at most {_MOST_NEIGHBORS}, got {self.neighbors}.")

    def fit(self, problem: Problem) -> GaussianProcess:
        self.require_gaussian(problem)
        problem = problem.started(self.optimize)
        if self.optimize:
            problem = tune(problem)
        negligible = _NEGLIGIBLE * float(problem.noise_variances.min())
        usual = max(512, min(2048, _KEPT_VALUES // problem.rows))
        inducing = usual if self.inducing is None else self.inducing
        points = inducing_points(problem, inducing, negligible / 100)
        basis, others = InducingBasis(problem.kernel, points), problem.subset(16_000).x.split(1024)
        if all(basis.residual(x, basis.features(x)).max() < negligible for x in others):
            return conditioned(problem, basis, "ELBO")
        prior = FullScaleLatent(
            basis,
            FeatureWeights.standard(len(points), problem.outputs, points),
            points[:0],
            points.new_empty(0, problem.outputs),
            points.new_empty(0),
            self.neighbors or _USUAL_NEIGHBORS[0],
            Evidence(0.0, "full-scale"),
        )
        latent = prior.updated(problem)
        if self.neighbors is None and problem.rows > latent.neighbors:
            latent = latent.with_enough_neighbors(problem.seed)
        return GaussianProcess.of(problem, latent)
