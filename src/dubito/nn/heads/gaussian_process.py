"""A spectral-normalised network under a random-feature Gaussian process (Liu et al. 2020)."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import final

import torch
from torch import Tensor
from torch.nn import functional

from dubito.core.data import Batch
from dubito.core.errors import check_count, check_positive
from dubito.core.forecast import Forecast
from dubito.core.inputs import Inputs
from dubito.core.model import Model, Start
from dubito.core.network import pick
from dubito.core.randomness import normal_like
from dubito.core.storage import saved
from dubito.core.training import Step, Training
from dubito.methods.joint import JointTraining, train_jointly
from dubito.nn.heads.features import HeadPosterior, LastLayer
from dubito.nn.heads.spread import MOST_FEATURES, Curvature, Spread, gather


@saved
@final
@dataclass(frozen=True, eq=False)
class RandomFeatures:
    """offset + amplitude · readout φ(h), where φ(h)·φ(h') ≈ exp(-|h - h'|² / 2 lengthscale²)
    (Rahimi and Recht 2007) and the read-out's prior is standard normal."""

    frequencies: Tensor  # (width, count / 2)
    log_lengthscale: Tensor  # ()
    readout: Tensor  # (outputs, count)
    offset: Tensor  # (outputs,)
    amplitude: float

    def expand(self, features: Tensor) -> Tensor:
        """amplitude · φ."""
        angles = (features / self.log_lengthscale.exp()) @ self.frequencies
        size = self.amplitude / math.sqrt(angles.shape[-1])
        return size * torch.cat([angles.cos(), angles.sin()], -1)

    def outputs(self, expanded: Tensor) -> Tensor:
        return functional.linear(expanded, self.readout, self.offset)


@saved
@final
@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class GaussianProcessHeadPosterior(HeadPosterior):
    head: RandomFeatures
    spread: Spread

    def forecaster(self, draws: int) -> Callable[[Inputs], Forecast]:
        def forecast(x: Inputs) -> Forecast:
            features, like = self.layer.evaluate(self.network, self.theta, x)
            expanded = self.head.expand(features)
            gaussian = self.spread.around(self.head.outputs(expanded).view_as(like), expanded)
            return self.likelihood.gaussian_forecast(gaussian, self.theta[:, self.network.size :])

        return forecast


@saved
@final
@dataclass(frozen=True, kw_only=True)
class GaussianProcessHead(Training):
    """SNGP: a Gaussian process of `features` random features takes the last layer's place, with
    Laplace's approximation over its read-out. Far from the data it returns to its prior.

    Each other matrix's spectral norm is kept within `spectral_bound`, or within its present norm
    if it is trained, so that the features stretch no distance much.
    """

    features: int = 256
    spectral_bound: float = 4.0
    reinitialize: bool | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("features", self.features, least=2)
        check_positive("spectral_bound", self.spectral_bound)
        if self.features % 2 or self.features > MOST_FEATURES:
            raise ValueError(
                f"features must be even and at most {MOST_FEATURES}, got {self.features}."
            )

    def fit(self, model: Model) -> GaussianProcessHeadPosterior:
        layer, start = LastLayer.find(model, self), model.start(1, self.reinitialize)
        model, head = start.model, self._head(start, layer)
        extras = [(head.readout, 0.03), (head.log_lengthscale, 0.01)]
        generator = model.generator("spectra")
        bounds = {
            k: SpectralBound(matrix, self.spectral_bound, start.fresh[k], generator)
            for k, weight in enumerate(model.network.layout)
            if weight.role == "matrix" and k != layer.weight
            for matrix in [start.theta[0, weight.span].view(weight.shape[0], -1)]
        }

        def backward(training: JointTraining, step: Step) -> None:
            for k, bound in bounds.items():
                bound.enforce(training.parameters[k].detach().flatten(1))
            with layer.in_training(training, step.batch.x) as (features, like):
                outputs = head.outputs(head.expand(features)).view_as(like)
                value = training.log_likelihood(outputs[None], step)
                (value - head.readout.square().sum() / 2).backward()

        def outputs(point: Start, x: Inputs) -> Tensor:
            features, like = layer.evaluate(
                model.network, point.theta, x, pick(point.statistics, 0)
            )
            return head.outputs(head.expand(features)).view_as(like)[None]

        state = [bound.vector for bound in bounds.values()]
        end = train_jointly(self, start, backward, extras, state, outputs)
        model, network = end.model, model.network.with_statistics(pick(end.statistics, 0))

        def at_mode(batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
            features, like = layer.evaluate(network, end.theta, batch.x)
            expanded = head.expand(features)
            mean = head.outputs(expanded).view_as(like)
            return expanded, mean, mean.new_tensor(0.01 * head.amplitude)

        curvature = Curvature(torch.ones_like(head.readout[0]), len(head.readout))
        return GaussianProcessHeadPosterior(
            network=network,
            likelihood=model.likelihood,
            seed=model.seed,
            theta=end.theta,
            layer=layer,
            head=head,
            spread=gather(model, curvature, model.split(end.theta)[1], at_mode),
        )

    def _head(self, start: Start, layer: LastLayer) -> RandomFeatures:
        """With the features' spread as lengthscale. It imitates a last layer that is trained."""
        (features, outputs), fresh = layer.sample(start), start.fresh[layer.weight]
        distance = (2 * features.var(0, correction=0).sum()).sqrt().clamp_min(1e-6)
        like = features.new_empty(features.shape[1], self.features // 2)
        amplitude = 2.5 if start.model.likelihood.labels else 1.0
        head = RandomFeatures(
            normal_like(like, start.model.generator("frequencies")),
            distance.log(),
            features.new_zeros(outputs.shape[1], self.features),
            outputs.mean(0),
            amplitude if fresh else float(outputs.std(0, correction=0).max()) or amplitude,
        )
        if not fresh:
            expanded = head.expand(features).double()
            gram = expanded.T @ expanded
            gram.diagonal().add_(1e-3 * head.amplitude**2)
            head.readout.copy_(
                torch.linalg.solve(gram, expanded.T @ (outputs - head.offset).double()).T
            )
        return head


@final
class SpectralBound:
    """Scales a matrix back, in place, whenever power iteration finds its norm above the bound."""

    def __init__(
        self, matrix: Tensor, bound: float, fresh: bool, generator: torch.Generator
    ) -> None:
        self.vector = normal_like(matrix[0], generator)
        norm = max(float(self._norm(matrix)) for _ in range(20))
        self.bound = bound if fresh else max(bound, norm)

    def _norm(self, matrix: Tensor) -> Tensor:
        image = matrix.T @ functional.normalize(matrix @ self.vector, dim=0)
        norm = image.norm()
        self.vector.copy_(image.where(norm > 0, self.vector) / norm.where(norm > 0, 1.0))
        return norm

    def enforce(self, matrix: Tensor) -> None:
        matrix.mul_((self.bound / self._norm(matrix)).clamp_max(1))
