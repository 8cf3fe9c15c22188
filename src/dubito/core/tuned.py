"""Handing a dense network's model to the fused kernel."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from dubito.core.data import Batch, Data, TensorData
from dubito.core.likelihood import Likelihood
from dubito.core.network import Network
from dubito.core.prior import NormalDensity
from dubito.fused.spec import GroupedNormal, Layer

if TYPE_CHECKING:
    from dubito.fused.dense import DenseModel


@dataclass(frozen=True)
class TunedPath:
    kernel: "DenseModel"  # of the likelihood alone
    constant: float  # what it leaves out of the log likelihood of all rows

    @classmethod
    def build(
        cls, layers: list[Layer], network: Network, likelihood: Likelihood, data: Data
    ) -> "TunedPath | None":
        """None unless the rows are in memory and the kernel has a head for the likelihood."""
        if not isinstance(data, TensorData) or not (form := likelihood.head(data.targets)):
            return None
        from dubito.fused.dense import DenseModel

        head, y, change_of_units = form
        size = network.size + likelihood.noise_size
        flat = GroupedNormal(np.zeros((1, size)), np.zeros(size), np.full(size, -1), 1.0, 1.0)
        x = network.matrix(data.whole.x)
        counts = None if data.whole.weights is None else data.whole.weights.numpy()
        total = data.rows if counts is None else float(counts.sum())
        return cls(
            DenseModel(layers, head, flat, x.numpy(), y.numpy(), counts), total * change_of_units
        )

    def with_prior(self, weights: NormalDensity, noise: NormalDensity) -> "DenseModel":
        mean = torch.cat([weights.mean, noise.mean.expand(len(weights.mean), -1)], 1)
        precision = torch.cat([weights.precision, noise.precision])
        groups = np.full(len(precision), -1)
        if weights.groups is not None:
            groups[: len(weights.groups)] = weights.groups.numpy()
        prior = GroupedNormal(mean.numpy(), precision.numpy(), groups, weights.shape, weights.rate)
        return self.kernel.with_prior(prior)


def evaluate(
    kernel: "DenseModel", theta: Tensor, batch: Batch | None, scale: float, constant: float
) -> tuple[Tensor, Tensor]:
    index = None if batch is None else batch.index
    if isinstance(index, slice):
        index = torch.arange(*index.indices(kernel.rows))
    rows = None if index is None else index.numpy()
    values, grads = kernel.value_and_grad(theta.detach().numpy(), rows, scale)
    return torch.from_numpy(values + constant), torch.from_numpy(grads)
