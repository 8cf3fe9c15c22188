"""Checks that turn users' data and parameters into float64 arrays."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.special import xlogy

Array = NDArray[Any]


class Scratch(dict[str, Array]):
    """Arrays that one iteration leaves to the next. Fresh memory costs as much as a recursion."""

    def array(self, name: str, *shape: int) -> Array:
        if name not in self or self[name].shape != shape:
            self[name] = np.empty(shape)
        return self[name]


def numbers(value: Any, name: str) -> Array:
    """An array of numbers in its own type. Masked entries and None become NaN."""
    if type(value) is np.ndarray and value.dtype.kind in "biuf":
        return value
    if sparse.issparse(value):
        raise TypeError(f"{name} must be dense, got a sparse matrix. Call `toarray()` on it.")
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = value.double() if value.is_floating_point() else value
    if np.ma.isMaskedArray(value):
        value = np.ma.filled(value.astype(float), np.nan)
    array = np.asarray(value)
    if array.dtype.kind in "biuf":
        return array
    if array.dtype.kind == "O":
        try:
            # A frame knows how to convert its own marks for missing values.
            return np.asarray((value if hasattr(value, "astype") else array).astype(float))
        except (TypeError, ValueError):
            pass
    kinds = dict(value.dtypes).items() if hasattr(value, "set_index") else ()
    if dates := [column for column, kind in kinds if getattr(kind, "kind", "") == "M"]:
        raise TypeError(
            f"{name} must hold real numbers, but the column {dates[0]!r} holds dates. Make it the "
            f"index, with `set_index({dates[0]!r})`."
        )
    raise TypeError(f"{name} must hold real numbers, got {array.dtype}. Encode them as numbers.")


def check_shape(array: Array, name: str, shape: tuple[int, ...]) -> None:
    if array.shape != shape:
        raise ValueError(f"{name} must have the shape {shape}, got {array.shape}.")


def finite(value: Any, name: str, shape: tuple[int, ...] | None = None) -> Array:
    """A copy of a parameter."""
    array = np.array(numbers(value, name), dtype=float, order="C")
    if shape is not None:
        check_shape(array, name, shape)
    if np.count_nonzero(np.isfinite(array)) < array.size:
        raise ValueError(f"{name} holds {array[~np.isfinite(array)][0]}. Give finite numbers.")
    return array


def probabilities(value: Any, name: str, shape: tuple[int, ...]) -> Array:
    array = finite(value, name, shape)
    totals = array.sum(-1, keepdims=True)
    if np.count_nonzero(array < 0) or any(abs(t - 1) > 1e-5 for t in totals.ravel().tolist()):
        raise ValueError(
            f"{name} must hold probabilities that sum to 1 along the last axis, but its least "
            f"entry is {array.min():g} and its sums are {totals.ravel()[:8]}."
        )
    return array / totals


def log(values: Array) -> Array:
    """The logarithm, where that of zero is no cause for a warning."""
    return xlogy(1.0, values)


def table(value: Any, name: str, columns: int | None = None, missing: bool = True) -> Array:
    """(rows, columns), from that shape or from (rows,). Whole numbers keep their type."""
    array = numbers(value, name)
    if array.ndim not in (1, 2) or array.size == 0:
        raise ValueError(
            f"{name} must have the shape (rows,) or (rows, columns) and not be empty; "
            f"got {array.shape}."
        )
    array = array.reshape(len(array), -1)
    if columns is not None and array.shape[1] != columns:
        raise ValueError(f"{name} has {array.shape[1]} columns, but the model has {columns}.")
    if array.dtype.kind != "f":
        return array
    array = array.astype(float, copy=False)
    if not (array.max() < 1e150 and array.min() > -1e150):  # Larger ones have no finite square.
        bad = (abs(array) >= 1e150) | (np.isnan(array) & (not missing))
        if bad.any():
            row, column = np.argwhere(bad)[0]
            remedy = "Mark a missing value with NaN" if missing else "Remove the row or fill it in"
            raise ValueError(f"{name} holds {array[row, column]:g} in row {row}. {remedy}.")
    return array


def missing_patterns(missing: Array) -> list[tuple[Array, Array]]:
    """Rows grouped by what they lack, as pairs of row numbers and a mask of the columns seen."""
    packed = np.packbits(missing, axis=1)
    order = np.lexsort(packed.T)
    changes = np.flatnonzero((packed[order[1:]] != packed[order[:-1]]).any(1)) + 1
    return [(rows, ~missing[rows[0]]) for rows in np.split(order, changes)]
