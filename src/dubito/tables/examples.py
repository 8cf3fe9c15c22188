"""The training rows of a table: read, weighted, and put in an order that ends in held-out rows."""

from dataclasses import dataclass
from typing import Any, final

import numpy as np

from dubito.conformal.ties import hash_rows, position_keys
from dubito.tables.cells import distinct, is_text
from dubito.tables.columns import Cells, Schema
from dubito.tables.copies import are_copies, discounted, effective, many_repeat
from dubito.tables.dates import holds_moments, read_moments, share_of_moments
from dubito.tables.effects import with_effects
from dubito.tables.frames import Frame, as_column
from dubito.tables.kinds import refuse_unreadable
from dubito.tables.recognition import sample
from dubito.tables.targets import Targets, read_numbers

_HELD_SHARE = 0.2
_MOST_HELD = 2000
_MOST_REPEATED = 20_000


@final
@dataclass(frozen=True, eq=False)
class Examples:
    schema: Schema
    cells: Cells
    y: np.ndarray  # class numbers (N,), or numbers (N,) or (N, targets)
    classes: np.ndarray | None
    weights: np.ndarray | None  # how many rows each counts as
    held: int  # how many rows, at the end, judge what was learned from the others
    dependent: bool  # whether those are other groups or later times
    left_out: int  # rows of the table with no target or no weight

    def __len__(self) -> int:
        return len(self.y)


def read_examples(
    X: Frame,
    y: Frame,
    task: str,
    seed: int,
    sample_weight: Any = None,
    groups: Any = None,
    times: Any = None,
) -> Examples:
    """Rows with no target or no weight are left out. Their order changes nothing."""
    check_by_row(X, y=y, sample_weight=sample_weight, groups=groups, times=times)
    if not len(X):
        raise ValueError("The table has 0 sample(s). Fitting needs 2 rows or more.")
    rows, weights = np.arange(len(X)), None
    if sample_weight is not None:
        rows, weights = _weighted_rows(read_numbers(sample_weight, "sample_weight"))
    targets = Targets.read(y if weights is None else y[rows], task)
    present, values = targets.present, targets.values
    rows, weights = rows[present], None if weights is None else weights[present]

    table = X if len(rows) == len(X) else X[rows]
    schema = Schema.infer(table)
    cells = schema.read(table)
    inputs = _hash_rows([cells.numbers, cells.codes], np.full(len(rows), seed % 2**63))
    key = content = _hash_rows([values], inputs)
    if times is not None:
        key = time_order(times)[rows]
    elif groups is not None:
        key = _hash_rows([group_codes(groups)[rows, None]], np.full(len(rows), seed % 2**63))
    order = np.lexsort((content, key))
    order, weights = _merged(order, key, content, inputs, cells, weights)
    key, dependent = key[order], groups is not None or times is not None
    if not dependent and many_repeat(len(np.unique(key)), len(key)):
        # These repeat by chance, as new rows will. Holding out whole patterns would be too harsh.
        key = position_keys(key, np.arange(len(key)))
        again = key.argsort()
        key, order, weights = key[again], order[again], weights[again]
    held = _count_held(key, "times" if times is not None else groups is not None and "groups")
    classes, values = (
        targets.first.classes,
        values[order, 0] if len(y.names) == 1 else values[order],
    )
    return Examples(
        *with_effects(schema, table[order], cells[order], values, classes is not None, weights),
        values,
        classes,
        None if (weights == 1).all() else weights,
        held,
        dependent,
        len(X) - len(rows),
    )


def check_by_row(X: Frame, **columns: Any) -> None:
    """Check the arguments that have a value for each row."""
    if columns["groups"] is not None and columns["times"] is not None:
        raise ValueError("Rows are held out by group or by time. Give one of the two.")
    for name, values in columns.items():
        column = values if isinstance(values, Frame | None) else as_column(values, name)
        if column is not None and len(column) != len(X):
            raise ValueError(
                f"X has {len(X):,} rows and {name} has {len(column):,}. They must agree."
            )


def group_codes(groups: Any) -> np.ndarray:
    return distinct(as_column(groups, "groups").column())[1]


def read_times(column: Frame) -> np.ndarray:
    """Numbers as they are and dates as seconds, NaN where missing."""
    cells = column.column()
    text = sample(column) if is_text(cells) else []
    if not holds_moments(cells) and not (len(text) and share_of_moments(text) >= 0.9):
        return read_numbers(column)
    seconds, unreadable = read_moments(column)
    refuse_unreadable(column, unreadable, (), "a date or time such as 2024-12-31")
    return seconds


def time_order(times: Any) -> np.ndarray:
    """Whole numbers that sort as the times do."""
    values = read_times(column := as_column(times, "times"))
    if (gaps := np.isnan(values)).any():
        raise ValueError(f"{column.locate(int(gaps.argmax()))}. Give every row a time.")
    return np.unique(values, return_inverse=True)[1]


def _weighted_rows(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    if not (weights >= 0).all():
        raise ValueError("sample_weight must be zero or more in every row, with none missing.")
    if not len(rows := np.flatnonzero(weights)):
        raise ValueError("Every sample weight is zero. Give some rows a weight above zero.")
    return rows, weights[rows]


def _merged(
    order: np.ndarray,
    key: np.ndarray,
    content: np.ndarray,
    inputs: np.ndarray,
    cells: Cells,
    weights: np.ndarray | None,
) -> tuple[np.ndarray, np.ndarray]:
    """The sorted rows to use, and how many rows each counts as.

    Small whole weights are the same as repeated rows. Other weights are relative, so that survey
    weights in the thousands claim no extra certainty.
    """
    weights = np.ones(len(order)) if weights is None else weights[order]
    counted = not (weights % 1).any() and weights.min() <= 10
    key, content = key[order], content[order]
    starts = np.flatnonzero(np.r_[True, (key[1:] != key[:-1]) | (content[1:] != content[:-1])])
    counts = np.add.reduceat(weights if counted else np.ones(len(order)), starts)
    if are_copies(cells, order[starts], inputs, counts):
        return order[starts], discounted(np.add.reduceat(weights, starts))
    if not counted:
        return order, effective(weights)
    if weights.sum() > _MOST_REPEATED:
        return order, weights
    return order.repeat(weights.astype(int)), np.ones(int(weights.sum()))


def _hash_rows(blocks: list[np.ndarray], keys: np.ndarray) -> np.ndarray:
    """A random key that equal rows share, so that copies are held out together."""
    for block in blocks:
        if block.size:  # every bit counts, but the sign of a zero
            keys = position_keys(keys, hash_rows(np.add(block, 0.0, order="C").view(np.float32)))
    return keys


def _count_held(keys: np.ndarray, given: str | bool) -> int:
    """About a fifth of the sorted rows, cut between two keys."""
    cuts = np.flatnonzero(keys[1:] != keys[:-1]) + 1
    if not len(cuts):
        raise ValueError(f"All rows have the same {given or 'values'}, so none can be held out.")
    wanted = (
        _HELD_SHARE * len(keys) if given == "groups" else min(_MOST_HELD, _HELD_SHARE * len(keys))
    )
    return int(len(keys) - cuts[np.abs(len(keys) - cuts - wanted).argmin()])
