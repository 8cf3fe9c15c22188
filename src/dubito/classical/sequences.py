"""Users' sequences, end to end in one array."""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from dubito.classical.arrays import Array, numbers, table


class Sequences(NamedTuple):
    values: Array  # (steps, columns), one sequence after another
    bounds: Array  # sequence s is values[bounds[s] : bounds[s + 1]]
    listed: bool  # whether they came as a list, so that results go back as one

    def split(self, rows: Array) -> Any:
        return np.split(rows, self.bounds[1:-1]) if self.listed else rows

    def single(self, purpose: str) -> "Sequences":
        if len(self.bounds) > 2:
            raise ValueError(f"`{purpose}` takes one sequence, got {len(self.bounds) - 1}.")
        return self


def boundaries(lengths: Any, steps: int) -> Array:
    if lengths is None:
        return np.array([0, steps])
    sizes = numbers(lengths, "lengths").ravel()
    if sizes.sum() != steps or sizes.min() < 1 or (sizes % 1).any():
        raise ValueError(
            f"Each sequence needs a whole number of steps, at least one, and {steps} in all; "
            f"got the lengths {sizes[:8]}, which sum to {sizes.sum()}."
        )
    return np.concatenate([[0], sizes.cumsum()]).astype(np.int64)


def check_dates(x: Any, seasonal: bool = False) -> None:
    """Rows are steps, so dates in a pandas index must rise, and for a season leave none out."""
    if (ticks := getattr(getattr(x, "index", None), "asi8", None)) is None or len(ticks) < 2:
        return
    dates, gaps = x.index, np.diff(ticks)
    if (gaps < 0).any():
        row = (gaps < 0).argmax()
        raise ValueError(
            f"The dates go back from {dates[row]} to {dates[row + 1]}, but rows are read as steps "
            "in time. Call `sort_index()` first."
        )
    regular = dates.dtype.kind == "M" and dates.freq is not None  # as business days are
    # Months differ in length by a ninth at most.
    if seasonal and gaps.max() > 1.25 * gaps.min() and not regular:
        row = (gaps if gaps.min() else -gaps).argmax()
        raise ValueError(
            f"The dates are uneven: {dates[row]} is followed by {dates[row + 1]}, which would put "
            "the season out of step. Give each step one row, with NaN where it is missing, as "
            '`y.asfreq("D")` does ("B" for business days, "MS" for months); or give '
            "`y.to_numpy()` to take the rows as they are."
        )


def sequences(
    x: Any, lengths: Any = None, columns: int | None = None, seasonal: bool = False
) -> Sequences:
    """From one array, which `lengths` may cut up, or from a list of arrays."""
    nested = isinstance(x, list | tuple) and len(x) > 0 and np.ndim(x[0]) > 0
    if nested and isinstance(x[0], list | tuple) and np.ndim(x[0]) == 1:
        widths = {len(item) for item in x}
        nested = lengths is None and len(widths) > 1
        if lengths is None and not nested and widths != {1}:
            raise ValueError(
                "A list of lists of one length could be steps or sequences. Give a NumPy array "
                "of (steps, columns), or a list with one NumPy array for each sequence."
            )
    if listed := nested or getattr(x, "ndim", 0) == 3:
        if lengths is not None:
            raise ValueError("Give a list of sequences, or one array with `lengths`, but not both.")
        for part in x:
            check_dates(part, seasonal)
        parts = [numbers(part, "Each sequence") for part in x]
        if len(shapes := {part.shape[1:] for part in parts}) > 1:
            raise ValueError(f"The sequences' steps differ in shape: {sorted(shapes)}.")
        x, lengths = np.concatenate(parts), [len(part) for part in parts]
    values = table(x, "The data", columns)
    bounds = boundaries(lengths, len(values))
    if hasattr(x, "iloc") and hasattr(x.index, "asi8"):
        for start, stop in pairwise(bounds):
            check_dates(x.iloc[start:stop], seasonal)
    return Sequences(values, bounds, listed)
