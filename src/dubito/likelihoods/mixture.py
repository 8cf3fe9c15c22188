"""Numbers that may have several modes: a mixture density network (Bishop 1994)."""

import dataclasses
import math
from dataclasses import dataclass, field
from functools import cached_property
from statistics import NormalDist
from typing import Self, final

import torch
from torch import Tensor
from torch.nn import functional

from dubito.core.distributions import Bell, Distribution, sample_classes
from dubito.core.errors import check_count
from dubito.core.likelihood import Likelihood, Probe, constant
from dubito.core.softmax import log_softmax
from dubito.core.storage import saved
from dubito.likelihoods.location_scale import LocationScale


@final
@dataclass(frozen=True)
class Bells(Distribution):
    """A mixture of normals, whose components lie on the last axis."""

    locations: Tensor
    scales: Tensor
    log_shares: Tensor

    @property
    def shape(self) -> torch.Size:
        return self.locations.shape[:-1]

    @cached_property
    def mean(self) -> Tensor:
        return self._average(self.locations)

    @property
    def variance(self) -> Tensor:
        return self._average(
            self.scales.square() + (self.locations - self.mean[..., None]).square()
        )

    def log_prob(self, y: Tensor) -> Tensor:
        each = Bell(self.locations, self.scales).log_prob(y[..., None])
        return (self.log_shares + each).logsumexp(-1)

    def cdf(self, y: Tensor) -> Tensor:
        return self._average(Bell(self.locations, self.scales).cdf(y[..., None]))

    def sample(self, generator: torch.Generator) -> Tensor:
        chosen = sample_classes(self.log_shares.exp(), generator)[..., None]
        bell = Bell(self.locations.gather(-1, chosen), self.scales.gather(-1, chosen))
        return bell.sample(generator).squeeze(-1)

    def _average(self, values: Tensor) -> Tensor:
        return (self.log_shares.exp() * values).sum(-1)


@saved
@final
@dataclass(frozen=True)
class Mixture(LocationScale):
    """A mixture of normals for each target, with three outputs for each component.

    The last axis holds all the means, then the raw scales (through a softplus), then the logits of
    the shares. Each third is laid out as (targets, components). `components` follows from the
    network's width; giving it only checks that.
    """

    components: int | None = None
    staggered: bool = field(default=False, kw_only=True, repr=False)

    def __post_init__(self) -> None:
        check_count("components", self.components)

    def adapt(self, probe: Probe) -> Self:
        width = probe.outputs.shape[-1] if probe.outputs.ndim > 1 else 1
        components, left = divmod(probe.outputs.numel(), 3 * probe.y.numel())
        if left or width % 3 or components != (self.components or components):
            raise ValueError(
                f"The output has shape {tuple(probe.outputs.shape)} for targets "
                f"{tuple(probe.y.shape)}, but each target needs a mean, a raw scale and a logit "
                f"for each of {self.components or 'its'} components. Give the network 3 outputs "
                "for each target and component."
            )
        return dataclasses.replace(super().adapt(probe), components=components)

    def standardized(self, targets: Tensor) -> Self:
        """Components that start alike tend to stay so. Each is moved to its own part of the
        targets' range, and narrowed to fit it."""
        return dataclasses.replace(super().standardized(targets), staggered=True)

    def noise_prior(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        return (), ()

    @property
    def noise_size(self) -> int:
        return 0

    def distribution(self, outputs: Tensor, noise: Tensor) -> Bells:  # type: ignore[override]
        if self.needs_double:
            outputs = outputs.double()
        thirds = outputs.unflatten(-1, (3, -1, self.components or outputs.shape[-1] // 3))
        means, raw, logits = (self.shaped(third, trailing=1) for third in thirds.unbind(-3))
        offset, unit, floor, spread = (
            constant(values, outputs.dtype, outputs.device)[..., None]
            for values in (self.offset, self.unit, self.floor, self.spread)
        )
        means, scales = offset + unit * means, unit * functional.softplus(raw)
        if self.staggered:
            count = means.shape[-1]
            levels = tuple(NormalDist().inv_cdf((k + 0.5) / count) for k in range(count))
            means = means + spread * constant(levels, outputs.dtype, outputs.device)
            scales = scales / count
        return Bells(means, (scales.square() + floor).sqrt(), log_softmax(logits))

    def skill(self, outputs: Tensor, y: Tensor) -> float:
        """Between two modes the mean explains nothing, so the density is judged as well: by how
        much of the variance a normal would have to lose to score the same."""
        distribution = self.distribution(outputs[None], outputs.new_zeros(1, 0))
        score = float(distribution.log_prob(self.targets(y, distribution)).mean())
        plain = -sum(math.log(2 * math.pi * math.e * s**2) for s in self.spread) / len(self.spread)
        return max(super().skill(outputs, y), -math.expm1(min(1.0, plain - 2 * score)))

    # The closed forms of one bell do not hold here.
    fisher_root = Likelihood.fisher_root
    gaussian_forecast = Likelihood.gaussian_forecast

    def head(self, y: Tensor) -> None:  # type: ignore[override]
        return None
