"""The linear map that takes the correlations out of standardised rows."""

from dataclasses import dataclass
from typing import final

import torch
from torch import Tensor

from dubito.core.products import linear
from dubito.core.storage import saved

MOST_VALUES = 2**22  # in the rows that it is fitted to


@saved
@final
@dataclass(frozen=True)
class Whitening:
    """A covariance with `variances` along some `axes`, and `rest` in every other direction.

    A network that starts from it starts as the best normal, and need not pass every direction
    through its hidden units, which wide rows outnumber.
    """

    axes: Tensor  # (count, width), orthonormal
    variances: Tensor
    rest: float

    @classmethod
    def fit(cls, rows: Tensor, held: Tensor) -> "Whitening":
        """The rows' covariance, shrunk towards the identity as far as the `held` rows call for."""
        _, lengths, axes = torch.linalg.svd(rows.double(), full_matrices=False)
        along = (held.double() @ axes.T).square().mean(0)
        across = (held.double().square().sum(1).mean() - along.sum()).clamp_min(0)
        shares = torch.logspace(-6, 0, 37).to(along)
        variances = (lengths.square() / len(rows)).lerp(torch.ones_like(along), shares[:, None])
        costs = (along / variances + variances.log()).sum(1)
        costs += across / shares + (rows.shape[1] - len(axes)) * shares.log()
        best = costs.argmin()
        # With no other direction, a small `rest` would only cost digits.
        rest = float(shares[best]) if len(axes) < rows.shape[1] else 1.0
        return cls(axes.to(rows).contiguous(), variances[best].to(rows), rest)

    @property
    def log_determinant(self) -> float:
        others = self.axes.shape[1] - len(self.axes)
        return float(self.variances.double().log().sum() + others * torch.tensor(self.rest).log())

    def times(self, rows: Tensor, power: float) -> Tensor:
        """Rows times a power of the covariance: -1/2 whitens them, and 1/2 undoes that."""
        along = linear(rows, self.axes) * (self.variances**power - self.rest**power)
        return linear(along, self.axes.T).add_(rows, alpha=self.rest**power)
