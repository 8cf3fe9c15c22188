"""The kernels of an infinitely wide network, from a description of its layers."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self, final

import torch
from torch import Tensor

from dubito.core.storage import saved
from dubito.gp.infinite.layers import Flatten
from dubito.gp.infinite.signal import Layer, Own, Signal, checked_layers, propagate
from dubito.gp.kernels.kernel import Kernel, Value
from dubito.gp.kernels.sample import Sample

_TILE_VALUES = 2**16
_MOST_VALUES = 10**11  # in all the pairs of one matrix: about an hour of a core
_MOST_PAIR_VALUES = 2**25


@dataclass(frozen=True, eq=False)
class Limit(Kernel):
    """Inputs are (rows, channels, *positions), and reach the first layer as they are, so scale them
    to about one. Only `variance`, a factor for the whole kernel, is tuned."""

    hyperparameters = ("variance",)
    costly = True
    tangent: ClassVar[bool]
    layers: Sequence[Layer]
    variance: Value = None

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "layers", checked_layers(self.layers))

    def defaults(self, sample: Sample) -> dict[str, Any]:
        if self.variance is not None or sample.y is None:
            return {"variance": 1.0}
        level = self._alone(sample.x[:16])[0].mean()
        return {"variance": sample.variance / level.where(level > 0, 1.0)}

    def started(self, sample: Sample) -> Self:
        self._alone(sample.x[:1])  # refuses a description that does not suit the inputs
        return super().started(sample)

    def diagonal(self, x: Tensor) -> Tensor:
        return self.variance * self._alone(x)[0]

    def matrix(self, x1: Tensor, x2: Tensor) -> Tensor:
        symmetric, size = x1 is x2, self._pair_values(x1)
        if len(x1) * len(x2) * size > _MOST_VALUES * (1 if x1.is_cpu else 300):
            raise ValueError(
                f"This kernel takes {size:,} values for each of {len(x1):,} x {len(x2):,} pairs, "
                "which would take hours. Use fewer rows, smaller images, or a GPU."
            )
        first = self._alone(x1)[1]
        second = first if symmetric else self._alone(x2)[1]
        side = max(1, math.isqrt(_TILE_VALUES * (1 if x1.is_cpu else 512) // size))
        matrix = x1.new_empty(len(x1), len(x2))
        for i in range(0, len(x1), side):
            for j in range(0, i + 1 if symmetric else len(x2), side):
                rows, columns = slice(i, i + side), slice(j, j + side)
                tape = (
                    (a[rows], b[columns].transpose(0, 1))
                    for a, b in zip(first, second, strict=True)
                )
                tile = self._through(x1[rows], x2[columns], lambda _, tape=tape: next(tape))  # type: ignore[misc]
                matrix[rows, columns] = tile
                if symmetric:
                    matrix[columns, rows] = tile.T
        return matrix * self.variance if self.variance.requires_grad else matrix.mul_(self.variance)

    def _alone(self, x: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Each input with itself: its variance, and all that the layers asked of it, in order."""
        variances, tapes = [], []
        for part in x.split(max(1, _TILE_VALUES // self._pair_values(x))):
            tape: list[Tensor] = []

            def own(
                function: Callable[[], Tensor], tape: list[Tensor] = tape
            ) -> tuple[Tensor, Tensor]:
                tape.append(function())
                return tape[-1], tape[-1]

            variances.append(self._through(part, None, own)[:, 0])
            tapes.append(tape)
        return torch.cat(variances), [torch.cat(each) for each in zip(*tapes, strict=True)]

    def _positions(self, x: Tensor) -> tuple[int, ...]:
        return () if isinstance(self.layers[0], Flatten) else tuple(x.shape[2:])

    @property
    def _full(self) -> bool:
        return any(layer.needs_full for layer in self.layers)

    def _pair_values(self, x: Tensor) -> int:
        size = math.prod(self._positions(x)) ** (1 + self._full)
        if size > _MOST_PAIR_VALUES:
            raise ValueError(
                f"Inputs of shape {tuple(x.shape[1:])} take {size:,} values for each pair, and the "
                f"limit is {_MOST_PAIR_VALUES:,}. Shrink them, or use Flatten in place of pooling."
            )
        return size

    def _through(self, x1: Tensor, x2: Tensor | None, own: Own) -> Tensor:
        """(first, second), or without x2 each input with itself, (first, 1)."""
        positions = self._positions(x1)
        full, size = self._full and bool(positions), math.prod(positions)
        a = x1.reshape(len(x1), -1, size)
        b = a[:, None] if x2 is None else x2.reshape(len(x2), -1, size)
        formula = f"icp,{'i' * (x2 is None)}jc{'pq'[full]}->ijp{'q' * full}"
        inner = torch.einsum(formula, a, b).contiguous() / a.shape[1]
        inner = inner.view(*inner.shape[:2], *positions * (1 + full))
        ntk = torch.zeros_like(inner) if self.tangent else None
        signal = propagate(self.layers, Signal(inner, ntk, len(positions), full, own))
        if signal.axes:
            raise ValueError(
                f"The last layer still has the positions {signal.positions}. End the description "
                "with Flatten() or GlobalAveragePool(), and Dense()."
            )
        return signal.nngp if signal.ntk is None else signal.ntk


@saved
@final
@dataclass(frozen=True, eq=False)
class NNGP(Limit):
    """The covariance of the untrained network's output (Neal 1996; Lee et al. 2018), so that the
    posterior is the network's Bayesian one."""

    tangent = False


@saved
@final
@dataclass(frozen=True, eq=False)
class NTK(Limit):
    """The neural tangent kernel (Jacot et al. 2018). With little noise, the posterior's mean is
    that of networks trained by gradient descent on the squared error."""

    tangent = True
