"""Layers with weights, and those that rearrange positions.

Weights are standard normal, and multiplied by √(weight_variance / fan-in); biases likewise by
√bias_variance. The tangent kernel is with respect to the standard ones (Jacot et al. 2018).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import final

import torch
from torch import Tensor

from dubito.core.errors import check_nonnegative, check_positive, require_count
from dubito.core.storage import saved
from dubito.gp.infinite.signal import Layer, Signal, checked_layers, propagate


@dataclass(frozen=True)
class Affine(Layer):
    weight_variance: float = 2.0
    bias_variance: float = 0.1

    def __post_init__(self) -> None:
        check_positive("weight_variance", self.weight_variance)
        check_nonnegative("bias_variance", self.bias_variance)

    def propagate(self, signal: Signal) -> Signal:
        nngp = (signal.nngp * self.weight_variance).add_(self.bias_variance)
        ntk = None if signal.ntk is None else nngp.add(signal.ntk, alpha=self.weight_variance)
        return signal.replace(nngp=nngp, ntk=ntk, gaussian=True)


@saved
@final
@dataclass(frozen=True)
class Dense(Affine):
    """Across the channels, at each position alone. A weight has the variance `weight_variance` over
    the fan-in, and a bias has `bias_variance`."""


@saved
@final
@dataclass(frozen=True)
class Conv(Affine):
    """Over every axis of positions, with `size // 2` zeros of padding (Novak et al. 2019), at every
    `stride`-th place. `weight_variance` and `bias_variance` are as for `Dense`."""

    size: int = 3
    stride: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count("size", self.size)
        require_count("stride", self.stride)
        self.require(self.size % 2, f"takes an odd size, got {self.size}")

    def propagate(self, signal: Signal) -> Signal:
        self.require(signal.axes, "needs inputs with positions, (rows, channels, *positions)")

        def window_means(values: Tensor) -> Tensor:
            """A weight meets both inputs at the same offset, so windows run along diagonals."""
            for axis, length in enumerate(signal.positions):
                total, reach = values.clone(), min(self.size // 2, length - 1)
                for offset in (k for k in range(-reach, reach + 1) if k):
                    target, source = total, values
                    for dimension in signal.dimensions(axis):
                        target = target.narrow(dimension, max(0, -offset), length - abs(offset))
                        source = source.narrow(dimension, max(0, offset), length - abs(offset))
                    target += source
                values = total
            kept = (slice(None),) * 2 + (slice(None, None, self.stride),) * (values.ndim - 2)
            return values[kept].div_(self.size**signal.axes)

        return super().propagate(signal.map(window_means))


@saved
@final
@dataclass(frozen=True)
class AveragePool(Layer):
    """Over windows of `size` that do not overlap. Positions left over at the end are dropped."""

    mixes_positions = True
    size: int = 2

    def __post_init__(self) -> None:
        require_count("size", self.size)

    def propagate(self, signal: Signal) -> Signal:
        enough = min(signal.positions, default=0) >= self.size
        self.require(enough, f"of size {self.size} meets the positions {signal.positions}")

        def means(values: Tensor) -> Tensor:
            for dimension in range(2, values.ndim):
                first, *others = values.unfold(dimension, self.size, self.size).unbind(-1)
                values = sum(others, first) / self.size
            return values

        return signal.map(means)


@saved
@final
@dataclass(frozen=True)
class GlobalAveragePool(Layer):
    """The mean over all positions."""

    mixes_positions = True

    def propagate(self, signal: Signal) -> Signal:
        self.require(signal.axes, "needs inputs with positions, (rows, channels, *positions)")
        return signal.map(lambda values: values.flatten(2).mean(2)).replace(axes=0, full=False)


@saved
@final
@dataclass(frozen=True)
class Flatten(Layer):
    """Every position's channels become channels of their own."""

    def propagate(self, signal: Signal) -> Signal:
        if not signal.axes:
            return signal
        flat = signal.map(lambda values: signal.same_position(values).flatten(2).mean(2))
        return flat.replace(axes=0, full=False, gaussian=False)


@saved
@final
@dataclass(frozen=True)
class LayerNorm(Layer):
    """Across the channels, at each position alone, with no gain or bias."""

    def propagate(self, signal: Signal) -> Signal:
        self.require_gaussian(signal)
        first, second = signal.of_variances(torch.rsqrt)
        return signal.map(lambda values: values * first * second)


@saved
@final
@dataclass(frozen=True)
class Attention(Layer):
    """Self-attention whose queries and keys share their weights, and whose scores are `sharpness`
    times their inner product over the width, not its root. The scores then become each input's own
    covariances, and the limit has a closed form (Hron et al. 2020).

    Values and outputs have a matrix each, whose variances multiply to `weight_variance`.
    """

    mixes_positions = True
    sharpness: float = 1.0
    weight_variance: float = 1.0

    def __post_init__(self) -> None:
        check_positive("sharpness", self.sharpness)
        check_positive("weight_variance", self.weight_variance)

    def propagate(self, signal: Signal) -> Signal:
        self.require(signal.axes, "needs inputs with positions, (rows, channels, *positions)")
        first, second = signal.own(
            lambda: (self.sharpness * signal.square(signal.nngp)).softmax(-1)
        )
        first = self.weight_variance * first
        mixed = signal.map(
            lambda values: (first @ signal.square(values) @ second.mT).view_as(values)
        )
        ntk = None if mixed.ntk is None else mixed.ntk + 2 * mixed.nngp
        return mixed.replace(ntk=ntk, gaussian=True)


@saved
@final
@dataclass(frozen=True)
class Residual(Layer):
    """x + layers(x). The last of `layers` has weights, so that the two terms are uncorrelated."""

    layers: Sequence[Layer]

    def __post_init__(self) -> None:
        object.__setattr__(self, "layers", checked_layers(self.layers))
        last = isinstance(self.layers[-1], Affine | Attention)
        self.require(last, "needs a branch that ends in Dense, Conv or Attention")

    @property
    def needs_full(self) -> bool:
        return any(layer.needs_full for layer in self.layers)

    def propagate(self, signal: Signal) -> Signal:
        branch = propagate(self.layers, signal)
        same = branch.positions == signal.positions
        self.require(same, f"has a branch from positions {signal.positions} to {branch.positions}")
        ntk = None if signal.ntk is None or branch.ntk is None else signal.ntk + branch.ntk
        return signal.replace(nngp=signal.nngp + branch.nngp, ntk=ntk)
