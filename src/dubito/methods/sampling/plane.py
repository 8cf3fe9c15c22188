"""A model whose weights are confined to a few directions."""

from dataclasses import dataclass
from functools import cached_property
from typing import final

import torch
from torch import Tensor

from dubito.core.data import Batch
from dubito.core.model import Model
from dubito.core.network import Statistics


@final
@dataclass(frozen=True, eq=False, kw_only=True)
class Plane(Model):
    """A model's posterior given that its weights lie on a plane. The parameters are coordinates
    along the basis, and then changes of the noise."""

    untempered: Model
    center: Tensor  # (1, whole.size)
    basis: Tensor  # (size, whole.size)

    @cached_property
    def whole(self) -> Model:
        return self.untempered.replace(temperature=self.temperature)

    @cached_property
    def size(self) -> int:
        return len(self.basis)

    @cached_property
    def plain_layers(self) -> None:
        return None

    def lift(self, theta: Tensor) -> Tensor:
        return torch.addmm(self.center, theta, self.basis)

    def value_and_grad(
        self,
        theta: Tensor,
        batch: Batch | None = None,
        statistics: Statistics | None = None,
        training: bool = False,
    ) -> tuple[Tensor, Tensor]:
        value, grad = self.whole.value_and_grad(self.lift(theta), batch, statistics, training)
        return value, grad @ self.basis.T

    def prior_curvature(self, theta: Tensor) -> Tensor:
        return self._curvature.expand_as(theta)

    @cached_property
    def _curvature(self) -> Tensor:
        return self.whole.prior_curvature(self.center) @ self.basis.square().T
