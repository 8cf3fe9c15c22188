"""The column to predict: numbers or class labels."""

import re
import warnings
from dataclasses import dataclass
from typing import Any, final

import numpy as np

from dubito.tables.cells import Lookup, count_labels, distinct, group_spellings, is_missing, is_text
from dubito.tables.frames import Frame, as_column, quote
from dubito.tables.kinds import refuse_infinite, refuse_unreadable, stray_words, warn_of_strays
from dubito.tables.numerals import holds_numbers, read_numerals, share_of_numbers
from dubito.tables.recognition import sample

MAX_CLASSES = 1_000
TASKS = ("regression", "classification")


@final
@dataclass(frozen=True, eq=False)
class Target:
    name: str
    task: str  # one of TASKS
    reason: str  # why that task, in words
    present: np.ndarray  # bool (N,): the rows that have a target
    values: np.ndarray  # for those rows only: float64 numbers, or int64 indices into `classes`
    classes: np.ndarray | None = None  # sorted, with the user's own values and type


@final
@dataclass(frozen=True, eq=False)
class Targets:
    """One column of classes, or any number of columns of numbers."""

    first: Target
    present: np.ndarray  # bool (N,): the rows that have every target
    values: np.ndarray  # (those rows, targets)

    @classmethod
    def read(cls, y: Frame, task: str | None) -> "Targets":
        if len(y.names) > 1 and task == "classification":
            raise ValueError(
                "Several targets must all be numbers. Fit each class column by itself."
            )
        task = "regression" if len(y.names) > 1 else task
        each = [read_target(y.pick([index]), task) for index in range(len(y.names))]
        present = np.logical_and.reduce([target.present for target in each])
        return cls(each[0], present, np.stack([t.values[present[t.present]] for t in each], 1))


def read_target(column: Any, task: str | None = None) -> Target:
    """Read training targets from a series, an array, a list or a frame of one column.

    >>> target = read_target(["spam", "ham", None, "Spam ", "spam"])
    >>> target.task, target.classes.tolist(), target.values.tolist()
    ('classification', ['ham', 'spam'], [1, 0, 1, 1])
    """
    if task not in (None, *TASKS):
        raise ValueError(f"task must be 'regression' or 'classification', got {task!r}.")
    frame = as_column(column)
    name = frame.names[0]
    reason = "as asked"
    if task is None:
        task, reason = _choose_task(frame)
    classes = None
    if task == "regression":
        values = read_numbers(frame)
        present = ~np.isnan(values)
    else:
        classes, values = _read_classes(frame, column)
        present = values >= 0
    values = values[present]
    if not len(values):
        raise ValueError(f"The target {name!r} is empty: all {len(frame):,} rows lack a value.")
    if values.min() == values.max():
        only = values[0].item() if classes is None else classes.tolist()[0]
        raise ValueError(
            f"The target {name!r} has only one {'value' if classes is None else 'class'}, "
            f"{only!r}, in {len(values):,} sample(s). Add rows with other values."
        )
    return Target(name, task, reason, present, values, classes)


def read_numbers(column: Any, name: str = "y") -> np.ndarray:
    """Read test targets or weights as float64 (N,), NaN where missing."""
    frame = as_column(column, name)
    values, unreadable, _ = read_numerals(frame)
    # A few words such as "pending" mean that there is no value yet. "<5" or "1O" hide one.
    strays = stray_words(frame, unreadable) if unreadable.sum() <= 0.1 * len(frame) else ()
    strays = tuple(word for word in strays if not re.search(r"\d", word))
    refuse_unreadable(frame, unreadable, strays, "a number")
    warn_of_strays(frame.names[0], strays)
    refuse_infinite(frame, values[:, None])
    return values


def encode_labels(column: Any, classes: np.ndarray) -> np.ndarray:
    """Map labels to int64 indices into `classes`, -1 where missing. Unseen ones are refused."""
    frame = as_column(column)
    known = classes.tolist()
    lookup = Lookup(known, range(len(known)))
    labels, index = distinct(frame.column())
    codes = np.array([lookup.find(label) for label in labels], dtype=np.int64)
    missing = np.array([is_missing(label) for label in labels], dtype=bool)
    if (unseen := ((codes < 0) & ~missing)[index]).any():
        raise ValueError(
            f"{frame.locate(int(unseen.argmax()))}, a class that training never saw. The classes "
            f"are {quote(known)}. Leave such rows out, or fit again with some of them."
        )
    return codes[index]


def _choose_task(frame: Frame) -> tuple[str, str]:
    if is_text(frame.column()):
        text = sample(frame)
        share = share_of_numbers(text) if len(text) else 0
        # Many different numbers with a few words among them are numbers with mistakes.
        if share < 0.5 or (share < 1 and len(text.unique()) <= 10):
            return "classification", "its values are text"
    elif not holds_numbers(frame.column()):
        raise ValueError(
            f"The target {frame.names[0]!r} holds {frame.column().type}. "
            "Turn it into numbers or class labels."
        )
    numbers = read_numbers(frame)
    values, counts = np.unique(numbers[~np.isnan(numbers)], return_counts=True)
    if len(values) == 2:
        return "classification", "it has two values"
    numbered = 2 < len(values) <= 20 and values[0] in (0, 1) and (np.diff(values) == 1).all()
    # Counts also start at 0 or 1, but thin out towards their largest values.
    if numbered and counts.min() >= 3 and counts[-1] >= 0.1 * counts.max():
        return "classification", f"its values are the whole numbers {values[0]:g} to {values[-1]:g}"
    return "regression", f"it holds {len(values):,} different numbers"


def _read_classes(frame: Frame, original: Any) -> tuple[np.ndarray, np.ndarray]:
    name, cells = frame.names[0], frame.column()
    if holds_numbers(cells):
        numbers = read_numbers(frame)
        fractions = np.unique(numbers[numbers % 1 > 0])
        if len(fractions) > 2:
            raise ValueError(
                f"Unknown label type: the target {name!r} is continuous, with values such as "
                f"{fractions[0]:g}. Use regression, or turn it into classes."
            )
    counts, labels, index = count_labels(frame)
    if len(counts) > MAX_CLASSES:
        raise ValueError(
            f"The target {name!r} has {len(counts):,} different values, and the limit is "
            f"{MAX_CLASSES:,} classes. Check that it is the right column, or merge classes."
        )
    if not frame.has_nulls and "NA" in counts:
        warnings.warn(
            f"'NA' in the target {name!r} is read as a class, since the other classes look like "
            "codes. If it means missing, leave those cells empty.",
            stacklevel=3,
        )
    groups = group_spellings(counts) if is_text(cells) else [[label] for label in counts]
    groups.sort(key=lambda group: group[0])
    code = {label: number for number, group in enumerate(groups) for label in group}
    codes = np.array([code.get(label, -1) for label in labels], dtype=np.int64)[index]
    own = getattr(original, "dtype", None)
    keeps_type = isinstance(own, np.dtype) and (own.kind != "O" or is_text(cells))
    return np.array([group[0] for group in groups], dtype=own if keeps_type else None), codes
