"""Removing what a spreadsheet has among its data: empty rows and columns, units, totals, notes."""

import re
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dubito.tables.cells import PLACEHOLDERS, as_mask, is_text, matches
from dubito.tables.layout import is_number, name_columns
from dubito.tables.totals import are_subtotals, count_averages, is_total

_FOOT_ROWS = 12
_SUMMARY = r"(?i)^\s*(grand )?(totals?|sum|average|mean|median):?\s*$"
_SUBTOTAL = r"(?i)^\s*sub[- ]?total\b"
_REMARK = r"[*#©†(].* |[^\W\d][\w ]*: |```"


def trim(table: pa.Table, path: Path) -> pa.Table:
    """Every row that is left out gets a warning, but for empty ones around the data."""
    if not table.num_rows:
        return table
    margins = [name for name in table.column_names if re.fullmatch(r"unnamed \d+", name)]
    table = table.drop_columns([name for name in margins if _is_blank(table[name]).all()])
    unwanted = np.ones(table.num_rows, dtype=bool)
    for column in table.columns:
        if unwanted.any():
            unwanted &= _is_blank(column)
    if unwanted.all():
        return pa.table({})
    empty = unwanted.copy()
    finders: dict[str, Callable[[pa.Table, np.ndarray], np.ndarray]] = {
        "a copy of the header": _headers,
        "units": _units,
        "a subtotal": _subtotals,
        "a total or a note below the table": _foot,
    }
    for what, find in finders.items():
        found = find(table, np.flatnonzero(~unwanted))
        if 0 < len(found) < (~unwanted).sum() - 1:
            unwanted[found] = True
            warnings.warn(f"Left out {_count(found)} of {path} with {what}.", stacklevel=3)
    first, last = np.flatnonzero(~unwanted)[[0, -1]]
    if len(gaps := np.flatnonzero(empty[first:last])):  # predictions would no longer line up
        warnings.warn(f"Left out {_count(gaps)} of {path} with only empty cells.", stacklevel=3)
    # Slices copy nothing, where a filter would double the memory.
    edges = np.flatnonzero(np.diff(np.r_[True, unwanted, True])).reshape(-1, 2)
    if len(edges) > 1_000:
        return table.filter(~unwanted)
    return pa.concat_tables(table[start:stop] for start, stop in edges)


def _count(rows: np.ndarray) -> str:
    return f"{len(rows):,} rows" if len(rows) > 1 else "1 row"


def _headers(table: pa.Table, rows: np.ndarray) -> np.ndarray:
    """As where files were joined end to end, or a report has a header on each page."""
    if table.num_columns < 2 or not all(map(is_text, table.columns)):
        return rows[:0]
    if all(map(is_number, table.column_names)):  # 0, 1, 2 may be data too
        return rows[:0]
    start = table.column_names[-1].split()[0]
    near = np.flatnonzero(as_mask(pc.match_substring(table.column(-1), start)))
    for name, column in zip(table.column_names, table.columns, strict=True):
        if len(near) and not re.fullmatch(r"unnamed \d+|.* \(\d+\)", name):
            cells = column.take(near)
            same = [cell for cell in cells.unique().to_pylist() if name_columns([cell]) == [name]]
            near = near[as_mask(pc.is_in(cells, pa.array(same, pa.string())))]
    return near


def _units(table: pa.Table, rows: np.ndarray) -> np.ndarray:
    """The first row, if it has words above columns of numbers, and no data anywhere."""
    units = []
    for first, *rest in zip(*_text(table, rows[:20]), strict=True):
        rest = [cell for cell in rest if cell.lower() not in PLACEHOLDERS]
        if first.lower() in PLACEHOLDERS:
            continue
        above_numbers = bool(rest) and all(map(is_number, rest))
        if re.search(r"^\W*\d", first) or not (above_numbers or first[0] in "([-"):
            return rows[:0]
        units += [first] * above_numbers
    # One word alone may be a stray one in a row of data.
    return rows[: int(len(units) > 1 or any(unit[0] in "([%$€£°" for unit in units))]


def _subtotals(table: pa.Table, rows: np.ndarray) -> np.ndarray:
    first = table.column(0)
    marked = np.flatnonzero(matches(first, _SUBTOTAL)) if is_text(first) else rows[:0]
    if len(marked) and not are_subtotals(table, marked):
        _warn_of_kept(marked, "Subtotal")
        return rows[:0]
    return marked


def _foot(table: pa.Table, rows: np.ndarray) -> np.ndarray:
    """The last rows, from the first that starts a run of totals and notes to the end.

    Words alone in the first column could be a row with many gaps. They are a note only below a
    total or an empty row, or if they read as one: "Source: ...", "* provisional".
    """
    start, last = len(rows), rows[-_FOOT_ROWS:]
    lines = _text(table, last)
    labels = [next(filter(None, cells), "") for cells in lines]
    body = np.setdiff1d(rows, last[[bool(re.match(_SUMMARY, word)) for word in labels]], True)
    # As in a list of names with an empty target, a word alone may be how the data look.
    wide = any(any(cells[1:]) for cells in _text(table, rows[: min(20, -(-len(rows) // 2))]))
    for place, cells, word in zip(
        range(len(rows) - 1, 0, -1), reversed(lines), reversed(labels), strict=False
    ):
        others = sum(cell.lower() not in PLACEHOLDERS for cell in cells) - 1
        alone = wide and bool(cells[0]) and not any(cells[1:]) and not is_number(word)
        if re.match(_SUMMARY, word) and _is_lone(table.column(cells.index(word)), rows, word):
            summary = wide
            if others:
                summary = is_total(table, rows[place], body) or others == count_averages(
                    table, rows[place], body, median="median" in word.lower()
                )
            if not summary:
                _warn_of_kept(rows[place : place + 1], word)
                break
            start = place
        elif not alone:
            break
        elif re.match(_REMARK, word) or (" " in word and rows[place] > rows[place - 1] + 1):
            start = place
    return rows[start:]


def _is_lone(column: pa.ChunkedArray, rows: np.ndarray, word: str) -> bool:
    """Or else "Total" or "Average" is one of the column's categories."""
    return matches(column, rf"(?i)^\s*{word}\s*$")[rows].sum() == 1


def _warn_of_kept(rows: np.ndarray, word: str) -> None:
    warnings.warn(
        f"Kept {_count(rows)} with {word!r} as data, since the numbers do not sum up the rows "
        "above. Remove any such row that is a summary.",
        stacklevel=5,
    )


def _text(table: pa.Table, rows: np.ndarray) -> list[list[str]]:
    some = pa.concat_tables(table.slice(row, 1) for row in rows)
    columns = (column.to_pylist() for column in some.columns)
    return [
        ["" if c is None else str(c).strip() for c in row] for row in zip(*columns, strict=True)
    ]


def _is_blank(column: pa.ChunkedArray) -> np.ndarray:
    if not is_text(column):
        return column.is_null().to_numpy()
    return pc.equal(pc.utf8_trim(column, " \t\xa0\x1a"), "").fill_null(True).to_numpy()
