"""A Gaussian over the weights, centred on the trained ones."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self, final

import torch
from torch import Tensor

from dubito.core.errors import check_count
from dubito.core.forecast import Forecast
from dubito.core.inputs import Inputs
from dubito.core.network import Network
from dubito.core.posterior import Evidence, NetworkPosterior
from dubito.core.prior import NormalDensity, Prior
from dubito.core.storage import saved
from dubito.methods.laplace.curvature import Curvature
from dubito.methods.laplace.linearization import JOINT_OUTPUTS, Linearization
from dubito.methods.laplace.misfit import Misfit
from dubito.priors.relevance import RelevanceDensity

Precision = float | Tensor | Mapping[str, float | Tensor]


def normal_density(prior: Prior, network: Network) -> NormalDensity:
    density = prior.density(network)
    density = density.normal if isinstance(density, RelevanceDensity) else density
    if not isinstance(density, NormalDensity):
        raise ValueError(
            f"Laplace needs a normal prior, got {type(prior).__name__}. Use priors.Normal(), or "
            "a sampler or variational method for this prior."
        )
    return density


@saved
@final
@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class LaplacePosterior(NetworkPosterior):
    """N(weights, (H + prior precision)^-1), with the likelihood's noise at one value.

    Attributes:
        noise: The likelihood's own parameters: for `Gaussian`, a log scale for each target.
        linearized: Whether `predict` linearises the network, or runs weight draws through it.
        best_evidence: What `log_evidence` gives, if the prior and noise were afterwards moved from
            the evidence's choice for the sake of predictions.
    """

    curvature: Curvature
    misfit: Misfit
    noise: Tensor  # (noise_size,)
    prior_mean: Tensor | None  # None for zero
    trained: Tensor | None  # the mean, or None where it is the network's own weights
    linearized: bool = True
    best_evidence: float | None = None

    @property
    def weights(self) -> Tensor:
        """The mean of the uncertain weights, as one flat vector."""
        return self.network.weights if self.trained is None else self.trained

    @property
    def forms(self) -> dict[str, str]:
        """The form of each weight's curvature, by name."""
        by_start = {
            start: block.form
            for block in self.curvature.blocks
            for matrix in block.matrices
            for start in matrix.starts
        }
        return {weight.name: by_start[weight.start] for weight in self.network.layout}

    @property
    def prior_precision(self) -> dict[str, Tensor]:
        """Of each uncertain weight, by name and in its shape."""
        flat = self.curvature.precision(self.weights)
        return {weight.name: flat[weight.span].view(weight.shape) for weight in self.network.layout}

    def with_prior(self, prior: Prior | Precision) -> Self:
        """The posterior under another prior, or prior precision. Its mean stays where it is."""
        center = self.prior_mean
        if isinstance(prior, Prior):
            density = normal_density(prior, self.network)
            prior, center = density.precision, density.mean[0] if density.mean.any() else None
        curvature = self.curvature.with_prior(self._flat(prior).detach())
        return dataclasses.replace(self, curvature=curvature, prior_mean=center, best_evidence=None)

    def with_noise(self, noise: Tensor) -> Self:
        """The posterior at another value of the likelihood's `noise`: for Gaussian, log scales."""
        noise = self._checked_noise(noise).detach()
        curvature = self.curvature.scaled(float(self.misfit.gain(noise, self.noise)))
        return dataclasses.replace(self, curvature=curvature, noise=noise, best_evidence=None)

    def sharpened(self, factor: float) -> Self:
        """With its whole precision, the prior's and the data's, multiplied by `factor`."""
        if factor == 1:
            return self
        prior = factor * self.curvature.precision(self.weights)
        curvature = self.curvature.scaled(factor).with_prior(prior)
        return dataclasses.replace(self, curvature=curvature, best_evidence=None)

    def log_evidence(self) -> Evidence:
        """Under the prior and noise that were given, and at its highest over those left open."""
        value = self.evidence_at() if self.best_evidence is None else self.best_evidence
        return Evidence(float(value), "laplace")

    def evidence_at(
        self, precision: Precision | None = None, noise: Tensor | None = None
    ) -> Tensor:
        """The log evidence under this prior precision and noise, differentiable in both.

        At the trained weights w it is `log p(y | w) - (w - m)' P (w - m) / 2 - log|I + H / P| / 2`.
        A precision is one number, a flat vector, or values by weight name that broadcast.
        """
        flat = self._flat({} if precision is None else precision)
        noise = self.noise if noise is None else self._checked_noise(noise)
        gain = self.misfit.gain(noise, self.noise).to(flat)
        pull = (flat * self.offsets.square()).sum(dtype=torch.float64)
        return (
            self.misfit.log_likelihood(noise)
            - (pull + self.curvature.log_determinant(flat / gain)) / 2
        )

    @property
    def offsets(self) -> Tensor:
        """The weights less the prior's mean."""
        return self.weights if self.prior_mean is None else self.weights - self.prior_mean

    def output_moments(self, x: Any, draws: int | None = None) -> tuple[Tensor, Tensor]:
        """The mean and variance of the network's raw outputs, such as logits."""
        check_count("draws", draws)
        draws = draws or self.default_draws
        raw = dataclasses.replace(self.linearization(draws), softmax_axis=None)
        means, variances = [], []
        for block in self.blocks(x, draws):
            outputs = raw.gaussian(block)(1.0)
            means.append(outputs.mean)
            variances.append(outputs.variance)
        return torch.cat(means), torch.cat(variances)

    def linearization(self, draws: int) -> Linearization:
        axis = self.likelihood.softmax_axis
        return Linearization(self.network, self.weights, self.curvature, axis, self.seed, draws)

    def draw(self, n: int, seed: int) -> tuple[Tensor, dict[str, Tensor]]:
        offsets = self.linearization(n).offsets(n, seed, 1.0, self.curvature.blocks)
        return torch.cat([torch.cat(list(offsets)) + self.weights, self.noise.expand(n, -1)], 1), {}

    def forecaster(self, draws: int) -> Callable[[Inputs], Forecast]:
        if not self.linearized:
            return super().forecaster(draws)
        gaussian = self.linearization(draws).gaussian
        return lambda x: self.likelihood.gaussian_forecast(gaussian(x)(1.0), self.noise[None])

    def block_rows(self, x: Inputs, draws: int) -> int:
        if not self.linearized:
            return super().block_rows(x, draws)
        nodes = 1 if self.likelihood.labels else JOINT_OUTPUTS
        return min(self.linearization(draws).block_rows(x), super().block_rows(x, nodes))

    def _flat(self, precision: Precision) -> Tensor:
        def tensor(value: float | Tensor, shape: torch.Size) -> Tensor:
            values = torch.as_tensor(value, dtype=self.network.dtype, device=self.network.device)
            try:
                return values.expand(shape).flatten()
            except RuntimeError:
                raise ValueError(
                    f"A prior precision of shape {tuple(values.shape)} does not match weights of "
                    f"shape {tuple(shape)}. Give one number, or values by weight name."
                ) from None

        if isinstance(precision, Mapping):
            present = self.prior_precision
            if unknown := precision.keys() - present.keys():
                raise ValueError(
                    f"{min(unknown)!r} is not an uncertain weight. Use names such as "
                    f"{', '.join(list(present)[-4:])}."
                )
            flat = torch.cat([tensor(precision.get(n, p), p.shape) for n, p in present.items()])
        else:
            flat = tensor(precision, self.weights.shape)
        if not (valid := (flat > 0) & flat.isfinite()).all():
            raise ValueError(
                f"A prior precision must be finite and above zero, got {flat[~valid][0].item()}."
            )
        return flat

    def _checked_noise(self, noise: Tensor) -> Tensor:
        values = torch.as_tensor(noise).to(self.noise).flatten()
        if len(values) != self.misfit.counts.shape[1] or not values.isfinite().all():
            raise ValueError(
                f"The noise must be {self.misfit.counts.shape[1]} finite numbers, one for each "
                f"learned scale, as `posterior.noise` is; got {values.tolist()}."
            )
        return values
