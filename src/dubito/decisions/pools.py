"""A model's predictions for a pool of candidates: all of it in parts, or a few of its rows."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, final

import narwhals as nw
import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, SequentialSampler

from dubito.core.inputs import Inputs, check_columns, count_rows, take_rows
from dubito.core.posterior import Posterior
from dubito.core.predictive import BLOCK_VALUES, Predictive
from dubito.core.sources import input_batches
from dubito.decisions.acquisition import row_width

_PART_ROWS = 2**16


class Pool(ABC):
    @abstractmethod
    def parts(self) -> Iterator[Predictive]:
        """Of all rows, in order."""

    @abstractmethod
    def predict(self, rows: np.ndarray) -> Predictive:
        """Of these rows, which are sorted."""


def as_pool(model: Any, candidates: Any, draws: int | None) -> Pool:
    if isinstance(candidates, Iterator):
        raise TypeError(
            f"The candidates can be read only once ({type(candidates).__name__}). "
            "Give an array, a table, or a list of batches."
        )
    if isinstance(model, Posterior):
        return _InputPool(model, candidates, draws)
    if hasattr(model, "predict_distribution"):
        return _TablePool(model, candidates)
    raise TypeError(
        "Expected a posterior, or a fitted estimator such as BayesianRegressor; got "
        f"{type(model).__name__}. The model comes first, and then the candidates."
    )


@final
class _InputPool(Pool):
    def __init__(self, posterior: Posterior, candidates: Any, draws: int | None) -> None:
        indexed = isinstance(candidates, DataLoader) and candidates.batch_size is not None
        if indexed and not (
            isinstance(candidates.sampler, SequentialSampler)
            or isinstance(candidates.dataset, IterableDataset)
        ):
            raise ValueError(
                "The loader of candidates shuffles or samples its rows, so their numbers would "
                "mean nothing. Give it shuffle=False, or give its dataset."
            )
        fitted = getattr(posterior, "uncalibrated", posterior)
        check_columns(candidates, getattr(fitted, "columns", ()))
        self.posterior, self.candidates, self.draws = posterior, candidates, draws

    def parts(self) -> Iterator[Predictive]:
        size = 64  # until the size of a row's prediction is known
        for batch in input_batches(self.candidates):
            first = 0
            while first < count_rows(batch):
                part = self.posterior.predict(
                    take_rows(batch, slice(first, first + size)), self.draws
                )
                first += size
                size = max(1, min(_PART_ROWS, BLOCK_VALUES // row_width(part)))
                yield part

    def predict(self, rows: np.ndarray) -> Predictive:
        batches: list[tuple[Inputs]] = []
        first = 0
        for batch in input_batches(self.candidates):
            last = first + count_rows(batch)
            if len(own := rows[(rows >= first) & (rows < last)]):
                batches.append((take_rows(batch, torch.from_numpy(own - first)),))
            first = last
        return self.posterior.predict(batches[0][0] if len(batches) == 1 else batches, self.draws)


@final
class _TablePool(Pool):
    def __init__(self, estimator: Any, table: Any) -> None:
        self.estimator = estimator
        table = nw.from_native(table, pass_through=True)
        self.table = table.collect() if isinstance(table, nw.LazyFrame) else table

    def parts(self) -> Iterator[Predictive]:
        table = self.table
        column = next(iter(table.values()), ()) if isinstance(table, Mapping) else table
        rows = column.shape[0] if hasattr(column, "shape") else len(column)
        for first in range(0, rows, _PART_ROWS):
            yield self._predict(slice(first, first + _PART_ROWS))

    def predict(self, rows: np.ndarray) -> Predictive:
        return self._predict(rows)

    def _predict(self, rows: slice | np.ndarray) -> Predictive:
        return self.estimator.predict_distribution(_take(self.table, rows))


def _take(table: Any, rows: slice | np.ndarray) -> Any:
    if isinstance(table, Mapping):
        return {name: _take(list(column), rows) for name, column in table.items()}
    if isinstance(table, list | tuple) and not isinstance(rows, slice):
        return [table[row] for row in rows]
    return nw.to_native(table[rows], pass_through=True)
