"""The evidence lower bound of one model: its prior, its tempering and its value."""

import dataclasses
import math
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any, final

import torch
from torch import Tensor

from dubito.core.forecast import choose_draws
from dubito.core.model import Model, Start
from dubito.core.network import pick
from dubito.core.predictive import BLOCK_VALUES
from dubito.core.prior import Density, NormalDensity
from dubito.core.randomness import derive, normal_like
from dubito.methods.variational.family import Family
from dubito.methods.variational.noise import NoisePool
from dubito.methods.variational.posterior import HELD_VALUES, VariationalPosterior

_FREE_WORK = 2**30  # multiplications that the final estimate may take, however short the run


@final
@dataclass(frozen=True, eq=False)
class SplitPrior:
    """A prior over all parameters, as a normal part that is integrated exactly and a part that is
    averaged over draws. The precision is zero for the weights that `sampled` covers."""

    center: Tensor
    precision: Tensor
    sampled: Density | None = None

    @classmethod
    def of(cls, model: Model, fixed_scales: bool) -> "SplitPrior":
        density, rest = model.density, model.noise_density
        if isinstance(density, NormalDensity) and (fixed_scales or density.groups is None):
            center, precision, sampled = density.mean[0], density.precision, None
        else:
            center = precision = torch.zeros_like(model.network.weights)
            sampled = density
        return cls(
            torch.cat([center, rest.mean[0]]), torch.cat([precision, rest.precision]), sampled
        )

    @cached_property
    def log_constant(self) -> Tensor:
        """What turns a family's penalty into the KL divergence, beside the sampled part."""
        return self.precision.where(self.precision > 0, 2 * math.pi).log().sum() / 2


def has_automatic_prior(model: Model) -> bool:
    """An ensemble hands its members the density that it made of an automatic prior."""
    return model.prior.automatic or (model.begun is not None and model.prior is model.density)


def count_targets(model: Model) -> int:
    """Pixels and tokens count one each, and ignored labels not at all."""
    targets = model.data.targets
    return int((targets >= 0).sum()) if model.likelihood.labels else targets.numel()


def row_work(model: Model) -> int:
    """Roughly, the multiplications of a forward pass over one row."""
    parameters = model.network.used_size(model.example)
    return parameters + 16 * model.network.trace(model.example).total


def is_linear(model: Model) -> bool:
    """Whether the output is an affine function of the uncertain weights."""
    network = model.network
    if len({weight.name for weight in network.layout if weight.role != "bias"}) > 4:
        return False
    shift = normal_like(network.weights, model.generator("linear"))
    ends = network.outputs(network.weights + torch.stack([shift, -shift, 0 * shift]), model.example)
    bend, slope = ends[0] + ends[1] - 2 * ends[2], ends[0] - ends[1]
    return bool(bend.norm() < 1e-2 * slope.norm())


def default_temperature(start: Start) -> float:
    """At the optimum, the noise of each weight that the data constrain costs temperature / 2 nats
    of log likelihood. With more weights than targets that drowns the fit, so the temperature is
    lowered until all the weights together can cost only a set number of nats for each target."""
    model, targets = start.model, max(1, count_targets(start.model))
    if model.likelihood.labels:
        nats = 0.05  # of the order of a good classifier's whole loss
        if all(start.fresh):  # a few hundred labels, some of them noise, would be learned by heart
            least = min(0.3, 100 / targets)
            nats = min(2.0, max(nats, least * model.network.size / (2 * targets)))
    elif getattr(model.likelihood, "fixed_scale", None):
        nats = 0.5  # what the noise in the targets costs
    else:
        nats = 2.0 if all(start.fresh) else 1.0  # any less, and a learned noise level collapses
        targets += 20  # it collapses most readily on a handful of rows
    return min(1.0, 2 * nats * targets / model.network.size)


@final
@dataclass(frozen=True, eq=False)
class Objective:
    """E[log likelihood] - temperature × KL, and what a run that climbs it needs to know."""

    start: Start
    prior: SplitPrior
    temperature: float
    linear: bool
    batch_size: int
    steps: int
    rates: Tensor  # Adam's, for the means
    std: Tensor  # to begin with

    @property
    def model(self) -> Model:
        return self.start.model

    def with_model(self, **changes: Any) -> "Objective":
        start = dataclasses.replace(self.start, model=self.model.replace(**changes))
        return dataclasses.replace(self, start=start)

    @property
    def spread_rate(self) -> float:
        """Adam's rate for a log scale: enough to cross many orders of magnitude within the run,
        and no more, since its gradient is mostly noise."""
        return min(0.1, 40 / self.steps)

    def add_sampled_prior(self, grad: Tensor, theta: Tensor, weight: float) -> Tensor:
        """Add the gradient of the part of the prior that has no closed form, in place."""
        if self.prior.sampled is not None:
            pull = self.prior.sampled.value_and_grad(self.model.split(theta)[0])[1]
            self.model.split(grad)[0].add_(pull, alpha=weight)
        return grad

    def posterior(self, family: Family, statistics: dict[str, Tensor]) -> VariationalPosterior:
        """`statistics` are stacks (draws, ...), as training leaves them."""
        model = self.model.replace(network=self.model.network.with_statistics(pick(statistics, 0)))
        rows_read, most_draws = self.steps * self.batch_size, min(1024, max(32, self.steps))
        return finish(model, self.prior, family, self.temperature, rows_read, most_draws)


def finish(
    model: Model,
    prior: SplitPrior,
    family: Family,
    temperature: float,
    rows_read: int,
    most_draws: int = 1024,
) -> VariationalPosterior:
    """The posterior, with its bound estimated from a tenth as many rows as training read, or more
    where that is cheap. After a short run on much data, that is a sample of the batches."""
    allowed = max(_FREE_WORK // row_work(model), rows_read // 10, 1)
    dense = model.network.dense_layers(model.example) is not None
    most = most_draws if dense else min(64, 2 * rows_read // model.data.rows)
    # Each batch is drawn for anew, so leave room in a block of outputs for a batch of 64 rows.
    outputs = math.prod(model.network.trace(model.example).output_shape)
    most = min(most, BLOCK_VALUES // (64 * outputs))
    draws = max(1, min(most, allowed // model.data.rows, HELD_VALUES // family.noise_size))
    posterior = VariationalPosterior(
        network=model.network,
        likelihood=model.likelihood,
        seed=model.seed,
        family=family,
        elbo=math.nan,
        temperature=temperature,
    ).with_own_statistics(model)
    return dataclasses.replace(posterior, elbo=_elbo(model, prior, posterior, draws, allowed))


def _elbo(
    model: Model, prior: SplitPrior, posterior: VariationalPosterior, draws: int, most_rows: int
) -> float:
    """Each batch has draws of its own, so that their errors average out."""
    network, data, family = model.network, model.data, posterior.family
    size = min(network.block_rows(model.example, draws), 512, most_rows)
    pool = NoisePool(draws * family.noise_size, derive(model.seed, "elbo"), prior.center)
    total, rows = prior.center.new_zeros((), dtype=torch.float64), 0
    for batch in islice(data.batches(size, model.seed), 0, None, math.ceil(data.rows / most_rows)):
        source, statistics = pool.take((draws, family.noise_size), rows), None
        if posterior.statistics:
            index = choose_draws(posterior.default_draws, draws, rows).to(network.device)
            source, statistics = posterior.fixed_noise[index], pick(posterior.statistics, index)
        theta, penalty = family.sample(source)
        weights, noise = model.split(theta)
        outputs = network.outputs(weights, batch.x, statistics)
        fit = model.batch_log_likelihood(outputs, batch, noise)
        divergence = penalty(prior.center, prior.precision) - prior.log_constant
        if prior.sampled is not None:
            divergence = divergence - prior.sampled.log_prob(weights).mean()
        total += data.rows * fit.double().mean() - batch.rows * divergence.double()
        rows += batch.rows
    return float(total) / rows
