"""`dubito demo`: fit real data, and show how honest the intervals are on held-out rows."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from sklearn.datasets import load_diabetes

from dubito.cli.evaluating import say_scores, score_numbers
from dubito.cli.printing import say
from dubito.core.predictive import Predictive
from dubito.core.storage import replacing
from dubito.tables.estimators import BayesianRegressor

_LEVEL = 0.9
_HELD_OUT = 110


def demo(out: Path, effort: str) -> None:
    figure = Figure(figsize=(9, 4.5), layout="constrained")
    if out.suffix[1:].lower() not in figure.canvas.get_supported_filetypes():
        raise ValueError(f"Cannot draw to {out}. End the name in .png, .svg or .pdf.")
    X, y = load_diabetes(return_X_y=True, scaled=False)
    test, train = np.split(np.random.default_rng(0).permutation(len(y)), [_HELD_OUT])
    say("Predicting a year's progression of diabetes from ten measurements (Efron et al., 2004).")
    say(f"Fitting a Bayesian neural network to {len(train)} patients.")
    model = BayesianRegressor(effort=effort, random_state=0).fit(X[train], y[train])
    predictive = model.predict_distribution(X[test])

    say(f"On {len(test)} held-out patients:")
    say_scores(score_numbers(predictive, y[test], _LEVEL), _LEVEL)
    guess = np.sqrt(np.mean((y[test] - y[train].mean()) ** 2))
    say(f"Always guessing the average would give an rmse of {guess:.4g}.")
    _draw(figure, predictive, y[test])
    with replacing(out) as temporary:
        figure.savefig(temporary, dpi=130)
    say(f"Drew the predictions and their intervals in {out}.")


def _draw(figure: Figure, predictive: Predictive, y: np.ndarray) -> None:
    mean = predictive.mean.numpy()
    lower, upper = (bound.numpy() for bound in predictive.interval(_LEVEL))
    rank = mean.argsort().argsort() + 1
    inside = (lower <= y) & (y <= upper)
    axes = figure.subplots()
    axes.vlines(rank, lower, upper, color="#c3d9ee", linewidth=3, label=f"{_LEVEL:.0%} interval")
    axes.plot(np.sort(rank), np.sort(mean), color="#1f5fa6", label="prediction")
    axes.scatter(rank[inside], y[inside], s=12, color="#333333", label="true value", zorder=3)
    axes.scatter(rank[~inside], y[~inside], s=30, marker="x", color="#c8451d", label="missed")
    axes.set(
        title=f"{inside.sum()} of {len(y)} true values fall inside their {_LEVEL:.0%} interval",
        xlabel="held-out patients, in order of prediction",
        ylabel="progression of diabetes after a year",
    )
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
