"""Layers of binary units, each coupled to the next: a Boltzmann machine's mathematics.

log p*(s) = Σ biases[i]·s[i] + Σ s[i]·weights[i]·s[i+1], where s[0] is visible.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import final

import torch
from torch import Tensor, nn
from torch.nn import functional

from dubito.core.products import linear
from dubito.generative.bits import Bits


@final
class Layers(nn.Module):
    base: Tensor  # the visible units' log odds in the data, from which annealing starts
    usual: Tensor  # every unit's mean over the data, from which mean field starts

    def __init__(self, sizes: Sequence[int], generator: torch.Generator) -> None:
        super().__init__()
        self.sizes = tuple(sizes)
        self.weights = nn.ParameterList(
            0.01 * torch.randn(shape, generator=generator) for shape in pairwise(sizes)
        )
        self.biases = nn.ParameterList(torch.zeros(size) for size in sizes)
        self.register_buffer("base", torch.zeros(sizes[0]))
        self.register_buffer("usual", torch.full((sum(sizes),), 0.5))

    def upward(self, below: Tensor, layer: int) -> Tensor:
        """A layer's biases, plus the input from the one below."""
        return linear(below, self.weights[layer - 1].T, self.biases[layer])

    def field(self, states: Sequence[Tensor], layer: int) -> Tensor:
        """A layer's logits, given its neighbours."""
        if layer == 0:
            return linear(states[1], self.weights[0], self.biases[0])
        total = self.upward(states[layer - 1], layer)
        if layer == len(self.sizes) - 1:
            return total
        return total + linear(states[layer + 1], self.weights[layer])

    def log_marginal(self, visible: Tensor) -> Tensor:
        """log p*, with the one hidden layer summed out."""
        return visible @ self.biases[0] + functional.softplus(self.upward(visible, 1)).sum(1)

    def mean_field(self, visible: Tensor, sweeps: int) -> list[Tensor]:
        """Each layer's means under a factorised posterior: exact for one hidden layer."""
        below = self.upward(visible, 1)
        if len(self.sizes) == 2:
            return [visible, below.sigmoid()]
        usual = self.usual.split(self.sizes)[1:]
        means = [visible, *(mean.expand(len(visible), -1) for mean in usual)]
        for _ in range(sweeps):
            means[1] = (below + linear(means[2], self.weights[1])).sigmoid()
            for layer in range(2, len(means)):
                means[layer] = self.field(means, layer).sigmoid()
        return means

    def bound(self, visible: Tensor, draws: int, generator: torch.Generator) -> Tensor:
        """log p*, by importance sampling of the odd layers from mean field. The even ones are
        summed out, and every row gets the same noise."""
        states, below = self.mean_field(visible, 10), self.upward(visible, 1)
        proposals = {i: Bits(self.field(states, i)) for i in range(1, len(states), 2)}

        def log_weight() -> Tensor:
            total = visible @ self.biases[0]
            for i, proposal in proposals.items():
                states[i], log_chance = proposal.shared_draw(generator)
                total += (states[i] * (below if i == 1 else self.biases[i])).sum(1) - log_chance
            for i in range(2, len(states), 2):
                total += functional.softplus(self.field(states, i)).sum(1)
            return total

        return torch.stack([log_weight() for _ in range(draws)]).logsumexp(0) - math.log(draws)
