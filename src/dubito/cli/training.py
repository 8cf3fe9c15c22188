"""Dividing a file's columns between features, targets, weights, groups and times."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from dubito.cli.options import Learning
from dubito.cli.printing import count, say
from dubito.tables.cells import count_labels, group_spellings, is_text
from dubito.tables.choices import named_likelihood
from dubito.tables.examples import read_times
from dubito.tables.frames import Frame, as_column, quote
from dubito.tables.targets import Target, Targets, read_numbers


@dataclass(frozen=True, eq=False)
class Training:
    X: Frame
    y: Frame
    targets: Targets
    set_aside: dict[str, str]  # columns that are no features, and why
    by_row: dict[str, Any]  # sample_weight, groups and times, where given

    @property
    def task(self) -> str:
        return self.targets.first.task

    def introduce(self) -> None:
        first, used = self.targets.first, len(self.targets.values)
        reason = "" if first.reason == "as asked" else f", since {first.reason}"
        say(f"Task: {first.task} of {quote(self.y.names)}{reason}.")
        if first.classes is not None:
            say(f"Classes: {quote(first.classes.tolist(), 12)}.")
        left_out = f", after leaving out {count(len(self.X) - used, 'row')} with no target"
        say(f"Rows: {used:,}{left_out if used < len(self.X) else ''}.")


def divide(frame: Frame, learning: Learning) -> Training:
    y = frame.select(learning.target)
    roles = {"ignored": learning.ignore, "weights": [learning.weight], "groups": [learning.group]}
    set_aside = {
        name: role
        for role, names in roles.items()
        for name in frame.select(name for name in names or () if name is not None).names
    }
    if twice := [name for name, uses in Counter([*y.names, *set_aside]).items() if uses > 1]:
        raise ValueError(f"The target {twice[0]!r} is named twice. Give each column one role.")
    X = frame.drop([*y.names, *set_aside])
    if not X.names:
        raise ValueError("No column is left to predict from. The table needs more than a target.")

    task = learning.task and learning.task.value
    if task is None and learning.likelihood:
        task = "classification" if named_likelihood(learning.likelihood).labels else "regression"
    targets = Targets.read(y, task)
    if (classes := targets.first.classes) is not None:
        if len(classes) > max(20, len(targets.values) / 2):
            raise ValueError(
                f"The target {y.names[0]!r} has {len(classes):,} different values in "
                f"{len(frame):,} rows, too few rows a class to learn from. Check --target."
            )
        y = _with_whole_numbers(y, targets.first)

    by_row = {}
    readers: Any = {
        "sample_weight": (learning.weight, read_numbers),
        "groups": (learning.group, _read_groups),
        "times": (learning.time, read_times),
    }
    for role, (name, read) in readers.items():
        if name is not None:
            values = read(column := frame.select([name]))
            if (gaps := np.isnan(values) & targets.present).any():
                place = column.locate(int(gaps.argmax()))
                raise ValueError(f"{place}. Give every row a value there.")
            by_row[role] = np.nan_to_num(values)
    return Training(X, y, targets, set_aside, by_row)


def _with_whole_numbers(y: Frame, target: Target) -> Frame:
    """Labels written 0, 1, 2 become integers, as a user of the saved model would expect."""
    assert target.classes is not None
    with suppress(ValueError, OverflowError):
        numbers = np.array([int(label) for label in target.classes], dtype=np.int64)
        if is_text(y.column()) and numbers.astype(str).tolist() == target.classes.tolist():
            labels = np.zeros(len(y), dtype=np.int64)
            labels[target.present] = numbers[target.values]
            return as_column(pa.array(labels, mask=~target.present), target.name)
    return y


def _read_groups(column: Frame) -> np.ndarray:
    counts, values, index = count_labels(column)
    groups = group_spellings(dict.fromkeys(counts, 1))
    code = {value: number for number, group in enumerate(groups) for value in group}
    return np.array([code.get(value, np.nan) for value in values], dtype=float)[index]
