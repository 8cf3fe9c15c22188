"""Parts of a structural time series, which add up to the signal (Harvey 1989).

A variance left as None is fitted, and one that is given stays fixed.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple, final

import numpy as np
from scipy.linalg import block_diag

from dubito.classical.arrays import Array
from dubito.core.errors import check_count, check_nonnegative, check_positive, require_count
from dubito.core.storage import saved

MOST_STATES = 1000


class Block(NamedTuple):
    transition: Array
    loading: Array
    noises: list[tuple[float | None, Array]]  # a variance, and a mask of the states that it drives


class Part(ABC):
    @abstractmethod
    def block(self) -> Block: ...


@saved
@final
@dataclass(frozen=True)
class Level(Part):
    """A random walk, whose steps have a `variance` that is fitted unless it is given."""

    variance: float | None = None

    def block(self) -> Block:
        return Block(np.ones((1, 1)), np.ones(1), [(self.variance, np.ones(1))])


@saved
@final
@dataclass(frozen=True)
class Trend(Part):
    """A level and its slope, each a random walk. `level_variance` and `slope_variance`, of their
    steps, are fitted unless they are given. With `level_variance=0` the trend is smooth."""

    level_variance: float | None = None
    slope_variance: float | None = None

    def block(self) -> Block:
        level, slope = np.eye(2)
        noises = [(self.level_variance, level), (self.slope_variance, slope)]
        return Block(np.array([[1.0, 1.0], [0.0, 1.0]]), level, noises)


@saved
@final
@dataclass(frozen=True)
class Seasonal(Part):
    """A pattern that repeats every `period` steps and sums to zero, up to noise.

    It has period - 1 states. With `harmonics` it is that many sinusoids of two states each, and
    the period need not be whole. The noise's `variance` is fitted unless it is given, and at zero
    the pattern never changes.
    """

    period: float
    harmonics: int | None = None
    variance: float | None = None

    def block(self) -> Block:
        check_positive("period", self.period or 0)
        check_count("harmonics", self.harmonics)
        size = 2 * self.harmonics if self.harmonics else self.period - 1
        if size > MOST_STATES:
            raise ValueError(
                f"{self} needs {size:g} states, and the limit is {MOST_STATES}. Give a few "
                "`harmonics`."
            )
        if self.harmonics is None:
            require_count("period, without `harmonics`,", self.period, least=2)
            transition = np.eye(int(size), k=-1)
            transition[0] = -1
            first = np.eye(int(size))[0]
            return Block(transition, first, [(self.variance, first)])
        if size > self.period:
            raise ValueError(f"harmonics must be at most half of the period; got {self}.")
        angles = 2 * math.pi / self.period * np.arange(1, self.harmonics + 1)
        turns = [[[c, s], [-s, c]] for c, s in zip(np.cos(angles), np.sin(angles), strict=True)]
        count = int(size) - (size == self.period)  # The fastest wave has no sine.
        loading = np.resize([1.0, 0.0], count)
        return Block(block_diag(*turns)[:count, :count], loading, [(self.variance, np.ones(count))])


def assemble(parts: object) -> tuple[Block, Array]:
    """The parts side by side, and the loading (parts, states) of each on its own."""
    if not (isinstance(parts, list | tuple) and parts and all(isinstance(p, Part) for p in parts)):
        raise TypeError(f"parts must be a list such as [Trend(), Seasonal(12)], got {parts!r}.")
    if sum(isinstance(part, Level | Trend) for part in parts) > 1:
        raise ValueError("No data can tell two levels apart, and Trend has one. Keep only one.")
    blocks = [part.block() for part in parts]
    loadings = block_diag(*(block.loading for block in blocks))
    noises, before = [], 0
    for block in blocks:
        for variance, mask in block.noises:
            check_nonnegative("A part's variance", 0 if variance is None else variance)
            noises.append(
                (variance, np.pad(mask, (before, loadings.shape[1] - before - len(mask))))
            )
        before += len(block.loading)
    return Block(block_diag(*(b.transition for b in blocks)), loadings.sum(0), noises), loadings
