"""The natural posterior network (Charpentier et al. 2022)."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import final

import torch
from torch import Tensor
from torch.nn import functional

from dubito.core.distributions import Bell, Distribution, Labels
from dubito.core.errors import check_count
from dubito.core.flows import Chain, couplings
from dubito.core.forecast import Forecast
from dubito.core.inputs import Inputs
from dubito.core.likelihood import constant
from dubito.core.model import Model, Start
from dubito.core.network import pick
from dubito.core.randomness import normal_like, stream
from dubito.core.storage import saved
from dubito.core.training import Step, Training
from dubito.likelihoods import Gaussian, Heteroscedastic
from dubito.methods.joint import JointTraining, train_jointly
from dubito.nn.heads.conjugate import Dirichlet, NormalInverseGamma
from dubito.nn.heads.features import HeadPosterior, LastLayer

_DEPTH = 4  # of the flow
_LOW = 0.02  # the share of the training rows whose evidence is below the number of rows


@saved
@final
@dataclass(frozen=True, eq=False)
class LatentDensity:
    """Features go to a latent vector, which gives both the outputs and, by its density, the
    evidence for them."""

    encoder: Tensor  # (latent, width)
    decoder: Tensor  # (outputs, latent)
    bias: Tensor  # (outputs,)
    moments: Tensor  # (2, latent): the mean and standard deviation of the latent vectors
    flow_weights: list[Tensor]
    log_budget: Tensor  # (): the log evidence less the log density
    center: tuple[float, ...]  # of the targets, if they are numbers
    spread: tuple[float, ...]

    @cached_property
    def flow(self) -> Chain:
        flow = couplings(len(self.encoder), stream(0), _DEPTH).to(self.encoder)
        for (name, _), weight in zip(list(flow.named_parameters()), self.flow_weights, strict=True):
            path, _, attribute = name.rpartition(".")
            flow.get_submodule(path)._parameters[attribute] = weight  # type: ignore[assignment]
        return flow

    def log_density(self, latent: Tensor) -> Tensor:
        return self.flow.log_prob((latent - self.moments[0]) / self.moments[1])

    def outputs(self, latent: Tensor) -> Tensor:
        return functional.linear(latent, self.decoder, self.bias)

    def update(self, guess: Distribution, log_density: Tensor) -> Dirichlet | NormalInverseGamma:
        evidence = (log_density + self.log_budget).clamp(-30, 20).exp()
        # One for each position, which all of that position's outputs share.
        evidence = evidence.flatten().repeat_interleave(guess.shape.numel() // evidence.numel())
        if isinstance(guess, Labels):
            return Dirichlet.updated(guess, evidence.view(guess.shape))
        assert isinstance(guess, Bell)
        like = guess.mean
        center, spread = (constant(v, like.dtype, like.device) for v in (self.center, self.spread))
        return NormalInverseGamma.updated(guess, evidence.view(guess.shape), center, spread)


@saved
@final
@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class NaturalPosterior(HeadPosterior):
    head: LatentDensity

    def forecaster(self, draws: int) -> Callable[[Inputs], Forecast]:
        def forecast(x: Inputs) -> Forecast:
            features, like = self.layer.evaluate(self.network, self.theta, x)
            latent, noise = features @ self.head.encoder.T, self.theta[:, self.network.size :]
            guess = self.likelihood.distribution(
                self.head.outputs(latent).view_as(like)[None], noise
            )
            return self.head.update(guess, self.head.log_density(latent)).forecast()

        return forecast


@saved
@final
@dataclass(frozen=True, kw_only=True)
class NaturalPosteriorNetwork(Training):
    """Each row gets a Dirichlet or normal-inverse-gamma posterior, whose weight follows the density
    of `latent` features under a normalising flow. Where that is low it returns to the prior.

    Unlike in the paper, the evidence is scaled so that nearly every training row has the weight of
    all of them, whatever the latent size, and so the loss needs no entropy term.
    `sample_functions` draws each row independently.
    """

    latent: int | None = None  # by default the number of outputs, kept between 8 and 32
    reinitialize: bool | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("latent", self.latent, least=2)

    def fit(self, model: Model) -> NaturalPosterior:
        if not (
            model.likelihood.labels or isinstance(model.likelihood, Gaussian | Heteroscedastic)
        ):
            raise ValueError(
                f"NaturalPosteriorNetwork has no conjugate prior for {model.likelihood}. "
                "Use labels or normal noise, or VariationalLastLayer(), which takes any likelihood."
            )
        layer, start = LastLayer.find(model, self), model.start(1, self.reinitialize)
        model, head, rates = start.model, self._head(start, layer), self.rates(start)
        rate = float(layer.matrix(model.network.layout, rates).mean())
        extras = [(head.encoder, rate), (head.decoder, 3 * rate), (head.bias, rate)]
        extras += [(weight, 0.003) for weight in head.flow_weights]
        log_rows = math.log(model.data.rows / model.temperature)

        def backward(training: JointTraining, step: Step) -> None:
            with layer.in_training(training, step.batch.x) as (features, like):
                latent = features @ head.encoder.T
                head.moments.lerp_(_moments(latent.detach(), head.moments[0]), 0.05)
                # The flow is also fitted to the latent vectors, which that must not pull together.
                density, fitted = head.log_density(torch.stack([latent, latent.detach()]))
                head.log_budget.copy_(log_rows - _low(fitted.detach()))
                outputs = head.outputs(latent).view_as(like)[None]
                guess = training.model.likelihood.distribution(outputs, training.noise)
                y = model.likelihood.targets(step.batch.y, guess)
                values = head.update(guess, density).expected_log_prob(y).reshape(len(like), -1)
                counts = 1 if step.batch.weights is None else step.batch.weights
                total = (values.sum(1) * counts).sum() + fitted.sum()
                (training.model.scale(step.batch) * total).backward()

        def outputs(point: Start, x: Inputs) -> Tensor:
            features, like = layer.evaluate(
                model.network, point.theta, x, pick(point.statistics, 0)
            )
            return head.outputs(features @ head.encoder.T).view_as(like)[None]

        end = train_jointly(self, start, backward, extras, [head.moments, head.log_budget], outputs)
        density = head.log_density(layer.sample(end)[0] @ head.encoder.T)
        head.log_budget.copy_(log_rows - _low(density))
        return NaturalPosterior(
            network=model.network.with_statistics(pick(end.statistics, 0)),
            likelihood=end.model.likelihood,
            seed=model.seed,
            theta=end.theta,
            layer=layer,
            head=head,
        )

    def _head(self, start: Start, layer: LastLayer) -> LatentDensity:
        """It begins as the network's last layer, as far as the latent size allows."""
        model, (features, outputs) = start.model, layer.sample(start)
        matrix = layer.matrix(model.network.layout, start.theta[0])
        size = self.latent or min(32, max(8, len(matrix)))
        left, values, right = torch.linalg.svd(matrix, full_matrices=False)
        rank, width = min(size, len(values)), matrix.shape[1]
        encoder = normal_like(matrix.new_empty(size, width), model.generator("latent"))
        encoder *= values[:rank].mean() / math.sqrt(width)
        encoder[:rank] = values[:rank, None] * right[:rank]
        decoder = functional.pad(left[:, :rank], (0, size - rank))
        latent = features @ encoder.T
        flow = couplings(size, stream(model.seed, "flow"), _DEPTH).to(matrix)
        targets = model.data.targets.double()
        columns = targets if targets.ndim == 2 else targets.reshape(-1, 1)
        return LatentDensity(
            encoder,
            decoder,
            (outputs - latent @ decoder.T).mean(0),
            _moments(latent, latent.mean(0)),
            [weight.detach() for weight in flow.parameters()],
            matrix.new_zeros(()),
            () if model.likelihood.labels else tuple(columns.mean(0).tolist()),
            getattr(model.likelihood, "spread", ()),
        )


def _low(log_densities: Tensor) -> Tensor:
    return log_densities.flatten().kthvalue(math.ceil(_LOW * log_densities.numel())).values


def _moments(latent: Tensor, center: Tensor) -> Tensor:
    latent = latent.flatten(0, -2)
    return torch.stack([latent.mean(0), (latent - center).square().mean(0).sqrt() + 1e-6])
