"""A Gaussian last layer, trained with the network below it (Harrison et al. 2024)."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import final

import torch
from torch import Tensor
from torch.nn import functional

from dubito.core.data import Batch
from dubito.core.forecast import Forecast
from dubito.core.inputs import Inputs
from dubito.core.model import Model, Start
from dubito.core.network import pick
from dubito.core.prior import NormalDensity
from dubito.core.storage import saved
from dubito.core.training import Step, Training
from dubito.methods.joint import JointTraining, train_jointly
from dubito.nn.heads.features import HeadPosterior, LastLayer
from dubito.nn.heads.spread import Curvature, Spread, gather, paired_noise, stein_curvature
from dubito.priors import ARD

_MEMORY = 0.9  # of the running curvature, from step to step
_REFRESH = 10  # steps between eigendecompositions of it


def _with_bias(layer: LastLayer, features: Tensor) -> Tensor:
    return features if layer.bias is None else functional.pad(features, (0, 1), value=1.0)


@saved
@final
@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class LastLayerPosterior(HeadPosterior):
    spread: Spread

    def draw(self, n: int, seed: int) -> tuple[Tensor, dict[str, Tensor]]:
        theta, layout = self.theta.repeat(n, 1), self.network.layout
        matrix, deviations = self.layer.matrix(layout, theta), self.spread.deviations(n, seed)
        matrix += deviations[..., : matrix.shape[-1]]
        if self.layer.bias is not None:
            theta[:, layout[self.layer.bias].span] += deviations[..., -1]
        return theta, {}

    def forecaster(self, draws: int) -> Callable[[Inputs], Forecast]:
        def forecast(x: Inputs) -> Forecast:
            features, outputs = self.layer.evaluate(self.network, self.theta, x)
            gaussian = self.spread.around(outputs, _with_bias(self.layer, features))
            return self.likelihood.gaussian_forecast(gaussian, self.theta[:, self.network.size :])

        return forecast


@saved
@dataclass(frozen=True, kw_only=True)
class VariationalLastLayer(Training):
    """Climbs the evidence lower bound with a full Gaussian over each output's last weights, and
    points for the rest.

    Unlike in the paper, the covariance takes no gradient steps: it is set to its optimum, the
    inverse of the prior's precision plus the expected curvature. And the expected log likelihood
    comes from a few draws of the outputs, so that any likelihood will do.
    """

    reinitialize: bool | None = None

    def _start(self, model: Model) -> Start:
        return model.start(1, self.reinitialize)

    def fit(self, model: Model) -> LastLayerPosterior:
        layer = LastLayer.find(model, self)
        if not isinstance(model.density, NormalDensity):
            raise ValueError(
                f"{type(self).__name__} needs a normal prior, got {model.prior}. "
                "Use priors.Normal(), or a sampler, which takes any prior."
            )
        layout = model.network.layout
        precision = layer.matrix(layout, model.density.precision)
        outputs, precision = len(precision), precision.mean(0)
        if layer.bias is not None:
            bias = model.density.precision[layout[layer.bias].span]
            precision = torch.cat([precision, bias.mean(0, keepdim=True)])
        curvature, start = Curvature(precision, outputs), self._start(model)
        # Begin narrow: draws from the prior would drown the first steps, or a trained network.
        spread = Spread(
            curvature.prior_std.diag(), precision.new_full((outputs, len(precision)), 1e-3)
        )

        def std(features: Tensor, mean: Tensor) -> Tensor:
            return (spread.variance(features).view_as(mean) + 1e-12).sqrt()

        def backward(training: JointTraining, step: Step) -> None:
            with layer.in_training(training, step.batch.x) as (features, mean):
                features = _with_bias(layer, features)
                noise = paired_noise(
                    mean.detach(), 2, training.model.generator("head", step.number)
                )
                scale = std(features, mean)
                draws = mean + scale * noise
                draws.retain_grad()
                training.log_likelihood(draws, step).backward()
            with torch.no_grad():
                assert draws.grad is not None
                keep = min(_MEMORY, 1 - 1 / step.number)
                curvature.add(
                    features, (1 - keep) * stein_curvature(draws.grad, noise, scale), keep
                )
                if step.number % (_REFRESH * max(1, len(precision) // 64)) == 0:
                    new = curvature.spread()
                    spread.basis.copy_(new.basis), spread.variances.copy_(new.variances)

        state = [curvature.gram, curvature.totals, spread.basis, spread.variances]
        end = train_jointly(self, start, backward, state=state)
        model = end.model
        network = model.network.with_statistics(pick(end.statistics, 0))

        def head(batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
            features, mean = layer.evaluate(network, end.theta, batch.x)
            features = _with_bias(layer, features)
            return features, mean, std(features, mean)

        return LastLayerPosterior(
            network=network,
            likelihood=model.likelihood,
            seed=model.seed,
            theta=end.theta,
            layer=layer,
            spread=gather(model, curvature, model.split(end.theta)[1], head),
        )


@saved
@final
@dataclass(frozen=True, kw_only=True)
class NeuralGLM(VariationalLastLayer):
    """A generalised linear model on learned features, which selects among its inputs (after Tran
    et al. 2020). The likelihood gives the family and the link.

    It is `VariationalLastLayer` with each input's first weights shrunk as a group, by an amount
    that is learned. `priors.ARD().relevance(posterior)` shows which inputs were kept.
    """

    def _start(self, model: Model) -> Start:
        start = super()._start(model)
        normal = start.model.penalized().density
        assert isinstance(normal, NormalDensity)
        prior = ARD().over(normal, model.network)
        return dataclasses.replace(start, model=start.model.replace(prior=prior))
