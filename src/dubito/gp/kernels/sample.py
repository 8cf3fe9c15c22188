"""Inputs as kernels take them, and what a kernel is shown of the data."""

import dataclasses
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from dubito.core.inputs import as_tensor
from dubito.gp.dates import in_days


def as_points(x: Any, device: torch.device | None = None) -> Tensor:
    """Inputs in double precision, with at least one axis after the rows."""
    points = x if isinstance(x, Tensor) else as_tensor(in_days(x), "inputs")
    if points.ndim == 0:
        raise ValueError("The inputs need an axis of rows, got a single number. Give [x].")
    points = points.to(device or points.device, torch.float64)
    return points[:, None] if points.ndim == 1 else points


@dataclass(frozen=True, eq=False)
class Sample:
    """What a kernel is shown of the data, to choose the values that the user left out."""

    x: Tensor
    y: Tensor | None = None  # (rows,), centred
    variance: float = 1.0
    stretch: float = 1.0  # a factor for length scales

    @cached_property
    def spread(self) -> Tensor:
        """Each column's standard deviation, or its size where it is constant. It is at most twice
        the range of the middle 80% of its distinct values, so a wild one cannot hide the rest."""
        columns = self.x.flatten(1)
        spread, size = columns.std(0, correction=0), columns.abs().amax(0)
        ordered = columns.T.contiguous().sort().values
        ranks = (ordered.diff(prepend=ordered[:, :1]) > 0).cumsum(1)
        cut = ranks[:, -1:] // 10
        ends = ordered.gather(
            1, torch.searchsorted(ranks, torch.cat([cut, ranks[:, -1:] - cut], 1))
        )
        return spread.minimum(2 * ends.diff()[:, 0]).where(
            spread > 1e-13 * size, size.clamp_min(1.0)
        )

    @property
    def lengthscale(self) -> Tensor:
        """At which two typical rows are √2 apart. Past 256 columns, all of them share one."""
        if len(self.spread) > 256:
            total = self.x.flatten(1).var(0, correction=0).sum()
            return self.stretch * total.sqrt().where(total > 0, 1.0)
        return self.stretch * math.sqrt(len(self.spread)) * self.spread

    def replace(self, **changes: Any) -> "Sample":
        return dataclasses.replace(self, **changes)
