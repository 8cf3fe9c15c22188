"""Pictures of predictions and scores themselves."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
from matplotlib.axes import Axes

from dubito.core.errors import check_choice, check_count
from dubito.core.predictive import Predictive, check_predictive, checked_targets
from dubito.plots.canvas import ALERT, DATA, GUIDE, MODEL, canvas, flat, legend, positions

_MOST_POINTS = 600


def bands(
    predictive: Predictive,
    x: Any,
    observed: tuple[Any, Any] | None = None,
    levels: Sequence[float] = (0.5, 0.9),
    functions: int = 10,
    *,
    ax: Axes | None = None,
) -> Axes:
    """The mean, an interval for each of `levels` and some sampled `functions`, along one input
    `x` (numbers or dates), with any `observed` (x, y)."""
    check_predictive(predictive, numbers="bands")
    check_count("functions", functions, 0)
    across, mean = positions(x), flat(predictive.mean)
    if not len(across) == len(mean) == len(predictive):
        raise ValueError(
            f"Bands need one x and one prediction a row; {len(predictive)} rows have "
            f"{len(across)} and {len(mean)}. Give the one column that varies."
        )
    ax, order = canvas(ax, "Input", "Target"), across.argsort()
    for number, level in enumerate(sorted(levels, reverse=True)):
        lower, upper = (flat(bound)[order] for bound in predictive.interval(level))
        label = f"{100 * level:g}% interval" + ("" if np.isfinite(upper).all() else " (unbounded)")
        shade = min(0.14 + 0.1 * number, 1)
        ax.fill_between(across[order], lower, upper, color=MODEL, alpha=shade, lw=0, label=label)
    for draw in predictive.sample_functions(functions, seed=0) if functions else ():
        ax.plot(across[order], flat(draw)[order], color=MODEL, alpha=0.45, linewidth=0.6)
    ax.plot(across[order], mean[order], color=MODEL, linewidth=2, label="mean")
    if observed is not None:
        ax.plot(
            positions(observed[0]),
            flat(observed[1]),
            ".",
            color=DATA,
            markersize=3,
            label="observed",
        )
    return legend(ax)


def predicted_against_observed(
    predictive: Predictive,
    y: Any,
    level: float = 0.9,
    name: str = "value",
    *,
    ax: Axes | None = None,
) -> Axes:
    """Each prediction and its interval at `level` against the truth, for at most 600 random
    targets. `name` labels the axes."""
    targets = flat(checked_targets(predictive, y, numbers="predicted_against_observed"))
    shown = np.random.default_rng(0).permutation(len(targets))[:_MOST_POINTS]
    mean, lower, upper = (flat(v)[shown] for v in (predictive.mean, *predictive.interval(level)))
    targets = targets[shown]
    ax = canvas(ax, f"Predicted {name}", f"True {name}")
    inside = (lower <= targets) & (targets <= upper)
    ax.vlines(mean, lower, upper, color=MODEL, alpha=0.12, linewidth=1)
    for rows, color, marker, word in (
        (inside, MODEL, ".", "inside"),
        (~inside, ALERT, "x", "outside"),
    ):
        label = f"{word} its {100 * level:g}% range"
        ax.plot(mean[rows], targets[rows], marker, color=color, markersize=4, label=label)
    ends = [mean.min(), mean.max()]
    ax.plot(ends, ends, "--", color=GUIDE, linewidth=1)
    ax.locator_params(nbins=5)
    return legend(ax)


def score_histogram(
    scores: Mapping[str, Any], threshold: float | None = None, *, ax: Axes | None = None
) -> Axes:
    """The distribution of a score for each named group of rows, with a line at any `threshold`."""
    groups = {name: flat(values) for name, values in scores.items()}
    joined = np.concatenate(list(groups.values()))
    edges = np.histogram_bin_edges(joined[np.isfinite(joined)], 40)
    ax = canvas(ax, "Score", "Share of the group")
    for name, values in groups.items():
        shares = np.histogram(values.clip(edges[0], edges[-1]), edges)[0] / len(values)
        # The space keeps a name that starts with an underscore in the legend.
        ax.stairs(shares, edges, fill=True, alpha=0.55, label=f" {name}")
    if threshold is not None:
        ax.axvline(threshold, linestyle="--", color=DATA, linewidth=1, label=" threshold")
    return legend(ax)


def uncertainty_map(
    predictive: Predictive,
    row: int = 0,
    kind: Literal["total", "epistemic", "aleatoric"] = "total",
    image: Any = None,
    *,
    ax: Axes | None = None,
) -> Axes:
    """One row's uncertainty of the given `kind` at each pixel, averaged over any channels before
    the last two axes, and laid over a grey `image` if there is one."""
    check_predictive(predictive)
    check_choice("kind", kind, ("total", "epistemic", "aleatoric"))
    epistemic, aleatoric = predictive.epistemic[row], predictive.aleatoric[row]
    values = {"epistemic": epistemic, "aleatoric": aleatoric, "total": epistemic + aleatoric}[kind]
    if values.ndim < 2:
        raise ValueError(
            f"A map needs a prediction for each pixel, but a row has shape {tuple(values.shape)}."
        )
    shape = (-1, *values.shape[-2:])
    pixels = flat(values).reshape(shape).mean(0)
    ax = canvas(ax, "", "")
    if image is not None:
        ax.imshow(flat(image).reshape(shape).mean(0), cmap="gray")
    shown = pixels if predictive.classes else np.sqrt(pixels)
    picture = ax.imshow(shown, cmap="magma", vmin=0, alpha=1 if image is None else 0.7)
    unit = "nats" if predictive.classes else "standard deviation"
    ax.figure.colorbar(picture, ax=ax, label=f"{kind} uncertainty ({unit})")
    ax.set_axis_off()
    return ax
