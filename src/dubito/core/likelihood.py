"""How a network's output gives the distribution of a target."""

import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import ClassVar, Self, cast

import torch
from torch import Tensor

from dubito.core.distributions import Distribution, Labels, align
from dubito.core.forecast import DrawsForecast, Forecast
from dubito.core.gaussian_forecast import (
    GaussianLabelsForecast,
    GaussianNumbersForecast,
    GaussianOutputs,
)
from dubito.core.predictive import Predictive
from dubito.fused.spec import Head

_SCORES = 256  # simulated targets behind the general Fisher information
_COUPLED = 64  # the most outputs whose information it takes jointly


@dataclass(frozen=True)
class Probe:
    """What a likelihood is shown of the network and the data before any fitting."""

    outputs: Tensor  # of a few rows
    y: Tensor  # of the same rows
    targets: Tensor  # of all rows
    last_operation: str
    causal: bool


@dataclass(frozen=True)
class Likelihood(ABC):
    """A frozen dataclass of settings. Only `distribution` has to be written.

    Outputs have the shape (draws, rows, ...). `noise` (draws, noise_size) holds the likelihood's
    own unconstrained parameters, such as a log scale, which methods fit with the weights.
    """

    labels: ClassVar[bool] = False
    target_shape: tuple[int, ...] | None = field(default=None, kw_only=True, repr=False)

    @abstractmethod
    def distribution(self, outputs: Tensor, noise: Tensor) -> Distribution:
        """Of the targets, for outputs (draws, rows, ...) and noise (draws, noise_size)."""

    def adapt(self, probe: Probe) -> Self:
        """Check the network and the targets, and settle whatever follows from them."""
        return dataclasses.replace(self, target_shape=tuple(probe.y.shape[1:]))

    def standardized(self, targets: Tensor) -> Self:
        """For a network yet to be trained: the same, with outputs near one where it can be."""
        return self

    @property
    def noise_size(self) -> int:
        return len(self.noise_prior()[0])

    def noise_prior(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """The mean and standard deviation of a normal prior on each entry of `noise`."""
        return (), ()

    def initial_noise(self, outputs: Tensor, y: Tensor) -> Tensor:
        """The noise that best explains y, given one draw of outputs (rows, ...)."""
        return outputs.new_tensor(self.noise_prior()[0])

    def targets(self, y: Tensor, distribution: Distribution) -> Tensor:
        """A batch's targets, lined up with their distribution."""
        return align(y, distribution.shape[1:]).to(distribution.mean)

    def log_prob(self, outputs: Tensor, y: Tensor, noise: Tensor) -> Tensor:
        """The log density of each row's targets, (draws, rows)."""
        distribution = self.distribution(outputs, noise)
        values = distribution.log_prob(self.targets(y, distribution))
        return values.flatten(2).sum(2) if values.ndim > 2 else values

    def skill(self, outputs: Tensor, y: Tensor) -> float:
        """One for perfect outputs (rows, ...), and zero or less if a constant does as well."""
        distribution = self.distribution(outputs[None], outputs.new_zeros(1, self.noise_size))
        y = self.targets(y, distribution).double()
        spread = (y - y.mean(0 if len(y) > 1 else None)).square().sum()
        return float(1 - (y - distribution.mean[0]).square().sum() / spread.clamp_min(1e-300))

    @property
    def softmax_axis(self) -> int | None:
        """The axis of outputs (rows, ...) along which a common shift changes nothing."""
        return None

    def fisher_root(
        self, outputs: Tensor, y: Tensor, noise: Tensor, generator: torch.Generator
    ) -> Callable[[Tensor], Tensor]:
        """The product z -> R z, where R R' is the Fisher information about each row's outputs.

        Outputs are (rows, ...), noise is (1, noise_size) and z is (k, rows, ...). Targets only
        mark ignored positions. This general form averages the scores of simulated targets: jointly
        over a row's outputs if they are few, or else over its last axis, or else one by one.
        """
        width = next(n for n in (outputs[0].numel(), outputs.shape[-1], 1) if n <= _COUPLED)
        information = outputs.new_zeros(outputs.numel() // width, width, width)
        at_once = max(1, min(_SCORES, 2**20 // outputs.numel()))
        rounds = math.ceil(_SCORES / at_once)
        for _ in range(rounds):
            with torch.enable_grad():
                leaf = outputs.detach().expand(at_once, *outputs.shape).clone().requires_grad_()
                distribution = self.distribution(leaf, noise.expand(at_once, -1))
                total = distribution.log_prob(distribution.sample(generator).detach()).sum()
            scores = torch.autograd.grad(total, leaf)[0].reshape(at_once, -1, width).movedim(0, 1)
            information.baddbmm_(scores.mT, scores, alpha=1 / (rounds * at_once))
        values, vectors = torch.linalg.eigh(information)
        root = vectors * values.clamp_min(0).sqrt()[:, None]
        return lambda z: torch.einsum("nij,knj->kni", root, z.reshape(len(z), -1, width)).reshape(
            z.shape
        )

    def forecast(self, outputs: Tensor, noise: Tensor) -> Forecast:
        return DrawsForecast(self.distribution(outputs, noise))

    def gaussian_forecast(self, outputs: GaussianOutputs, noise: Tensor) -> Forecast:
        """The forecast if the outputs are Gaussian, for one value of the noise (1, noise_size)."""

        def distribution(values: Tensor) -> Distribution:
            return self.distribution(values, noise.expand(len(values), -1))

        if not self.labels:
            return GaussianNumbersForecast.by_nodes(outputs, distribution)
        return GaussianLabelsForecast(outputs.map(lambda f: cast(Labels, distribution(f)).logits))

    def predictive(self, blocks: list[Forecast], seed: int) -> Predictive:
        return Predictive(blocks, seed)

    def head(self, y: Tensor) -> tuple[Head, Tensor, float] | None:
        """For the fused kernel: its head, the targets (rows, columns) in the head's units, and
        what that change of units adds to a row's log density. None if it has no such head."""
        return None

    def shaped(self, values: Tensor, trailing: int = 0) -> Tensor:
        """Add or drop axes of length one, so that predictions are shaped as the targets were.

        `values` has the axes (draws, rows, *event) and then `trailing` more.
        """
        end = values.ndim - trailing
        sizes = [size for size in values.shape[2:end] if size != 1]
        if self.target_shape is None or len(sizes) != sum(n != 1 for n in self.target_shape):
            return values
        event = [1 if size == 1 else sizes.pop(0) for size in self.target_shape]
        return values.reshape(*values.shape[:2], *event, *values.shape[end:])


@lru_cache(maxsize=256)
def constant(values: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """A likelihood's settings as a tensor, copied to the device only once."""
    with torch.inference_mode(False):
        return torch.tensor(values[0] if len(values) == 1 else values, dtype=dtype, device=device)
