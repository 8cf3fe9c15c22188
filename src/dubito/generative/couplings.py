"""Trained couplings, rearranged to take many rows quickly.

The even and the odd coordinates are kept apart, each as (coordinates, rows). Nothing is then
masked, and every operation runs along the rows, however few the columns.
"""

from collections.abc import Iterable
from typing import Any, final

import torch
from torch import Tensor

from dubito.core.flows import Coupling
from dubito.core.products import linear


@final
class _Folded:
    """A coupling's network, with tanh(a) = 2 sigmoid(2a) - 1 folded into the weights in use."""

    def __init__(self, coupling: Coupling) -> None:
        self.moved, self.limit = int(coupling.odd), coupling.limit
        self.inner = 2 * coupling.inner_weight[:, 1 - self.moved :: 2]
        self.inner_bias = 2 * coupling.inner_bias[:, None]
        weight, bias = (
            part.view(2, len(coupling.moved), -1)[:, self.moved :: 2].flatten(0, 1)
            for part in (coupling.outer_weight, coupling.outer_bias)
        )
        self.outer, self.outer_bias = 2 * weight, bias - weight.sum(1, keepdim=True)

    def terms(self, halves: list[Tensor]) -> tuple[Tensor, Tensor]:
        hidden = linear(self.inner, halves[1 - self.moved].T).add_(self.inner_bias).sigmoid_()
        shift, raw = linear(self.outer, hidden.T).add_(self.outer_bias).chunk(2)
        return shift, (raw * (2 / self.limit)).sigmoid_().sub(0.5).mul_(2 * self.limit)


@final
class Couplings:
    """Gives what a `Chain` of these couplings would, for rows of two or more columns."""

    def __init__(self, couplings: Iterable[Any]) -> None:
        self.steps = [_Folded(coupling) for coupling in couplings]

    def __call__(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Noise, with its even coordinates first, and the log determinant."""
        halves, total = _halves(rows), rows.new_zeros(len(rows))
        for step in self.steps:
            shift, log_scale = step.terms(halves)
            halves[step.moved] = torch.addcmul(shift, halves[step.moved], log_scale.exp())
            total += log_scale.sum(0)
        return torch.cat(halves).T, total

    def inverse(self, noise: Tensor) -> Tensor:
        halves, rows = _halves(noise), torch.empty_like(noise)
        for step in reversed(self.steps):
            shift, log_scale = step.terms(halves)
            halves[step.moved] = (halves[step.moved] - shift).div_(log_scale.exp())
        rows.T[::2], rows.T[1::2] = halves
        return rows


def _halves(rows: Tensor) -> list[Tensor]:
    return [rows.T[first::2].contiguous() for first in (0, 1)]
