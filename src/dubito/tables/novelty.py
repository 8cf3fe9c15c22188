"""Flagging the rows of a table that are unlike its training rows."""

from dataclasses import dataclass
from typing import final

import numpy as np
import torch
from torch import Tensor

from dubito.core.storage import saved
from dubito.ood import TableDetector
from dubito.tables.columns import Cells
from dubito.tables.examples import Examples
from dubito.tables.features import Features, Scaled

_FALSE_ALARMS = 0.045  # which leaves a little of 5% for new gaps and categories
_MOST_NEW = 0.01  # the share of rows with a new value, up to which one is a surprise
_FITTED_ROWS = 20_000
_MARGIN = 1.5  # times a column's range, past which a value is unfamiliar whatever else is true


@saved
@final
@dataclass(frozen=True, eq=False)
class Novelty:
    """A row is unfamiliar if it is far from the training rows, or has a gap or a category that
    they give no reason to expect."""

    detector: TableDetector
    full_numbers: Tensor  # the columns that had no gaps
    closed_categories: Tensor  # those in which a new value is a surprise
    bounds: Tensor | None = None  # (2, numbers); the detector sees those only after clipping

    @classmethod
    def fit(cls, examples: Examples, features: Features) -> "Novelty":
        sample = examples.cells[:: -(-len(examples) // _FITTED_ROWS)]
        # With its copy beside it, a row left out would still look perfectly familiar.
        rows = np.unique(features.expand(features.scaled(sample), ramps=False).numpy(), axis=0)
        full = torch.ones(len(features.center), dtype=torch.bool)
        closed = [_is_closed(examples, at) for at in range(len(examples.schema.categorical))]
        numbers = examples.cells.numbers
        ends = np.stack([np.fmin.reduce(numbers), np.fmax.reduce(numbers)])
        low, high = features.scaled(Cells(ends, examples.cells.codes[:2]))[0]
        return cls(
            TableDetector.fit(rows, _FALSE_ALARMS),
            full.index_fill(0, features.gap_source, False),
            torch.tensor(closed, dtype=torch.bool),
            torch.stack([low - _MARGIN * (high - low), high + _MARGIN * (high - low)]),
        )

    def __call__(self, features: Features, scaled: Scaled) -> Tensor:
        numbers, codes = scaled
        odd, new = numbers.isnan() & self.full_numbers, (codes < 0) & self.closed_categories
        if self.bounds is not None:
            odd |= (numbers < self.bounds[0]) | (numbers > self.bounds[1])
        return self.detector(features.expand(scaled, ramps=False)) | odd.any(1) | new.any(1)


def _is_closed(examples: Examples, index: int) -> bool:
    """New values come about as often as training has lone ones (Good 1953)."""
    column = examples.schema.categorical[index]
    if column.effects is None:
        return not column.rare and min(column.counts) > 1
    # A pooled row's effect is zero where no other fold has its value.
    effects = examples.cells.numbers[:, examples.schema.number_sources.index(column.name)]
    lone = (examples.cells.codes[:, index] == len(column.values)) & (effects == 0)
    return bool(lone.mean() <= _MOST_NEW)
