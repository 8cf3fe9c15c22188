"""The network, likelihood and prior for one design on a table's inputs."""

import dataclasses
from dataclasses import dataclass
from functools import cached_property
from typing import final

import torch
from torch import Tensor

from dubito import likelihoods
from dubito.core.data import TensorData
from dubito.core.likelihood import Likelihood
from dubito.core.model import Model
from dubito.core.network import Network
from dubito.core.prior import NormalDensity
from dubito.fitting import build_model
from dubito.likelihoods.location_scale import LocationScale
from dubito.nn import MLP
from dubito.tables.examples import Examples
from dubito.tables.features import Features, seen
from dubito.tables.recipe import Design, Recipe

MAX_INPUT_VALUES = 2**31
_RAMP_STD = 0.4  # about that of a ramp at the median


@final
@dataclass(frozen=True, eq=False)
class Problem:
    examples: Examples
    features: Features
    recipe: Recipe
    likelihood: Likelihood | None = None  # the user's choice

    @cached_property
    def x(self) -> Tensor:
        if len(self.examples) * self.features.width > MAX_INPUT_VALUES:
            raise ValueError(
                f"{len(self.examples):,} rows of {self.features.width:,} encoded inputs pass the "
                f"limit of {MAX_INPUT_VALUES:,} values. Use fewer rows, or fewer category columns."
            )
        return self.features.transform(self.examples.cells)

    @cached_property
    def y(self) -> Tensor:
        return torch.from_numpy(self.examples.y)

    def gains(self, design: Design) -> Tensor | None:
        """A factor for each input, zero where the design does not see it; None if all are one."""
        plain, quantiles = self.features.plain_width, self.features.width - self.features.placed
        gains = torch.ones(self.features.width)
        if design.even_ramps and plain < len(gains):
            gains[plain:] = _RAMP_STD / self.x[:, plain:].std(0).clamp_min(_RAMP_STD / 8)
        gains[slice(plain, quantiles) if design.placed_ramps else slice(quantiles, None)] = 0
        return None if (gains == 1).all() else gains

    def data(self, design: Design | None, rows: slice = slice(None)) -> TensorData:
        """As a design sees the rows, or with none as they are."""
        x, y, weights = self.x[rows], self.y[rows], self.examples.weights
        if design is not None:
            x, y = seen(x, self.gains(design)), y.log() if design.logarithm else y
        return TensorData(
            x, y, None if weights is None else torch.from_numpy(weights[rows]).float()
        )

    def model(self, design: Design, seed: int) -> Model:
        """Of all the rows."""
        data = self.data(design)
        likelihood, outputs = self._likelihood(design)
        sizes = [data.whole.x.shape[1], *self.recipe.hidden, outputs]
        module = MLP(sizes, design.activation, seed)
        center = torch.zeros(outputs)
        if isinstance(likelihood, likelihoods.Poisson):
            center += self.y.mean(0).clamp_min(1e-6).log()
        module.layers[-1].get_parameter("bias").data.add_(center)
        model = build_model(module, data, likelihood, seed=seed, progress=False)
        if isinstance(likelihood := model.likelihood, LocationScale):
            offset = likelihood.center(data.targets)
            likelihood = dataclasses.replace(likelihood, offset=offset, unit=likelihood.spread)
        prior = self._prior(design, model.network, data, center)
        return model.replace(likelihood=likelihood, prior=prior)

    def _likelihood(self, design: Design) -> tuple[Likelihood, int]:
        """And how many outputs it takes."""
        if (classes := self.examples.classes) is not None:
            outputs = len(classes) if len(classes) > 2 else 1
            return self.likelihood or likelihoods.Categorical(), outputs
        likelihood = self.likelihood or likelihoods.StudentT()
        if design.logarithm:
            likelihood = (
                likelihoods.Heteroscedastic() if design.varying_noise else likelihoods.Gaussian()
            )
        if isinstance(likelihood, likelihoods.StudentT) and likelihood.heteroscedastic is None:
            varying = design.varying_noise and likelihood.scale is None
            likelihood = dataclasses.replace(likelihood, heteroscedastic=varying)
        each = 2 if isinstance(likelihood, LocationScale) and likelihood.scale_link else 1
        if isinstance(likelihood, likelihoods.Mixture):
            each = 3 * (likelihood.components or 3)
        return likelihood, each * self.y[0].numel()

    def _prior(
        self, design: Design, network: Network, data: TensorData, center: Tensor
    ) -> NormalDensity:
        """Each column's plain inputs, its ramps, and each kind of output have a learned scale, so
        a column that does not matter is shrunk away."""
        recipe, matrices = self.recipe, network.layout[::2]
        mean, precision = (
            torch.zeros(network.size),
            torch.full((network.size,), 1 / recipe.variance),
        )
        groups = torch.full((network.size,), -1)
        for matrix in matrices:
            precision[matrix.span] *= matrix.fan_in
        first, last = matrices[0], matrices[-1]
        precision[first.span] = max(float(data.sample[0].x.var(0).sum()), 0.1) / recipe.variance
        is_ramp = torch.arange(self.features.width) >= self.features.plain_width
        keys = 2 * self.features.columns * design.column_scales + is_ramp
        keys = keys if (gains := self.gains(design)) is None else keys[gains > 0]
        groups[first.span] = keys.unique(return_inverse=True)[1].repeat(first.shape[0])
        if last is not first:
            kinds = torch.arange(last.shape[0]) * (self.examples.classes is None)
            groups[last.span] = (groups.max() + 1 + kinds).repeat_interleave(last.fan_in)
        mean[network.layout[-1].span] = center
        return NormalDensity(mean[None], precision, groups, recipe.shape, recipe.rate)
