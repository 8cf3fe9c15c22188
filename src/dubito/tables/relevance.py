"""Which columns matter to a model, and which all but give its target away."""

from typing import NamedTuple

import numpy as np
import torch

from dubito.tables.columns import Cells
from dubito.tables.copies import ranks
from dubito.tables.examples import Examples
from dubito.tables.model import TableModel

_LEAK = 0.99  # of the target's variance
_LEAK_ROWS = 20_000
_IMPORTANCE_ROWS = 500
_DRAWS = 128


class Importance(NamedTuple):
    """How far predictions move when a column is shuffled, as a root mean square: in the target's
    units, or for classes in probability. The bounds are over the posterior."""

    column: str
    importance: float
    lower: float
    upper: float


def importances(model: TableModel, cells: Cells, level: float) -> list[Importance]:
    """The most important first."""
    if len(cells) < 2:
        raise ValueError("Importance compares rows, so it needs 2 or more. Give more rows.")
    cells = cells[np.random.default_rng(0).permutation(len(cells))[:_IMPORTANCE_ROWS]]
    before = model.predict_cells([cells])
    functions = before.sample_functions(_DRAWS, seed=0)
    sources = np.array(model.schema.number_sources)
    categories = np.array([column.name for column in model.schema.categorical])
    rows = []
    for name in dict.fromkeys([*sources.tolist(), *categories.tolist()]):
        shuffled = Cells(
            np.where(np.isin(sources, name), np.roll(cells.numbers, 1, 0), cells.numbers),
            np.where(np.isin(categories, name), np.roll(cells.codes, 1, 0), cells.codes),
        )
        change = model.predict_cells([shuffled]).sample_functions(_DRAWS, seed=0) - functions
        if before.classes and not before.binary:
            change = change.abs().sum(-1) / 2
        sizes = change.double().flatten(1).square().mean(1).sqrt()
        levels = torch.tensor([0.5, (1 - level) / 2, (1 + level) / 2], dtype=sizes.dtype)
        rows.append(Importance(name, *sizes.quantile(levels).tolist()))
    return sorted(rows, key=lambda row: -row.importance)


def find_leaks(examples: Examples) -> tuple[str, ...]:
    """The columns that alone explain nearly all of a target, by their order or their few values.

    Numbers go by rank, or one wild row would be all that there is to explain.
    """
    step = -(-len(examples) // _LEAK_ROWS)
    cells, y = examples.cells[::step], examples.y[::step]
    if examples.classes is None:
        targets = [column[:, None] for column in ranks(y.reshape(len(y), -1)).T]
    else:
        targets = [np.equal.outer(y, np.bincount(y).argsort()[-20:]).astype(float)]
    names = [*examples.schema.number_sources, *(c.name for c in examples.schema.categorical)]
    columns = zip(names, [*cells.numbers.T, *cells.codes.T], strict=True)
    found = (name for name, x in columns if any(_explained(x, t) > _LEAK for t in targets))
    return tuple(dict.fromkeys(found))


def _explained(x: np.ndarray, y: np.ndarray) -> float:
    known = ~np.isnan(x)
    x, y = x[known], y[known]
    if len(x) < max(10, len(known) / 2) or not np.ptp(x) or not np.ptp(y, 0).any():
        return 0.0
    y = (y - y.mean(0)) / np.ptp(y)
    values, index, counts = np.unique(x, return_inverse=True, return_counts=True)
    if len(values) <= len(x) / 5:
        between = sum((np.bincount(index, column) ** 2 / counts).sum() for column in y.T)
    else:
        x = ranks(x[:, None])[:, 0]
        between = np.square(x @ y).sum() / (x @ x)
    return float(between / np.square(y).sum())
