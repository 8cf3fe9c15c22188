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
    closed_categories: Tensor  # those with no rare value, so a new one is a surprise (Good 1953)
    bounds: Tensor | None = None  # (2, numbers); the detector sees those only after clipping

    @classmethod
    def fit(cls, examples: Examples, features: Features) -> "Novelty":
        sample = examples.cells[:: -(-len(examples) // _FITTED_ROWS)]
        # With its copy beside it, a row left out would still look perfectly familiar.
        rows = np.unique(features.expand(features.scaled(sample), ramps=False).numpy(), axis=0)
        full = torch.ones(len(features.center), dtype=torch.bool)
        closed = [not c.rare and min(c.counts) > 1 for c in examples.schema.categorical]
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
