"""A Boltzmann machine's partition function, by enumeration or annealed importance sampling."""

from typing import NamedTuple, final

import torch
from torch import Tensor
from torch.nn import functional

from dubito.core.products import linear
from dubito.core.progress import progress_bar
from dubito.generative.annealing import annealed_bits
from dubito.generative.bits import Bits
from dubito.generative.layers import Layers
from dubito.generative.networks import in_blocks

MOST_ENUMERATED = 24  # units
_MOST_FLIPPED = 64


@final
class Half(NamedTuple):
    """The even or the odd layers as one. Given them, the other half's units are independent."""

    biases: Tensor
    other_biases: Tensor
    weights: Tensor  # (the other half's units, own units)

    def field(self, states: Tensor) -> Tensor:
        return linear(states, self.weights, self.other_biases)

    def log_marginal(self, states: Tensor) -> Tensor:
        return functional.softplus(self.field(states)).sum(1).addmv_(states, self.biases)


@final
class Halves:
    """A machine of any depth as a restricted one. The even half starts with the visible units."""

    def __init__(self, layers: Layers) -> None:
        even, odd = (torch.cat(list(layers.biases)[parity::2]) for parity in (0, 1))
        weights = even.new_zeros(len(even), len(odd))
        blocks = [part.split(layers.sizes[1::2], 1) for part in weights.split(layers.sizes[::2])]
        for i, weight in enumerate(layers.weights):
            blocks[(i + 1) // 2][i // 2].copy_(weight.T if i % 2 else weight)
        self.even, self.odd = Half(even, odd, weights.T.contiguous()), Half(odd, even, weights)
        self.smaller = self.odd if len(odd) < len(even) else self.even
        self.units, self.base = len(self.smaller.biases), layers.base

    @property
    def quick_to_enumerate(self) -> bool:
        """In a second or two, as long as annealing would take."""
        return self.units <= 20 and 2**self.units * len(self.smaller.other_biases) <= 2**30

    @property
    def pinned(self) -> bool:
        """Many units hold a few in place, so that Gibbs sweeps hardly move."""
        return self.units <= min(_MOST_FLIPPED, len(self.smaller.other_biases) / 3)

    @property
    def usual_chains(self) -> int:
        return 400 if self.pinned else 100

    @property
    def usual_steps(self) -> int:
        """Sweeps of annealing that bring the log weights' spread to about a nat or less."""
        size = self.units + len(self.smaller.other_biases)
        return 200 if self.pinned else min(10_000, max(2000, 8 * size))

    def enumerated(self) -> float:
        if self.units > MOST_ENUMERATED:
            raise ValueError(
                f"The exact sum is over 2^{self.units} states, and the limit is "
                f"2^{MOST_ENUMERATED}. Leave `exact` out to estimate it."
            )
        places = torch.arange(self.units, device=self.base.device)

        def block(numbers: Tensor) -> Tensor:
            states = (numbers[:, None] >> places & 1).to(self.base)
            return self.smaller.log_marginal(states).double().logsumexp(0, keepdim=True)

        numbers = torch.arange(2**self.units, device=places.device)
        values = 4 * (self.units + len(self.smaller.other_biases))
        return float(in_blocks(block, numbers, values=values).logsumexp(0))

    def swept(self, odd: Tensor, steps: int, generator: torch.Generator) -> Tensor:
        """Visible states, after Gibbs sweeps from states of the odd half."""
        for _ in range(steps):
            even = Bits(self.odd.field(odd)).sample(generator)
            odd = Bits(self.even.field(even)).sample(generator)
        return even[:, : len(self.base)]

    def annealed(
        self, chains: int, steps: int, generator: torch.Generator, progress: bool | None
    ) -> tuple[Tensor, Tensor]:
        """Visible states, and log weights whose mean weight is Z.

        A pinned half is flipped unit by unit, with the other summed out.
        """
        with progress_bar("Annealing", steps, progress) as advance:
            if self.pinned:
                like, half = self.base.new_empty(chains, self.units), self.smaller
                states, log_weights = annealed_bits(
                    half.log_marginal, like, steps, generator, advance
                )
                states = Bits(half.field(states)).sample(generator) if half is self.odd else states
                return states[:, : len(self.base)], log_weights
            # From independent units with the data's odds (Salakhutdinov and Murray 2008).
            start = functional.pad(self.base, (0, len(self.even.biases) - len(self.base)))
            odd = Bits(start.new_zeros(chains, len(self.odd.biases))).sample(generator)
            logits = functional.pad(start, (0, len(self.odd.biases)))
            log_weights = functional.softplus(logits).double().sum().repeat(chains)
            for number in range(steps):
                # Steps crowd towards the end, where the chains mix worst.
                before, power = (1 - (1 - n / steps) ** 3 for n in (number, number + 1))
                field = self.odd.field(odd)
                old, new = start.lerp(field, before), start.lerp(field, power)
                gains = functional.softplus(new).sub_(functional.softplus(old)).sum(1)
                log_weights += gains.addmv_(odd, self.odd.biases, alpha=power - before)
                even = Bits(new).sample(generator)
                odd = Bits(self.even.field(even).mul_(power)).sample(generator)
                advance(1)
        return even[:, : len(self.base)], log_weights
