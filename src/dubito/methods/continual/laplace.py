"""Online Laplace: find the mode under the last posterior, and add the new rows' curvature.

With diagonal curvature this is elastic weight consolidation (Kirkpatrick et al. 2017) with the
single penalty of Huszár (2018), and with Kronecker curvature it follows Ritter et al. (2018).
"""

import dataclasses
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, final

import torch
from torch import Tensor

from dubito.core.model import Model, Start
from dubito.core.posterior import updated
from dubito.core.prior import Density
from dubito.core.randomness import normal_like, stream
from dubito.core.training import Adam
from dubito.likelihoods.location_scale import LocationScale
from dubito.methods.continual.merging import merged, parts_like
from dubito.methods.continual.resuming import resumed
from dubito.methods.laplace.accumulation import Accumulation
from dubito.methods.laplace.curvature import Curvature
from dubito.methods.laplace.misfit import Misfit
from dubito.methods.laplace.planning import count_directions, count_outputs
from dubito.methods.laplace.posterior import LaplacePosterior
from dubito.methods.map import MAP
from dubito.methods.variational.objective import is_linear
from dubito.priors.inherited import from_posterior, gaussian_belief

_NEWTON_STEPS = 20


@final
@dataclass(frozen=True, eq=False)
class CurvatureDensity(Density):
    """N(mean, (H + P)^-1)."""

    mean: Tensor
    precision: Curvature

    @cached_property
    def _log_constant(self) -> Tensor:
        prior = self.precision.precision(self.mean)
        logs = self.precision.log_determinant(prior) + (prior / (2 * math.pi)).log().sum()
        return logs.to(prior) / 2

    @cached_property
    def _diagonal(self) -> Tensor:
        """Roughly, from the pulls on the posterior's own draws, whose covariance is H + P."""
        generator = stream(0, "diagonal")
        pulls = (self.value_and_grad(self.sample(4, generator))[1] for _ in range(8))
        return sum((pull.square().mean(0) / 8 for pull in pulls), torch.zeros_like(self.mean))

    def log_prob(self, weights: Tensor) -> Tensor:
        return self._log_constant - self.precision.quadratic(weights - self.mean) / 2

    def sample(self, n: int, generator: torch.Generator) -> Tensor:
        offsets = normal_like(self.mean.expand(n, -1), generator)
        for block in self.precision.blocks:
            block.color(offsets, 1.0)
        return self.mean + offsets

    def curvature(self, weights: Tensor) -> Tensor:
        return self._diagonal.expand_as(weights)


@gaussian_belief.register
def laplace_belief(posterior: LaplacePosterior, strength: float) -> tuple[Tensor, Density]:
    curvature = posterior.sharpened(strength).curvature
    return posterior.weights, CurvatureDensity(posterior.weights, curvature)


@updated.register
def update_laplace(
    posterior: LaplacePosterior,
    data: Any,
    *,
    epochs: int | None = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    strength: float = 1.0,
    seed: int | None = None,
    progress: bool | None = None,
) -> LaplacePosterior:
    """The prior, the noise and batch norm's statistics stay as they are. `strength` acts while the
    mode is found, and below one it also discounts the earlier rows' curvature for good."""
    trainer = MAP(epochs=epochs, batch_size=batch_size, learning_rate=learning_rate)
    prior = from_posterior(posterior, strength)
    with resumed(prior, data, posterior.noise, seed, progress) as start:
        old = posterior.curvature.scaled(strength) if strength < 1 else posterior.curvature
        model, blocks = start.model, old.blocks
        if len(blocks) == 1 and blocks[0].form != "diagonal" and is_linear(model):
            theta = _by_newton(start)
        else:
            theta = _by_adam(trainer, start)
        weights = model.split(theta)[0].clone()
        curvature, misfit = _measured(model, theta, old)
        result = dataclasses.replace(
            posterior,
            network=model.network,
            seed=model.seed,
            curvature=merged(old, curvature),
            misfit=_pooled(posterior, weights, misfit),
            trained=weights,
            best_evidence=None,
        )
        if posterior.best_evidence is None:
            return result
        gained = float(result.evidence_at() - posterior.evidence_at())
        return dataclasses.replace(result, best_evidence=posterior.best_evidence + gained)


def _measured(model: Model, theta: Tensor, like: Curvature) -> tuple[Curvature, Misfit]:
    weights, noise = model.split(theta)
    outputs = count_outputs(model.network, model.example)
    directions = count_directions(like.matrices, model.data.rows, outputs)
    parts = parts_like(like, model.data.rows * directions)
    return Accumulation(model, weights, noise, parts, directions).run(like.precision(weights))


def _by_adam(trainer: MAP, start: Start) -> Tensor:
    model = start.model
    adam = Adam(start.theta.clone(), trainer.rates(start))
    for step in trainer.steps(start, adam.state):
        _, grad = model.value_and_grad(adam.theta, step.batch)
        model.split(grad)[1].zero_()
        adam.climb(grad, step)
    return adam.theta[0]


def _by_newton(start: Start) -> Tensor:
    """For outputs that are linear in the weights. With normal noise the first step is exact."""
    model, theta = start.model.replace(progress=False), start.theta[0]
    belief = model.density
    assert isinstance(belief, CurvatureDensity)
    value, grad = model.value_and_grad(theta[None])
    for _ in range(_NEWTON_STEPS):
        whole = merged(belief.precision, _measured(model, theta, belief.precision)[0])
        with torch.enable_grad():
            slope = model.split(grad[0])[0].clone().requires_grad_()
            promised = whole.variance_along(slope) / 2
            step = torch.autograd.grad(promised, slope)[0]
        step = torch.nn.functional.pad(step, (0, model.likelihood.noise_size))
        if promised < 1e-3:  # too little for the values to confirm, and too short to overshoot
            return theta + step
        for _ in range(12):
            trial = model.value_and_grad((theta + step)[None])
            if trial[0] > value:
                break
            step /= 2
        else:
            break
        theta, (value, grad) = theta + step, trial
    return theta


def _pooled(posterior: LaplacePosterior, weights: Tensor, new: Misfit) -> Misfit:
    """The fit to all rows at the new weights. The earlier rows' follows from the posterior, which
    is their likelihood times the prior."""
    old, move = posterior.misfit, weights - posterior.weights
    prior = posterior.curvature.precision(weights)
    explained = (prior * move * (move + 2 * posterior.offsets)).sum(dtype=torch.float64)
    lost = (posterior.curvature.quadratic(move[None])[0] - explained) / 2
    if not isinstance(old.likelihood, LocationScale) or not old.counts.numel():
        return dataclasses.replace(old, constant=old.constant + new.constant - lost)
    variance = old.likelihood.learned_scale(posterior.noise.double()).square()
    squares = (old.squares + 2 * lost * variance * old.counts / old.counts.sum()).clamp_min(0)
    return dataclasses.replace(old, counts=old.counts + new.counts, squares=squares + new.squares)
