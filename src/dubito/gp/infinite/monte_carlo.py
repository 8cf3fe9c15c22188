"""The kernels of any module, averaged over draws of its weights (Novak et al. 2019)."""

from dataclasses import dataclass
from typing import Any, Literal, Self, final

import torch
from torch import Tensor, nn

from dubito.core.errors import check_choice, check_positive, require_count
from dubito.core.initialization import redraw
from dubito.core.network import Network
from dubito.core.randomness import normal_like, stream
from dubito.core.storage import saved
from dubito.gp.kernels.kernel import Kernel, Value
from dubito.gp.kernels.sample import Sample

_MOST_GRADIENT_VALUES = 2**28


@saved
@final
@dataclass(frozen=True, eq=False)
class MonteCarlo(Kernel):
    """`variance` times the mean product of two inputs' outputs (`kind="nngp"`), or of their
    gradients (`kind="ntk"`).

    Weights that require a gradient are drawn from normals with the size that they have now, or
    with `std`. Every call makes the same draws, so this is a kernel for any number of them. That
    of outputs has rank `draws` times the outputs, so a wide last layer is worth many draws.
    A saved posterior needs the module again: `dubito.load(path, module)`.
    """

    hyperparameters = ("variance",)
    costly = True
    module: Any
    kind: Literal["nngp", "ntk"] = "nngp"
    draws: int = 64
    std: float | None = None
    seed: int = 0
    variance: Value = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.module, nn.Module | Network):
            raise TypeError(f"Expected a torch.nn.Module, got {type(self.module).__name__}.")
        check_choice("kind", self.kind, ("nngp", "ntk"))
        require_count("draws", self.draws)
        check_positive("std", self.std)

    def started(self, sample: Sample) -> Self:
        network = self.module
        if not isinstance(network, Network):
            network = Network(network, device=sample.x.device)
        kernel = self.holding(module=network, variance=sample.x.new_ones(()))
        network.trace(kernel._inputs(sample.x))
        if self.variance is not None:
            return super().started(sample).holding(module=network)
        if sample.y is None:
            return kernel
        level = kernel.diagonal(sample.x[:16]).mean()
        return kernel.holding(variance=sample.variance / level.where(level > 0, 1.0))

    def _inputs(self, x: Tensor) -> Tensor:
        """Solvers hold all inputs as floats, and an embedding wants its token numbers back."""
        first = next(
            m for m in self.module.module.modules() if any(True for _ in m.parameters(False))
        )
        tokens = isinstance(first, nn.Embedding) and bool((x == x.round()).all())
        return x.long() if tokens else x

    def _features(self, x: Tensor, draw: int) -> Tensor:
        network, generator, x = self.module, stream(self.seed, "kernel", draw), self._inputs(x)
        weights = torch.cat(
            [
                self.std * normal_like(network.weights[weight.span], generator)
                if self.std
                else redraw(weight, network.weights[weight.span], True, generator)
                for weight in network.layout
            ]
        )
        if self.kind == "nngp":
            parts = [
                network.outputs(weights[None], part)[0] for part in x.split(network.block_rows(x))
            ]
            outputs = torch.cat(parts).reshape(len(x), -1)
            return outputs.double() / outputs.shape[1] ** 0.5
        if len(x) * network.size > _MOST_GRADIENT_VALUES:
            raise ValueError(
                f"The gradients of {len(x):,} rows and {network.size:,} weights pass the limit of "
                f"{_MOST_GRADIENT_VALUES:,} values. Use fewer rows, fewer weights or kind='nngp'."
            )
        # Random signs make one gradient stand for the mean over the outputs.
        count = torch.Size(network.trace(x).output_shape).numel()
        signs = normal_like(weights.new_empty(count), generator).sign() / count**0.5
        gradients = x.new_zeros(len(x), network.size, dtype=torch.float64)
        leaves = [part.requires_grad_() for part in network.unflatten(weights)]
        with torch.enable_grad(), network.bound(leaves):
            for row, gradient in zip(x.detach().split(1), gradients, strict=True):
                (network.call(row).flatten() @ signs).backward()
                for weight, part in zip(network.layout, leaves, strict=True):
                    if part.grad is not None:
                        gradient[weight.span], part.grad = part.grad.flatten(), None
        return gradients

    def matrix(self, x1: Tensor, x2: Tensor) -> Tensor:
        total = x1.new_zeros(len(x1), len(x2))
        for draw in range(self.draws):
            first = self._features(x1, draw)
            total.addmm_(first, (first if x1 is x2 else self._features(x2, draw)).T)
        return total * (self.variance / self.draws)

    def diagonal(self, x: Tensor) -> Tensor:
        squares = (self._features(x, draw).square().sum(1) for draw in range(self.draws))
        return sum(squares, x.new_zeros(())) * (self.variance / self.draws)
