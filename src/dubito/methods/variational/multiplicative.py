"""Multiplicative normalising flows (Louizos and Welling 2017)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import final

import torch
from torch import Tensor

from dubito.core.storage import saved
from dubito.methods.variational.family import Draws, Family, gaussian_penalty
from dubito.methods.variational.flow import (
    Shape,
    UnitFlow,
    WithFlow,
    flattened,
    matrices,
    unit_shapes,
)
from dubito.methods.variational.structured import Parameters


@saved
@final
@dataclass(frozen=True, eq=False)
class ScaledNormals(Family):
    """w | z ~ N((1 + s z) mean, std²), where z = flow(ε) has one entry for each unit.

    q(w) has no closed form, so its entropy is bounded with a guess r(z | w) (the paper's equation
    14). The paper conditions r on a learned projection of w. Here it starts from what z | w would
    be for normal z, and a second flow corrects that, so the bound is tight from the first step.
    """

    mean: Tensor
    log_std: Tensor
    log_strength: Tensor  # log s, (units,)
    flow: UnitFlow
    guess: UnitFlow
    shapes: Sequence[Shape]  # of the parameters
    unit_shapes: Sequence[Shape]  # of each one's factors: a row or a column

    @property
    def noise_size(self) -> int:
        return len(self.log_strength) + len(self.mean)

    def sample(self, noise: Tensor) -> Draws:
        seeds, own = noise.split([len(self.log_strength), len(self.mean)], 1)
        z, log_determinant = self.flow.chain(seeds)
        std, strength = self.log_std.exp(), self.log_strength.exp()
        pairs = zip(
            matrices(1 + strength * z, self.unit_shapes),
            matrices(self.mean, self.shapes),
            strict=True,
        )
        means = flattened([factor * mean for factor, mean in pairs])

        def penalty(center: Tensor, precision: Tensor) -> Tensor:
            # Given w, z has the precision 1 + a and the mean (a z + b) / (1 + a), if it is normal.
            signal = self.mean / std
            a = strength.square() * self._by_unit(signal * signal)
            b = strength * self._by_unit(signal * own)
            residual, log_stretch = self.guess.chain((z - b) * (1 + a).rsqrt())
            log_guess = log_stretch + (a.log1p() - residual.square()).sum(1) / 2
            log_flow = -log_determinant - seeds.square().sum(1) / 2
            given = gaussian_penalty(means, std * std, self.log_std.sum(), center, precision)
            return given + (log_flow - log_guess).mean()

        return Draws(torch.addcmul(means, std, own), penalty)

    def _by_unit(self, values: Tensor) -> Tensor:
        pairs = zip(matrices(values, self.shapes), self.unit_shapes, strict=True)
        return flattened([part.sum_to_size(*part.shape[:-2], *shape) for part, shape in pairs])


@final
@dataclass(frozen=True, kw_only=True)
class MultiplicativeFlow(WithFlow):
    """Independent normals, whose means are scaled by a factor for each input of a dense layer and
    each filter of a convolution. One flow, of `depth` couplings with `hidden` units, draws the
    factors of all layers together."""

    def family(self, parameters: Parameters) -> Family:
        everything, shapes = slice(None), unit_shapes(parameters)
        factors = [(height, 1) for height, _ in shapes]
        for position, weight in enumerate(parameters.network.layout):
            if len(weight.shape) == 2:
                factors[position] = (1, weight.shape[1])
        units = sum(height * width for height, width in factors)
        return ScaledNormals(
            parameters.mean(everything),
            parameters.log_std(everything),
            parameters.spread(parameters.zeros(units) - 4),
            UnitFlow.start(parameters, units, self.depth, self.hidden),
            UnitFlow.start(parameters, units, self.depth, self.hidden),
            shapes,
            factors,
        )
