"""Bayesian hypernetworks (Krueger et al. 2017)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import final

import torch
from torch import Tensor
from torch.nn import functional

from dubito.core.storage import saved
from dubito.methods.variational.family import Draws, Family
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
class GeneratedGains(Family):
    """w = mean + std (ε + (flow(t) - t) v), where v is the unit vector along mean / std for each
    unit, and t = ε·v is the share of the noise that rescales that unit.

    Only t is transformed, so the flow's Jacobian is that of the whole map and q(w) is exact.
    """

    mean: Tensor
    log_std: Tensor
    flow: UnitFlow
    shapes: Sequence[Shape]

    @property
    def noise_size(self) -> int:
        return len(self.mean)

    def sample(self, noise: Tensor) -> Draws:
        std = self.log_std.exp()
        # Adding one gives a direction to a unit whose weights are all zero.
        axes = [
            functional.normalize(part, dim=1) if part.shape[1] > 1 else torch.ones_like(part)
            for part in matrices(self.mean / std + 1, self.shapes)
        ]
        pairs = list(zip(matrices(noise, self.shapes), axes, strict=True))
        gains = torch.cat([(own * axis).sum(2) for own, axis in pairs], 1)
        moved, log_determinant = self.flow.chain(gains)
        changes = (moved - gains)[..., None].split([len(axis) for axis in axes], 1)
        shaped = [
            torch.addcmul(own, c, axis) for (own, axis), c in zip(pairs, changes, strict=True)
        ]
        values = torch.addcmul(self.mean, std, flattened(shaped))

        def penalty(center: Tensor, precision: Tensor) -> Tensor:
            offsets = values - center
            halves = (precision * offsets * offsets - noise * noise).sum(1) / 2
            return (halves - log_determinant).mean() - self.log_std.sum()

        return Draws(values, penalty)


@final
@dataclass(frozen=True, kw_only=True)
class Hypernetwork(WithFlow):
    """An invertible network, of `depth` couplings with `hidden` units, generates the gain of every
    unit and every bias together.

    The paper keeps each unit's direction as a point estimate. Here it is Gaussian, so that the
    objective bounds the same evidence as the other methods' does.
    """

    def family(self, parameters: Parameters) -> Family:
        everything, shapes = slice(None), unit_shapes(parameters)
        units = sum(height for height, _ in shapes)
        return GeneratedGains(
            parameters.mean(everything),
            parameters.log_std(everything),
            UnitFlow.start(parameters, units, self.depth, self.hidden),
            shapes,
        )
