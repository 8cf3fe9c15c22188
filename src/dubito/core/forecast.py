"""The predictive distribution of one block of rows. `Predictive` joins such blocks."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import itemgetter
from statistics import NormalDist
from typing import NamedTuple, final

import torch
from torch import Tensor

from dubito.core.distributions import Bell, Distribution, Labels, pick_labels
from dubito.core.quantiles import solve_quantiles
from dubito.core.randomness import derive, stream
from dubito.core.shelf import Shelf, fetch
from dubito.core.softmax import log_softmax

_CHUNK_VALUES = 2**16


class Summary(NamedTuple):
    """For numbers, the mean and the two parts of the variance. For labels, the log probabilities
    (classes last), the mutual information and the expected entropy."""

    center: Tensor
    epistemic: Tensor
    aleatoric: Tensor


class Forecast(ABC):
    """Targets given to these methods are already checked, and have the shape `shape`."""

    @property
    @abstractmethod
    def shape(self) -> torch.Size:
        """(rows, *event)."""

    @property
    @abstractmethod
    def classes(self) -> int | None:
        """How many classes there are, or None for numbers."""

    @property
    @abstractmethod
    def summary(self) -> Summary: ...

    @property
    @abstractmethod
    def nbytes(self) -> int:
        """The memory that this holds beyond its summary."""

    @property
    def whole_numbers(self) -> bool:
        return False

    @property
    def known_levels(self) -> tuple[float, ...]:
        """For a forecast that is only a few quantiles, their levels."""
        return ()

    @abstractmethod
    def log_prob(self, y: Tensor) -> Tensor: ...

    @abstractmethod
    def cdf(self, y: Tensor) -> Tensor: ...

    @abstractmethod
    def sample_functions(self, n: int, seed: int) -> Tensor:
        """(n, rows, ...) means or probabilities. One seed picks the same functions in any block."""

    @abstractmethod
    def sample(self, n: int, seed: int, noise: torch.Generator) -> Tensor:
        """(n, rows, *event) targets, from the functions that `seed` picks."""

    def resolve(self) -> "Forecast":
        """The forecast itself, computed again if it was dropped to save memory."""
        return self

    def class_scores(self, rows: Tensor | slice = slice(None)) -> Tensor:
        """The log probabilities up to a constant for each target, which may spare the summary."""
        return self.summary.center[rows]

    def quantiles(self, levels: Sequence[float]) -> Tensor:
        """(levels, rows, *event), as roots of the distribution function."""
        mean, epistemic, aleatoric = (part.flatten() for part in self.summary)
        std = (epistemic + aleatoric).sqrt()
        found = solve_quantiles(self._curve, mean, std, levels, self.whole_numbers)
        return found.view(len(levels), *self.shape)

    def _curve(self, points: Tensor, index: Tensor) -> tuple[Tensor, Tensor]:
        """F and the density at points (levels, n), for the entries `index` of the flat block."""
        every = points.new_zeros(len(points), self.shape.numel()).index_copy(1, index, points)
        pairs = [(self.cdf(y), self.log_prob(y).exp()) for y in every.view(-1, *self.shape)]
        cdf, density = (torch.stack(each).flatten(1)[:, index] for each in zip(*pairs, strict=True))
        return cdf, density


def entropy(log_probs: Tensor) -> Tensor:
    finite = log_probs.clamp_min(torch.finfo(log_probs.dtype).min)
    return -(log_probs.exp() * finite).sum(-1)


def log_mean(log_values: Tensor) -> Tensor:
    """The log of the mean over the first axis."""
    if len(log_values) == 1:
        return log_values[0]
    return log_values.logsumexp(0) - math.log(len(log_values))


def summarize(centers: Tensor, aleatoric: Tensor, labels: bool) -> Summary:
    """Of an even mixture whose parts, on the first axis, have no epistemic uncertainty."""
    expected = aleatoric.mean(0)
    if len(centers) == 1:
        return Summary(centers[0], torch.zeros_like(expected), expected)
    if labels:
        log_probs = log_mean(centers)
        return Summary(log_probs, (entropy(log_probs) - expected).clamp_min(0), expected)
    mean = centers.mean(0)
    return Summary(mean, (centers - mean).square_().mean(0), expected)


def _summarize_logits(logits: Tensor) -> Summary:
    if len(logits) == 1 or logits.shape[-1] > 64:
        log_probs = log_softmax(logits)
        return summarize(log_probs, entropy(log_probs), labels=True)
    # PyTorch is slow along a short last axis, so the classes go before the rows.
    least = torch.finfo(logits.dtype).min / (2 * len(logits))
    log_probs = logits.movedim(-1, 1).contiguous().log_softmax(1).clamp_min(least)
    top = log_probs.amax(0)
    scaled = (log_probs - top).exp()
    center = (scaled.mean(0).log() + top).movedim(0, -1).contiguous()
    expected = -((scaled * log_probs).mean(0) * top.exp()).sum(0)
    return Summary(center, (entropy(center) - expected).clamp_min(0), expected)


def choose_draws(available: int, n: int, seed: int) -> Tensor:
    """Indices in random order, each used once before any is used again."""
    keys = torch.rand(math.ceil(n / available), available, generator=stream(seed, "draws"))
    return keys.argsort(1).flatten()[:n]


@final
@dataclass(frozen=True)
class DrawsForecast(Forecast):
    """An even mixture over the first axis of a distribution."""

    distribution: Distribution

    @property
    def shape(self) -> torch.Size:
        return self.distribution.shape[1:]

    @property
    def classes(self) -> int | None:
        return self.distribution.logits.shape[-1] if isinstance(self.distribution, Labels) else None

    @property
    def whole_numbers(self) -> bool:
        return self.distribution.whole_numbers

    @cached_property
    def summary(self) -> Summary:
        if isinstance(self.distribution, Labels):
            return _summarize_logits(self.distribution.logits)
        if self.distribution.shape[0] == 1:
            return summarize(self.distribution.mean, self.distribution.variance, labels=False)
        parts = [summarize(part.mean, part.variance, labels=False) for part, _ in self._pieces()]
        return Summary(*(torch.cat(each, 1).view(self.shape) for each in zip(*parts, strict=True)))

    @property
    def nbytes(self) -> int:
        return sum(t.untyped_storage().nbytes() for t in self.distribution.tensors().values())

    def class_scores(self, rows: Tensor | slice = slice(None)) -> Tensor:
        if isinstance(self.distribution, Labels) and self.distribution.shape[0] == 1:
            return self.distribution.logits[0, rows]
        return self.summary.center[rows]

    def log_prob(self, y: Tensor) -> Tensor:
        if self.classes:
            return pick_labels(log_softmax(self.class_scores()), y)
        return self._over_draws(lambda draws, part: log_mean(draws.log_prob(part)), y)

    def quantiles(self, levels: Sequence[float]) -> Tensor:
        draws = self.distribution
        if isinstance(draws, Bell) and draws.df is None and draws.shape[0] == 1:
            return torch.cat([draws.mean + draws.scale * NormalDist().inv_cdf(q) for q in levels])
        return super().quantiles(levels)

    def cdf(self, y: Tensor) -> Tensor:
        return self._over_draws(lambda draws, part: draws.cdf(part).mean(0), y)

    def sample_functions(self, n: int, seed: int) -> Tensor:
        return self._chosen(n, seed).mean

    def sample(self, n: int, seed: int, noise: torch.Generator) -> Tensor:
        return self._chosen(n, seed).sample(noise)

    def _chosen(self, n: int, seed: int) -> Distribution:
        index = choose_draws(self.distribution.shape[0], n, seed)
        return self.distribution.map(lambda tensor: tensor[index])

    def _curve(self, points: Tensor, index: Tensor) -> tuple[Tensor, Tensor]:
        cdf, density = torch.empty_like(points), torch.empty_like(points)
        for part, span in self._pieces(len(points), index):
            cdf[:, span], density[:, span] = (
                v.mean(0) for v in part.cdf_and_density(points[:, span])
            )
        return cdf, density

    def _over_draws(self, function: Callable[[Distribution, Tensor], Tensor], y: Tensor) -> Tensor:
        parts = [function(part, y.reshape(1, -1)[:, span]) for part, span in self._pieces()]
        return torch.cat(parts, 1).view(self.shape)

    def _pieces(
        self, levels: int = 1, index: Tensor | None = None
    ) -> Iterator[tuple[Distribution, slice]]:
        """The draws (draws, 1, n) of the flat block, or of its entries `index`, for as few entries
        at a time as keep temporaries (draws, levels, n) in cache."""
        flat = self.distribution.map(lambda tensor: tensor.flatten(1, len(self.shape))[:, None])
        if index is not None and len(index) < self.shape.numel():
            flat = flat.map(lambda tensor: tensor.index_select(2, index))
        (draws, _, count), on_cpu = flat.shape, next(iter(flat.tensors().values())).is_cpu
        size = max(32, _CHUNK_VALUES // (draws * levels)) if on_cpu else count
        for first in range(0, count, size):
            span = slice(first, first + size)
            yield (
                flat if size >= count else flat.map(itemgetter((slice(None), slice(None), span))),
                span,
            )


@dataclass(frozen=True)
class DerivedForecast(Forecast):
    """A forecast that answers as `base` does, except where a subclass says otherwise."""

    base: Forecast

    @property
    def shape(self) -> torch.Size:
        return self.base.shape

    @property
    def classes(self) -> int | None:
        return self.base.classes

    @property
    def whole_numbers(self) -> bool:
        return self.base.whole_numbers

    @property
    def known_levels(self) -> tuple[float, ...]:
        return self.base.known_levels

    @property
    def summary(self) -> Summary:
        return self.base.summary

    @property
    def nbytes(self) -> int:
        return self.base.nbytes

    def log_prob(self, y: Tensor) -> Tensor:
        return self.base.log_prob(y)

    def cdf(self, y: Tensor) -> Tensor:
        return self.base.cdf(y)

    def quantiles(self, levels: Sequence[float]) -> Tensor:
        return self.base.quantiles(levels)

    def sample_functions(self, n: int, seed: int) -> Tensor:
        return self.base.sample_functions(n, seed)

    def sample(self, n: int, seed: int, noise: torch.Generator) -> Tensor:
        return self.base.sample(n, seed, noise)


@final
@dataclass(frozen=True)
class MixedForecast(Forecast):
    """An even mixture of forecasts of any kind, for the same rows."""

    parts: Sequence[Forecast]

    @property
    def shape(self) -> torch.Size:
        return self.parts[0].shape

    @property
    def classes(self) -> int | None:
        return self.parts[0].classes

    @property
    def whole_numbers(self) -> bool:
        return self.parts[0].whole_numbers

    @property
    def known_levels(self) -> tuple[float, ...]:
        return self.parts[0].known_levels

    @cached_property
    def summary(self) -> Summary:
        summaries = [part.summary for part in self.parts]
        centers, within, aleatoric = (torch.stack(each) for each in zip(*summaries, strict=True))
        center, between, _ = summarize(centers, within + aleatoric, bool(self.classes))
        return Summary(center, between + within.mean(0), aleatoric.mean(0))

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes + part.summary.center.nbytes for part in self.parts)

    def log_prob(self, y: Tensor) -> Tensor:
        return log_mean(torch.stack([part.log_prob(y) for part in self.parts]))

    def cdf(self, y: Tensor) -> Tensor:
        return torch.stack([part.cdf(y) for part in self.parts]).mean(0)

    def quantiles(self, levels: Sequence[float]) -> Tensor:
        if self.known_levels:
            return torch.stack([part.quantiles(levels) for part in self.parts]).mean(0)
        return super().quantiles(levels)

    def sample_functions(self, n: int, seed: int) -> Tensor:
        return self._from_each(n, seed, lambda part, m, own: part.sample_functions(m, own))

    def sample(self, n: int, seed: int, noise: torch.Generator) -> Tensor:
        return self._from_each(n, seed, lambda part, m, own: part.sample(m, own, noise))

    def _from_each(self, n: int, seed: int, draw: Callable[[Forecast, int, int], Tensor]) -> Tensor:
        owners = choose_draws(len(self.parts), n, seed)
        counts = enumerate(owners.bincount().tolist())
        draws = torch.cat([draw(self.parts[k], m, derive(seed, k)) for k, m in counts if m])
        return draws[owners.argsort().argsort()]


@final
class DeferredForecast(Forecast):
    """Keeps only a forecast's summary, and computes the forecast again for anything else."""

    def __init__(self, first: Forecast, compute: Callable[[], Forecast], shelf: Shelf) -> None:
        self._compute, self._places = compute, tuple(map(shelf.put, first.summary))
        self._shape, self._classes, self._whole = first.shape, first.classes, first.whole_numbers
        self._levels = first.known_levels

    @property
    def shape(self) -> torch.Size:
        return self._shape

    @property
    def classes(self) -> int | None:
        return self._classes

    @property
    def whole_numbers(self) -> bool:
        return self._whole

    @property
    def known_levels(self) -> tuple[float, ...]:
        return self._levels

    @property
    def summary(self) -> Summary:
        return Summary(*fetch(self._places))

    @property
    def nbytes(self) -> int:
        return 0

    def resolve(self) -> Forecast:
        with torch.no_grad():
            return self._compute()

    def log_prob(self, y: Tensor) -> Tensor:
        return pick_labels(self.summary.center, y) if self.classes else self.resolve().log_prob(y)

    def cdf(self, y: Tensor) -> Tensor:
        return self.resolve().cdf(y)

    def quantiles(self, levels: Sequence[float]) -> Tensor:
        return self.resolve().quantiles(levels)

    def sample_functions(self, n: int, seed: int) -> Tensor:
        return self.resolve().sample_functions(n, seed)

    def sample(self, n: int, seed: int, noise: torch.Generator) -> Tensor:
        return self.resolve().sample(n, seed, noise)
