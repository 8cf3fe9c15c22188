"""A network, a likelihood, a prior and data together: the log posterior and its gradient."""

import dataclasses
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor

from dubito.core import initialization
from dubito.core.backbone import after_backbone
from dubito.core.checkpoints import Checkpoint
from dubito.core.data import Batch, Data
from dubito.core.dense import dense_outputs
from dubito.core.inputs import Inputs, take_rows
from dubito.core.likelihood import Likelihood
from dubito.core.network import Network, Statistics, pick
from dubito.core.prior import Density, NormalDensity, Prior
from dubito.core.randomness import stream
from dubito.core.team import Team
from dubito.core.tuned import TunedPath, evaluate
from dubito.fused.spec import Layer

if TYPE_CHECKING:
    from dubito.fused.dense import DenseModel

_GRAPH_VALUES = 2**25  # activations kept for one backward pass over part of the data
_MOST_PRECISION = 8.0  # of the automatic prior as a penalty: a wide layer's mode would underfit
SKILLED = 0.3  # a network that explains this much of the targets is trained throughout

Result = TypeVar("Result")


@dataclass(frozen=True, eq=False)
class Start:
    """Where training or sampling begins, or where it has got to."""

    model: "Model"  # to go on with: its prior and likelihood may have been adapted
    theta: Tensor  # (members, model.size)
    statistics: dict[str, Tensor]  # each (members, ...)
    fresh: tuple[bool, ...]  # which of the network's weights began untrained
    first: int = 0  # the number of the first member, if these are a part of more

    def divide(self, work: Callable[["Start"], Result]) -> list[Result]:
        """The results of `work` on consecutive parts of the members, one part a process."""
        model = self.model
        if model.team.size == 1:
            return [work(self)]
        return model.team.divide(len(self.theta), lambda own: work(self._part(own)), model.network)

    def divide_training(self, train: Callable[["Start"], "Start"]) -> "Start":
        """All members after `train`, each having been trained by one process."""
        parts = self.divide(lambda own: ((end := train(own)).theta, end.statistics))
        statistics = {name: torch.cat([p[1][name] for p in parts]) for name in self.statistics}
        theta = torch.cat([part[0] for part in parts])
        return dataclasses.replace(self, theta=theta, statistics=statistics)

    def _part(self, members: range) -> "Start":
        own, prior = slice(members.start, members.stop), self.model.prior
        if isinstance(prior, NormalDensity) and len(prior.mean) > 1:
            prior = dataclasses.replace(prior, mean=prior.mean[own])
        model = self.model.replace(prior=prior, team=Team())
        statistics = pick(self.statistics, own)
        return Start(model, self.theta[own], statistics, self.fresh, self.first + members.start)


@dataclass(frozen=True, eq=False)
class Model:
    """A parameter vector `theta` holds the uncertain weights, then the likelihood's noise."""

    network: Network
    likelihood: Likelihood
    prior: Prior
    data: Data
    validation: Data | None = None
    seed: int = 0
    progress: bool | None = None
    temperature: float = 1.0  # divides the log likelihood
    begun: Start | None = None  # set for a member of an ensemble, whose start is already chosen
    team: Team = dataclasses.field(default_factory=Team, kw_only=True)  # all that hold this model
    checkpoint: Checkpoint | None = dataclasses.field(default=None, kw_only=True)
    skips_backbone: bool = dataclasses.field(default=False, kw_only=True)  # from `start` on

    @cached_property
    def size(self) -> int:
        return self.network.size + self.likelihood.noise_size

    @cached_property
    def density(self) -> Density:
        return self.prior.density(self.network)

    @cached_property
    def noise_density(self) -> NormalDensity:
        mean, std = map(self.network.weights.new_tensor, self.likelihood.noise_prior())
        return NormalDensity(mean[None], std**-2)

    @cached_property
    def example(self) -> Inputs:
        return take_rows(self.data.sample[0].x, slice(64))

    def replace(self, **changes: Any) -> "Model":
        return dataclasses.replace(self, **changes)

    def penalized(self) -> "Model":
        """The model under which to look for a mode."""
        # A few rows cannot pull a mode away from the saddle at zero against a full penalty.
        most = min(_MOST_PRECISION, self.data.targets.numel() / 50)
        most = most if self.prior.automatic else math.inf
        return self.replace(prior=self.density.as_penalty(most))

    def split(self, theta: Tensor) -> tuple[Tensor, Tensor]:
        """The weights and the noise."""
        return theta[..., : self.network.size], theta[..., self.network.size :]

    def generator(self, *purpose: int | str) -> torch.Generator:
        """A random stream on the network's device."""
        return stream(self.seed, *purpose, device=self.network.device)

    def shard(self) -> "tuple[Model, Team]":
        """The model of this process's rows, and the team whose shards make up the data. Rows that
        cannot be picked apart all stay here."""
        rank, size, rows = self.team.rank, self.team.size, self.data.rows
        own = self.data.subset(torch.arange(rank, rows, size)) if 1 < size <= rows else None
        return (self, Team()) if own is None else (self.replace(data=own, team=Team()), self.team)

    # Where to begin

    def sample_outputs(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """One draw's outputs and the targets, on a sample of rows of one shape."""
        outputs: list[Tensor] = []
        targets: list[Tensor] = []
        for batch in self.data.sample:
            size = self.network.block_rows(batch.x)
            for first in range(0, batch.rows, size):
                part = batch.take(slice(first, first + size))
                alike = not targets or part.y.shape[1:] == targets[0].shape[1:]
                if alike and sum(map(Tensor.numel, outputs)) < _GRAPH_VALUES:
                    with torch.no_grad():
                        outputs.append(self.network.outputs(weights[None], part.x)[0])
                    targets.append(part.y)
        return torch.cat(outputs), torch.cat(targets).to(self.network.device)

    @cached_property
    def skill(self) -> float:
        """Of the network as it was given: zero or less if it is no better than a constant."""
        if initialization.plainly_untrained(self.network):
            return 0.0
        return self.likelihood.skill(*self.sample_outputs(self.network.weights))

    def start(self, members: int = 1, reinitialize: bool | None = None) -> Start:
        """Starting points. A lone one is the network's own weights; several are drawn afresh
        where the network is untrained, and are perturbed copies elsewhere."""
        if self.begun is not None and members == 1:
            return dataclasses.replace(self.begun, model=self)
        if self.skips_backbone:
            return self._of_head.start(members, reinitialize)
        layout, present = self.network.layout, self.network.weights
        unskilled = reinitialize or self.skill < SKILLED
        fresh = [bool(reinitialize)] * len(layout)
        if unskilled and not reinitialize:
            fresh = initialization.untrained_weights(self.network)
        redrawn = [is_fresh and reinitialize is not False for is_fresh in fresh]
        sizes = torch.tensor([weight.size for weight in layout])
        kept = ~torch.tensor(redrawn).repeat_interleave(sizes).to(present.device)

        weights = present.repeat(members, 1)
        generators = [stream(self.seed, "start", member) for member in range(members)]
        if members > 1 and not all(redrawn):
            weights = initialization.perturb(self.network, kept, self.example, generators)
        for weight, again in zip(layout, redrawn, strict=True):
            if again and (members > 1 or reinitialize):
                for row, generator in zip(weights, generators, strict=True):
                    row[weight.span] = initialization.redraw(
                        weight, present[weight.span], not reinitialize, generator
                    )

        likelihood, prior = self.likelihood, self.prior
        untrained = unskilled and (any(fresh) or self.skill <= 0)
        if untrained and (prior.automatic or self._targets_out_of_reach()):
            likelihood = likelihood.standardized(self.data.targets)
        if prior.automatic and isinstance(self.density, NormalDensity) and not all(fresh):
            # Shrinking towards zero would undo the training. Each member is held to its own start,
            # or all would slide back to one point.
            trained = ~torch.tensor(fresh).repeat_interleave(sizes).to(present.device)
            prior = self.density.centered(weights.clone(), trained)
        network = self.network.for_training(self.example)
        model = self.replace(network=network, likelihood=likelihood, prior=prior, begun=None)
        theta = torch.cat([weights, model.initial_noise(present).expand(members, -1)], 1)
        statistics = {n: s.expand(members, *s.shape).clone() for n, s in network.statistics.items()}
        return Start(model, theta, statistics, tuple(fresh))

    def _targets_out_of_reach(self) -> bool:
        """Whether a given prior was plainly not meant for the targets' units, as Normal(1) is not
        for house prices. A learned noise would then explain everything."""
        if self.likelihood.labels or getattr(self.likelihood, "fixed_scale", None):
            return False
        if (size := float(self.data.targets.double().square().mean().sqrt())) < 100:
            return False
        draws = self.density.sample(5, stream(0, "reach"))
        outputs = self.network.outputs(draws, self.example).flatten(1)
        return size > 30 * float(outputs.square().mean(1).sqrt().median())

    @cached_property
    def _of_head(self) -> "Model":
        """The same model, on rows that have been through any fixed backbone."""
        data = after_backbone(self.network, self.data, self.progress)
        if data is None:
            return self.replace(skips_backbone=False)
        held_out = self.validation and after_backbone(self.network, self.validation, self.progress)
        return self.replace(data=data, validation=held_out or self.validation, skips_backbone=False)

    def initial_noise(self, weights: Tensor) -> Tensor:
        if not self.likelihood.noise_size:
            return weights.new_empty(0)
        return self.likelihood.initial_noise(*self.sample_outputs(weights)).to(weights)

    # The log posterior

    def log_prior(self, theta: Tensor) -> Tensor:
        weights, noise = self.split(theta)
        return self.density.log_prob(weights) + self.noise_density.log_prob(noise)

    def prior_curvature(self, theta: Tensor) -> Tensor:
        weights, noise = self.split(theta)
        return torch.cat([self.density.curvature(weights), self.noise_density.curvature(noise)], 1)

    def scale(self, batch: Batch | None) -> float:
        """What makes a batch's log likelihood stand for all of the data's, tempered."""
        return (1.0 if batch is None else self.data.rows / batch.rows) / self.temperature

    def batch_log_likelihood(self, outputs: Tensor, batch: Batch, noise: Tensor) -> Tensor:
        """The sum over a batch's rows for each draw of outputs, not yet scaled."""
        values = self.likelihood.log_prob(outputs, batch.y, noise)
        values = values if batch.weights is None else values * batch.weights.to(values)
        return values.sum(1, dtype=torch.float64)  # samplers read small differences of large sums

    def log_likelihood(
        self, theta: Tensor, data: Data, statistics: Statistics | None = None
    ) -> Tensor:
        """Of a whole data set, untempered and with no gradient: (draws,)."""
        weights, noise = self.split(theta)
        total = theta.new_zeros(len(theta))
        with torch.no_grad():
            for batch in data.batches(self.network.block_rows(self.example, len(theta))):
                outputs = self.network.outputs(weights, batch.x, statistics)
                total += self.batch_log_likelihood(outputs, batch, noise)
        return total

    def value_and_grad(
        self,
        theta: Tensor,
        batch: Batch | None = None,
        statistics: Statistics | None = None,
        training: bool = False,
    ) -> tuple[Tensor, Tensor]:
        """The log posterior (chains,) and its gradient (chains, size), from all the data or
        estimated from one batch of it. In training mode the statistics are updated in place."""
        if self._tuned_for(batch, training) and self.fused is not None:
            return evaluate(self.fused, theta, batch, self.scale(batch), self.fused_constant)
        value, grad = self.likelihood_value_and_grad(theta, batch, statistics, training)
        for density, part, own in zip(
            (self.density, self.noise_density), self.split(theta), self.split(grad), strict=True
        ):
            if part.shape[1]:
                prior_value, prior_grad = density.value_and_grad(part)
                value += prior_value
                own += prior_grad
        return value, grad

    def likelihood_value_and_grad(
        self,
        theta: Tensor,
        batch: Batch | None = None,
        statistics: Statistics | None = None,
        training: bool = False,
    ) -> tuple[Tensor, Tensor]:
        """As `value_and_grad`, without the prior."""
        if tuned := self._tuned_for(batch, training):
            constant = tuned.constant / self.temperature
            return evaluate(tuned.kernel, theta, batch, self.scale(batch), constant)
        if training and batch is not None and self.team.size > 1:
            return self._shared_gradient(theta, batch, statistics or {})
        layers = self._training_layers if training else self._layers
        parts: Iterable[Batch] = (
            [batch]
            if batch is not None
            else self.data.batches(max(1, self._graph_rows // (len(theta) if layers else 1)))
        )
        value, grad = theta.new_zeros(len(theta), dtype=torch.float64), None
        for part in parts:
            with torch.enable_grad():
                if layers:
                    more, extra = self._dense_gradient(theta, part, self.scale(batch), layers)
                else:
                    more, extra = self._looped_gradient(
                        theta, part, self.scale(batch), statistics, training
                    )
            value, grad = value + more, extra if grad is None else grad.add_(extra)
        assert grad is not None
        return value, grad

    def _shared_gradient(
        self, theta: Tensor, batch: Batch, statistics: Statistics
    ) -> tuple[Tensor, Tensor]:
        def own(rows: Batch) -> list[Tensor]:
            value, grad = self._alone.likelihood_value_and_grad(theta, rows, statistics, True)
            return [grad, value, *statistics.values()]

        grad, value, *_ = self.team.over_rows(batch, own, self.network.device)
        return value, grad

    @cached_property
    def _alone(self) -> "Model":
        return self.replace(team=Team())

    def _dense_gradient(
        self, theta: Tensor, batch: Batch, scale: float, layers: list[Layer]
    ) -> tuple[Tensor, Tensor]:
        leaf = theta.detach().requires_grad_()
        outputs = dense_outputs(layers, leaf, self.network.matrix(batch.x))
        outputs = outputs.reshape(len(theta), batch.rows, *self._output_shape)
        value = scale * self.batch_log_likelihood(outputs, batch, self.split(leaf)[1])
        return value.detach(), torch.autograd.grad(value.sum(), leaf)[0]

    def _looped_gradient(
        self,
        theta: Tensor,
        batch: Batch,
        scale: float,
        statistics: Statistics | None,
        training: bool,
    ) -> tuple[Tensor, Tensor]:
        values, grad = [], torch.empty_like(theta)
        for chain, vector in enumerate(theta.detach()):
            weights, noise = self.split(vector)
            leaves = [part.requires_grad_() for part in (*self.network.unflatten(weights), noise)]
            with self.network.bound(leaves[:-1], pick(statistics, chain), training):
                outputs = self.network.call(batch.x)
                value = scale * self.batch_log_likelihood(outputs[None], batch, leaves[-1][None])
                if value.requires_grad:
                    value.backward()
            parts = [torch.zeros_like(p) if p.grad is None else p.grad for p in leaves]
            torch.cat([part.flatten() for part in parts], out=grad[chain])
            values.append(value.detach())
        return torch.cat(values), grad

    @cached_property
    def _output_shape(self) -> tuple[int, ...]:
        return self.network.trace(self.example).output_shape

    @cached_property
    def _graph_rows(self) -> int:
        scale = 1 if self.network.device.type == "cpu" else 16
        return max(1, scale * _GRAPH_VALUES // self.network.trace(self.example).total)

    @cached_property
    def _layers(self) -> list[Layer] | None:
        return self.network.dense_layers(self.example)

    @cached_property
    def _training_layers(self) -> list[Layer] | None:
        same = self._layers and self._layers == self.network.dense_layers(self.example, True)
        return self._layers if same else None

    # The tuned path

    @cached_property
    def plain_layers(self) -> list[Layer] | None:
        """The layers, if they are of the kind that fused kernels take."""
        flat = self._layers is not None and len(self._output_shape) <= 1
        return self._layers if flat and self.network.dtype == torch.float32 else None

    @cached_property
    def _tuned(self) -> TunedPath | None:
        if not self.plain_layers or self.network.device.type != "cpu":
            return None
        return TunedPath.build(self.plain_layers, self.network, self.likelihood, self.data)

    @cached_property
    def fused(self) -> "DenseModel | None":
        """The Numba kernel for the whole log posterior, if it covers this model."""
        if self._tuned is None or not isinstance(self.density, NormalDensity):
            return None
        return self._tuned.with_prior(self.density, self.noise_density)

    @cached_property
    def fused_constant(self) -> float:
        """What `fused` leaves out of the log posterior."""
        assert self._tuned is not None and isinstance(self.density, NormalDensity)
        priors = self.density.log_constant + self.noise_density.log_constant
        return priors + self._tuned.constant / self.temperature

    def _tuned_for(self, batch: Batch | None, training: bool) -> TunedPath | None:
        if self._tuned is None or (training and not self._training_layers):
            return None
        return self._tuned if batch is None or batch.all_y is self.data.targets else None
