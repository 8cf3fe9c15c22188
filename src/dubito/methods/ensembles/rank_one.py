"""Members that share their weights and differ by rank-one factors (Dusenberry et al. 2020)."""

import math
from dataclasses import dataclass
from typing import final

import torch
from torch import Tensor

from dubito.core.errors import check_positive, require_count
from dubito.core.inputs import Inputs
from dubito.core.model import Model, Start
from dubito.core.network import Network
from dubito.core.posterior import NetworkPosterior
from dubito.core.randomness import derive, normal_like, stream
from dubito.core.storage import saved
from dubito.core.training import Step, Training
from dubito.methods.ensembles.ensemble import mixture
from dubito.methods.joint import JointTraining, bound_for_backward, train_jointly
from dubito.methods.rescaled import Factors, RescaledPosterior, along, rescaled


@final
@dataclass(frozen=True, kw_only=True)
class RankOne(Training):
    """Each matrix is W ∘ r sᵀ, with one W and a mixture of `members` Gaussians over r and s.

    The model's prior is on W. The members take turns at the batches, so an epoch costs about what
    a single network's does.

    Args:
        members: How many.
        factor_std: r and s have the prior N(1, `factor_std`²).
        reinitialize: Whether W begins from fresh weights; by default only untrained ones do.
    """

    members: int = 4
    factor_std: float = 0.1
    reinitialize: bool | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count("members", self.members)
        check_positive("factor_std", self.factor_std)

    def fit(self, model: Model) -> NetworkPosterior:
        if not (size := sum(_lengths(model.network))):
            raise ValueError(
                "RankOne needs an uncertain matrix, and the network has none. Use Ensemble()."
            )
        start = model.start(1, self.reinitialize)
        model, network = start.model, start.model.network
        log_stds = start.theta.new_full((self.members, size), math.log(self.factor_std / 4))
        spread = self.factor_std * (2 if all(start.fresh) else 0.5)
        means = 1 + spread * normal_like(log_stds, model.generator("factors"))
        extras = [(means, 0.1 * self.factor_std), (log_stds, 0.03)]
        statistics = [
            {name: stack[0].clone() for name, stack in start.statistics.items()} for _ in means
        ]

        def backward(training: JointTraining, step: Step) -> None:
            member = step.number % self.members
            mean, std = means[member], log_stds[member].exp()
            vector = mean + std * normal_like(std, model.generator("factors", step.number))
            parameters = rescaled(network, training.parameters, _factors(network, vector))
            with bound_for_backward(network, parameters, statistics[member]):
                training.log_likelihood(network.call(step.batch.x)[None], step).backward()
            with torch.no_grad():  # the gradient of -KL(N(mean, std²) ‖ N(1, factor_std²))
                assert means.grad is not None and log_stds.grad is not None
                means.grad[member] -= (mean - 1) / self.factor_std**2
                log_stds.grad[member] += 1 - (std / self.factor_std).square()

        def outputs(point: Start, x: Inputs) -> Tensor:
            parameters, each = network.unflatten(model.split(point.theta[0])[0]), []
            for mean, own in zip(means, statistics, strict=True):
                with network.bound(rescaled(network, parameters, _factors(network, mean)), own):
                    each.append(network.call(x))
            return torch.stack(each)

        state = [values for own in statistics for values in own.values()]
        end = train_jointly(self, start, backward, extras, state, outputs)
        members = (
            RankOnePosterior(
                network=network.with_statistics(own),
                likelihood=end.model.likelihood,
                seed=derive(model.seed, "member", k),
                theta=end.theta,
                mean=means[k].clone(),
                std=log_stds[k].exp(),
            )
            for k, own in enumerate(statistics)
        )
        return mixture(end.model, members)


def _lengths(network: Network) -> list[int]:
    return [n for weight in network.layout if weight.role == "matrix" for n in weight.shape[:2]]


def _factors(network: Network, vectors: Tensor) -> Factors:
    """Cut (..., size) into a factor for each of the first two axes of each matrix."""
    parts = iter(vectors.split(_lengths(network), -1))
    return {
        weight.name: [along(next(parts), axis, len(weight.shape)) for axis in (0, 1)]
        for weight in network.layout
        if weight.role == "matrix"
    }


@saved
@final
@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class RankOnePosterior(RescaledPosterior):
    """One member: independent normal factors."""

    mean: Tensor
    std: Tensor

    @property
    def default_draws(self) -> int:
        return 8

    def factors(self, n: int, seed: int) -> Factors:
        noise = normal_like(self.mean.expand(n, -1), stream(seed, "factors"))
        return _factors(self.network, self.mean + self.std * noise)
