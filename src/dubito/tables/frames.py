"""One view of any table: pandas, Polars, Arrow, NumPy arrays and lists of rows."""

import difflib
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, final

import narwhals.stable.v2 as nw
import numpy as np
import pyarrow as pa

MAX_ROWS = 50_000_000
MAX_COLUMNS = 20_000
MAX_CELLS = 1_000_000_000
FROM_TEXT = b"dubito: no nulls"  # in the metadata of a table from a text file or a workbook
_COMPLEX = "Complex data not supported. Pass real and imaginary parts as columns."


@final
@dataclass(frozen=True, eq=False)
class Frame:
    """Some rows and columns of a source table. Slicing and selecting copy no cells.

    A slice remembers its source, so that a block of rows reads `1,234` as the whole column
    does, and a message can give a cell's row in the user's table.
    """

    source: np.ndarray | tuple[pa.ChunkedArray, ...]  # a matrix of numbers, or any columns
    names: tuple[str, ...]
    named: bool  # False where the names are made up: x0, x1, ...
    rows: range | np.ndarray  # in the source
    positions: Sequence[int]  # in the source
    decimal: str | None = None  # "." or ",", for numbers that could be read either way
    day_first: bool | None = None  # likewise for dates
    has_nulls: bool = True  # whether the source has a way of its own to say "missing"
    findings: dict[Any, Any] = field(default_factory=dict, repr=False)  # shared by all slices

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), len(self.names)

    def __getitem__(self, rows: slice | np.ndarray | Sequence[int]) -> "Frame":
        """Pick rows by a slice, indices or a boolean mask."""
        if isinstance(rows, slice) and rows.step in (None, 1):
            return replace(self, rows=self.rows[rows])
        own = self.rows
        own = np.arange(own.start, own.stop) if isinstance(own, range) else own
        return replace(self, rows=own[rows if isinstance(rows, slice) else np.asarray(rows)])

    def whole(self) -> "Frame":
        """The same columns, with every row of the source."""
        count = len(self.source if isinstance(self.source, np.ndarray) else self.source[0])
        return replace(self, rows=range(count))

    def pick(self, indices: Sequence[int]) -> "Frame":
        """The columns at these indices."""
        return replace(
            self,
            names=tuple(self.names[index] for index in indices),
            positions=[self.positions[index] for index in indices],
        )

    def select(self, names: Iterable[str]) -> "Frame":
        return self.pick(find_columns(self.names, names))

    def drop(self, names: Iterable[str]) -> "Frame":
        dropped = set(find_columns(self.names, names))
        return self.pick([index for index in range(len(self.names)) if index not in dropped])

    def matrix(self) -> np.ndarray | None:
        """The cells as one array, if the source is a matrix of numbers. It may be a view."""
        if not isinstance(self.source, np.ndarray):
            return None
        rows = self.rows
        block = self.source[slice(rows.start, rows.stop) if isinstance(rows, range) else rows]
        return block if isinstance(self.positions, range) else block[:, self.positions]

    def column(self, index: int = 0) -> pa.ChunkedArray:
        """One column's cells, with categoricals decoded and all text of one type."""
        position, rows = self.positions[index], self.rows
        if isinstance(self.source, np.ndarray):
            chosen = slice(rows.start, rows.stop) if isinstance(rows, range) else rows
            return _to_arrow(self.source[chosen, position])
        cells = self.source[position]
        cells = cells.slice(rows.start, len(rows)) if isinstance(rows, range) else cells.take(rows)
        if pa.types.is_dictionary(cells.type):
            cells = cells.cast(cells.type.value_type)
        if pa.types.is_large_string(cells.type) or pa.types.is_null(cells.type):
            cells = cells.cast(pa.string())
        return cells

    def is_categorical(self) -> bool:
        """Whether the user declared the first column to hold categories."""
        return not isinstance(self.source, np.ndarray) and pa.types.is_dictionary(
            self.source[self.positions[0]].type
        )

    def locate(self, row: int, index: int = 0) -> str:
        """The opening of a message about one cell. Rows count from 1, below the header."""
        value = self[row : row + 1].column(index)[0].as_py()
        return f"Column {self.names[index]!r} has {value!r:.80} in row {self.rows[row] + 1}"


def as_frame(X: Any, *, decimal: str | None = None, day_first: bool | None = None) -> Frame:
    """View a data frame, a 2-D array, a list of rows or a mapping of columns as a `Frame`.

    Args:
        X: The table.
        decimal: "." or ",", for cells such as `1,234` that the rest of their column leaves open.
        day_first: Likewise for dates such as `01/02/2024`.
    """
    if decimal not in (None, ".", ","):
        raise ValueError(f"decimal must be '.' or ',', got {decimal!r}.")
    if isinstance(X, Frame):
        frame = X
    else:
        source, names = _unpack(X)
        shape = (
            source.shape
            if isinstance(source, np.ndarray)
            else (len(source[0]) if source else 0, len(source))
        )
        check_size(*shape)
        frame = Frame(
            source,
            tuple(names or (f"x{index}" for index in range(shape[1]))),
            names is not None,
            range(shape[0]),
            range(shape[1]),
            has_nulls=not (isinstance(X, pa.Table) and FROM_TEXT in (X.schema.metadata or ())),
        )
    if decimal is None and day_first is None:
        return frame
    return replace(frame, decimal=decimal, day_first=day_first, findings={})


def as_column(values: Any, name: str = "y") -> Frame:
    """View a series, a 1-D array, a list or a table of one column as a `Frame`."""
    if isinstance(values, pa.Array | pa.ChunkedArray):
        values = {name: values}
    elif nw.dependencies.is_into_series(values):
        own = values.name
        values = {own if own and isinstance(own, str) else name: values}
    elif not (isinstance(values, Frame) or nw.dependencies.is_into_dataframe(values)):
        array = _to_array(values)
        if array.ndim == 0 or array.size != len(array):
            raise ValueError(f"{name} should be a 1d array, got one of shape {array.shape}.")
        values = {name: array.reshape(-1)}
    frame = as_frame(values)
    if frame.shape[1] != 1:
        raise ValueError(f"{name} should be a 1d array, got a table of shape {frame.shape}.")
    return frame if frame.named else replace(frame, names=(name,))


def as_columns(y: Any) -> Frame:
    """View one target or several as a `Frame`."""
    shape = y.shape if hasattr(y, "shape") else np.asarray(y).shape
    return as_frame(y) if len(shape) == 2 and shape[1] > 1 else as_column(y)


def check_size(rows: int, columns: int) -> None:
    if columns == 0:
        raise ValueError(
            f"Found a table with 0 feature(s) (shape={(rows, 0)}) while a minimum of 1 is required."
        )
    if rows > MAX_ROWS or columns > MAX_COLUMNS or rows * columns > MAX_CELLS:
        raise ValueError(
            f"The table has at least {rows:,} rows and {columns:,} columns. The limits are "
            f"{MAX_ROWS:,} rows, {MAX_COLUMNS:,} columns and {MAX_CELLS:,} cells: use a part of it."
        )


def find_columns(names: Sequence[str], wanted: Iterable[str]) -> list[int]:
    """Where each wanted name is: exactly, or else regardless of case and spacing."""
    wanted = [str(name) for name in wanted]
    exact = {name: index for index, name in enumerate(names)}
    if all(name in exact for name in wanted):
        return [exact[name] for name in wanted]
    loose: dict[str, list[int]] = {}
    taken = set(wanted)
    for index, name in enumerate(names):
        if name not in taken:
            loose.setdefault(_name_key(name), []).append(index)
    found, missing = [], []
    for name in wanted:
        matches = [exact[name]] if name in exact else loose.get(_name_key(name), [])
        if len(matches) > 1:
            raise ValueError(
                f"Column {name!r} could be any of {quote(names[index] for index in matches)}. "
                "Rename one of them to match exactly."
            )
        found += matches
        missing += [] if matches else [name]
    if missing:
        free = [name for name in names if name not in taken]
        close = difflib.get_close_matches(missing[0], free, 1) or [
            name for name in free if _name_key(name).startswith(_name_key(missing[0]))
        ]
        raise ValueError(
            f"The table has no column {quote(missing)}. "
            + (f"Did you mean {close[0]!r}? " if close else "")
            + f"Its columns are {quote(names, 15)}."
        )
    return found


def quote(values: Iterable[Any], most: int = 8) -> str:
    """List values for a message.

    >>> quote("abc", 2)
    "'a', 'b' and 1 more"
    """
    values = list(values)
    more = f" and {len(values) - most:,} more" if len(values) > most else ""
    return ", ".join(f"{value!r:.80}" for value in values[:most]) + more


def _name_key(name: str) -> str:
    return re.sub(r"[\s_\u200b\ufeff]+", "", unicodedata.normalize("NFKC", name)).casefold()


def _unpack(X: Any) -> tuple[np.ndarray | tuple[pa.ChunkedArray, ...], list[str] | None]:
    if isinstance(X, list | tuple) and X and isinstance(X[0], Mapping):
        X = {key: [row.get(key) for row in X] for key in dict.fromkeys(k for r in X for k in r)}
    source: np.ndarray | tuple[pa.ChunkedArray, ...]
    if isinstance(X, Mapping) and not hasattr(X, "toarray"):
        labels, source = list(X), tuple(_to_arrow(column) for column in X.values())
        if len({len(column) for column in source}) > 1:
            raise ValueError(f"Columns differ in length: {[len(column) for column in source]}.")
    elif isinstance(X, pa.Table | pa.RecordBatch):
        labels, source = X.column_names, tuple(_to_arrow(column) for column in X.columns)
    elif nw.dependencies.is_pandas_dataframe(X):  # Narwhals would double the cost of one row
        labels = list(X.columns)
        if set(X.dtypes) == {np.dtype(float)}:
            source = X.to_numpy()
        else:
            source = tuple(_to_arrow(c.values) for _, c in X.items())
    elif isinstance(frame := nw.from_native(X, pass_through=True), nw.DataFrame | nw.LazyFrame):
        frame = frame.collect() if isinstance(frame, nw.LazyFrame) else frame
        labels = frame.columns
        source = tuple(_to_arrow(column.to_native()) for column in frame.iter_columns())
    else:
        array = _to_array(X)
        if array.ndim == 1 and array.dtype.names:
            return _unpack({name: array[name] for name in array.dtype.names})
        if array.ndim != 2:
            raise ValueError(
                f"Expected a 2D array of rows and columns, got a {array.ndim}D one of shape "
                f"{array.shape}. Reshape your data with X.reshape(-1, 1) if it has one column, "
                "or X.reshape(1, -1) if it has one row. Rows must be of one length."
            )
        check_size(*array.shape)
        return (array if array.dtype.kind in "fiub" else tuple(map(_to_arrow, array.T))), None
    names = [str(label) for label in labels]
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise ValueError(f"Several columns are called {twice!r}. Give each its own name.")
    return source, names if any(isinstance(label, str) for label in labels) else None


def _to_array(values: Any) -> np.ndarray:
    if hasattr(values, "toarray"):
        raise TypeError("Sparse input is not supported. Pass a dense array: X.toarray().")
    if isinstance(values, np.ma.MaskedArray):
        return np.where(np.ma.getmaskarray(values), None, values.data)  # type: ignore[call-overload]
    # Left to itself, NumPy turns a list that mixes numbers and text into text.
    array = np.asarray(values, dtype=object if isinstance(values, list | tuple) else None)
    if array.dtype.kind == "c":
        raise ValueError(_COMPLEX)
    return array


def _to_arrow(values: Any) -> pa.ChunkedArray:
    if nw.dependencies.is_polars_series(values):
        values = values.to_arrow()
    if not isinstance(values, pa.Array | pa.ChunkedArray):
        dtype = getattr(values, "dtype", None)
        if getattr(dtype, "kind", None) == "c":
            raise ValueError(_COMPLEX)
        held = getattr(getattr(dtype, "categories", None), "dtype", dtype)
        if getattr(held, "name", "").startswith(("interval", "period")):  # as from pandas.cut
            values = [str(cell) for cell in values]
        try:
            values = pa.array(values, from_pandas=True)
        except (pa.ArrowException, TypeError, OverflowError):  # cells of several types
            values = pa.array([None if cell is None else str(cell) for cell in values], pa.string())
    if pa.types.is_string_view(values.type) or pa.types.is_binary(values.type):
        values = values.cast(pa.string())
    return values if isinstance(values, pa.ChunkedArray) else pa.chunked_array([values])
