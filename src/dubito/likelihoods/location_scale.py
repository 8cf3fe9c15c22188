"""Numbers scattered around the network's output: normal and Student-t noise."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, Self, final

import numpy as np
import torch
from torch import Tensor

from dubito.core.distributions import Bell
from dubito.core.errors import check_choice, check_positive
from dubito.core.forecast import DrawsForecast, Forecast, Summary
from dubito.core.gaussian_forecast import GaussianNumbersForecast, GaussianOutputs
from dubito.core.likelihood import Likelihood, Probe, constant
from dubito.core.storage import saved
from dubito.fused.spec import Head

Link = Literal["softplus", "exp"]
_LINKS: dict[str, Callable[[Tensor], Tensor]] = {
    "softplus": torch.nn.functional.softplus,
    "exp": lambda raw: raw.clamp_max(30).exp(),
}


@dataclass(frozen=True)
class LocationScale(Likelihood):
    """y = offset + unit * output + noise, where the noise's squared scale is at least `floor`.

    These are settled from the data, with one entry for each column of the targets.
    """

    offset: tuple[float, ...] = field(default=(0.0,), kw_only=True, repr=False)
    unit: tuple[float, ...] = field(default=(1.0,), kw_only=True, repr=False)
    floor: tuple[float, ...] = field(default=(0.0,), kw_only=True, repr=False)
    spread: tuple[float, ...] = field(default=(1.0,), kw_only=True, repr=False)  # the targets'

    @property
    def fixed_scale(self) -> float | None:
        return None

    @property
    def scale_link(self) -> Link | None:
        """How the second half of the outputs gives the scale, if it does."""
        return None

    @property
    def tails(self) -> float | None:
        """The degrees of freedom, or None for normal noise."""
        return None

    def adapt(self, probe: Probe) -> Self:
        width = probe.outputs.shape[-1]
        if self.scale_link and (probe.outputs.ndim < 2 or width % 2):
            raise ValueError(
                f"The output has shape {tuple(probe.outputs.shape)}, but its last axis must hold "
                "means and then as many raw scales. Give the network two outputs for each target, "
                "or use Gaussian()."
            )
        columns = _columns(probe.targets)
        spread = self._bulk(columns).std(0, correction=0)
        spread = spread.where(spread > 0, 1.0)
        # Targets recorded to the nearest step carry that rounding as noise. Without this floor the
        # scale collapses onto tied values.
        steps = spread.new_tensor([_resolution(column) for column in columns.T])
        floor = (steps**2 / 12).maximum((1e-4 * spread) ** 2) * (self.fixed_scale is None)
        adapted = super().adapt(probe)
        return dataclasses.replace(
            adapted, floor=tuple(floor.tolist()), spread=tuple(spread.tolist())
        )

    def _bulk(self, columns: Tensor) -> Tensor:
        """Under heavy tails, a few wild values (a 99999 for "unknown") must not set the units."""
        if self.tails is None or len(columns) < 10:
            return columns
        sample = columns[:: math.ceil(len(columns) / 100_000)]
        wild = max(1, len(sample) // 50)
        low, high = (sample.kthvalue(k, 0).values for k in (1 + wild, len(sample) - wild))
        clipped = columns.clamp(low, high)
        return clipped.where((low < high) & (columns.std(0) > 20 * clipped.std(0)), columns)

    def center(self, targets: Tensor) -> tuple[float, ...]:
        return tuple(self._bulk(_columns(targets)).mean(0).tolist())

    def standardized(self, targets: Tensor) -> Self:
        offset = self.center(targets)
        if max(map(abs, offset)) <= 4 and all(0.25 <= spread <= 4 for spread in self.spread):
            return self
        return dataclasses.replace(self, offset=offset, unit=self.spread)

    def noise_prior(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        if self.fixed_scale or self.scale_link:
            return (), ()
        means = np.log(np.divide(self.spread, self.unit)) - 1
        return tuple(means.tolist()), (2.5,) * len(means)

    @property
    def noise_size(self) -> int:
        return 0 if self.fixed_scale or self.scale_link else len(self.spread)

    def initial_noise(self, outputs: Tensor, y: Tensor) -> Tensor:
        bell = self.distribution(outputs[None], outputs.new_zeros(1, self.noise_size))
        residuals = (self.targets(y, bell) - bell.location[0]).reshape(-1, len(self.spread))
        variance = self._bulk(residuals.double()).square().mean(0)
        variance = variance.maximum(residuals.new_tensor(self.floor))
        return (variance.sqrt() / variance.new_tensor(self.unit)).log().to(outputs.dtype)

    @property
    def needs_double(self) -> bool:
        """Whether single precision would round the noise away, or overflow on its square."""
        return any(
            abs(offset) > 1e3 * unit or not 1e-12 < unit < 1e12
            for offset, unit in zip(self.offset, self.unit, strict=True)
        )

    def distribution(self, outputs: Tensor, noise: Tensor) -> Bell:
        if self.needs_double:
            outputs, noise = outputs.double(), noise.double()
        offset, unit, floor = (
            constant(values, outputs.dtype, outputs.device)
            for values in (self.offset, self.unit, self.floor)
        )
        if self.scale_link:
            means, raw = (self.shaped(half) for half in outputs.chunk(2, -1))
            scale = _LINKS[self.scale_link](raw) * unit
        else:
            means = self.shaped(outputs)
            if self.fixed_scale:
                scale = constant((self.fixed_scale,), outputs.dtype, outputs.device)
            else:
                scale = noise.view(len(noise), *[1] * (means.ndim - 2), -1).exp() * unit
        scale = (scale.square() + floor).sqrt()
        if (self.offset, self.unit) != ((0.0,), (1.0,)):
            means = torch.addcmul(offset, means, unit)
        return Bell(means, scale.expand_as(means), self.tails)

    def learned_scale(self, noise: Tensor) -> Tensor:
        """The scale of each column, in the targets' units, that a learned noise stands for."""
        unit, floor = (constant(v, noise.dtype, noise.device) for v in (self.unit, self.floor))
        return ((noise.exp() * unit).square() + floor).sqrt()

    def fisher_root(
        self, outputs: Tensor, y: Tensor, noise: Tensor, generator: torch.Generator
    ) -> Callable[[Tensor], Tensor]:
        """The information is (df + 1) / (df + 3) / scale² about the location, 2 df / (df + 3)
        about the log scale, and nothing across the two (Lange, Little and Taylor 1989)."""
        tail = 0.0 if self.tails is None else 1 / (self.tails + 3)
        with torch.enable_grad():
            leaf = outputs.detach().requires_grad_()
            bell = self.distribution(leaf[None], noise)
            total = math.sqrt(1 - 2 * tail) * (bell.location / bell.scale.detach()).sum()
            total = total + math.sqrt(2 - 6 * tail) * bell.scale.log().sum()
        return torch.autograd.grad(total, leaf)[0].mul

    def gaussian_forecast(self, outputs: GaussianOutputs, noise: Tensor) -> Forecast:
        if self.tails or self.scale_link:
            return super().gaussian_forecast(outputs, noise)
        bell, draw = self.distribution(outputs.mean[None], noise), outputs.draw
        unit = constant(self.unit, bell.location.dtype, bell.location.device)
        epistemic = self.shaped(outputs.variance[None]) * unit.square()
        return GaussianNumbersForecast(
            DrawsForecast(Bell(bell.location, (bell.variance + epistemic).sqrt())),
            Summary(bell.location[0], epistemic[0], bell.variance[0]),
            lambda n, seed: self.distribution(draw(n, seed), noise.expand(n, -1)),
        )

    def head(self, y: Tensor) -> tuple[Head, Tensor, float]:
        y = y.reshape(len(y), -1).double()
        unit = np.broadcast_to(self.unit, y.shape[1])
        head = Head(
            "student" if self.tails else "gaussian",
            self.scale_link or ("fixed" if self.fixed_scale else "learned"),
            (self.fixed_scale or 1.0) / unit,
            np.divide(self.floor, unit**2),
            self.tails,
        )
        standard = (y - y.new_tensor(self.offset)) / y.new_tensor(self.unit)
        return head, standard.float(), -float(np.log(unit).sum())


def _columns(targets: Tensor) -> Tensor:
    """The targets with one column for each that has its own scale: pixels and steps share one."""
    return (targets if targets.ndim == 2 else targets.reshape(-1, 1)).double().cpu()


def _resolution(values: Tensor) -> float:
    """The step to which values were recorded: the usual gap if many are tied, else the least.

    Only a common value can draw the scale onto itself. Where none holds a tenth of the rows the
    step counts for less, so that an exact function on a fine grid can be learned as exact.
    """
    values = values[:: math.ceil(len(values) / 100_000)]
    levels, counts = values.unique(return_counts=True)
    if not len(gaps := levels.diff()):
        return 0.0
    step = gaps.median() if len(gaps) < len(values) / 2 else gaps.min()
    return float(step) * min(1.0, 10 * int(counts.max()) / len(values))


@saved
@final
@dataclass(frozen=True)
class Gaussian(LocationScale):
    """Normal noise of one size for each target, learned unless `std` is given."""

    std: float | None = None

    def __post_init__(self) -> None:
        check_positive("std", self.std)

    @property
    def fixed_scale(self) -> float | None:
        return self.std


@saved
@final
@dataclass(frozen=True)
class Heteroscedastic(LocationScale):
    """Normal noise that varies by row. The last axis holds the means, then raw scales, which
    `link` turns into standard deviations."""

    link: Link = "softplus"

    def __post_init__(self) -> None:
        check_choice("link", self.link, _LINKS)

    @property
    def scale_link(self) -> Link:
        return self.link


@saved
@final
@dataclass(frozen=True)
class StudentT(LocationScale):
    """Heavy-tailed noise, which outliers pull on far less.

    The scale is `scale` if given. Otherwise it varies by row as in `Heteroscedastic` if the network
    has two outputs for each target, and is learned as in `Gaussian` if it has one.

    Args:
        df: Degrees of freedom, above 2. Fewer give heavier tails.
        scale: Of the noise, in the targets' units.
        heteroscedastic: Decides outright whether the scale varies by row.
        link: From a raw scale to a scale, "softplus" or "exp".
    """

    df: float = 8.0
    scale: float | None = None
    heteroscedastic: bool | None = None
    link: Link = "softplus"

    def __post_init__(self) -> None:
        if not 2 < self.df < math.inf:
            raise ValueError(f"df must be above 2 for the variance to exist, got {self.df}.")
        if self.heteroscedastic and self.scale:
            raise ValueError("Give either a fixed `scale` or heteroscedastic=True, not both.")
        check_positive("scale", self.scale)
        check_choice("link", self.link, _LINKS)

    def adapt(self, probe: Probe) -> Self:
        if self.heteroscedastic is None:
            doubled = self.scale is None and probe.outputs.numel() == 2 * probe.y.numel()
            return dataclasses.replace(self, heteroscedastic=doubled).adapt(probe)
        return super().adapt(probe)

    @property
    def fixed_scale(self) -> float | None:
        return self.scale

    @property
    def scale_link(self) -> Link | None:
        return self.link if self.heteroscedastic else None

    @property
    def tails(self) -> float:
        return float(self.df)
