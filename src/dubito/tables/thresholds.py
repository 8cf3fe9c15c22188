"""The values of a number at which the classes change, found as a decision tree finds them.

A stretch of values is cut in two where that raises the Dirichlet-multinomial evidence for its
labels by more than the choice of the place costs (after Fayyad and Irani 1993).
"""

import math

import numpy as np
import torch

_MOST_CUTS = 8
_MOST_CLASSES = 12  # the others count as one
_FITTED_ROWS = 50_000


def class_knots(numbers: np.ndarray, y: np.ndarray, weights: np.ndarray | None) -> list[np.ndarray]:
    """For each column: its ends and the values on both sides of each cut, or none with no cut."""
    rows = slice(None, None, -(-len(y) // _FITTED_ROWS))
    rank = np.argsort(-np.bincount(y), kind="stable").argsort()
    labels = rank[y[rows]].clip(max=_MOST_CLASSES)
    counts = np.ones(len(labels)) if weights is None else weights[rows]
    return [_knots(column, labels, counts) for column in numbers[rows].T]


def _knots(column: np.ndarray, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
    known = ~np.isnan(column)
    values, index = np.unique(column[known], return_inverse=True)
    if len(values) < 3:
        return values[:0]
    classes = int(y.max()) + 1
    table = np.bincount(
        (index + 1) * classes + y[known], weights[known], (len(values) + 1) * classes
    )
    below = torch.from_numpy(table.reshape(-1, classes).cumsum(0))  # (values + 1, classes)
    prior = (below[-1] + 1) / (below[-1] + 1).sum() * classes / 2

    def evidence(counts: torch.Tensor) -> torch.Tensor:
        each = ((counts + prior).lgamma() - prior.lgamma()).sum(-1)
        return each - (counts.sum(-1) + classes / 2).lgamma() + math.lgamma(classes / 2)

    cuts: list[int] = []
    stretches = [(0, len(values))]
    for start, stop in stretches:  # which grows, so that coarse cuts come first
        if stop - start > 1 and len(cuts) < _MOST_CUTS:
            inner = below[start + 1 : stop]
            apart = evidence(inner - below[start]) + evidence(below[stop] - inner)
            if apart.max() - evidence(below[stop] - below[start]) > math.log(len(inner)):
                cuts.append(start + 1 + int(apart.argmax()))
                stretches += [(start, cuts[-1]), (cuts[-1], stop)]
    if not cuts:
        return values[:0]
    return values[np.unique([0, *cuts, *(cut - 1 for cut in cuts), len(values) - 1])]
