"""`dubito evaluate`: how good a model's predictions and uncertainty are on labelled rows."""

import dataclasses
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from dubito import metrics
from dubito.cli.models import load_model
from dubito.cli.printing import count, say, say_json, say_table
from dubito.core.predictive import Predictive
from dubito.core.storage import replacing
from dubito.tables.fitted import FittedTable
from dubito.tables.frames import Frame, quote
from dubito.tables.targets import encode_labels, read_numbers

_MEANINGS = {
    "nll": "negative log likelihood in nats; lower is better",
    "rmse": "root mean squared error",
    "mae": "mean absolute error",
    "crps": "error of the whole distribution, in the target's units",
    "coverage": "share of true values inside their {level:g}% interval or set",
    "width": "mean width of those intervals",
    "accuracy": "share of rows whose likeliest class is right",
    "brier": "squared error of the probabilities",
    "ece": "mean gap between confidence and accuracy",
}


def evaluate(
    model_file: Path,
    frame: Frame,
    targets: Sequence[str],
    level: float,
    as_json: bool,
    report: Path | None,
) -> None:
    model = load_model(model_file, len(frame))
    if targets and len(targets) != len(model.target_names_):
        raise ValueError(f"Give one --target for each of {quote(model.target_names_)}.")
    try:
        y = frame.select(targets or model.target_names_)
    except ValueError as error:
        raise ValueError(
            f"{error} Evaluating needs true values: name them with --target."
        ) from None
    X = frame if model.model_.schema.named else frame.drop(y.names)
    rows, truth = _known_rows(model, X, y)
    predictive = _remembering_regions(model.predict_distribution(rows))
    result: dict[str, Any] = {"rows": len(rows), "left_out": len(X) - len(rows)}
    result |= _measure(predictive, truth, y.names, level)
    if report:
        _write_report(report, model, rows, predictive, truth, level)
    if as_json:
        say_json(result)
        return
    left_out = f", leaving out {result['left_out']:,} with no target" if result["left_out"] else ""
    say(f"Evaluated {count(result['rows'], 'row')}{left_out}.")
    say_scores(result, level)
    for name, scores in result.get("targets", {}).items():
        say(f"Of {name!r} alone:")
        say_scores(scores, level)
    if report:
        say(f"Wrote the report to {report}.")


def _remembering_regions(predictive: Predictive) -> Predictive:
    """Several scores and pictures ask for the same intervals, which are slow to find."""
    region = cache(predictive.prediction_set if predictive.classes else predictive.interval)
    return dataclasses.replace(predictive, conformal=lambda _, level: region(level))


def _write_report(
    out: Path, model: FittedTable, X: Frame, predictive: Predictive, truth: np.ndarray, level: float
) -> None:
    from dubito.report import render

    page = render(
        predictive,
        truth,
        target_name=model.target_names_,
        class_names=None if model.classes_ is None else model.classes_.tolist(),
        columns=model.model_.schema.legible(X),
        level=level,
    )
    with replacing(out) as temporary:
        temporary.write_text(page, encoding="utf-8")


def say_scores(scores: dict[str, Any], level: float) -> None:
    say_table(
        [
            (name, scores[name], meaning.format(level=100 * level))
            for name, meaning in _MEANINGS.items()
            if name in scores
        ]
    )


def score_numbers(predictive: Predictive, y: np.ndarray, level: float) -> dict[str, Any]:
    scores = {name: getattr(metrics, name)(predictive, y) for name in ("nll", "rmse", "crps")}
    return scores | {
        name: float(rows.mean()) for name, rows in _by_cell(predictive, y, level).items()
    }


def _by_cell(predictive: Predictive, y: np.ndarray, level: float) -> dict[str, np.ndarray]:
    lower, upper = (bound.numpy() for bound in predictive.interval(level))
    return {
        "mae": np.abs(predictive.mean.numpy() - y),
        "coverage": (lower <= y) & (y <= upper),
        "width": upper - lower,
    }


def _known_rows(model: FittedTable, X: Frame, y: Frame) -> tuple[Frame, np.ndarray]:
    if model.classes_ is not None:
        truth = encode_labels(y, model.classes_)
        present = truth >= 0
    else:
        truth = np.stack([read_numbers(y.pick([index])) for index in range(len(y.names))], 1)
        present = ~np.isnan(truth).any(1)
    if not present.any():
        raise ValueError(f"No row has a value for {quote(y.names)}, so none can be evaluated.")
    return X[present], truth[present]


def _measure(
    predictive: Predictive, truth: np.ndarray, targets: Sequence[str], level: float
) -> dict[str, Any]:
    if predictive.classes:
        scores = {
            n: getattr(metrics, n)(predictive, truth) for n in ("nll", "accuracy", "brier", "ece")
        }
        return scores | {"level": level, "coverage": metrics.coverage(predictive, truth, level)}
    truth = truth.reshape(predictive.mean.shape)
    result: dict[str, Any] = {"level": level, **score_numbers(predictive, truth, level)}
    if len(targets) > 1:
        cells = _by_cell(predictive, truth, level)
        result["targets"] = {
            target: {
                "rmse": float(np.sqrt(np.mean(cells["mae"][:, index] ** 2))),
                **{name: float(values[:, index].mean()) for name, values in cells.items()},
            }
            for index, target in enumerate(targets)
        }
    return result
