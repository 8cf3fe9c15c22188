"""What the pooled values of a category say of the target: a postcode among thousands, say.

Each value's mean target is shrunk as a random effect is (Micci-Barreca 2001), and joins the
numbers. A training row's comes from the other folds, so that it is as noisy as a new row's will be.
"""

import dataclasses
import math

import numpy as np

from dubito.tables.columns import Cells, Schema
from dubito.tables.frames import Frame

_FOLDS = 10
_LEAST_VALUES = 10
_MOST_CLASSES = 8


def with_effects(
    schema: Schema, table: Frame, cells: Cells, y: np.ndarray, labels: bool, weights: np.ndarray
) -> tuple[Schema, Cells]:
    """Folds are runs of rows, so rows that depend on each other should be neighbours."""
    columns, blocks = list(schema.columns), []
    for column in schema.categorical:
        if len(column.rare) < _LEAST_VALUES:
            continue
        places = column.rare_places(table.select([column.name]))
        pooled = places >= 0
        values = _responses(y, labels)[pooled]
        fitted = _fit(places[pooled], values, weights[pooled], len(column.rare))
        if fitted is not None:
            columns[schema.names.index(column.name)] = dataclasses.replace(
                column, effects=fitted[0]
            )
            blocks.append(np.zeros((len(y), fitted[1].shape[1])))
            blocks[-1][pooled] = fitted[1]
    if not blocks:
        return schema, cells
    numbers = np.hstack([cells.numbers, *blocks])
    return Schema(tuple(columns), schema.named), Cells(numbers, cells.codes)


def _responses(y: np.ndarray, labels: bool) -> np.ndarray:
    """(rows, k): the commonest classes as zeros and ones, or numbers without their wildest."""
    if labels:
        ranked = np.argsort(-np.bincount(y), kind="stable")
        return np.equal.outer(y, ranked[: _MOST_CLASSES if len(ranked) > 2 else 1]).astype(float)
    y = y.reshape(len(y), -1)
    y = y.clip(*np.quantile(y, [0.005, 0.995], axis=0))
    return (y - y.min(0)) / np.ptp(y, axis=0).clip(min=np.finfo(float).tiny)


def _fit(
    places: np.ndarray, y: np.ndarray, weights: np.ndarray, size: int
) -> tuple[np.ndarray, np.ndarray] | None:
    """Each value's effects, and each row's. None unless the values differ by more than luck."""
    y = y - np.average(y, 0, weights)

    def totals(rows: np.ndarray | slice) -> np.ndarray:
        """(size, 1 + k): the weight of each value, and then its sums."""
        terms = weights[rows] * np.c_[np.ones(len(y)), y][rows].T
        return np.stack([np.bincount(places[rows], each, size) for each in terms], 1)

    # One-way analysis of variance, by moments.
    whole, used = totals(slice(None)), len(np.unique(places))
    if (spare := weights.sum() - used) < _LEAST_VALUES or used < _LEAST_VALUES:
        return None
    between = (whole[:, 1:] ** 2 / whole[:, :1].clip(min=1e-12)).sum(0)
    within = (weights @ y**2 - between).clip(min=1e-12) / spare
    ratio = between / (used - 1) / within
    if not (clear := ratio > 1 + 3 * math.sqrt(2 / used + 2 / spare)).any():
        return None
    prior_rows = weights.sum() / used / (ratio[clear] - 1)  # the noise's variance over the effects'

    def shrunk(sums: np.ndarray) -> np.ndarray:
        return sums[:, 1:][:, clear] / (sums[:, :1] + prior_rows)

    folds = np.array_split(np.arange(len(y)), _FOLDS)
    return shrunk(whole), np.vstack([shrunk(whole - totals(rows))[places[rows]] for rows in folds])
