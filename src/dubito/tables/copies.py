"""What weights, repeated rows and repeated targets are worth as evidence.

Ten copies of a row say that it matters ten times as much. Taken as ten measurements that happened
to agree, they would also say that there is no noise, and the intervals would collapse.
"""

import math

import numpy as np

from dubito.tables.columns import Cells

_MOST_DISTINCT = 0.8  # as a share of the rows: a few copies do little harm
_MOST_LEVELS = 50  # past which a column is a measurement
_SAMPLE = 20_000


def effective(weights: np.ndarray) -> np.ndarray:
    """Relative weights, scaled to add up to Kish's effective sample size."""
    weights = weights / weights.max()
    return weights * weights.sum() / np.square(weights).sum()


def discounted(counts: np.ndarray) -> np.ndarray:
    """As `effective`, but a few much repeated rows (all zeros, say) take nothing from the rest."""
    usual = counts.clip(max=np.quantile(counts, 0.98, method="lower"))
    return counts / usual.max() * effective(usual).max()


def ranks(values: np.ndarray) -> np.ndarray:
    """Centred, down each column, with ties sharing theirs. SciPy's are slow to import."""
    result = np.empty(values.shape)
    for at, column in enumerate(values.T):
        _, index, counts = np.unique(column, return_inverse=True, return_counts=True)
        result[:, at] = (counts.cumsum() - (counts + len(column)) / 2)[index]
    return result


def independent_share(cells: Cells, y: np.ndarray) -> float:
    """The effective number of the targets (rows, targets), as a share of them all.

    A likelihood takes their noise to be independent, so a price beside its tax would count twice.
    The noise is judged by what a line through the ranks leaves over.
    """
    step = -(-len(y) // 2000)
    x, left = (ranks(np.nan_to_num(values[::step])) for values in (cells.numbers, y))
    if 0 < 3 * x.shape[1] < len(x):
        left -= x @ np.linalg.lstsq(x, left, rcond=None)[0]
    left /= np.linalg.norm(left, axis=0).clip(min=1e-9)
    correlations = np.triu(left.T @ left, 1)
    excess = (np.square(correlations) - 1 / len(left)).clip(min=0).sum()  # over what luck gives
    return float(1 / (1 + 2 * excess / y.shape[1]))


def many_repeat(distinct: int, rows: float) -> bool:
    return distinct <= _MOST_DISTINCT * rows


def are_copies(cells: Cells, distinct: np.ndarray, inputs: np.ndarray, counts: np.ndarray) -> bool:
    """Whether many rows repeat, and chance does not explain it.

    Each of the rows `distinct` occurs `counts` times, and `inputs` has a key for every row's
    cells. Chance does explain it where equal inputs also come with other targets, or where the
    columns allow so few combinations that rows must meet.
    """
    if not many_repeat(len(counts), counts.sum()):
        return False
    _, index, targets = np.unique(inputs[distinct], return_inverse=True, return_counts=True)
    if np.average(targets[index] > 1, weights=counts - 1) > 0.5:
        return False
    sample = cells[distinct[:: -(-len(distinct) // _SAMPLE)]]
    levels = [len(np.unique(column)) for column in [*sample.numbers.T, *sample.codes.T]]
    return max(levels) > _MOST_LEVELS or math.prod(levels) > max(1000, 10 * len(targets))
