"""How far a row is from familiar ones. Rows are inputs or features, flattened."""

import math
from dataclasses import dataclass
from typing import Any, final

import torch
from torch import Tensor

from dubito.core.errors import check_count
from dubito.core.inputs import as_tensor
from dubito.core.randomness import stream
from dubito.core.rows import as_rows
from dubito.core.storage import saved

_CHUNK_VALUES = 2**19  # of a table of distances, so that it stays in cache
_FAR = 1e15  # in units of the data's spread: further still, squares would overflow
_WIDEST = 8192


@saved
@final
@dataclass(frozen=True, eq=False, repr=False)
class Neighbors:
    """The squared distance to the k-th nearest familiar row (Sun et al., 2022), in units of their
    total variance. It holds those rows."""

    center: Tensor
    spread: float
    rows: Tensor  # standardised
    k: int = 1

    @classmethod
    def fit(cls, rows: Any, k: int = 1, keep: int = 2048) -> "Neighbors":
        """Keeps a random `keep` of the rows, or all of them in their order."""
        check_count("k", k)
        check_count("keep", keep, k)
        values = as_rows(rows, "rows", least=k)
        if len(values) > keep:
            values = values[torch.randperm(len(values), generator=stream(0, "neighbors"))[:keep]]
        center = values.double().mean(0)
        spread = float((values - center).square().sum(1).mean().sqrt()) or 1.0
        return cls(center, spread, ((values - center) / spread).float(), k)

    def __call__(self, rows: Any) -> Tensor:
        values = as_rows(rows, "rows", columns=len(self.center))
        parts = values.split(_CHUNK_VALUES // min(len(self.center), _CHUNK_VALUES))
        return torch.cat([self.nearest(self.standardized(part)) for part in parts])

    def standardized(self, rows: Tensor) -> Tensor:
        scaled = (rows - self.center.to(rows.device)).div_(self.spread)
        return scaled.clamp_(-_FAR, _FAR).float()

    def nearest(self, points: Tensor, among: slice = slice(None), own: bool = False) -> Tensor:
        """For standardised points. With `own` they are the kept rows, each left out in its turn."""
        rows = self.rows[among].to(points.device)
        norms, size = rows.square().sum(1), max(64, _CHUNK_VALUES // len(rows))
        parts = []
        for number, part in enumerate(points.split(size)):
            table = torch.addmm(norms, part, rows.T, alpha=-2)
            if own:
                table.diagonal(number * size).fill_(math.inf)
            parts.append(table.amin(1) if self.k == 1 else table.topk(self.k, 1, False)[0][:, -1])
        return (torch.cat(parts) + points.square().sum(1)).clamp_min_(0)


@saved
@final
@dataclass(frozen=True, eq=False, repr=False)
class Mahalanobis:
    """The squared distance to the nearest class's mean, under a covariance that all classes share
    (Lee et al., 2018). Its ridge is relative, so the features' scale and rank do not matter."""

    center: Tensor
    whitening: Tensor
    means: Tensor  # whitened

    @classmethod
    def fit(cls, rows: Any, labels: Any = None) -> "Mahalanobis":
        """From familiar rows. Without labels they count as one class."""
        values = as_rows(rows, "rows", least=2)
        count, width = values.shape
        if width > _WIDEST:
            raise ValueError(
                f"Rows of {width} values are past the limit of {_WIDEST}. Use Neighbors."
            )
        groups = torch.zeros(count) if labels is None else as_tensor(labels, "labels").flatten()
        if len(groups) != count:
            raise ValueError(f"Got {count} rows and {len(groups)} labels. Give one for each row.")
        _, index, sizes = groups.to(values.device).unique(return_inverse=True, return_counts=True)
        size = max(256, _CHUNK_VALUES // 8 // width)  # in double precision, a few rows at a time
        parts = list(zip(values.split(size), index.split(size), strict=True))
        sums = values.new_zeros(len(sizes), width, dtype=torch.float64)
        for part, own in parts:
            sums.index_add_(0, own, part.double())
        center, means = sums.sum(0) / count, sums / sizes[:, None]
        covariance = sums.new_zeros(width, width)
        for part, own in parts:
            residuals = means.index_select(0, own).sub_(part)
            covariance.addmm_(residuals.T, residuals, alpha=1 / count)
        variances, axes = torch.linalg.eigh(covariance)
        means -= center
        between = float(sizes.to(means) @ means.square().mean(1)) / count
        ridge = 1e-4 * (float(variances.mean()) or between or 1.0)
        whitening = axes / (variances.clamp_min(0) + ridge).sqrt()
        return cls(center, whitening, means @ whitening)

    def __call__(self, rows: Any) -> Tensor:
        values = as_rows(rows, "rows", columns=len(self.center))
        center, whitening, means = (
            tensor.to(values.device) for tensor in (self.center, self.whitening, self.means)
        )
        norms, distances = means.square().sum(1), []
        for part in values.split(max(256, _CHUNK_VALUES // 8 // max(means.shape))):
            points = part.to(center, copy=True).sub_(center) @ whitening
            nearest = torch.addmm(norms, points, means.T, alpha=-2).amin(1)
            distances.append(nearest.add_(points.square_().sum(1)).clamp_min_(0))
        return torch.cat(distances)
