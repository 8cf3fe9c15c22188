"""The next experiments, from a pool of candidates."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, final

import numpy as np
import torch
from torch import Tensor

from dubito.core.errors import check_count, require_count
from dubito.core.predictive import Predictive
from dubito.decisions.acquisition import Acquisition, Goal, Learning, Seeking, row_width
from dubito.decisions.batches import Shortlist
from dubito.decisions.pools import as_pool

JOINT = 256  # the most that are chosen jointly; any more follow by their own scores
_SHORTLIST = 1024


@final
@dataclass(frozen=True, eq=False)
class Ranking:
    """The chosen candidates, the first choice first: their `rows`, their `scores`, and the name of
    the `acquisition` that gave those."""

    rows: np.ndarray
    scores: np.ndarray  # each given the choices before it; under goal="min", of the negated target
    acquisition: str


def suggest(
    posterior: Any, candidates: Any, count: int = 1, goal: Goal = "max", **options: Any
) -> np.ndarray:
    """The row numbers of the `count` candidates to measure next. `goal` is "max", "min" or
    "learn", and `rank` has the other options.

    >>> import dubito
    >>> posterior = dubito.gp.fit([0.0, 1.0, 2.0, 3.0], [0.0, 1.0, 1.5, 1.7])
    >>> suggest(posterior, [0.5, 1.5, 9.0], 1, "learn")
    array([2])
    """
    return rank(posterior, candidates, count, goal, **options).rows


def rank(
    posterior: Any,
    candidates: Any,
    count: int = 1,
    goal: Goal = "max",
    *,
    acquisition: Seeking | Learning | None = None,
    best: float | None = None,
    exploration: float = 2.0,
    target: Any = None,
    pending: Sequence[int] | np.ndarray = (),
    draws: int | None = None,
    seed: int = 0,
) -> Ranking:
    """Choose a batch of candidates jointly, so that it is not many copies of one idea.

    Args:
        posterior: Any `Posterior`, or a fitted estimator with `predict_distribution`.
        candidates: Inputs as its `predict` takes them.
        count: How many to choose.
        goal: To find the highest ("max") or lowest ("min") values, or to "learn" the most.
        acquisition: To find values: "confidence_bound" (the default), "expected_improvement" (the
            default if `best` is given) or "thompson". To learn: "bald" (the default for
            numbers), "margin" (the default for classes) or "variance".
        best: The value to improve on; by default the best prediction in the pool.
        exploration: How many epistemic standard deviations the confidence bound adds.
        target: The output, or the class whose probability, is sought: by number, or for an
            estimator by name. With two classes, by default the second.
        pending: Rows that are being measured already. They and their like are passed over.
        draws: For the posterior's `predict`.
        seed: For the function draws.
    """
    require_count("count", count)
    check_count("draws", draws)
    search = Acquisition.of(goal, acquisition, best, exploration, _number(posterior, target), seed)
    pool = as_pool(posterior, candidates, draws)
    parts = pool.parts()
    if (part := next(parts, None)) is None:
        raise ValueError("There are no candidates. Give at least one row.")
    if goal == "learn" and acquisition is None and part.classes:
        search = replace(search, rule="margin")
    means, scores, threshold, width = _survey(itertools.chain([part], parts), search)
    busy = _checked_pending(pending, len(scores))
    if count > len(scores) - len(busy):
        raise ValueError(
            f"count is {count}, but there are only {len(scores) - len(busy)} candidates to choose "
            "from. Lower it, or give more candidates."
        )
    order = _descending(scores.numpy())
    order = order[~np.isin(order, busy)] if len(busy) else order
    if count == 1 and not len(busy) and search.rule != "thompson":
        return Ranking(order[:1].copy(), scores.numpy()[order[:1]], search.rule)

    joint = min(count, JOINT)
    rows = np.union1d(order[_ranks(len(order))], busy)
    shortlist = Shortlist(pool, rows, search, min(512, max(128, 4 * (joint + len(busy)))), width)
    chosen = shortlist.choose(
        scores[rows], means[rows], threshold, joint, rows.searchsorted(busy).tolist()
    )
    first, values = rows[[row for row, _ in chosen]], [value for _, value in chosen]
    rest = order[:count][~np.isin(order[:count], first)][: count - joint]
    return Ranking(np.r_[first, rest], np.r_[values, scores.numpy()[rest]], search.rule)


def _survey(
    predictions: Iterable[Predictive], search: Acquisition
) -> tuple[Tensor, Tensor, float, int]:
    """Every row's signed mean and own score, the value to beat, and the size of a prediction.
    Only these numbers outlive each part of the pool."""

    def summary(part: Predictive) -> tuple[Tensor, int]:
        own = [search.information(part)] * 2 if search.goal == "learn" else search.moments(part)
        return torch.stack(list(own)).double().cpu(), row_width(part)

    parts = list(map(summary, predictions))
    means, second = torch.cat([values for values, _ in parts], 1)
    if len(bad := (means + second).isnan().nonzero()):
        raise ValueError(f"The prediction for candidate {int(bad[0])} is NaN. Check its inputs.")
    best = float(means.max()) if search.best is None else search.sign * search.best
    if search.goal != "learn":
        parts_of = zip(means.split(2**16), second.split(2**16), strict=True)
        second = torch.cat([search.value(mean, variance, best) for mean, variance in parts_of])
    elif not second.any():
        raise ValueError(
            "The model has no epistemic uncertainty about any candidate, so none would teach it "
            "anything. Fit with a method that has some, such as Laplace or Ensemble, not MAP."
        )
    return means, second, best, max(width for _, width in parts)


def _descending(scores: np.ndarray) -> np.ndarray:
    return np.argsort(-scores, kind="stable" if len(scores) <= 2**16 else None)


def _ranks(rows: int) -> np.ndarray:
    """Half of the shortlist is the best rows. The other half thins out down the ranking, since in a
    large pool the best may all be one idea."""
    if rows <= _SHORTLIST:
        return np.arange(rows)
    half = _SHORTLIST // 2
    return np.r_[:half, np.geomspace(half, rows - 1, half).round().astype(int)]


def _checked_pending(pending: Any, rows: int) -> np.ndarray:
    busy = np.asarray(pending).ravel()
    if not len(busy):
        return busy.astype(int)
    if busy.dtype.kind not in "iu" or busy.min() < 0 or busy.max() >= rows or len(busy) > JOINT:
        raise ValueError(
            f"pending must be at most {JOINT} row numbers from 0 to {rows - 1}; got {len(busy)} "
            f"of type {busy.dtype}, such as {busy[:5].tolist()}."
        )
    return np.unique(busy).astype(int)


def _number(model: Any, target: Any) -> Any:
    """An estimator's classes and targets go by name."""
    names = getattr(model, "classes_", None)
    if names is None and isinstance(target, str):
        names = getattr(model, "target_names_", None)
    if target is None or names is None:
        return target
    known = np.asarray(names).tolist()
    if target not in known:
        raise ValueError(f"The model has no target {target!r}. Choose among {known[:20]}.")
    return known.index(target)
