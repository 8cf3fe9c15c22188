"""The schema of a table: learned once from training rows, then used to read any rows."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, final

import numpy as np

from dubito.core.storage import saved
from dubito.tables.frames import Frame, as_frame, find_columns
from dubito.tables.kinds import (
    CategoryColumn,
    Column,
    DateColumn,
    DroppedColumn,
    NumberColumn,
    refuse_infinite,
    warn_of_strays,
)
from dubito.tables.recognition import recognize


@final
@dataclass(frozen=True, eq=False)
class Cells:
    """Rows as typed arrays. The schema says where each array column comes from."""

    numbers: np.ndarray  # float64 (N, n), NaN where missing; may be a view of the user's array
    codes: np.ndarray  # int32 (N, c), -1 for a category that training never saw

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, rows: slice | np.ndarray) -> "Cells":
        return Cells(self.numbers[rows], self.codes[rows])


@saved
@final
@dataclass(frozen=True)
class Schema:
    """How each column of a training table is read.

    >>> schema = Schema.infer({"id": [1, 2, 3, 4, 5], "area": ["1,5", "2", "?", "4", "5"]})
    >>> schema.describe()
    {'id': 'dropped: identifier', 'area': 'numbers with decimal commas'}
    >>> schema.read({"AREA": ["2,25"]}).numbers
    array([[2.25]])
    """

    columns: tuple[Column, ...]  # all of them, in the table's order
    named: bool = True

    @classmethod
    def infer(cls, frame: Any, ignore: Iterable[str] = ()) -> "Schema":
        frame = as_frame(frame)
        if len(frame) < 2:
            raise ValueError(f"The table has {len(frame)} sample(s). Fitting needs 2 rows or more.")
        ignored = set(find_columns(frame.names, [ignore] if isinstance(ignore, str) else ignore))
        columns = tuple(
            DroppedColumn(name, "ignored") if index in ignored else recognize(frame.pick([index]))
            for index, name in enumerate(frame.names)
        )
        schema = cls(columns, frame.named)
        if len(schema.dropped) == len(columns):
            reasons = [f"{name!r} ({reason})" for name, reason in schema.dropped.items()]
            raise ValueError(
                f"No column is left to predict from, after dropping {', '.join(reasons[:8])}. "
                "Add a column of numbers, dates or categories that varies."
            )
        for column in schema.numeric:
            warn_of_strays(column.name, column.strays)
        return schema

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(column.name for column in self.columns)

    @cached_property
    def numeric(self) -> tuple[NumberColumn | DateColumn, ...]:
        return tuple(c for c in self.columns if isinstance(c, NumberColumn | DateColumn))

    @cached_property
    def categorical(self) -> tuple[CategoryColumn, ...]:
        """One for each column of `Cells.codes`, with its `name`, `categories` and `counts`."""
        return tuple(c for c in self.columns if isinstance(c, CategoryColumn))

    @cached_property
    def number_sources(self) -> tuple[str, ...]:
        """For each column of `Cells.numbers`, the table's column. A date gives several, and
        the effects of categories come last."""
        own = [column.name for column in self.numeric for _ in column.outputs]
        return (
            *own,
            *(c.name for c in self.categorical if c.effects is not None for _ in c.effects.T),
        )

    @property
    def dropped(self) -> dict[str, str]:
        """The reason for each column that is not used."""
        return {c.name: c.reason for c in self.columns if isinstance(c, DroppedColumn)}

    def describe(self) -> dict[str, str]:
        """For every column, how it is read or why it was dropped."""
        return {column.name: column.describe() for column in self.columns}

    def read(self, frame: Any) -> Cells:
        """Columns match by name where both tables have names, and otherwise by position."""
        frame = self._match(as_frame(frame))
        if self._plain and (matrix := frame.matrix()) is not None:
            numbers = matrix.astype(np.float64, copy=False)
            refuse_infinite(frame, numbers)
            return Cells(numbers, np.empty((len(frame), 0), dtype=np.int32))

        numbers = np.empty((len(frame), len(self.number_sources)))
        start = 0
        for index, column in enumerate(self.numeric):
            block = column.read(frame.pick([index]))
            numbers[:, start : start + block.shape[1]] = block
            start += block.shape[1]
        codes = np.empty((len(frame), len(self.categorical)), dtype=np.int32)
        for index, category in enumerate(self.categorical):
            codes[:, index] = category.read(own := frame.pick([len(self.numeric) + index]))
            if category.effects is not None:
                places = category.rare_places(own)
                block = np.where(places[:, None] >= 0, category.effects[places], 0.0)
                numbers[:, start : start + block.shape[1]] = block
                start += block.shape[1]
        return Cells(numbers, codes)

    def legible(self, frame: Any) -> dict[str, np.ndarray]:
        """Each column in use as it was understood: numbers, dates, or the names of categories."""
        cells, columns = self.read(frame), {}
        for column in self.numeric:
            values = cells.numbers[:, self.number_sources.index(column.name)]
            if isinstance(column, NumberColumn) and column.flag:
                values = np.select([values == 1, values == 0], ["yes", "no"], "")
            elif isinstance(column, DateColumn):
                if (values[~np.isnan(values)] < 1).all():  # times of day, or long ago
                    continue
                values = np.floor(values).astype("datetime64[D]")
            columns[column.name] = values
        for category, codes in zip(self.categorical, cells.codes.T, strict=True):
            columns[category.name] = np.array([*category.categories, "(new)"], dtype=object)[codes]
        return columns

    @cached_property
    def _plain(self) -> bool:
        """Whether a matrix of numbers can be taken as it is."""
        return not self.categorical and all(
            isinstance(column, NumberColumn) and not column.percent for column in self.numeric
        )

    @cached_property
    def _used(self) -> dict[str, int]:
        """The training position of each column in use: numeric ones, then categorical ones."""
        position = {name: index for index, name in enumerate(self.names)}
        return {column.name: position[column.name] for column in self.numeric + self.categorical}

    def _match(self, frame: Frame) -> Frame:
        if self.named and frame.named:
            return frame.select(self._used)
        if len(frame.names) != len(self.columns):
            raise ValueError(
                f"X has {len(frame.names)} features, but dubito is expecting {len(self.columns)} "
                "features as input. Without names, columns must be those of training, in order."
            )
        in_order = self._plain and len(self._used) == len(self.columns)
        return frame if in_order else frame.pick(list(self._used.values()))
