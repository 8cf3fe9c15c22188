"""Restricted and deep Boltzmann machines, and deep belief networks."""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, final

import torch
from torch import Tensor, nn

from dubito.core.errors import check_count
from dubito.core.storage import saved
from dubito.generative.bits import Bits
from dubito.generative.boltzmann import Boltzmann
from dubito.generative.contrast import Contrast

_DRAWS = 64  # of the hidden units, for a deep model's bound


@saved
@final
@dataclass(kw_only=True, eq=False)
class RBM(Boltzmann):
    """A restricted Boltzmann machine: bits, and one layer of `hidden` units (by default as many as
    columns, from 8 to 500).

    Each training step takes `sweeps` Gibbs sweeps, of chains that are `persistent` or else start at
    the data. With labels, a classifier is fine-tuned for `tuning_epochs`.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("hidden", self.hidden)

    def _build(self) -> nn.Module:
        (hidden,) = self._hidden(self.layout.width, depth=1)
        return self._parts([(self.layout.width, hidden)], hidden)

    def _log_unnormalized(self, rows: Tensor) -> Tensor:
        return self.parts.machines[0].log_marginal(rows)


@saved
@final
@dataclass(kw_only=True, eq=False)
class DeepBeliefNetwork(Boltzmann):
    """A stack of RBMs, trained in turn. All but the top one point down (Hinton et al. 2006).

    `hidden` lists the layers' sizes, two by default. The other settings are those of `RBM`.
    """

    def _build(self) -> nn.Module:
        sizes = [self.layout.width, *self._hidden(self.layout.width)]
        return self._parts(list(pairwise(sizes)), sizes[-1])

    def _log_unnormalized(self, rows: Tensor) -> Tensor:
        """Importance sampling of the lower layers, with the same noise for every row."""
        (*lower, top), generator = self.parts.machines, self._stream("bound")

        def log_weight() -> Tensor:
            state, total = rows, rows.new_zeros(len(rows))
            for machine in lower:
                upward = first if state is rows else Bits(machine.upward(state, 1))
                above, log_chance = upward.shared_draw(generator)
                total += Bits(machine.field([state, above], 0)).log_prob(state).sum(1) - log_chance
                state = above
            return total + top.log_marginal(state)

        first = Bits(self.parts.machines[0].upward(rows, 1))
        return torch.stack([log_weight() for _ in range(_DRAWS)]).logsumexp(0) - math.log(_DRAWS)


@saved
@final
@dataclass(kw_only=True, eq=False)
class DeepBoltzmannMachine(Boltzmann):
    """Undirected layers, with mean-field inference (Salakhutdinov and Hinton 2009).

    `hidden` lists the layers' sizes, two by default. With `pretrain`, a stack of RBMs gives the
    first weights, and then the whole trains; each takes half of the epochs. Unlike the paper's, the
    classifier reads every hidden layer after two sweeps of mean field. The other settings are those
    of `RBM`.
    """

    pretrain: bool = True

    def _build(self) -> nn.Module:
        hidden = self._hidden(self.layout.width)
        return self._parts([(self.layout.width, *hidden)], sum(hidden))

    def _log_unnormalized(self, rows: Tensor) -> Tensor:
        (machine,) = self.parts.machines
        return machine.bound(rows, _DRAWS, self._stream("bound"))

    def _features(self, machines: Any, rows: Tensor) -> Tensor:
        return torch.cat(machines[0].mean_field(rows, 2)[1:], 1)

    def _train_density(self, rows: Tensor) -> None:
        (machine,) = self.parts.machines
        contrast = Contrast(machine, rows)
        contrast.start_from(rows.mean(0))
        if not self.pretrain:
            return self._contrast(contrast, rows, share=1.0)
        # An inner layer will hear from two sides, so each RBM gives it twice its own input.
        stack = [self._layers(sizes) for sizes in pairwise(machine.sizes)]
        self._stack(stack, rows, [1, *[2] * (len(stack) - 1), 1], share=0.5)
        machine.biases[0].zero_()
        for i, rbm in enumerate(stack):
            machine.weights[i].copy_(rbm.weights[0])
            machine.biases[i].add_(rbm.biases[0])
            machine.biases[i + 1].copy_(rbm.biases[1])
            contrast.offsets[i + 1].copy_(rbm.usual[rbm.sizes[0] :])
        return self._contrast(contrast, rows, share=0.5, pace=0.5)
