"""A user's network as the first stage of a kernel, guarded against feature collapse.

A network trained for the evidence maps far-off inputs onto the training rows' features, and the
process is then sure of itself there (van Amersfoort et al. 2021). Their remedy constrains the
network's layers. Here the network is left free, and the kernel is multiplied by a fixed, broad one
on the inputs themselves. Whatever the network learns, two inputs are correlated no more than that.
"""

import dataclasses
from dataclasses import dataclass
from typing import Any, final

import torch
from torch import Tensor, nn

from dubito.core.inputs import Inputs, count_rows, row_tensors, take_rows
from dubito.core.network import Network, Statistics
from dubito.core.posterior import Evidence
from dubito.core.storage import saved
from dubito.gp.kernels import Kernel, Matern
from dubito.gp.kernels.sample import Sample
from dubito.gp.paths import normal
from dubito.gp.posterior import Latent, Paths
from dubito.gp.problem import Problem

_GUARD_WIDTH = 64  # more inputs are projected at random to so many, which keeps their distances


class _Through(torch.autograd.Function):
    """Activation checkpointing calls the module again in the backward pass, so that has to be run
    with the same weights bound."""

    @staticmethod
    def forward(
        context: Any,
        weights: Tensor,
        network: Network,
        x: Inputs,
        statistics: Statistics,
        mode: bool,
    ) -> Tensor:
        leaves = [part.requires_grad_() for part in network.unflatten(weights.detach())]
        with torch.enable_grad(), network.bound(leaves, statistics, mode):
            outputs = network.call(x)
        context.kept = network, leaves, statistics, mode, outputs
        return outputs.detach()

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        network, leaves, statistics, mode, outputs = context.kept
        with torch.enable_grad(), network.bound(leaves, statistics, mode):
            outputs.backward(grad)
        grads = [torch.zeros_like(part) if part.grad is None else part.grad for part in leaves]
        return torch.cat([part.flatten().to(network.dtype) for part in grads]), *(None,) * 4


def _numbers(x: Inputs) -> Tensor | None:
    """The floating-point inputs side by side. Token numbers have no distances."""
    parts = [t.reshape(len(t), -1).double() for t in row_tensors(x) if t.is_floating_point()]
    return torch.cat(parts, 1) if parts else None


@saved
@final
@dataclass(frozen=True, eq=False)
class FeatureMap:
    """The network's outputs, followed by the guard's view of the inputs."""

    network: Network
    weights: Tensor
    statistics: dict[str, Tensor]
    center: Tensor | None = None
    lengthscale: Tensor | None = None
    projection: Tensor | None = None

    @classmethod
    def of(cls, module: nn.Module, rows: Problem, guard: float | None) -> "FeatureMap":
        example = take_rows(rows.x, slice(64))
        network = Network(module, None, example, rows.y.device)
        network.trace(example)
        network = network.for_training(example)
        statistics = {name: value.clone() for name, value in network.statistics.items()}
        plain = cls(network, network.weights, statistics)
        if guard is None or (numbers := _numbers(rows.x)) is None:
            return plain
        projection = None
        if numbers.shape[1] > _GUARD_WIDTH:
            shape = (numbers.shape[1], _GUARD_WIDTH)
            projection = normal(shape, numbers, rows.seed, "guard") / _GUARD_WIDTH**0.5
        return dataclasses.replace(
            plain,
            center=numbers.mean(0),
            lengthscale=guard * Sample(numbers).lengthscale,
            projection=projection,
        )

    def guarded(self, kernel: Kernel, width: int) -> Kernel:
        """The kernel for features of this width."""
        if self.center is None:
            return kernel
        own = width - min(len(self.center), _GUARD_WIDTH)
        guard = Matern(1.0, 1.0, fixed=("lengthscale", "variance"))
        return kernel.on(*range(own)) * guard.on(*range(own, width))

    def at(self, weights: Tensor, statistics: Statistics | None = None) -> "FeatureMap":
        own = self.statistics if statistics is None else dict(statistics)
        return dataclasses.replace(self, weights=weights.to(self.network.dtype), statistics=own)

    def __call__(self, x: Inputs, training: bool = False) -> Tensor:
        if self.weights.requires_grad and torch.is_grad_enabled():
            outputs = _Through.apply(self.weights, self.network, x, self.statistics, training)
        else:
            size, parts = self.network.block_rows(x), []
            with self.network.bound(
                self.network.unflatten(self.weights), self.statistics, training
            ):
                for first in range(0, count_rows(x), size):
                    parts.append(self.network.call(take_rows(x, slice(first, first + size))))
            outputs = torch.cat(parts)
        features = outputs.reshape(len(outputs), -1).double()
        if self.center is None or self.lengthscale is None or (numbers := _numbers(x)) is None:
            return features
        if numbers.shape[1] != len(self.center):
            raise ValueError(
                f"Each row has {numbers.shape[1]} numbers, and had {len(self.center)} in training. "
                "Give inputs of the same shape, or fit with guard=None."
            )
        seen = (numbers - self.center) / self.lengthscale
        return torch.cat([features, seen if self.projection is None else seen @ self.projection], 1)


@saved
@final
@dataclass(frozen=True, eq=False)
class DeepKernelLatent(Latent):
    """A process on a network's features. If that is exact, it holds the training rows' features,
    the guard's view of the inputs among them."""

    features: FeatureMap
    inner: Latent

    @property
    def kernel(self) -> Kernel:
        return self.inner.kernel

    @property
    def evidence(self) -> Evidence | None:
        return self.inner.evidence

    @property
    def jitter(self) -> float:
        return getattr(self.inner, "jitter", 0.0)

    @property
    def block_rows(self) -> int:
        return self.inner.block_rows

    def moments(self, x: Inputs) -> tuple[Tensor, Tensor]:
        return self.inner.moments(self.features(x))

    def paths(self, n: int, seed: int) -> Paths:
        inner = self.inner.paths(n, seed)
        return lambda x: inner(self.features(x))

    def updated(self, more: Problem) -> "DeepKernelLatent":
        """The network stays as it is."""
        inner = self.inner.updated(more.replace(x=self.features(more.x)))
        return DeepKernelLatent(self.features, inner)
