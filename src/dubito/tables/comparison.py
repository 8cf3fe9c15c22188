"""Methods side by side on one table, by cross-validation."""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np
from sklearn.model_selection import GroupKFold, KFold, TimeSeriesSplit

from dubito import metrics
from dubito.core.errors import check_level, require_count
from dubito.core.method import Method
from dubito.core.progress import progress_bar
from dubito.tables.choices import DEFAULT, LINEAR, choose_method
from dubito.tables.examples import check_by_row, group_codes, time_order
from dubito.tables.fitted import FittedTable
from dubito.tables.frames import Frame, as_column, as_columns, as_frame
from dubito.tables.targets import Targets, encode_labels, read_numbers

# Those that run on the fused kernel, so that none takes longer than the default.
USUAL_METHODS = (DEFAULT, "ensemble", "laplace", "meanfield", LINEAR)


def compare(
    X: Any,
    y: Any,
    *,
    task: str | None = None,
    methods: Sequence[Method | str] = USUAL_METHODS,
    folds: int = 5,
    level: float = 0.9,
    sample_weight: Any = None,
    groups: Any = None,
    times: Any = None,
    effort: str = "default",
    likelihood: Any = None,
    random_state: int = 0,
    n_jobs: int | None = None,
    progress: bool | None = None,
) -> list[dict[str, Any]]:
    """Cross-validate methods on a table.

    Args:
        X: The columns to predict from.
        y: The target, or several columns of numbers.
        task: "regression" or "classification"; by default chosen from the target.
        methods: Each as the estimators' `method` takes it. The tuned one is "default".
        folds: How often each method is fitted.
        level: Of the intervals or sets.
        sample_weight: For fitting. Scores count each row once.
        groups: Folds keep these whole.
        times: Each fold is predicted from the rows before it.
        effort: As for the estimators.
        likelihood: As for the estimators.
        random_state: For the folds and the fits.
        n_jobs: As for the estimators.
        progress: Whether to show a bar; by default only on a terminal or in a notebook.

    Returns:
        A row for each method, the best first: `nll` and its standard error over rows, `rmse` or
        `error_rate`, the `coverage` of intervals or sets, and the `seconds` of one fit.
    """
    require_count("folds", folds, least=2)
    check_level("level", level)
    for method in methods:
        choose_method(method)
    X, y = as_frame(X), as_columns(y)
    check_by_row(X, y=y, sample_weight=sample_weight, groups=groups, times=times)
    targets = Targets.read(y, task)
    task, rows, truth = targets.first.task, np.flatnonzero(targets.present), targets.values
    labels = targets.first.classes is not None
    X, y = X[rows], as_column(truth) if labels else y[rows]
    given = {"sample_weight": sample_weight, "groups": groups, "times": times}
    readers: Any = {"sample_weight": read_numbers, "groups": group_codes, "times": time_order}
    by_row = {name: readers[name](each)[rows] for name, each in given.items() if each is not None}
    splits = _split(len(rows), folds, by_row.get("groups"), by_row.get("times"), random_state)
    if any((np.ptp(truth[train], axis=0) == 0).any() for train, _ in splits):
        raise ValueError(
            "One fold would have a single value of the target to learn from. Add rows with the "
            "rarer values, or change the folds."
        )
    shared = {"effort": effort, "likelihood": likelihood, "random_state": random_state}
    shared |= {"n_jobs": n_jobs, "progress": False}

    results = []
    with progress_bar("Comparing", len(methods) * len(splits), progress) as advance:
        for method in methods:
            scores, seconds = [], []
            for train, test in splits:
                own = {name: values[train] for name, values in by_row.items()}
                began = time.perf_counter()
                model = FittedTable.fit(
                    X[train], y[train], task, shared | {"method": method}, **own
                )
                seconds.append(time.perf_counter() - began)
                scores.append(_score(model, X[test], truth[test], level))
                advance(1)
            loss, error, covered = np.concatenate(scores, axis=1)
            results.append(
                {
                    "method": method if isinstance(method, str) else type(method).__name__,
                    "nll": float(loss.mean()),
                    "nll_error": float(loss.std(ddof=1) / len(loss) ** 0.5),
                    "error_rate" if labels else "rmse": float(
                        error.mean() ** (1 if labels else 0.5)
                    ),
                    "coverage": float(covered.mean()),
                    "seconds": float(np.median(seconds)),  # the first fit also loads the kernel
                }
            )
    return sorted(results, key=lambda row: row["nll"])


def _score(model: FittedTable, X: Frame, y: np.ndarray, level: float) -> np.ndarray:
    """Each row's loss, its squared error or mistake, and its coverage: (3, rows)."""
    if model.classes_ is not None:  # a class that this fold's training rows lack has no probability
        if not (known := np.isin(y[:, 0], model.classes_)).any():
            return np.empty((3, 0))
        X, y = X[known], encode_labels(y[known, 0], model.classes_)
    p = model.predict_distribution(X)
    error = p.top[1].numpy() != y if p.classes else (p.mean.numpy().reshape(y.shape) - y) ** 2
    parts = -p.log_prob(y).numpy(), error, metrics.coverage.tally(p, y, level).terms
    return np.stack([part.reshape(len(y), -1).mean(1) for part in parts])


def _split(
    rows: int, folds: int, groups: np.ndarray | None, times: np.ndarray | None, seed: int
) -> list[tuple[np.ndarray, np.ndarray]]:
    units = times if times is not None else groups if groups is not None else np.arange(rows)
    names, units = np.unique(units, return_inverse=True)
    # Each fit holds some of its own units out, so it needs two.
    if len(names) < (needed := 2 * (folds + 1) if times is not None else folds + 2 * (folds == 2)):
        what = "different times" if times is not None else "rows" if groups is None else "groups"
        most = len(names) // 2 - 1 if times is not None else len(names) * (len(names) > 2)
        remedy = f"Use {most} folds." if most > 1 else f"Give more {what}."
        raise ValueError(
            f"{folds} folds need {needed} {what}, and there are {len(names)}. {remedy}"
        )
    if times is not None:  # rows of one time stay together
        splits = TimeSeriesSplit(folds).split(names)
        return [tuple(np.flatnonzero(np.isin(units, part)) for part in split) for split in splits]  # type: ignore[misc]
    if groups is not None:
        return list(GroupKFold(folds).split(units, groups=units))
    return list(KFold(folds, shuffle=True, random_state=seed).split(units))
