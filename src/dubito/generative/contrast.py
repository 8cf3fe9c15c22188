"""Contrastive divergence (Hinton 2002), or with persistent chains Tieleman's (2008)."""

from collections.abc import Iterable, Sequence
from typing import final

import torch
from torch import Tensor

from dubito.core.products import linear
from dubito.core.training import Adam, Step
from dubito.generative.ascent import flattened
from dubito.generative.bits import are_bits, draw_bits
from dubito.generative.layers import Layers
from dubito.generative.stuck import Sweep, weighted_sweep

_PRIOR_PRECISION = 2.0  # of each weight, which keeps few rows from being learned by heart
_LEAST_DECAY = 1e-4  # small weights keep the chains moving
_MOST_WEIGHTED = 512  # rows, and as many chains: weighing them costs the square of their number


@final
class Contrast:
    """Trains `layers` on `rows`, with units centred on their running means (Melchior et al. 2016).

    Each layer's logits are multiplied by its entry of `gains`, if there are any.
    """

    def __init__(self, layers: Layers, rows: Tensor, gains: Sequence[int] | None = None) -> None:
        self.layers, self.gains = layers, gains or [1] * len(layers.sizes)
        self.shaded, self.decay = (
            not are_bits(rows),
            max(_LEAST_DECAY, _PRIOR_PRECISION / len(rows)),
        )
        self.theta = flattened(list(layers.parameters()))
        self.weights, self.biases = list(layers.weights), list(layers.biases)
        self.offsets = layers.usual.split(layers.sizes)

    def start_from(self, mean: Tensor) -> None:
        """Give the visible units these chances."""
        self.offsets[0].copy_(mean)
        self.layers.base.copy_(mean.logit(1e-3))
        self.biases[0].copy_(self.layers.base / self.gains[0])

    def chances(self, states: Sequence[Tensor], layer: int) -> Tensor:
        field = self.layers.field(states, layer)
        return (field if self.gains[layer] == 1 else field.mul_(self.gains[layer])).sigmoid_()

    def run(
        self,
        steps: Iterable[Step],
        rate: float,
        sweeps: int,
        persistent: bool,
        generator: torch.Generator,
        weighted: bool = False,
    ) -> None:
        """With `weighted`, importance weights make up for chains that cannot change cluster."""
        adam, grad = Adam(self.theta, self.theta.new_tensor(rate)), torch.empty_like(self.theta)
        pieces = grad.split([parameter.numel() for parameter in (*self.weights, *self.biases)])
        chains: list[Tensor] = []
        for step in steps:
            rows = draw_bits(step.batch.x, generator) if self.shaded else step.batch.x
            seen = self._posterior(rows, generator)
            if not (persistent and chains):
                chains = [rows, *(draw_bits(mean, generator) for mean in seen[1:])]
            for _ in range(sweeps):
                dreamt = self._sweep(chains, generator)
            shares = None
            if weighted:
                dreamt, shares = self._weighted(seen, chains, generator)
            self._gradient(seen, dreamt, shares, pieces)
            # The step is in centred weights, which leave the logits at the offsets alone.
            self._add_pulls(1)
            adam.climb(grad, step)
            self._add_pulls(-1)

    def survey(self, rows: Tensor, count: int, generator: torch.Generator) -> Sweep:
        """A weighted sweep from `count` of the rows."""
        chosen = torch.randint(len(rows), (count,), generator=generator, device=rows.device)
        seen = self._posterior(draw_bits(rows[chosen], generator), generator)
        states = [draw_bits(mean, generator) for mean in seen]
        return weighted_sweep(self.layers, self.gains, states, generator)

    def _weighted(
        self, seen: list[Tensor], chains: list[Tensor], generator: torch.Generator
    ) -> tuple[list[Tensor], Tensor]:
        """A sweep from both the data and the chains, with each draw's share of the model."""
        fresh = [draw_bits(mean[:_MOST_WEIGHTED], generator) for mean in seen]
        pairs = zip(fresh, chains, strict=True)
        states = [torch.cat([new, old[:_MOST_WEIGHTED]]) for new, old in pairs]
        sweep = weighted_sweep(self.layers, self.gains, states, generator)
        # Tempered while they are far apart, or one draw would stand for the whole model.
        spread = sweep.log_weights[: len(fresh[0])].std(correction=0)
        return sweep.means, (sweep.log_weights / (spread / 2).clamp_min(1)).softmax(0)

    def _posterior(self, rows: Tensor, generator: torch.Generator) -> list[Tensor]:
        """Mean field, then Gibbs sweeps with the rows held fixed. Mean field alone leaves out the
        layers' correlation, which the chains have, and so would wear the upper weights away."""
        if len(self.weights) == 1:
            return [rows, self.chances([rows], 1)]
        means = self.layers.mean_field(rows, 2)
        states = [rows, *(draw_bits(mean, generator) for mean in means[1:])]
        for _ in range(2):
            means = self._sweep(states, generator, first=2)
        return means

    def _sweep(
        self, states: list[Tensor], generator: torch.Generator, first: int = 0
    ) -> list[Tensor]:
        """Draw the even layers and then the odd, in place. Gives the odd ones as their means."""
        for layer in range(first, len(states), 2):
            states[layer] = draw_bits(self.chances(states, layer), generator)
        means = list(states)
        for layer in range(1, len(states), 2):
            means[layer] = self.chances(states, layer)
            states[layer] = draw_bits(means[layer], generator)
        return means

    def _gradient(
        self,
        seen: list[Tensor],
        dreamt: list[Tensor],
        shares: Tensor | None,
        pieces: Sequence[Tensor],
    ) -> None:
        """Correlations in the data less those in the chains, as one product over both."""
        count, chains = len(seen[0]), len(dreamt[0])
        signs = seen[0].new_full((count + chains,), -1 / chains)
        signs[:count] = 1 / count
        if shares is not None:
            signs[count:] = -shares
        centered = []
        for layer, offset in enumerate(self.offsets):
            offset.lerp_(seen[layer].mean(0), 0.05)
            centered.append(torch.cat([seen[layer], dreamt[layer]]).sub_(offset).T)
            torch.mv(centered[-1], signs, out=pieces[len(self.weights) + layer])
        for i, weight in enumerate(self.weights):
            difference = linear(centered[i], centered[i + 1] * signs)
            torch.add(difference, weight, alpha=-self.decay, out=pieces[i].view_as(weight))

    def _add_pulls(self, sign: int) -> None:
        """Add to each bias the input that its neighbours give when they stand at their offsets."""
        for i, weight in enumerate(self.weights):
            self.biases[i].addmv_(weight, self.offsets[i + 1], alpha=sign)
            self.biases[i + 1].addmv_(weight.T, self.offsets[i], alpha=sign)
