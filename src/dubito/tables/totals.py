"""Whether a row sums up others. Its label cannot say: Total is a company, Average a grade."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import pyarrow as pa

from dubito.tables.frames import as_frame
from dubito.tables.numerals import read_numerals

_ROUNDING = 0.005  # of a sum, whose terms may be shown with fewer digits than were added


def is_total(table: pa.Table, row: int, body: np.ndarray) -> bool:
    """Whether any number of the row is the sum of the `body` rows' numbers."""
    return any(
        np.count_nonzero(terms := np.nan_to_num(values[body])) > 1
        and _agree(values[row], terms.sum())
        for readings in _numbers(table)
        for values in readings
    )


def count_averages(table: pa.Table, row: int, body: np.ndarray, median: bool) -> int:
    """How many numbers of the row are the mean or the median of the `body` rows' numbers."""

    def is_average(values: np.ndarray) -> bool:
        if np.isnan(own := values[row]) or not len(
            terms := values[body][np.isfinite(values[body])]
        ):
            return False
        digits = next((digits for digits in range(6) if round(own, digits) == own), 6)
        return abs(own - (np.median(terms) if median else terms.mean())) <= 0.51 * 10.0**-digits

    return sum(any(map(is_average, readings)) for readings in _numbers(table))


def are_subtotals(table: pa.Table, marked: np.ndarray) -> bool:
    """Whether, in some column, most marked rows hold the sum of the rows since the last one."""
    for readings in _numbers(table):
        for values in readings:
            terms = np.nan_to_num(values[: marked[-1] + 1])
            terms[marked] = 0
            sums = np.add.reduceat(terms, np.r_[0, marked[:-1] + 1])
            if _agree(values[marked], sums).mean() > 0.5:
                return True
    return False


def _agree(written: np.ndarray, sums: np.ndarray) -> np.ndarray:
    return np.abs(written - sums) < _ROUNDING * np.abs(sums)


def _numbers(table: pa.Table) -> Iterator[list[np.ndarray]]:
    """Each column under either decimal mark, as the user's choice is not known yet."""
    frames = [as_frame(table, decimal=mark) for mark in ".,"]
    for index in range(table.num_columns):
        with suppress(ValueError):  # reported if the column is used
            yield [read_numerals(frame.pick([index])).values for frame in frames]
