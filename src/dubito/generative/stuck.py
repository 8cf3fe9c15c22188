"""For data in clusters between which a Boltzmann machine's chains cannot move.

The chains' shares of the clusters then stay fixed, whatever the model's own, and contrastive
divergence pushes one cluster up without end. Importance weights show the model's shares.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, final

import torch
from torch import Tensor
from torch.nn import functional

from dubito.core.products import linear
from dubito.generative.bits import draw_bits, entropy
from dubito.generative.layers import Layers


@final
class Sweep(NamedTuple):
    means: list[Tensor]  # the even layers as drawn, and the odd ones' means given those
    log_marginal: Tensor  # of the even layers, up to log Z
    log_weights: Tensor
    shared: Tensor  # the chance that a draw came from another chain than its own

    @property
    def misjudged(self) -> bool:
        """Whether, after a sweep from the data, the model's shares are plainly not the data's.

        Z exceeds every term, which bounds the likelihood: that of independent bits may be higher.
        And where the components overlap, the weights estimate the divergence from their mixture.
        """
        independent = sum(entropy(bits.mean(0)).sum() for bits in self.means[::2])
        cost = self.log_marginal.max() - self.log_marginal.mean()
        divergence = -self.log_weights.log_softmax(0).mean() - math.log(len(self.log_weights))

        return bool(cost > independent + 1 or (self.shared.mean() > 0.8 and divergence > 1))

    def odd_draws(self, generator: torch.Generator) -> Tensor:
        """The odd layers as one, resampled by the weights."""
        shares = self.log_weights.softmax(0)
        chosen = shares.multinomial(len(shares), replacement=True, generator=generator)
        return draw_bits(torch.cat(self.means[1::2], 1)[chosen], generator).bool()


def weighted_sweep(
    layers: Layers, gains: Sequence[int], states: Sequence[Tensor], generator: torch.Generator
) -> Sweep:
    """Draw the even layers given the odd. The draws come from a mixture with a component for each
    chain, whose density is known (Owen and Zhou 2000)."""
    even, means = range(0, len(states), 2), list(states)
    logits = torch.cat([gains[layer] * layers.field(states, layer) for layer in even], 1)
    bits = draw_bits(logits.sigmoid(), generator)
    means[::2] = bits.split(layers.sizes[::2], 1)
    components = linear(bits, logits, -functional.softplus(logits).sum(1))
    log_mixture = components.logsumexp(1)
    total = bits @ torch.cat([layers.biases[layer] for layer in even])
    for layer in range(1, len(states), 2):
        field = gains[layer] * layers.field(means, layer)
        total += functional.softplus(field).sum(1) / gains[layer]
        means[layer] = field.sigmoid()
    total *= gains[0]
    return Sweep(means, total, total - log_mixture, 1 - (components.diagonal() - log_mixture).exp())
