"""Beliefs about the weights before any data."""

import dataclasses
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import final

import torch
from torch import Tensor

from dubito.core.network import Network
from dubito.core.randomness import normal_like
from dubito.core.storage import saved


class Prior(ABC):
    """Settings that give a density over any network's uncertain weights."""

    @property
    def automatic(self) -> bool:
        """Whether the user left its scale and centre to the method."""
        return False

    @abstractmethod
    def density(self, network: Network) -> "Density":
        """This prior over the flat vector of a network's uncertain weights."""


class Density(Prior):
    """A prior over the flat vector of one network's uncertain weights."""

    def density(self, network: Network) -> "Density":
        return self

    @abstractmethod
    def log_prob(self, weights: Tensor) -> Tensor:
        """Map (chains, size) to (chains,)."""

    @abstractmethod
    def sample(self, n: int, generator: torch.Generator) -> Tensor:
        """(n, size)."""

    @abstractmethod
    def curvature(self, weights: Tensor) -> Tensor:
        """A positive precision for each weight near these values, to scale a sampler's steps."""

    def value_and_grad(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        with torch.enable_grad():
            leaf = weights.detach().requires_grad_()
            value = self.log_prob(leaf)
            return value.detach(), torch.autograd.grad(value.sum(), leaf)[0]

    def with_fixed_scales(self) -> "Density":
        """The form to optimise under. A learned scale has its mode where its group is all zero."""
        return self

    def as_penalty(self, most_precision: float) -> "Density":
        """The form under which to look for a mode."""
        return self.with_fixed_scales()


@saved
@final
@dataclass(frozen=True, eq=False)
class NormalDensity(Density):
    """Independent normals, whose precision may have a learned factor for each group of weights.

    A factor has a Gamma(shape, rate) prior and is integrated out, which leaves a multivariate
    Student-t over its group. So any sampler learns the scales, with no Gibbs step.
    """

    mean: Tensor  # (1 or chains, size)
    precision: Tensor  # (size,)
    groups: Tensor | None = None  # (size,), from 0; -1 where the precision is fixed
    shape: float = 0.5
    rate: float = 0.05

    @cached_property
    def _slots(self) -> Tensor:
        """Each weight's group, counted from one, and zero where there is none."""
        assert self.groups is not None
        return self.groups.long() + 1

    @cached_property
    def _runs(self) -> tuple[Tensor, list[int] | None]:
        """The slots and lengths of the runs of one group, which are far quicker to sum than to
        scatter. If runs are short, each weight's slot."""
        slots, lengths = self._slots.unique_consecutive(return_counts=True)
        long = 1000 * len(slots) <= len(self._slots)
        return (slots, lengths.tolist()) if long else (self._slots, None)

    @cached_property
    def _powers(self) -> Tensor:
        return self.shape + self._slots.bincount().to(self.precision.dtype) / 2

    @cached_property
    def log_constant(self) -> float:
        """The part of the log density that does not depend on the weights."""
        total = (self.precision / (2 * math.pi)).log().sum(dtype=torch.float64) / 2
        if self.groups is not None:
            each = self.shape * math.log(self.rate) - math.lgamma(self.shape)
            total += (each + self._powers[1:].double().lgamma()).sum()
        return float(total)

    def _terms(self, weights: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """The log density, the pull of the fixed precision, and each weight's expected factor."""
        offsets = weights - self.mean
        pull = offsets * self.precision
        if self.groups is None:
            return self.log_constant - (pull * offsets).sum(1, dtype=torch.float64) / 2, pull, None
        halves = weights.new_zeros(len(weights), len(self._powers), dtype=torch.float64)
        (slots, lengths), squares = self._runs, pull * offsets
        if lengths:
            runs = squares.split(lengths, 1)
            squares = torch.stack([run.sum(1, dtype=torch.float64) for run in runs], 1)
        halves = halves.index_add(1, slots, squares.double()) / 2
        rates = self.rate + halves[:, 1:]
        value = self.log_constant - halves[:, 0] - (self._powers[1:] * rates.log()).sum(1)
        factors = torch.nn.functional.pad(self._powers[1:] / rates, (1, 0), value=1.0)
        return value, pull, factors.to(pull).gather(1, self._slots.expand_as(pull))

    def log_prob(self, weights: Tensor) -> Tensor:
        return self._terms(weights)[0].to(weights.dtype)

    def value_and_grad(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        value, pull, factors = self._terms(weights.detach())
        return value, (pull if factors is None else pull.mul_(factors)).neg_()

    def curvature(self, weights: Tensor) -> Tensor:
        if self.groups is None:
            return self.precision.expand_as(weights)
        return self.precision * self._terms(weights)[2]  # type: ignore[operator]

    def sample(self, n: int, generator: torch.Generator) -> Tensor:
        precision = self.precision.expand(n, -1)
        if self.groups is not None:
            shapes = torch.full((n, len(self._powers)), self.shape, device=generator.device)
            factors = torch._standard_gamma(shapes, generator).to(precision) / self.rate
            factors[:, 0] = 1
            precision = precision * factors[:, self._slots]
        return self.mean + normal_like(precision, generator) * precision.rsqrt()

    def with_fixed_scales(self) -> "NormalDensity":
        return self if self.groups is None else dataclasses.replace(self, groups=None)

    def as_penalty(self, most_precision: float) -> "NormalDensity":
        precision = self.precision.clamp_max(most_precision)
        return dataclasses.replace(self, groups=None, precision=precision)

    def centered(self, center: Tensor, where: Tensor) -> "NormalDensity":
        """The same with some weights' means moved, and their scales no longer learned: the data
        that placed a centre would otherwise shrink the scale around it to nothing."""
        groups = None if self.groups is None or where.all() else self.groups.masked_fill(where, -1)
        return dataclasses.replace(self, mean=center.where(where, self.mean), groups=groups)
