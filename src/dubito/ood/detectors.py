"""The default scores, each with a threshold from familiar rows alone."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, final

import torch
from torch import Tensor

from dubito.core.errors import check_level
from dubito.core.inputs import as_tensor
from dubito.core.predictive import Predictive
from dubito.core.randomness import stream
from dubito.core.ranks import conformal_rank
from dubito.core.rows import as_rows
from dubito.core.storage import saved
from dubito.ood.distances import Neighbors
from dubito.ood.scores import by_row, entropy, likelihood_ratio, row_entropy

_ROUNDING = 1e-4  # of a squared distance in single precision, in units of the total variance
_THRESHOLD_ROWS = 8192
_TABLE_ROWS, _TABLE_VALUES = 1024, 2**20


def threshold(familiar_scores: Any, false_alarms: float = 0.05) -> float:
    """The score that a new familiar row exceeds with probability `false_alarms` at most.

    With too few scores to tell (under 19 at 5%) it is infinite, and nothing is flagged.
    """
    check_level("false_alarms", false_alarms)
    scores = as_tensor(familiar_scores, "scores").flatten().double()
    if scores.isnan().any():
        raise ValueError("The scores hold NaN. Remove those rows, or check the model.")
    rank = conformal_rank(len(scores), 1 - false_alarms)
    return float(scores.kthvalue(rank).values) if rank <= len(scores) else math.inf


@saved
@final
@dataclass(frozen=True, eq=False, repr=False)
class TableDetector:
    """Flags rows of a matrix that are far from every training row, or past a column's range.

    It needs no held-out rows: each training row is scored with itself left out. It holds at most
    1,024 of the rows. Columns are taken as they are, so give them similar scales.

    >>> rows = torch.randn(500, 3, generator=torch.Generator().manual_seed(0))
    >>> TableDetector.fit(rows)([[0.0, 0.0, 0.0], [0.0, 9.0, 0.0]])
    tensor([False,  True])
    """

    neighbors: Neighbors
    low: Tensor  # each column's range, standardised
    high: Tensor
    unit: float  # a large distance for a familiar row
    limit: float

    @classmethod
    def fit(cls, rows: Any, false_alarms: float = 0.05) -> "TableDetector":
        """From the training rows, of which it flags about the share `false_alarms`."""
        values = as_rows(rows, "rows")
        order = torch.randperm(len(values), generator=stream(0, "table"))[:_THRESHOLD_ROWS]
        kept = min(_TABLE_ROWS, max(64, _TABLE_VALUES // values.shape[1]))
        neighbors = Neighbors.fit(values[order[:kept]])
        points, bounds = neighbors.standardized(values[order]), min(2, len(values))
        distances = neighbors.nearest(points[:kept], own=True).clamp_max(1e30)
        if len(points) > kept:
            distances = torch.cat([distances, neighbors.nearest(points[kept:])])
        lows, highs = (
            neighbors.standardized(values.topk(bounds, 0, up)[0]) for up in (False, True)
        )
        # The row that holds a column's extreme meets the range of the others.
        low, high = (
            lows[-1].where(points <= lows[0], lows[0]),
            highs[-1].where(points >= highs[0], highs[0]),
        )
        unit = max(float(distances.quantile(0.9)), _ROUNDING)
        limit = threshold(distances + unit * _overshoot(points, low, high), false_alarms)
        return cls(neighbors, lows[0], highs[0], unit, limit + _ROUNDING)

    def score(self, rows: Any) -> Tensor:
        """For each row, higher where it is less familiar."""
        return torch.cat([self.neighbors.nearest(p) + extra for p, extra in self._parts(rows)])

    def __call__(self, rows: Any) -> Tensor:
        """`score(rows) > limit`. One near row settles it, so most rows meet only a few."""
        flags = []
        for points, extra in self._parts(rows):
            index = torch.arange(len(points), device=points.device)
            for among in (slice(64), slice(64, 256), slice(256, None)):
                if len(index) and len(self.neighbors.rows[among]):
                    scores = self.neighbors.nearest(points[index], among) + extra[index]
                    index = index[scores > self.limit]
            flags.append(torch.zeros_like(extra, dtype=torch.bool).index_fill_(0, index, True))
        return torch.cat(flags)

    def _parts(self, rows: Any) -> Any:
        values = as_rows(rows, "rows", columns=len(self.low))
        low, high = self.low.to(values.device), self.high.to(values.device)
        for part in values.split(max(256, 2**18 // len(low))):
            points = self.neighbors.standardized(part)
            yield points, self.unit * _overshoot(points, low, high)


def _overshoot(points: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """One for a value a third of its column's range outside that range, and at most two.

    Among many columns, one wild value hardly moves the distance to the nearest row.
    """
    floor = 0.1 / math.sqrt(points.shape[1])  # a tenth of a usual column's spread
    excess = (points - points.clamp(low, high)).mul_(3 / ((high - low).clamp_min(0) + floor))
    return excess.square_().sum(1).clamp_max_(2)


@saved
@final
@dataclass(frozen=True, eq=False, repr=False)
class OutputDetector:
    """Flags rows by their predictions alone: labels by a high entropy, and numbers by a mean and
    a spread unlike those of familiar rows."""

    limit: float
    table: TableDetector | None = None
    scales: Tensor | None = None

    @classmethod
    def fit(cls, familiar: Sequence[Predictive], false_alarms: float = 0.05) -> "OutputDetector":
        """From predictions for familiar rows, of which it flags the share `false_alarms`."""
        if familiar[0].classes:
            blocks = [block for predictive in familiar for block in predictive.blocks]
            sizes = [block.shape[0] for block in blocks]
            chosen = torch.randperm(sum(sizes), generator=stream(0, "outputs")) < _THRESHOLD_ROWS
            pairs = zip(blocks, chosen.split(sizes), strict=True)
            scores = [
                row_entropy(block.class_scores(mask.nonzero()[:, 0])) for block, mask in pairs
            ]
            return cls(threshold(torch.cat(scores), false_alarms) * (1 + 1e-5))
        rows = torch.cat([_mean_and_spread(predictive) for predictive in familiar])
        # The floors keep a column that is constant but for rounding from being magnified.
        noise = float(rows[:, 1].exp().median())
        scales = rows.std(0, correction=0).maximum(rows.new_tensor([noise / 10, 0.1]))
        table = TableDetector.fit(rows / scales, false_alarms)
        return cls(table.limit, table, scales)

    def score(self, predictive: Predictive) -> Tensor:
        """For each row, higher where it is less familiar."""
        if self.table is None or self.scales is None:
            return entropy(predictive)
        rows = _mean_and_spread(predictive)
        return self.table.score(rows / self.scales.to(rows.device))

    def __call__(self, predictive: Predictive) -> Tensor:
        return self.score(predictive) > self.limit


def _mean_and_spread(predictive: Predictive) -> Tensor:
    spread = predictive.std.double().clamp(1e-150, 1e150).log()
    return torch.stack([by_row(predictive.mean.double()), by_row(spread)], 1)


@saved
@final
@dataclass(frozen=True, eq=False, repr=False)
class Detector:
    """Flags rows by several views of them, such as their inputs and a network's features.

    The score is the sum over the views of the log distance to the nearest familiar row, each
    standardised. Inputs show what a network has learned to ignore, and features show what matters
    to it. No distance counts as less than its view's median: a blank or noisy image averages down
    to the middle of all images, and that must not excuse its features.
    """

    neighbors: tuple[Neighbors, ...]
    spreads: tuple[float, ...]
    limit: float = math.inf
    floors: tuple[float, ...] | None = None

    @classmethod
    def fit(
        cls, views: Sequence[Tensor], others: Sequence[Tensor], false_alarms: float = 0.05
    ) -> "Detector":
        """From the views of some familiar rows, to keep, and of others, for the threshold."""
        neighbors = tuple(Neighbors.fit(view) for view in views)
        distances = [each.nearest(each.rows, own=True).clamp_min(_ROUNDING) for each in neighbors]
        spreads = tuple(max(float(each.log().std()), 0.1) for each in distances)
        detector = cls(neighbors, spreads, floors=tuple(float(each.median()) for each in distances))
        limit = threshold(detector.score(others), false_alarms)
        # Distances near zero are mostly rounding, which can differ from one batch to another.
        return dataclasses.replace(detector, limit=limit + 0.01)

    def score(self, views: Sequence[Tensor]) -> Tensor:
        """For each row, higher where it is less familiar."""
        floors = self.floors or [_ROUNDING] * len(self.spreads)
        parts = zip(self.neighbors, views, floors, self.spreads, strict=True)
        logs = [each(view).clamp_min(floor).log() / spread for each, view, floor, spread in parts]
        return torch.stack(logs).sum(0)

    def __call__(self, views: Sequence[Tensor]) -> Tensor:
        return self.score(views) > self.limit


@saved
@final
@dataclass(frozen=True, eq=False, repr=False)
class DensityDetector:
    """Flags rows by the `log_prob` of a model, such as those of `dubito.generative`.

    The score is the negative log density or, with a `background` model, the likelihood ratio.
    """

    model: Any
    background: Any = None
    limit: float = math.inf

    @classmethod
    def fit(
        cls, model: Any, held_out: Any, false_alarms: float = 0.05, background: Any = None
    ) -> "DensityDetector":
        """The threshold comes from familiar rows that the models were not fitted to."""
        limit = threshold(cls(model, background).score(held_out), false_alarms)
        # Tied rows, as bits often are, must not be told apart by a batch's rounding.
        return cls(model, background, limit + 1e-5 * (1 + abs(limit)))

    def score(self, x: Any) -> Tensor:
        """For each row, higher where it is less familiar."""
        if self.background is None:
            return -self.model.log_prob(x)
        return likelihood_ratio(self.model, self.background, x)

    def __call__(self, x: Any) -> Tensor:
        return ~(self.score(x) <= self.limit)  # a density that overflows is unfamiliar too
