"""What a model knows of its data's rows: their shape, support and units."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any, final

import torch
from torch import Tensor

from dubito.core.inputs import check_columns, column_names
from dubito.core.randomness import stream
from dubito.core.rows import as_rows
from dubito.core.storage import saved
from dubito.generative.bits import are_bits, are_chances, uniform_like
from dubito.generative.reading import exact
from dubito.generative.whitening import MOST_VALUES, Whitening

_GAP_ROWS = 4096
_FARTHEST = 1e12  # standard deviations, past which single precision would overflow into NaN


@saved
@final
@dataclass(frozen=True)
class Layout:
    """Models work on flat rows. Real numbers are standardised, and perhaps whitened; bits and
    counts stay as they are."""

    support: str  # "real", "binary", "counts", or "plain" for any numbers, left as they are
    shape: tuple[int, ...]
    columns: tuple[str, ...]
    mean: Tensor  # in double precision, like `scale`
    scale: Tensor
    gap: Tensor  # the least between a column's values, standardised; of the model's type
    targets: int = 0  # how many classes or labels go with a row
    whitening: Whitening | None = None
    constant: Tensor | None = None  # which columns of real numbers never varied, if any

    @classmethod
    def of(cls, x: Any, support: str, like: Tensor | None, targets: int) -> "Layout":
        """The model takes the device and type of `like`, or else those of the data."""
        tensor = exact(x)
        rows = as_rows(tensor, "data", least=2)
        like = rows if like is None else like
        mean = rows.mean(0).double()
        scale, gap = torch.ones_like(mean), torch.ones_like(mean)
        constant = None
        if support == "real":
            spread, mean = torch.std_mean(rows.double(), 0)
            still = spread <= 1e-12 * mean.abs()
            scale, constant = (
                spread.masked_fill(still, 1.0),
                still.to(like.device) if still.any() else None,
            )
            chosen = torch.randperm(len(rows), generator=stream(0, "gap"))[:_GAP_ROWS]
            gaps = rows[chosen].double().sort(0).values.diff(dim=0) / scale
            gap = gaps.where(gaps > 0, math.inf).amin(0).nan_to_num(posinf=1.0)
        device, dtype = like.device, torch.promote_types(like.dtype, torch.float32)
        units = mean.to(device), scale.to(device), gap.to(device, dtype)
        return cls(
            support, tuple(tensor.shape[1:]), column_names(x), *units, targets, constant=constant
        )

    def whitened(self, rows: Tensor, held: Tensor) -> "Layout":
        """With a whitening, from two sets of standardised rows in random order."""
        generator, most = stream(0, "ties", device=rows.device), max(64, MOST_VALUES // self.width)
        rows, held = (self.spread_ties(part[:most], generator) for part in (rows, held))
        return dataclasses.replace(self, whitening=Whitening.fit(rows, held))

    @property
    def width(self) -> int:
        return len(self.mean)

    @property
    def log_volume(self) -> float:
        """What a model's own log density exceeds that in the user's units by."""
        turned = self.whitening.log_determinant / 2 if self.whitening else 0.0
        return float(self.scale.log().sum()) + turned

    def read(self, x: Any, shades: bool = False) -> Tensor:
        """Checked rows (rows, width). With `shades`, a bit may be given as its chance of a one."""
        check_columns(x, self.columns)
        tensor = exact(x)
        rows = as_rows(tensor, "data", columns=self.width).to(self.gap.device)
        given, fitted = ([n for n in shape if n > 1] for shape in (tensor.shape[1:], self.shape))
        if len(given) > 1 and len(fitted) > 1 and given != fitted:
            raise ValueError(
                f"The rows have shape {tuple(tensor.shape[1:])}, but the fitted ones had "
                f"{self.shape}. Put the axes in that order."
            )
        if self.support == "real":
            rows = (rows - self.mean).div_(self.scale).clamp_(-_FARTHEST, _FARTHEST)
            return self._turned(rows.to(self.gap), -0.5)
        if self.support == "counts":
            refuse(rows, (rows < 0) | (rows != rows.round()), "whole numbers from 0 up")
        elif self.support == "binary" and shades and not are_chances(rows):
            refuse(rows, (rows < 0) | (rows > 1), "values from 0 to 1")
        elif self.support == "binary" and not shades and not are_bits(rows):
            refuse(rows, (rows != 0) & (rows != 1), "only 0 and 1")
        return rows.to(self.gap, copy=True)

    def shaped(self, rows: Tensor) -> Tensor:
        """Flat rows as a user's network takes them."""
        return rows.reshape(len(rows), *(self.shape or (1,)))

    def written(self, rows: Tensor) -> Tensor:
        """Flat rows (..., width) in the user's shape and units."""
        if self.support == "real":
            scale = self.scale if self.constant is None else self.scale * ~self.constant
            rows = torch.addcmul(self.mean, self._turned(rows, 0.5), scale).to(rows)
        return rows.reshape(*rows.shape[:-1], *self.shape)

    def written_gradient(self, gradient: Tensor) -> Tensor:
        """A gradient with respect to flat rows, as one in the user's shape and units."""
        gradient = (self._turned(gradient, -0.5) / self.scale).to(gradient)
        return gradient.reshape(len(gradient), *self.shape)

    def spread_ties(self, rows: Tensor, generator: torch.Generator) -> Tensor:
        """Each value moved within its gap: a density could grow without bound on tied ones."""
        return rows + self._turned(self.gap * (uniform_like(rows, generator) - 0.5), -0.5)

    def _turned(self, rows: Tensor, power: float) -> Tensor:
        return self.whitening.times(rows, power) if self.whitening else rows


def refuse(rows: Tensor, bad: Tensor, wanted: str) -> None:
    if bad.any():
        row, column = bad.nonzero()[0].tolist()
        raise ValueError(
            f"Found {float(rows[row, column]):g} in row {row}, column {column}, but this model "
            f"takes {wanted}. Rescale or threshold the values, or choose a model that suits them."
        )
