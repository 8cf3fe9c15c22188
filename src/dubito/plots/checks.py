"""Pictures of whether the uncertainty is honest."""

from collections.abc import Callable
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter
from scipy import stats
from torch import Tensor

from dubito import metrics
from dubito.core.errors import check_count
from dubito.core.predictive import Predictive, check_predictive, checked_targets
from dubito.plots.canvas import ALERT, DATA, GUIDE, MODEL, canvas, flat, legend


def reliability(predictive: Predictive, y: Any, bins: int = 10, *, ax: Axes | None = None) -> Axes:
    """Confidence against accuracy, or for numbers the intervals' level against their coverage.
    The bars are exact 95% intervals."""
    check_count("bins", bins)
    targets = checked_targets(predictive, y)
    if predictive.classes:
        stated, observed, count = metrics.reliability(predictive, y, bins)
        ax = canvas(ax, "How sure the model said it was", "How often it was right")
    else:
        stated = (np.arange(bins) + 0.5) / bins
        observed = np.array([metrics.coverage(predictive, y, level) for level in stated])
        count = np.full(bins, targets.numel())
        ax = canvas(ax, "How often the range should hold the truth", "How often it did")
    hits = (observed * count).round()
    lower = np.nan_to_num(stats.beta.ppf(0.025, hits, count - hits + 1), nan=0)
    upper = np.nan_to_num(stats.beta.ppf(0.975, hits + 1, count - hits), nan=1)
    ax.plot([0, 1], [0, 1], "--", color=GUIDE, linewidth=1, label="honest")
    ax.vlines(stated, lower, upper, color=MODEL, alpha=0.35, linewidth=2)
    ax.plot(stated, observed, "o", color=MODEL, markersize=5, label="this model")
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    return legend(ax)


def pit_histogram(
    predictive: Predictive, y: Any, bins: int = 20, *, ax: Axes | None = None
) -> Axes:
    """Flat if calibrated; a U if overconfident; a hump if too cautious; a slope if biased."""
    values = flat(metrics.pit(predictive, y))
    ax = canvas(ax, "Predicted probability of a lower value", "Targets")
    ax.hist(values, bins, range=(0, 1), color=MODEL, rwidth=0.92)
    band = stats.binom.interval(0.95, len(values), 1 / bins)
    ax.axhspan(*band, color=GUIDE, alpha=0.3, linewidth=0, label="95% of bars, if calibrated")
    ax.margins(y=0.2)
    return legend(ax)


def predictive_check(
    predictive: Predictive,
    y: Any,
    statistic: Callable[[Tensor], Any] | None = None,
    replicates: int | None = None,
    *,
    ax: Axes | None = None,
) -> Axes:
    """The targets beside sets of targets drawn from the model (Gelman, Meng and Stern, 1996).

    It compares their distributions, or else the number that `statistic` gives for each set. There
    are `replicates` sets: by default 30, or 200 for a statistic.
    """
    targets = checked_targets(predictive, y)
    drawn = predictive.sample(replicates or (200 if statistic else 30), seed=0)
    if predictive.classes:
        drawn, targets = drawn[:, targets >= 0], targets[targets >= 0]
    if statistic:
        ax = canvas(ax, "The statistic", "Drawn data sets")
        ax.hist([float(statistic(d)) for d in drawn], 20, color=MODEL, alpha=0.6, label="drawn")
        ax.axvline(float(statistic(targets)), color=ALERT, linewidth=2, label="observed")
        return legend(ax)
    ax = canvas(ax, "Class" if predictive.classes else "Target", "Count")
    if predictive.classes:
        edges = np.arange(predictive.classes + 1) - 0.5
    else:
        low, high = np.quantile([flat(drawn[0]), flat(targets)], [0.002, 0.998])
        edges = np.histogram_bin_edges([low, high], 25)
        if predictive.blocks[0].whole_numbers:
            step = np.ceil((high - low + 1) / 25)
            edges = np.arange(np.floor(low) - 0.5, high + step, step)
    for number, values in enumerate(drawn):
        counts = np.histogram(flat(values), edges)[0]
        ax.stairs(counts, edges, color=MODEL, alpha=0.25, label=None if number else "drawn")
    counts = np.histogram(flat(targets), edges)[0]
    ax.stairs(counts, edges, color=DATA, linewidth=2, label="observed")
    return legend(ax)


def risk_coverage(
    predictive: Predictive, y: Any, doubt: Any = None, *, ax: Axes | None = None
) -> Axes:
    """The error when the model answers only the targets that it is surest of, or those of least
    `doubt`."""
    check_predictive(predictive)
    coverage, risk = metrics.risk_coverage(predictive, y, doubt)
    risk = risk if predictive.classes else np.sqrt(risk)
    up = "Share answered wrongly" if predictive.classes else "Root mean square error"
    ax = canvas(ax, "Share of rows answered, surest first", up)
    # The first few rows say little, and would set the scale.
    shown = np.unique(np.linspace(len(risk) // 20, len(risk) - 1, 200).astype(int))
    ax.axhline(risk[-1], linestyle="--", color=GUIDE, linewidth=1, label="rows picked at random")
    ax.plot(coverage[shown], risk[shown], color=MODEL, linewidth=2, label="surest rows")
    ax.set_xlim(0, 1.02)
    ax.set_ylim(0, 1.3 * risk[shown].max() or 0.1)
    ax.xaxis.set_major_formatter(PercentFormatter(1))
    if predictive.classes:
        ax.yaxis.set_major_formatter(PercentFormatter(1))
    return legend(ax)
