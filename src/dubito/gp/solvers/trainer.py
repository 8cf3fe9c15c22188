"""Training on batches: natural gradients for the Gaussian over the inducing points' values, and
Adam for all else (Salimbeni et al. 2018)."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from dubito.core.data import TensorData
from dubito.core.inputs import Inputs
from dubito.core.posterior import Evidence
from dubito.core.randomness import stream
from dubito.core.training import Adam, Schedule, Step, training_steps
from dubito.gp.kernels.sample import Sample
from dubito.gp.posterior import GaussianProcess, Latent, Solver
from dubito.gp.problem import Problem
from dubito.gp.solvers.bases import FeatureWeights, InducingBasis
from dubito.gp.solvers.natural import Pull, expected_log_likelihood, initial_weights, natural_step
from dubito.gp.solvers.sparse import OrthogonalMean, SparseLatent
from dubito.likelihoods import Gaussian

RATE = 0.05  # of inducing points, in units of the inputs' spread; twice this for logarithms
_NATURAL_RATE = 0.15  # at first; a batch that is a larger share of the rows gets that share
_DETAIL_POINTS = 256  # in one estimate of the orthogonal mean's divergence


@dataclass(frozen=True)
class Warp:
    """Something learned between the inputs and the kernel. `apply(theta, x, training)` gives the
    kernel's inputs and a penalty on theta, in nats."""

    apply: Callable[[Tensor, Inputs, bool], tuple[Tensor, Tensor | float]]
    theta: Tensor
    rates: Tensor
    state: Sequence[Tensor] = field(default_factory=list)  # whatever else `apply` updates


class Trained(NamedTuple):
    problem: Problem  # with its hyperparameters
    prior: SparseLatent
    weights: FeatureWeights
    warp_theta: Tensor


class Keeper:
    """Keeps the state that has scored best."""

    def __init__(self, state: Sequence[Tensor]) -> None:
        self.state, self.best = state, [tensor.clone() for tensor in state]
        self.score = -math.inf

    def offer(self, score: Tensor) -> None:
        if float(score) > self.score:
            self.score, self.best = float(score), [tensor.clone() for tensor in self.state]

    def restore(self) -> None:
        for tensor, best in zip(self.state, self.best, strict=True):
            tensor.copy_(best)


@dataclass(frozen=True, kw_only=True)
class Stochastic(Schedule, Solver):
    """A solver that trains on batches."""

    def batches(
        self, problem: Problem, state: Sequence[Tensor], size: int, steps: int
    ) -> Iterator[tuple[Step, Problem]]:
        """Each step beside its rows, with `size` and `steps` as the defaults."""
        numbers = torch.arange(problem.rows, device=problem.y.device)
        data, size = TensorData(numbers, numbers), self.batch_size or size
        for step in training_steps(
            type(self).__name__,
            data,
            state,
            batch_size=size,
            epochs=self.epochs or math.ceil(steps / data.count_batches(size)),
            seed=problem.seed,
            progress=problem.progress,
        ):
            yield step, problem.take(step.batch.y)


class Trainer:
    """`problem` has the rows as the warp takes them, and `first` some as the kernel takes them."""

    def __init__(
        self,
        settings: Stochastic,
        problem: Problem,
        first: Problem,
        points: Tensor,
        warp: Warp | None = None,
        mean_points: int = 0,
        move: bool = True,
        learning_rate: float | None = None,
    ) -> None:
        none = points.new_empty(0)
        self.settings, self.problem, self.points = settings, problem, points
        self.warp = warp or Warp(lambda theta, x, training: (x, 0.0), none, none)
        self.unit = Sample(first.x).spread
        self.prior = initial_weights(problem, len(points))
        basis = InducingBasis(problem.kernel, points)
        begun = SparseLatent(basis, self.prior, Evidence(0.0, "ELBO"))
        self.weights = begun.given(first, self.prior, problem.rows / first.rows).weights
        self.generator = stream(problem.seed, "detail", device=points.device)
        self.mean_points = first.subset(mean_points).x if mean_points else points[:0]
        self.mean_unit = none
        if mean_points:  # in these units, a coefficient's prior is about standard normal
            x = self.mean_points
            left = basis.residual(x, basis.features(x)).clamp_min(0)
            self.mean_unit = (left + left.mean() + 1e-6 * problem.kernel.diagonal(x)).rsqrt()
        rate, tuned = learning_rate or RATE, settings.optimize
        self.moving = tuned and move and not problem.kernel.costly
        parts: list[tuple[Tensor, Tensor | float]] = [
            (problem.vector if tuned else none, 2 * rate),
            (points.new_zeros(points.numel() * self.moving), rate),
            (points.new_zeros(len(self.mean_points) * problem.outputs), rate),
            (self.warp.theta.to(points), self.warp.rates),
        ]
        self.sizes = [len(values) for values, _ in parts]
        rates = torch.cat([torch.ones_like(values) * rate for values, rate in parts])
        self.adam = Adam(torch.cat([values for values, _ in parts]), rates)

    def unpack(self, theta: Tensor) -> tuple[Problem, InducingBasis, OrthogonalMean | None, Tensor]:
        vector, moves, coefficients, warp_theta = theta.split(self.sizes)
        problem, points = self.problem, self.points
        if self.settings.optimize:
            problem = problem.with_vector(vector)
        if self.moving:
            points = points + (moves.view(len(points), -1) * self.unit).view_as(points)
        basis, detail = InducingBasis(problem.kernel, points), None
        if len(coefficients):
            scaled = coefficients.view(-1, problem.outputs) * self.mean_unit[:, None]
            detail = OrthogonalMean(basis, self.mean_points, scaled)
        return problem, basis, detail, warp_theta

    def step(self, step: Step, rows: Problem) -> None:
        theta, weights = self.adam.theta.detach().requires_grad_(), self.weights
        with torch.enable_grad():
            problem, basis, detail, warp_theta = self.unpack(theta)
            rows = rows.replace(noise=problem.noise)
            x, penalty = self.warp.apply(warp_theta, rows.x, True)
            features = basis.features(x)
            mean = features @ weights.mean
            # φᵀ(S - I)φ has the gradient 2(S - I)φ, so one product serves both directions.
            change = features.detach() @ (weights.covariance - self.prior.precision)
            form = torch.linalg.vecdot(change, features).T
            variance = problem.kernel.diagonal(x)[:, None] + 2 * form - form.detach()
            if detail is not None:
                mean = mean + detail(x, features)
                index = torch.randperm(
                    len(detail.points), generator=self.generator, device=x.device
                )
                penalty = penalty + detail.divergence(index[:_DETAIL_POINTS])
            for part in (mean, variance):
                part.requires_grad_().retain_grad()
            value = problem.rows / rows.rows * expected_log_likelihood(rows, mean, variance)
            if self.settings.optimize:
                value = value + problem.log_prior(theta[: self.sizes[0]])
            (value - penalty).backward()  # reentrant checkpointing refuses `autograd.grad`
        assert theta.grad is not None and mean.grad is not None and variance.grad is not None
        self.adam.climb(theta.grad, step)
        features = features.detach()
        share = max(_NATURAL_RATE, min(1.0, rows.rows / problem.rows))
        largest = share if isinstance(problem.likelihood, Gaussian) else min(0.5, share)
        rate = largest * (0.55 + 0.45 * math.cos(math.pi * step.fraction))
        pull = Pull.of(rows, features, mean.grad, variance.grad)
        self.weights = natural_step(rows, weights, self.prior, pull, rate, features)

    def train(self, size: int, steps: int, held_out: Problem | None = None) -> Trained:
        """With rows held out, it gives the state that predicted them best."""
        kept = [self.adam.theta, *self.warp.state]
        keeper, best = Keeper(kept), self.weights
        for step, rows in self.settings.batches(self.problem, self.adam.state, size, steps):
            self.step(step, rows)
            if held_out is not None and step.checkpoint:
                before = keeper.score
                keeper.offer(self._score(held_out))
                best = self.weights if keeper.score > before else best
        if held_out is not None:
            keeper.restore()
            self.weights = best
        return self.result()

    def result(self) -> Trained:
        problem, basis, detail, warp_theta = self.unpack(self.adam.theta.clone())
        penalty = 0.0 if detail is None else float(detail.divergence(slice(None)))
        prior = SparseLatent(basis, self.prior, Evidence(-penalty, "ELBO"), detail)
        return Trained(problem, prior, self.weights, warp_theta)

    def _score(self, held_out: Problem) -> Tensor:
        problem, prior, weights, warp_theta = self.result()
        x, _ = self.warp.apply(warp_theta, held_out.x, False)
        latent = SparseLatent(prior.basis, weights, prior.evidence, prior.detail)
        return held_out_score(problem, latent, x, held_out.y)


def held_out_score(problem: Problem, latent: Latent, x: Tensor, y: Tensor) -> Tensor:
    return GaussianProcess.of(problem.replace(x=x), latent).predict(x).log_prob(y).mean()
