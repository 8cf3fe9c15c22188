"""A Gaussian fitted to the path of stochastic gradient steps (Maddox et al. 2019)."""

import dataclasses
import math
from dataclasses import dataclass
from typing import final

import torch
from torch import Tensor
from torch.nn import functional

from dubito.core.errors import require_count
from dubito.core.model import Model, Start
from dubito.core.training import Adam, Step, Training
from dubito.methods.ensembles.collector import SWAGCollector
from dubito.methods.ensembles.moments import Moments, SWAGPosterior, refreshed_statistics
from dubito.methods.noise_floor import settle

_COLLECTED = 0.4  # the share of the run, at its end, whose path counts
_PLATEAU = 0.5  # the share of the learning rate at which the schedule levels off
_RECORDS = 4  # of the mean and variances, for each vector that is kept


@final
@dataclass(frozen=True, kw_only=True)
class SWAG(Training):
    """Stochastic weight averaging, Gaussian: trains with a learning rate that ends constant, and
    fits a Gaussian to the end of the path.

    Args:
        rank: Of the covariance, beside its diagonal.
        draws: For a network with batch norm, the fixed draws whose statistics are computed afresh.
        collected: Moments from your own loop. Nothing is then trained.
        reinitialize: Whether training begins from fresh weights; by default only untrained ones do.
    """

    rank: int = 20
    draws: int = 32
    collected: SWAGCollector | None = None
    reinitialize: bool | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count("rank", self.rank, least=2)
        require_count("draws", self.draws)
        if not isinstance(self.collected, SWAGCollector | None):
            raise TypeError(f"collected must be a SWAGCollector, got {self.collected!r}.")

    def default_batch_size(self, start: Start) -> int:
        """The spread comes from the batches' noise, and a batch of all rows has none."""
        return min(super().default_batch_size(start), max(2, start.model.data.rows // 4))

    def fit(self, model: Model) -> SWAGPosterior:
        if self.collected is None:
            model, (mean, std, root) = self._trained(model.start(1, self.reinitialize))
        else:
            network = model.network
            parts = (part.to(network.weights) for part in self.collected.gaussian(network.layout))
            mean, std, root = (functional.pad(p, (0, model.likelihood.noise_size)) for p in parts)
            model = model.replace(network=network.for_training(model.example))
            weights, noise = model.split(mean)
            statistics = refreshed_statistics(model, weights) if model.network.statistics else {}
            refreshed = model.replace(network=model.network.with_statistics(statistics))
            noise.copy_(refreshed.initial_noise(weights))
        posterior = SWAGPosterior(
            network=model.network,
            likelihood=model.likelihood,
            seed=model.seed,
            mean=mean,
            std=std,
            root=root,
        )
        if not model.network.statistics:
            return posterior
        draws = (model.split(posterior.fixed_draw(k))[0] for k in range(self.draws))
        each = [refreshed_statistics(model, weights) for weights in draws]
        stacks = {name: torch.stack([own[name] for own in each]) for name in each[0]}
        return dataclasses.replace(posterior, statistics=stacks)

    def _trained(self, start: Start) -> tuple[Model, tuple[Tensor, Tensor, Tensor]]:
        paths: list[Moments] = []

        def train(phase: "SWAG", point: Start) -> Start:
            # Where the noise is measured first, training has two phases, and the second descends
            # no further.
            moments, end = phase._collect(point, _COLLECTED if not paths else 0.8)
            paths.append(moments)
            return end

        model = settle(self, start, train).model
        if paths[-1].counts[0] < 2:
            raise ValueError("SWAG needs at least two steps to see a spread. Give more `epochs`.")
        return model, paths[-1].gaussian()

    def _collect(self, start: Start, share: float) -> tuple[Moments, Start]:
        """The moments over the last `share` of the steps, and their mean as a point."""
        model, rates = start.model.penalized(), self.rates(start)
        adam, moments = Adam(start.theta.clone(), rates), Moments(start.theta[0], self.rank)
        statistics = {name: stack.clone() for name, stack in start.statistics.items()}
        state = [*adam.state, adam.inverse_rates, *moments.state, *statistics.values()]
        for step in self.steps(start, state):
            _, grad = model.value_and_grad(adam.theta, step.batch, statistics, training=True)
            adam.climb(grad, _LevelStep(step.batch, step.number, step.total, step.checkpoint))
            span = max(2, round(share * step.total))
            spacing, left = math.ceil(span / (_RECORDS * self.rank)), step.total - step.number
            if left < 1.25 * span and left % spacing == 0:
                _cool(adam, rates)
                if left < span:
                    stride = math.ceil(span / spacing / self.rank)
                    moments.add(adam.theta[0], keep=left // spacing % stride == 0)
        return moments, dataclasses.replace(start, theta=moments.mean[None], statistics=statistics)


class _LevelStep(Step):
    @property
    def rate(self) -> float:
        return max(super().rate, _PLATEAU * (self.fraction > 0.05))


def _cool(adam: Adam, rates: Tensor) -> None:
    """Keep the path from spreading further than the posterior does.

    Steps of 2 g / Var(g) have the posterior's variance at equilibrium (Mandt et al. 2017,
    corollary 3), and Adam's are rate · g / std(g).
    """
    limit = adam.squares[0].sqrt().mul_(_PLATEAU / 2)
    torch.maximum(limit, 1 / rates, out=adam.inverse_rates)
