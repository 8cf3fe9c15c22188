"""A network's inputs: a tensor, a tuple of positional arguments or a mapping of keywords."""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

Inputs = Any


def as_tensor(value: Any, name: str) -> Tensor:
    """A tensor, from anything that NumPy reads as an array of numbers."""
    if isinstance(value, Tensor):
        return value.detach()
    array = np.asarray(value)
    kinds = (
        {getattr(dtype, "kind", "O") for dtype in getattr(value, "dtypes", [None])}
        if array.ndim == 2
        else {"O"}
    )
    if array.dtype.kind == "O" and kinds <= set("biuf"):  # pandas, with truth values beside numbers
        array = value.to_numpy(float, na_value=np.nan)
    if array.dtype.kind not in "biuf":
        raise TypeError(
            f"The {name} must be numbers, got {type(value).__name__} of {array.dtype}. Encode them "
            "as numbers, or give a table to dubito.BayesianRegressor or BayesianClassifier."
        )
    if not array.flags.writeable or any(stride < 0 for stride in array.strides):
        array = array.copy()
    return torch.from_numpy(array)


def as_inputs(x: Any) -> Inputs:
    """Turn arrays into tensors, and check that all have the same number of rows."""

    def argument(value: Any, name: str | None = None) -> Any:
        if value is None or isinstance(value, bool | int | float | str):
            return value
        try:
            return as_tensor(value, "inputs")
        except TypeError:
            if name is None:
                raise
            raise TypeError(
                f"The input {name!r} does not hold numbers. Every key but 'labels' is passed to "
                "the network, so drop the key, or encode it as numbers."
            ) from None

    inputs: Inputs
    if isinstance(x, Mapping):
        inputs = {name: argument(value, name) for name, value in x.items()}
    elif isinstance(x, tuple):
        inputs = tuple(map(argument, x))
    else:
        inputs = as_tensor(x, "inputs")
    if len({len(tensor) for tensor in row_tensors(inputs)}) != 1:
        shapes = [tuple(tensor.shape) for tensor in row_tensors(inputs)]
        raise ValueError(
            f"Every input needs the same number of rows on its first axis, got shapes {shapes}."
        )
    return inputs


def row_tensors(x: Inputs) -> Iterator[Tensor]:
    """The inputs that have a row axis."""
    values = x.values() if isinstance(x, dict) else x if isinstance(x, tuple) else (x,)
    return (value for value in values if isinstance(value, Tensor) and value.ndim)


def map_inputs(function: Callable[[Tensor], Any], x: Inputs) -> Inputs:
    """Apply a function to each input that has a row axis."""
    if isinstance(x, dict):
        return {name: map_inputs(function, value) for name, value in x.items()}
    if isinstance(x, tuple):
        return tuple(map_inputs(function, value) for value in x)
    return function(x) if isinstance(x, Tensor) and x.ndim else x


def input_form(x: Inputs) -> Hashable:
    """All about some inputs but their number of rows and the values of their tensors."""
    if isinstance(x, dict):
        return tuple((name, input_form(value)) for name, value in x.items())
    if isinstance(x, tuple):
        return tuple(map(input_form, x))
    return (x.shape[1:], x.is_floating_point()) if isinstance(x, Tensor) else x


def count_rows(x: Inputs) -> int:
    return len(next(row_tensors(x)))


def take_rows(x: Inputs, rows: slice | Tensor) -> Inputs:
    if isinstance(rows, slice):
        return map_inputs(lambda tensor: tensor[rows], x)
    return map_inputs(lambda tensor: tensor.index_select(0, rows.to(tensor.device)), x)


def two_rows(x: Inputs) -> Inputs:
    """Enough to watch a pass: one row alone would lose its axis to a bare squeeze()."""
    return take_rows(x, torch.arange(2) % count_rows(x))


def check_finite(x: Inputs, name: str, where: str = "") -> None:
    if torch.compiler.is_exporting():  # a graph cannot raise
        return
    for tensor in row_tensors(x):
        # A sum allocates nothing, and is finite unless an entry is not, or it overflows.
        if not tensor.is_floating_point() or math.isfinite(tensor.sum()):
            continue
        bad = (~tensor.isfinite()).nonzero()
        if len(bad):
            value = "NaN" if tensor[tuple(bad[0])].isnan() else "infinity"
            raise ValueError(
                f"The {name} hold {value} in row {int(bad[0, 0])}{where}. "
                "Remove those rows or fill the values in."
            )


def column_names(x: Any) -> tuple[str, ...]:
    """Those of a data frame, and none for anything else."""
    return tuple(map(str, getattr(x, "column_names", getattr(x, "columns", ()))))


def check_columns(x: Any, fitted: Sequence[str]) -> None:
    """Columns are read by position, so a frame's must be those that were fitted."""
    if fitted and (names := column_names(x)) and names != tuple(fitted):
        raise ValueError(
            f"The frame has the columns {list(names)}, but the model has {list(fitted)}. "
            "Give those, in that order."
        )
