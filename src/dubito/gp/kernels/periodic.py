"""Kernels for data that repeat, started from the strongest waves in the data."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self, final

import torch
from torch import Tensor

from dubito.core.errors import require_count
from dubito.core.storage import saved
from dubito.gp.kernels.distances import bell_profile, radial_matrix, scaled
from dubito.gp.kernels.kernel import Spectrum, Stationary, Value
from dubito.gp.kernels.sample import Sample
from dubito.gp.kernels.spectra import bell_spectrum, waves


class _Wave(NamedTuple):
    frequency: float
    values: Tensor  # its least-squares fit to the targets


def _strongest_wave(t: Tensor, y: Tensor, span: float, least_cycles: float) -> _Wave:
    """The peak of the periodogram, which needs no even spacing."""
    t, gaps = t - t.mean(), t.unique().diff()
    highest = 0.5 * span / float(gaps.median()) if len(gaps) else 1.0
    cycles = torch.arange(least_cycles, min(max(highest, least_cycles + 1), len(t) + 2), 0.25).to(t)
    for _ in range(2):  # the second pass looks closely around the first one's peak
        angles = (2 * math.pi / span * part[:, None] * t for part in cycles.split(256))
        power = torch.cat([(a.cos() @ y).square() + (a.sin() @ y).square() for a in angles])
        best = float(cycles[power.argmax()])
        cycles = best + torch.linspace(-0.2, 0.2, 21).to(t)
    basis = torch.stack([f(2 * math.pi * best / span * t) for f in (torch.cos, torch.sin)], 1)
    return _Wave(best / span, basis @ (torch.linalg.pinv(basis) @ y))


def _spans(sample: Sample) -> list[float]:
    return (math.sqrt(12) * sample.spread).tolist()  # the range, were the column even


@dataclass(frozen=True, eq=False)
class _Cyclic(Stationary):
    """Its first hyperparameter is a period or a frequency. Over a hundred cycles, 1% of that puts
    the last cycle wholly out of step. So tuning sees its logarithm times `leverage`, which makes
    one unit a shift of about two radians across the data."""

    leverage: Value = field(default=1.0, kw_only=True, repr=False)

    def levered(self, frequency: Tensor, sample: Sample) -> Self:
        cycles = frequency * frequency.new_tensor(_spans(sample))
        return self.holding(leverage=(math.pi * cycles.sum_to_size(frequency.shape)).clamp_min(1))

    def free(self) -> list[Tensor]:
        values = super().free()
        if self.hyperparameters[0] not in self.fixed:
            values[0] = values[0] * self.leverage
        return values

    def rebuilt(self, values: Iterator[Tensor]) -> Self:
        if self.hyperparameters[0] not in self.fixed:
            values = itertools.chain([next(values) / self.leverage], values)
        return super().rebuilt(values)


@saved
@final
@dataclass(frozen=True, eq=False)
class Periodic(_Cyclic):
    """k = variance exp(-2 Σ sin²(π (x - x') / period) / lengthscale²), summed over the inputs.

    `period` is in the inputs' units, which for dates are days, and starts at the periodogram's
    peak if it is left out. `lengthscale` is a share of the period, so it has no units.
    """

    hyperparameters = ("period", "lengthscale", "variance")
    period: Value = None
    lengthscale: Value = None
    variance: Value = None

    def defaults(self, sample: Sample) -> dict[str, Any]:
        periods = _spans(sample)
        if self.period is None and sample.y is not None:
            for i, t in enumerate(sample.x.flatten(1).T):
                trend = torch.linalg.vander((t - t.mean()) / periods[i], N=3)
                rest = sample.y - trend @ (torch.linalg.pinv(trend) @ sample.y)
                periods[i] = 1 / _strongest_wave(t, rest, periods[i], 1.5).frequency
        return {"period": periods, "lengthscale": [1.0] * len(periods), "variance": sample.variance}

    def started(self, sample: Sample) -> Self:
        kernel = super().started(sample)
        return kernel.levered(1 / kernel.period, sample)

    def coordinates(self, x: Tensor) -> Tensor:
        """On a circle for each input, where this is a squared exponential (MacKay 1998)."""
        angles = 2 * math.pi * x.flatten(1) / self.period
        return torch.cat([angles.cos() / self.lengthscale, angles.sin() / self.lengthscale], 1)

    def matrix(self, x1: Tensor, x2: Tensor) -> Tensor:
        a, b = map(self.coordinates, scaled(x1, x2, x1.new_ones(())))
        return radial_matrix(a, b, x1.new_ones(()), self.variance, bell_profile)

    def spectrum(self, x: Tensor, count: int, generator: torch.Generator) -> Spectrum:
        return bell_spectrum(x, 2 * x[0].numel(), count, generator)

    def features(self, x: Tensor, spectrum: Spectrum) -> Tensor:
        return waves(self.coordinates(x), self.variance, spectrum)


@saved
@final
@dataclass(frozen=True, eq=False)
class SpectralMixture(_Cyclic):
    """k = Σ_q variance_q Π_d exp(-τ_d² / 2 coherence_qd²) cos(2π frequency_qd τ_d), τ = x - x'
    (Wilson and Adams 2013). `frequency` and `coherence` are (components, inputs), and `variance`
    is (components,).

    Each component starts at the strongest wave that those before it leave in the targets.
    """

    hyperparameters = ("frequency", "coherence", "variance")
    components: int = 4
    frequency: Value = None
    coherence: Value = None
    variance: Value = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count("components", self.components)

    def defaults(self, sample: Sample) -> dict[str, Any]:
        spans = sample.x.new_tensor(_spans(sample)).expand(self.components, -1)
        frequency, shares = 0.1 / spans, torch.ones_like(spans[:, 0])
        if (rest := sample.y) is None or self.frequency is not None or not rest.any():
            frequency = torch.arange(1, self.components + 1).to(spans)[:, None] / spans
        else:
            for q in range(self.components):
                columns = zip(sample.x.flatten(1).T, _spans(sample), strict=True)
                found = [_strongest_wave(t, rest, span, 0.25) for t, span in columns]
                powers = torch.stack([wave.values.square().mean() for wave in found])
                best = int(powers.argmax())
                frequency[q, best], shares[q] = found[best].frequency, powers[best]
                rest = rest - found[best].values
        shares = shares + 1e-3 * shares.sum() + 1e-300
        return {
            "frequency": frequency,
            "coherence": sample.stretch * spans,
            "variance": sample.variance * shares / shares.sum(),
        }

    def started(self, sample: Sample) -> Self:
        kernel, shape = super().started(sample), (self.components, sample.x[0].numel())
        return kernel.holding(
            frequency=kernel.frequency.expand(shape),
            coherence=kernel.coherence.expand(shape),
            variance=kernel.variance.expand(self.components),
        ).levered(kernel.frequency.expand(shape), sample)

    def matrix(self, x1: Tensor, x2: Tensor) -> Tensor:
        a, b = scaled(x1, x2, x1.new_ones(()))
        # cos(u - v) = cos u cos v + sin u sin v, which needs no cosine of a whole matrix.
        angles = (2 * math.pi * self.frequency[..., None] * x.T for x in (a, b))
        lefts, rights = (torch.stack([u.cos(), u.sin()], 2) for u in angles)
        total = x1.new_zeros(())
        for left, right, length, variance in zip(
            lefts.mT, rights, self.coherence, self.variance, strict=True
        ):
            part = radial_matrix(a, b, length, variance, bell_profile)
            for first, second in zip(left, right, strict=True):
                part = part * (first @ second)
            total = total + part
        return total

    def spectrum(self, x: Tensor, count: int, generator: torch.Generator) -> Spectrum:
        width = x[0].numel()
        return tuple(
            (
                bell_spectrum(x, width, len(share), generator),
                (2 * torch.randint(2, (width, len(share)), generator=generator) - 1).to(x),
            )
            for share in torch.arange(count).tensor_split(self.components)
        )

    def features(self, x: Tensor, spectrum: Spectrum) -> Tensor:
        parts = []
        for q, ((offsets, *others), signs) in enumerate(spectrum):
            centers = 2 * math.pi * self.frequency[q, :, None] * signs
            frequencies = centers + offsets / self.coherence[q, :, None]
            parts.append(waves(x.flatten(1), self.variance[q], (frequencies, *others)))
        return torch.cat(parts, 1)

    def coordinates(self, x: Tensor) -> Tensor:
        return x.flatten(1) / self.coherence.amin(0)
