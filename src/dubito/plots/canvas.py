"""The look that all pictures share, set on the axes and never in Matplotlib's global settings."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from torch import is_tensor

from dubito.core.inputs import as_tensor

MODEL, DATA, ALERT, GUIDE = "#2563a8", "#222222", "#c8501e", "#8a8a8a"


def canvas(ax: Axes | None, across: str, up: str) -> Axes:
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.subplots(figsize=(5, 3.6), layout="constrained")[1]
    # A name such as "cost in $ or US$" is text, and no formula.
    ax.set_xlabel(across, parse_math=False)
    ax.set_ylabel(up, parse_math=False)
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def legend(ax: Axes) -> Axes:
    for text in ax.legend(frameon=False, fontsize="small").get_texts():
        text.set_parse_math(False)
    return ax


def positions(values: Any) -> np.ndarray:
    """Numbers or dates, to place along an axis."""
    dates = np.asarray(getattr(values, "values", values)) if not is_tensor(values) else None
    return dates.ravel() if dates is not None and dates.dtype.kind == "M" else flat(values)


def flat(values: Any) -> np.ndarray:
    return as_tensor(values, "values").double().flatten().cpu().numpy()
