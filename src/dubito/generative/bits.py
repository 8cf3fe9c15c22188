"""Independent bits, at half the cost of two-class labels."""

from dataclasses import dataclass
from functools import cached_property
from typing import final

import torch
from torch import Tensor
from torch.nn import functional

from dubito.core.distributions import Distribution


@final
@dataclass(frozen=True)
class Bits(Distribution):
    logits: Tensor

    @property
    def mean(self) -> Tensor:
        return self.logits.sigmoid()

    @property
    def variance(self) -> Tensor:
        return self.mean * (1 - self.mean)

    def log_prob(self, y: Tensor) -> Tensor:
        logits, y = torch.broadcast_tensors(self.logits, y)
        return -functional.binary_cross_entropy_with_logits(logits, y, reduction="none")

    def sample(self, generator: torch.Generator) -> Tensor:
        return draw_bits(self.mean.detach(), generator)

    def shared_draw(self, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """A draw (rows, size) and each row's log chance, from noise that all rows share."""
        chances, log_zero = self._terms
        bits = chances.gt(uniform_like(chances[0], generator)).to(chances)
        return bits, (bits * self.logits).sum(1) + log_zero

    @cached_property
    def _terms(self) -> tuple[Tensor, Tensor]:
        return self.mean, -functional.softplus(self.logits).sum(1)


def uniform_like(tensor: Tensor, generator: torch.Generator) -> Tensor:
    return torch.rand(tensor.shape, generator=generator, dtype=tensor.dtype, device=tensor.device)


def draw_bits(chances: Tensor, generator: torch.Generator) -> Tensor:
    """Five times as quick as `torch.bernoulli`."""
    return uniform_like(chances, generator).lt_(chances)


def entropy(chances: Tensor) -> Tensor:
    return torch.special.entr(chances) + torch.special.entr(1 - chances)


def are_chances(values: Tensor) -> bool:
    least, most = values.aminmax()
    return bool(least >= 0 and most <= 1)


def are_bits(values: Tensor) -> bool:
    return are_chances(values) and not any(part.frac().max() for part in values.split(1024))
