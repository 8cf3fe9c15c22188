"""Labelled rows, as batches."""

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from dubito.core.inputs import (
    Inputs,
    input_form,
    map_inputs,
    row_tensors,
    take_rows,
)
from dubito.core.randomness import stream

SAMPLE_ROWS = 1024


@dataclass(frozen=True)
class Batch:
    """The rows `index` of some tensors, gathered only if someone reads them."""

    all_x: Inputs
    all_y: Tensor
    all_weights: Tensor | None = None
    index: Tensor | slice | None = None

    @cached_property
    def x(self) -> Inputs:
        return self._take(self.all_x)

    @cached_property
    def y(self) -> Tensor:
        return self._take(self.all_y)

    @cached_property
    def weights(self) -> Tensor | None:
        """How many times each row counts."""
        return self._take(self.all_weights)

    @property
    def rows(self) -> int:
        return len(self.index) if isinstance(self.index, Tensor) else len(self.y)

    @property
    def form(self) -> Hashable:
        """Batches of one form can be joined."""
        return input_form((self.x, self.y))

    def take(self, index: Tensor | slice) -> "Batch":
        return Batch(self.x, self.y, self.weights, index)

    def _take(self, values: Any) -> Any:
        return values if self.index is None else take_rows(values, self.index)


class Data(ABC):
    """A data set that can be gone through many times."""

    rows: int
    batch_size: int | None  # the user's own, if they gave a loader
    targets: Tensor  # of all rows; flat where their shapes differ
    sample: list[Batch]  # about SAMPLE_ROWS rows from all over the data

    @abstractmethod
    def batches(self, size: int, shuffle: int | None = None) -> Iterator[Batch]:
        """One pass, shuffled by the seed `shuffle`. A user's loader keeps its size and order."""

    @property
    def generators(self) -> list[torch.Generator]:
        """The user's own, if a pass draws from any."""
        return []

    def repeats(self) -> bool:
        """Whether every pass gives the same rows, as far as a few of them tell."""
        return True

    def count_batches(self, size: int) -> int:
        return math.ceil(self.rows / size)

    def split(self, share: float, seed: int) -> "tuple[Data, Data] | None":
        """Most of the rows, and a random share held out. None if they cannot be picked apart."""
        held = min(SAMPLE_ROWS, round(share * self.rows))
        order = torch.randperm(self.rows, generator=stream(seed, "split"))
        if not held or (kept := self.subset(order[held:])) is None:
            return None
        return kept, self.subset(order[:held]) or kept

    def subset(self, rows: Tensor) -> "Data | None":
        return None


class TensorData(Data):
    """Rows held in memory."""

    def __init__(
        self, x: Inputs, y: Tensor, weights: Tensor | None = None, batch_size: int | None = None
    ) -> None:
        self.whole = Batch(x, y, weights)
        self.rows, self.batch_size, self.targets = len(y), batch_size, y
        chosen = torch.randperm(self.rows, generator=stream(0, "sample"))[:SAMPLE_ROWS]
        self.sample = [self.whole.take(part) for part in chosen.split(batch_size or SAMPLE_ROWS)]

    @classmethod
    def joined(cls, parts: Sequence[Batch], batch_size: int | None) -> "TensorData":
        each = (row_tensors((*row_tensors(part.x), part.y, part.weights)) for part in parts)
        columns = map(torch.cat, zip(*each, strict=True))
        x = map_inputs(lambda _: next(columns), parts[0].x)
        return cls(x, next(columns), next(columns, None), batch_size)

    def batches(self, size: int, shuffle: int | None = None) -> Iterator[Batch]:
        if size >= self.rows:
            return iter([self.whole])
        if shuffle is None:
            return (self.whole.take(slice(i, i + size)) for i in range(0, self.rows, size))
        order = torch.randperm(self.rows, generator=stream(shuffle))
        order = order.to(self.targets.device, non_blocking=True)
        # Even sizes: a last batch of one row would be all noise, and breaks batch norm.
        return (self.whole.take(part) for part in order.tensor_split(self.count_batches(size)))

    def subset(self, rows: Tensor) -> "TensorData":
        part = self.whole.take(rows)
        return TensorData(part.x, part.y, part.weights, self.batch_size)
