"""Draws by annealing, of numbers or of bits, from several densities side by side."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from dubito.core.randomness import normal_like
from dubito.generative.bits import draw_bits, uniform_like
from dubito.methods.sampling.annealing import Annealer, LogDensity

LEAST_CHAINS = 32  # for each density, so that resampling has a choice


def annealed_draws(
    base: LogDensity,
    tilt: LogDensity,
    zeros: Tensor,
    spread: float,
    steps: int,
    generator: torch.Generator,
) -> Tensor:
    """Draws like `zeros` (draws, densities, size) of base x exp(tilt), where the base is normal
    with the given `spread`. Both functions take the first two axes as one."""
    draws, densities, size = zeros.shape
    chains, pilots = max(draws, LEAST_CHAINS, 256 // densities), max(2, 64 // densities) * densities
    start = spread * normal_like(zeros.new_empty(pilots + chains * densities, size), generator)
    annealer = Annealer(base, tilt, start, steps, pilots, leaps=2)
    for number in range(steps):
        annealer.advance(number, generator)
    ends = annealer.position[pilots:].view(chains, densities, size)
    ends.copy_(resampled(ends, annealer.log_weights.view(chains, densities), chains, generator))
    for _ in range(math.ceil(steps / 3)):  # The last step again, to part the copies.
        annealer.advance(steps - 1, generator)
    return ends[:draws]


def annealed_bits(
    log_density: Callable[[Tensor], Tensor],
    like: Tensor,
    sweeps: int,
    generator: torch.Generator,
    advance: Callable[[int], None] = lambda sweeps: None,
) -> tuple[Tensor, Tensor]:
    """Bits in the shape of `like` (..., size), and log weights whose mean weight is the sum of
    exp(`log_density`) over all states. The path runs from fair bits, by Metropolis flips."""
    states, size = draw_bits(torch.full_like(like, 0.5), generator), like.shape[-1]
    # Powers rise evenly until the density begins to matter, and geometrically from there. Other
    # states set that scale, which keeps the weights unbiased.
    trial = log_density(draw_bits(torch.full_like(like, 0.5), generator))
    span = math.log1p(max(1e-3, 0.2 * float((trial - trial.mean(0)).square().mean().sqrt())))
    values, before = log_density(states), 0.0
    log_weights = torch.full_like(values, size * math.log(2), dtype=torch.float64)
    for sweep in range(sweeps):
        bars = uniform_like(states, generator).log_()
        for place, (bit, bar) in enumerate(zip(states.unbind(-1), bars.unbind(-1), strict=True)):
            power = math.expm1(span * (sweep + (place + 1) / size) / sweeps) / math.expm1(span)
            log_weights.add_(values, alpha=power - before)
            old = bit.clone()
            bit.copy_(1 - old)
            proposed, before = log_density(states), power
            taken = bar < power * (proposed - values)
            bit.copy_(bit.where(taken, old))
            values = proposed.where(taken, values)
        advance(1)
    return states, log_weights


def resampled(
    states: Tensor, log_weights: Tensor, draws: int, generator: torch.Generator
) -> Tensor:
    """Draws from states (chains, densities, size) by their weights. Where a few chains hold nearly
    all the weight, the best tenth share it: copies of one chain would look like certainty."""
    few = 1 / log_weights.softmax(0).square().sum(0) < len(states) / 10
    tenth = log_weights.kthvalue(math.ceil(0.9 * len(states)), 0).values
    shares = log_weights.minimum(tenth.where(few, math.inf)).softmax(0)
    chosen = shares.T.multinomial(draws, replacement=True, generator=generator).T
    return states.take_along_dim(chosen[..., None], 0)
