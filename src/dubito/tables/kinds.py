"""What a column can be (numbers, dates, categories, or of no use), and how each is read."""

import warnings
from dataclasses import dataclass, field
from functools import cached_property
from typing import final

import numpy as np
import pyarrow as pa

from dubito.core.storage import saved
from dubito.tables.cells import FLAGS, PLACEHOLDERS, Lookup, distinct, is_missing, tidy
from dubito.tables.dates import DAY, SPREADSHEET_1970, read_moments
from dubito.tables.frames import Frame, quote
from dubito.tables.numerals import read_numerals

PERIODS = {"day": DAY, "week": 7 * DAY, "year": 365.2425 * DAY}


@saved
@final
@dataclass(frozen=True)
class NumberColumn:
    name: str
    flag: bool = False  # only 0 and 1 in training, however they were spelled
    decimal: str | None = None  # the decimal mark of the training table
    unit: str = ""
    percent: bool = False
    largest: float = 0.0  # in absolute value
    strays: tuple[str, ...] = ()  # words among the training numbers, read as missing

    @property
    def outputs(self) -> tuple[str, ...]:
        return (self.name,)

    def read(self, column: Frame) -> np.ndarray:
        """Give float64 (N, 1)."""
        values, unreadable, percent = read_numerals(column, self.decimal, self.unit)
        if self.flag and unreadable.any():
            # Another word than yes or no is like an unseen category, and says nothing.
            words, index = distinct(pa.chunked_array([tidy(column.column().cast(pa.string()))]))
            flags = np.array([FLAGS.get(word, np.nan) for word in words])
            values = np.where(unreadable, flags[index], values)
        else:
            refuse_unreadable(column, unreadable, self.strays, "a number")
        refuse_infinite(column, values[:, None])
        if percent != self.percent:
            self._check_scale(column, np.nan_to_num(np.abs(values)))
        return values[:, None]

    def _check_scale(self, column: Frame, sizes: np.ndarray) -> None:
        """`12%` is 0.12. Refuse it where training had 12, and 12 where training had `12%`."""
        largest = sizes.max(initial=0)
        if largest > 10 * self.largest if self.percent else 0 < largest < self.largest / 20:
            raise ValueError(
                f"{column.locate(int(sizes.argmax()))}, but was written "
                f"{'with' if self.percent else 'without'} % signs in training. "
                "Write it the same way here."
            )

    def describe(self) -> str:
        details = [
            "with decimal commas" if self.decimal == "," and not self.flag else "",
            f"in {self.unit}" if self.unit else "",
            "(1% is 0.01)" if self.percent else "",
        ]
        kind = " ".join(filter(None, ["yes or no" if self.flag else "numbers", *details]))
        return kind + _describe_strays(self.strays)


@saved
@final
@dataclass(frozen=True)
class DateColumn:
    """Becomes a trend in days since 1970, and a sine and cosine for each cycle."""

    name: str
    cycles: tuple[str, ...] = ()  # keys of PERIODS
    day_first: bool | None = None
    strays: tuple[str, ...] = ()
    serial: bool = False  # taken for a spreadsheet's count of days by its values alone

    @property
    def outputs(self) -> tuple[str, ...]:
        waves = [f"{cycle} {wave}" for cycle in self.cycles for wave in ("sine", "cosine")]
        return tuple(f"{self.name} ({part})" for part in ("trend", *waves))

    def read(self, column: Frame) -> np.ndarray:
        """Give float64 (N, 1 + 2 cycles)."""
        seconds, unreadable = read_moments(column, self.day_first)
        if self.serial and unreadable.any():  # it may have been a measurement after all
            numerals = read_numerals(column)
            refuse_infinite(column, numerals.values[:, None])
            seconds = np.where(unreadable, (numerals.values - SPREADSHEET_1970) * DAY, seconds)
            unreadable &= numerals.unreadable
        refuse_unreadable(column, unreadable, self.strays, "a date or time such as 2024-12-31")
        angles = [2 * np.pi * (seconds / PERIODS[cycle] % 1) for cycle in self.cycles]
        waves = [wave(angle) for angle in angles for wave in (np.sin, np.cos)]
        return np.stack([seconds / DAY, *waves], axis=1)

    def describe(self) -> str:
        order = {None: "", True: ", day first", False: ", month first"}[self.day_first]
        parts = ", ".join(["trend", *(f"time of {cycle}" for cycle in self.cycles)])
        order = " as a spreadsheet counts them" if self.serial else order
        return f"dates{order} ({parts}){_describe_strays(self.strays)}"


@saved
@final
@dataclass(frozen=True)
class CategoryColumn:
    """Codes count through `values`, then the pooled rare values, then missing cells."""

    name: str
    values: tuple[str, ...]
    counts: tuple[int, ...]  # training rows of each code
    rare: tuple[str, ...] = ()  # pooled into one code
    missing: bool = False  # whether training had missing cells
    open_ended: bool = False  # free text: all that is filled counts as rare, and none is stored
    effects: np.ndarray | None = field(default=None, compare=False)  # (rare, k), from effects.py

    @property
    def categories(self) -> tuple[str, ...]:
        """A label for each code."""
        pooled = ("(filled)",) if self.open_ended else ("(rare)",) * bool(self.rare)
        return self.values + pooled + ("(missing)",) * self.missing

    @cached_property
    def _lookup(self) -> Lookup:
        known = len(self.values)
        return Lookup(self.rare + self.values, [known] * len(self.rare) + list(range(known)))

    def read(self, column: Frame) -> np.ndarray:
        """Give int32 (N,), with -1 for what training never saw."""
        values, index = distinct(column.column())
        return np.array([self._code(value) for value in values], dtype=np.int32)[index]

    @cached_property
    def _rare_lookup(self) -> Lookup:
        return Lookup(self.rare + self.values, [*range(len(self.rare)), *[-1] * len(self.values)])

    def rare_places(self, column: Frame) -> np.ndarray:
        """Each cell's index in `rare`, or -1."""
        values, index = distinct(column.column())
        return np.array([self._rare_lookup.find(value) for value in values], dtype=int)[index]

    def _code(self, value: object) -> int:
        if self.open_ended and not is_missing(value):
            return 0
        code = self._lookup.find(value)
        if code >= 0 or not (is_missing(value) or str(value).strip().lower() in PLACEHOLDERS):
            return code
        # pandas reads the label NA as a gap.
        return len(self.counts) - 1 if self.missing else self._lookup.find("NA")

    def describe(self) -> str:
        if self.open_ended:
            return "free text (only whether it is filled is used)"
        pooled = f", and {len(self.rare):,} rare ones pooled" if self.rare else ""
        pooled += ", each with its mean target" * (self.effects is not None)
        return f"{len(self.values)} {'category' if len(self.values) == 1 else 'categories'}{pooled}"


@saved
@final
@dataclass(frozen=True)
class DroppedColumn:
    name: str
    reason: str  # identifier, constant, empty, free text, ignored, or its unreadable type

    def describe(self) -> str:
        return f"dropped: {self.reason}"


Column = NumberColumn | DateColumn | CategoryColumn | DroppedColumn


def refuse_infinite(frame: Frame, values: np.ndarray) -> None:
    """`values` (N, n) are the numbers of the frame's columns."""
    if (infinite := np.isinf(values)).any():
        row, index = np.argwhere(infinite)[0]
        raise ValueError(
            f"{frame.locate(int(row), int(index))}, which is infinite. "
            "Replace infinity with a number, or leave the cell empty."
        )


def stray_words(column: Frame, unreadable: np.ndarray) -> tuple[str, ...]:
    """The different cells, tidied, among those that could not be read."""
    if not unreadable.any():
        return ()
    return tuple(sorted(tidy(column[unreadable].column().cast(pa.string())).unique().to_pylist()))


def warn_of_strays(name: str, strays: tuple[str, ...]) -> None:
    if strays:
        warnings.warn(
            f"Column {name!r} also holds {quote(strays, 4)}. Those cells are read as missing; "
            "correct them if they stand for values.",
            stacklevel=3,
        )


def refuse_unreadable(
    column: Frame, unreadable: np.ndarray, allowed: tuple[str, ...], expected: str
) -> None:
    if not unreadable.any():
        return
    rows = np.flatnonzero(unreadable)
    cells = column[rows].column()
    words = tidy(cells).to_pylist() if pa.types.is_string(cells.type) else [None]
    known = set(allowed)
    for row, word in zip(rows, words, strict=False):
        if word not in known:
            raise ValueError(
                f"{column.locate(int(row))}, where {expected} is expected. "
                "Correct the cell, or leave it empty."
            )


def _describe_strays(strays: tuple[str, ...]) -> str:
    return f"; read as missing: {quote(strays, 4)}" if strays else ""
