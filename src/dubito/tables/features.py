"""A table's cells as a network's inputs.

A number enters twice: standardised, and as piecewise-linear ramps between its quantiles
(Gorishniy et al. 2022), which let a small network follow sharp features. A category is one-hot.
Every input is centred, so a missing number or an unseen category reads as "average".
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import final

import numpy as np
import torch
from torch import Tensor

from dubito.core.storage import saved
from dubito.tables.columns import Cells

Scaled = tuple[Tensor, Tensor]  # standardised numbers with NaN where missing, and category codes

_CLIP = 3.5  # standard deviations
_FITTED_ROWS = 50_000
_BLOCK_VALUES = 2**20


@saved
@final
@dataclass(frozen=True, eq=False)
class Features:
    """The inputs are, in order: numbers, their gaps, categories, and last the ramps."""

    center: np.ndarray  # (numbers,)
    scale: np.ndarray
    ramp_source: Tensor  # (ramps,): the number that each is made of
    ramp_start: Tensor
    ramp_width: Tensor
    gap_source: Tensor  # the numbers that had missing cells
    category_sizes: Tensor
    means: Tensor  # (inputs,)
    clip: float = _CLIP
    placed: int = 0  # how many ramps, at the end, lie between knots that the classes chose

    @classmethod
    def fit(
        cls,
        cells: Cells,
        category_sizes: list[int],
        ramps: int,
        clipped: bool = True,
        class_knots: Sequence[np.ndarray] = (),
    ) -> "Features":
        center, scale = np.array([_center_and_scale(c) for c in cells.numbers.T]).reshape(-1, 2).T
        gaps = np.flatnonzero([np.isnan(column).any() for column in cells.numbers.T])
        sample = cells[:: -(-len(cells) // _FITTED_ROWS)]
        knots = [_knots(column, ramps) for column in ((sample.numbers - center) / scale).T]
        placed = _ramps((k - center[j]) / scale[j] for j, k in enumerate(class_knots))
        edges = _ramps(knots) + placed
        source, start, width = torch.tensor(edges, dtype=torch.float32).reshape(-1, 3).T
        sizes = torch.tensor(category_sizes, dtype=torch.long)
        parts = (center, scale, source.long(), start, width, torch.from_numpy(gaps), sizes)
        clip = _CLIP if clipped else np.inf
        raw = cls(*parts, torch.zeros(()), clip)
        total, count = torch.zeros(raw.width), torch.zeros(raw.width)
        for _, block in raw._blocks(sample):
            values = raw._uncentered(block)
            total, count = total + values.nansum(0), count + (~values.isnan()).sum(0)
        return cls(*parts, total / count.clamp_min(1), clip, len(placed))

    @cached_property
    def width(self) -> int:
        return len(self.columns)

    @cached_property
    def columns(self) -> Tensor:
        """For each input, its column of the cells: numbers first, then categories."""
        numbers = torch.arange(len(self.center))
        categories = torch.repeat_interleave(self.category_sizes) + len(numbers)
        return torch.cat([numbers, self.gap_source, categories, self.ramp_source])

    @property
    def plain_width(self) -> int:
        """How many inputs come before the ramps."""
        return self.width - len(self.ramp_source)

    def _blocks(self, cells: Cells) -> Iterator[tuple[slice, Scaled]]:
        size = max(1, _BLOCK_VALUES // self.width)
        for first in range(0, len(cells), size):
            yield slice(first, first + size), self.scaled(cells[first : first + size])

    def scaled(self, cells: Cells) -> Scaled:
        """The compact form of some rows, which `expand` turns into inputs."""
        with np.errstate(over="ignore"):
            numbers = ((cells.numbers - self.center) / self.scale).clip(-1e9, 1e9)
        return torch.from_numpy(numbers.astype(np.float32)), torch.from_numpy(cells.codes.copy())

    def expand(self, scaled: Scaled, ramps: bool = True) -> Tensor:
        inputs = self._uncentered(scaled, ramps)
        return inputs.sub_(self.means[: inputs.shape[1]]).nan_to_num_(0.0)

    def transform(self, cells: Cells) -> Tensor:
        inputs = torch.empty(len(cells), self.width)
        for rows, block in self._blocks(cells):
            inputs[rows] = self.expand(block)
        return inputs

    def _uncentered(self, scaled: Scaled, ramps: bool = True) -> Tensor:
        numbers, codes = scaled
        parts = [
            numbers / (1 + (numbers / self.clip).square()).sqrt(),
            numbers.index_select(1, self.gap_source).isnan(),
        ]
        if codes.shape[1]:
            column, code = self._one_hot
            own = codes.index_select(1, column)
            parts.append((own == code).float().masked_fill_(own < 0, torch.nan))
        if ramps:
            rise = numbers.index_select(1, self.ramp_source).sub_(self.ramp_start)
            parts.append(rise.div_(self.ramp_width).clamp_(0, 1))
        return torch.cat(parts, 1)

    @cached_property
    def _one_hot(self) -> tuple[Tensor, Tensor]:
        column = torch.repeat_interleave(self.category_sizes)
        first = self.category_sizes.cumsum(0) - self.category_sizes
        return column, (torch.arange(len(column)) - first[column]).int()


def seen(inputs: Tensor, gains: Tensor | None) -> Tensor:
    """The inputs times their gains, without those whose gain is zero."""
    return inputs if gains is None else (inputs * gains)[:, gains > 0].contiguous()


def _ramps(knots: Iterable[np.ndarray]) -> list[tuple[int, float, float]]:
    """The column, the start and the width of each."""
    distinct = (np.unique(each.astype(np.float32)) for each in knots)
    return [(j, a, b - a) for j, each in enumerate(distinct) for a, b in pairwise(each)]


def _center_and_scale(column: np.ndarray) -> tuple[float, float]:
    values = column[~np.isnan(column)]
    if not len(values) or values.min() == values.max():
        return 0.0, np.inf  # nothing can be learned from it, so it must change nothing later
    unit = np.abs(values).max()  # squares of huge or tiny values would leave the float range
    # Where most rows share one value, the others would all be standardised into outliers.
    sample = values[:: -(-len(values) // _FITTED_ROWS)]
    others = max(np.mean(sample != np.median(sample)), 1 / len(sample))
    return unit * np.mean(values / unit), unit * np.std(values / unit) / np.sqrt(min(1, 2 * others))


def _knots(column: np.ndarray, ramps: int) -> np.ndarray:
    """Quantiles in which no one value counts for more than one ramp's share. Otherwise a column
    that is mostly zero would get no ramps across the rest of its range."""
    values, counts = np.unique(column[~np.isnan(column)].astype(np.float32), return_counts=True)
    if len(values) < 3 or ramps < 2:
        return values[:0]
    if len(values) <= ramps + 1:
        return values
    weights = counts.astype(float)
    for _ in range(30):
        weights = np.minimum(weights, weights.sum() / ramps)
    ranks = np.cumsum(weights)
    inner = np.searchsorted(ranks, np.arange(1, ramps) * ranks[-1] / ramps)
    return values[np.unique([0, *inner, len(values) - 1])]
