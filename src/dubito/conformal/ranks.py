"""Thresholds from held-out scores, with or without weights."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, final

import numpy as np

from dubito.core.errors import check_level
from dubito.core.inputs import as_tensor
from dubito.core.predictive import Predictive
from dubito.core.ranks import conformal_rank
from dubito.core.storage import saved


class HeldOut(NamedTuple):
    """Predictions for rows that their model never saw. Rows of weight zero are left out."""

    predictive: Predictive
    y: Any
    weights: Any = None


def as_parts(parts: Iterable[Any]) -> list[HeldOut]:
    if not (listed := [HeldOut(*part) for part in parts]):
        raise ValueError("There are no held-out rows. Give at least one pair (predictive, y).")
    return listed


def row_weights(weights: Any, rows: int) -> np.ndarray:
    if weights is None:
        return np.ones(rows)
    values = as_tensor(weights, "weights").double().cpu().numpy()
    if values.shape != (rows,) or not (np.isfinite(values) & (values >= 0)).all():
        raise ValueError(
            f"Give one finite weight of zero or more for each of the {rows} rows; got shape "
            f"{values.shape}, with values from {values.min(initial=np.inf)} to "
            f"{values.max(initial=-np.inf)}."
        )
    return values


@saved
@final
@dataclass(frozen=True, eq=False)
class Ranked:
    """Held-out scores in rising order.

    A row with many positions (pixels, tokens) is still one draw from the data, so the unseen row
    counts as `positions` scores at infinity. That bounds the expected share of positions missed
    (conformal risk control; Angelopoulos et al., 2024).
    """

    scores: np.ndarray
    totals: np.ndarray | None  # the running sum of the weights, unless all are one
    positions: int

    @classmethod
    def of(cls, scores: np.ndarray, weights: np.ndarray, positions: int = 1) -> "Ranked":
        if not (counted := weights > 0).all():
            scores, weights = scores[counted], weights[counted]
        if (weights == 1).all():
            return cls(np.sort(scores), None, positions)
        order = scores.argsort()
        return cls(scores[order], weights[order].cumsum(), positions)

    def threshold(self, level: float, weights: np.ndarray | None = None) -> np.ndarray:
        """One threshold, or one for each new row's weight (Tibshirani et al., 2019)."""
        check_level("level", level)
        count = len(self.scores)
        index: Any
        if weights is not None:
            totals = np.arange(1.0, count + 1) if self.totals is None else self.totals
            needed = level * (totals[-1:].sum() + weights * self.positions)
            index = totals.searchsorted(needed * (1 - 1e-12))  # so that a whole rank stays whole
        elif self.totals is None:
            index = conformal_rank(count, level, self.positions) - 1
        else:
            raise ValueError(
                "This rule was fitted with weights, so each new row needs one too: "
                "rule(predictive, level, weights)."
            )
        if not count:
            return np.full(np.shape(index), np.inf)
        return np.where(index < count, self.scores[np.minimum(index, count - 1)], np.inf)


def threshold(scores: Any, level: float) -> float:
    """The k-th smallest of n scores, with k = ceil((n + 1) level), or infinity if k > n.

    >>> threshold(range(1, 20), 0.9), threshold(range(1, 9), 0.9)
    (18.0, inf)
    """
    values = as_tensor(scores, "scores").double().flatten().cpu().numpy()
    if np.isnan(values).any():
        raise ValueError("The scores hold NaN. Remove those rows, or check the model.")
    return float(Ranked.of(values, np.ones(len(values))).threshold(level))
