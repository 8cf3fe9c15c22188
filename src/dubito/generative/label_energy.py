"""An energy of a set of labels, its relaxation, and inference under it."""

import math
from typing import Any, final

import torch
from torch import Tensor, nn
from torch.nn import functional

from dubito.generative.bits import draw_bits, entropy
from dubito.nn import MLP


@final
class LabelEnergy(nn.Module):
    """E(y) = -logits·y + heights·softplus(measure(y)) for bits y (Belanger and McCallum 2016).

    Between 0 and 1 the paper keeps that formula, and a hinge loss then learns to tell fractions
    from bits instead of good sets from bad. Here it is the mean energy of bits with the chances y,
    less their entropy. A softplus has about the mean k softplus(mean / k), with k² = 1 + π variance
    / 8 (MacKay 1992). With zero heights, as at first, the minimum is the feed-forward answer.
    """

    def __init__(self, labels: int, measurements: int, seed: int) -> None:
        super().__init__()
        self.measure: Any = MLP([labels, measurements], seed=seed).layers[0]
        self.heights = nn.Parameter(torch.zeros(measurements))

    def forward(self, logits: Tensor, y: Tensor) -> Tensor:
        mean, blur = self._measured(y)
        return blur * functional.softplus(mean) @ self.heights - (logits * y + entropy(y)).sum(1)

    def minimize(self, logits: Tensor, steps: int) -> Tensor:
        """Mirror descent: gradient steps taken in the logits of y, which it returns."""
        position, weight = logits, self.measure.weight
        for _ in range(steps):
            y = position.sigmoid()
            mean, blur = self._measured(y)
            by_mean = mean.sigmoid()
            by_variance = (functional.softplus(mean) - mean * by_mean) * (math.pi / 16 / blur)
            slope = (by_mean * self.heights) @ weight
            slope = slope.addcmul((by_variance * self.heights) @ weight.square(), 1 - 2 * y)
            position = position.lerp(logits - slope, 0.5)
        return position

    def sample(
        self, logits: Tensor, start: Tensor, sweeps: int, generator: torch.Generator
    ) -> Tensor:
        """Draws of exp(-E), by Gibbs sweeps from bits with the logits `start`."""
        y = draw_bits(start.sigmoid(), generator)
        for _ in range(sweeps):
            measured = self.measure(y)
            for bit, logit, weight in zip(y.T, logits.T, self.measure.weight.T, strict=True):
                off = measured.addr_(bit, weight, alpha=-1)
                cost = (functional.softplus(off + weight) - functional.softplus(off)) @ self.heights
                measured.addr_(bit.copy_(draw_bits((logit - cost).sigmoid(), generator)), weight)
        return y

    def _measured(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """Each measurement's mean over k, and k."""
        variance = functional.linear(y * (1 - y), self.measure.weight.square())
        blur = (1 + math.pi / 8 * variance).sqrt()
        return self.measure(y) / blur, blur
