"""A prior over an autoencoder's latents, with the family of each row's posterior.

A code (rows, size) is what the encoder gives. `draw` maps it to latents (draws, rows, latents) and
log prior - log posterior (draws, rows). With `shared`, every row gets the same noise, so that its
result does not depend on its company. A `Fit` maps latents to their log likelihoods (draws, rows).
"""

from collections.abc import Callable
from typing import final

import torch
from torch import Tensor, nn

from dubito.core.flows import Chain, Planar, Radial, couplings
from dubito.core.randomness import normal_like
from dubito.generative.annealing import LEAST_CHAINS, annealed_bits, annealed_draws, resampled
from dubito.generative.bits import Bits, uniform_like
from dubito.generative.networks import with_gradient

Fit = Callable[[Tensor], Tensor]


@final
class NormalLatents(nn.Module):
    """A standard normal prior. A code holds means, then log deviations, of a normal which then
    passes through a flow that all rows share."""

    refining_rate = 0.05

    def __init__(self, size: int, kind: str, depth: int, generator: torch.Generator) -> None:
        super().__init__()
        self.size = size
        if kind == "coupling":
            self.flow = couplings(size, generator, depth, max(32, 2 * size))
        else:
            transform = Planar if kind == "planar" else Radial
            count = 0 if kind == "normal" else depth
            self.flow = Chain(transform(size, generator) for _ in range(count))

    def prior_draws(self, zeros: Tensor, generator: torch.Generator) -> Tensor:
        return normal_like(zeros, generator)

    def draw(
        self, code: Tensor, draws: int, generator: torch.Generator, shared: bool = False
    ) -> tuple[Tensor, Tensor]:
        mean, log_scale = code.chunk(2, -1)
        log_scale = log_scale.clamp_max(4)  # a wild row must get a low density, and not NaN
        noise = normal_like(code.new_empty(draws, 1 if shared else len(code), self.size), generator)
        z = torch.addcmul(mean, log_scale.exp(), noise)
        z, log_determinant = self.flow(z) if self.flow.transforms else (z, None)
        log_ratio = log_scale.add(0.5 * noise.square()).addcmul(z, z, value=-0.5).sum(-1)
        return z, log_ratio if log_determinant is None else log_ratio + log_determinant

    def ascent(self, fit: Fit, code: Tensor, generator: torch.Generator) -> Tensor:
        """A value for each row, whose gradient estimates that of its ELBO."""
        z, log_ratio = self.draw(code, 8, generator, shared=True)
        return (fit(z) + log_ratio).mean(0)

    def posterior_draws(self, fit: Fit, zeros: Tensor, generator: torch.Generator) -> Tensor:
        def prior(z: Tensor) -> tuple[Tensor, Tensor]:
            return -z.square().sum(1) / 2, -z

        tilt = with_gradient(lambda z: fit(z.view(-1, *zeros.shape[1:])).flatten())
        return annealed_draws(prior, tilt, zeros, 1.0, 50, generator)


@final
class BinaryLatents(nn.Module):
    """Independent bits with learned prior odds. A code holds the posterior's logits."""

    refining_rate = 0.2

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size, self.logits = size, nn.Parameter(torch.zeros(size))

    def prior_draws(self, zeros: Tensor, generator: torch.Generator) -> Tensor:
        return Bits(zeros + self.logits).sample(generator)

    def draw(
        self, code: Tensor, draws: int, generator: torch.Generator, shared: bool = False
    ) -> tuple[Tensor, Tensor]:
        """No gradient reaches the code."""
        posterior = Bits(code.detach())
        shape = draws, 1 if shared else len(code), self.size
        z = (uniform_like(code.new_empty(shape), generator) < posterior.mean).to(code)
        return z, (Bits(self.logits).log_prob(z) - posterior.log_prob(z)).sum(-1)

    def ascent(self, fit: Fit, code: Tensor, generator: torch.Generator) -> Tensor:
        """The score-function estimate, with the other draws as each one's baseline."""
        z, log_ratio = self.draw(code, 16, generator, shared=True)
        gains = fit(z) + log_ratio
        return ((gains - gains.mean(0)) * Bits(code).log_prob(z).sum(-1)).mean(0)

    def posterior_draws(self, fit: Fit, zeros: Tensor, generator: torch.Generator) -> Tensor:
        chains = zeros[:1].expand(max(len(zeros), LEAST_CHAINS), -1, -1)
        z, log_weights = annealed_bits(lambda z: fit(z) + z @ self.logits, chains, 20, generator)
        return resampled(z, log_weights, len(zeros), generator)
