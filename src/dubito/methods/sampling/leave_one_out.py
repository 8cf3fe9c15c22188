"""Each row's score under a fit to the others, by Pareto-smoothed importance sampling (Vehtari,
Gelman and Gabry 2017). The smoothing is ArviZ's."""

import math
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import final

import numpy as np
import torch
from torch import Tensor

from dubito.core.errors import UnavailableError

_LEAST_DRAWS = 25


@final
@dataclass(frozen=True, eq=False)
class LeaveOneOut:
    """Log densities in nats. Printing it gives their total, and says whether to trust it.

    Attributes:
        pointwise: Each row's log density under a fit to the others.
        pareto_k: How heavy the tail of each row's importance weights is; NaN if they have none.
        unreliable: The rows whose `pareto_k` is too high for this many draws, unless their weights
            are all within a factor of e.
        effective_parameters: How much better the rows score when they are not left out.
    """

    pointwise: Tensor
    pareto_k: Tensor
    unreliable: Tensor
    effective_parameters: float

    @property
    def total(self) -> float:
        """The sum over the rows."""
        return float(self.pointwise.sum())

    @property
    def standard_error(self) -> float:
        """Of the total."""
        return float(self.pointwise.std(correction=0)) * math.sqrt(len(self.pointwise))

    def __str__(self) -> str:
        text = f"Leave-one-out log density {self.total:.1f} ± {self.standard_error:.1f}."
        if count := int(self.unreliable.sum()):
            text += (
                f" It is unreliable, and likely too high, for {count} of {len(self.pointwise)} "
                "rows, which sway the fit too much. Score held-out rows instead."
            )
        return text

    @classmethod
    def of(cls, blocks: Iterable[Tensor], temperature: float) -> "LeaveOneOut":
        """From log likelihoods (draws, some rows). Leaving a row out takes its tempered likelihood
        away, so that is what the weights undo."""
        parts = []
        for block in blocks:
            if (draws := len(block)) < _LEAST_DRAWS:
                raise UnavailableError(
                    f"Leave-one-out needs {_LEAST_DRAWS} draws, got {draws}. Keep more `draws`."
                )
            values = block.T.cpu().double().contiguous()
            log_weights, shapes = zip(*map(_smoothed, values.numpy() / temperature), strict=True)
            scores = (torch.from_numpy(np.stack(log_weights)).log_softmax(1) + values).logsumexp(1)
            fitted = values.logsumexp(1) - math.log(draws)
            spread = (values.amax(1) - values.amin(1)) / temperature
            parts.append(torch.stack([scores, scores.new_tensor(shapes), fitted - scores, spread]))
        pointwise, pareto_k, parameters, spread = torch.cat(parts, 1)
        # A label that every draw is sure of has weights with a heavy tail, yet all but equal.
        reliable = (pareto_k <= min(0.7, 1 - 1 / math.log10(draws))) | (spread < 1)
        return cls(pointwise, pareto_k, ~reliable, float(parameters.sum()))


def _smoothed(values: np.ndarray) -> tuple[np.ndarray, float]:
    """The log weights that leave one row out, and Pareto's k."""
    from arviz_stats.base import array_stats

    with suppress(ValueError), np.errstate(all="ignore"):
        log_weights, shape = array_stats.psislw(values)
        if np.isfinite(log_weights).all():
            return log_weights, float(shape)
    return -values, math.nan  # The largest weights are tied, and no tail can be fitted to them.
