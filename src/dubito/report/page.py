"""The report's page: its pictures and tables, and the template that holds the words."""

import base64
import io
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import jinja2
import matplotlib
import numpy as np
from matplotlib.figure import Figure
from torch import Tensor

from dubito import metrics, plots
from dubito.core.errors import check_level
from dubito.core.predictive import Predictive, checked_targets
from dubito.report.findings import LEAST_ROWS, PLENTY_OF_ROWS, Share, examine
from dubito.report.outputs import one_output
from dubito.report.weak_spots import SEARCHED_ROWS, weak_spots
from dubito.report.wording import number, percent

_SHOWN_CLASSES, _NAME_LENGTH = 12, 28


def render(
    predictive: Predictive,
    y: Any,
    *,
    target_name: str | Sequence[str],
    class_names: Sequence[Any] | None = None,
    columns: Mapping[str, Any] | None = None,
    level: float = 0.9,
) -> str:
    """One self-contained HTML page that says whether to trust predictions for some test rows.

    Args:
        predictive: One class, or one or several numbers, for each row.
        y: The true numbers, or the true classes as numbers from zero.
        target_name: What is predicted. Several numbers take a name each, and get a part each.
        class_names: What the page calls each class; by default its number.
        columns: Each column's raw values, among which to look for where the model is weak.
        level: Of the intervals or sets.
    """
    check_level("level", level)
    targets = checked_targets(predictive, y)
    titles = [target_name] if isinstance(target_name, str) else list(map(str, target_name))
    several = len(titles) > 1 and targets.ndim == 2 and not predictive.classes
    if targets[0].numel() != len(titles) or (len(titles) > 1 and not several):
        raise ValueError(
            f"The report needs a name for each target of a row, got {len(titles)} for targets of "
            f"shape {tuple(targets.shape)}. It takes one class, or a flat row of numbers."
        )
    if predictive.classes and (targets < 0).any():
        raise ValueError("Some labels are marked as ignored. Leave those rows out of the report.")
    names = list(map(str, range(predictive.classes or 0) if class_names is None else class_names))
    if len(names) != (predictive.classes or 0):
        raise ValueError(f"Got {len(names)} class names for {predictive.classes or 0} classes.")
    each = [(predictive, targets)]
    if several:
        each = [(one_output(predictive, k), column) for k, column in enumerate(targets.T)]
    parts = [_part(*pair, t, names, columns, level) for pair, t in zip(each, titles, strict=True)]
    return _template().render(
        parts=parts,
        labels=bool(predictive.classes),
        rows=len(targets),
        level=level,
        class_count=len(names),
        least_rows=LEAST_ROWS,
        plenty_of_rows=PLENTY_OF_ROWS,
        searched_rows=SEARCHED_ROWS,
    )


@cache
def _template() -> jinja2.Template:
    loader = jinja2.PackageLoader("dubito.report", ".")
    environment = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.filters |= {"number": number, "percent": percent}
    return environment.get_template("page.html")


def _part(
    predictive: Predictive,
    targets: Tensor,
    title: str,
    class_names: list[str],
    columns: Mapping[str, Any] | None,
    level: float,
) -> tuple[Any, ...]:
    """What the page says of one target, in the order that the template unpacks."""
    findings = examine(predictive, targets, level)
    spots = None
    if columns is not None:
        spots = weak_spots(columns, findings.errors, findings.inside, level)
    pictures = {
        "reliability": _picture(plots.reliability, predictive, targets),
        "risk": _picture(plots.risk_coverage, predictive, targets),
    }
    if not predictive.classes:
        name = "".join(c if c.isprintable() else " " for c in title)
        name = name if len(name) <= _NAME_LENGTH else name[: _NAME_LENGTH - 1] + "…"
        scatter = plots.predicted_against_observed
        pictures["scatter"] = _picture(scatter, predictive, targets, level, name)
    classes = _hardest_classes(predictive, targets, class_names) if predictive.classes else []
    return title, findings, spots, classes, pictures, _figures(predictive, targets)


def _picture(draw: Callable[..., Any], *arguments: Any) -> str:
    """An SVG image as a data address. Its text stays text, which the browser's fonts can show in
    any script."""
    file = io.BytesIO()
    settings: Any = {"svg.fonttype": "none", "svg.hashsalt": "dubito", "text.usetex": False}
    with matplotlib.rc_context(settings), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure = Figure((4.8, 3.4), layout="constrained")
        draw(*arguments, ax=figure.subplots())
        figure.savefig(file, format="svg", metadata={"Date": None, "Creator": None})
    return "data:image/svg+xml;base64," + base64.b64encode(file.getvalue()).decode()


def _hardest_classes(predictive: Predictive, targets: Tensor, names: list[str]) -> list[Any]:
    y, guess = targets.flatten().cpu().numpy(), predictive.top[1].flatten().cpu().numpy()
    counts = np.bincount(y)
    seen = np.flatnonzero(counts)
    recall = np.bincount(y, guess == y)[seen] / counts[seen]
    rows = []
    for k in seen[recall.argsort(kind="stable")[:_SHOWN_CLASSES]]:
        mistakes = guess[(y == k) & (guess != k)]
        mistaken_for = names[np.bincount(mistakes).argmax()] if len(mistakes) else ""
        rows.append((names[k], counts[k], Share.of(guess[y == k] == k), mistaken_for))
    return rows


def _figures(predictive: Predictive, targets: Tensor) -> dict[str, metrics.Estimate]:
    chosen: dict[str, Any]
    if predictive.classes:
        chosen = {"Log loss (nats)": metrics.nll, "Brier score": metrics.brier}
        chosen["Expected calibration error, 15 bins"] = metrics.ece
    else:
        chosen = {"Root mean square error": metrics.rmse}
        if not predictive.blocks[0].known_levels:
            chosen["Negative log likelihood (nats)"] = metrics.nll
    resamples = int(np.clip(10**7 // len(targets), 40, 500))
    return {
        name: metrics.bootstrap(metric, predictive, targets, resamples=resamples)
        for name, metric in chosen.items()
    }
