"""Each row's score under a fit to the others, by Pareto-smoothed importance sampling (Vehtari,
Gelman and Gabry 2017). The smoothing is ArviZ's."""

import math
from collections.abc import Iterable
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
        pareto_k: For each row, how heavy the tail of its importance weights is.
        unreliable: The rows whose `pareto_k` is too high for this many draws.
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
        return float(self.pointwise.std()) * math.sqrt(len(self.pointwise))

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
            parts.append(torch.stack([scores, scores.new_tensor(shapes), fitted - scores]))
        pointwise, pareto_k, parameters = torch.cat(parts, 1)
        limit = min(0.7, 1 - 1 / math.log10(draws))
        return cls(pointwise, pareto_k, ~(pareto_k <= limit), float(parameters.sum()))


def _smoothed(values: np.ndarray) -> tuple[np.ndarray, float]:
    """The log weights that leave one row out, and Pareto's k."""
    from arviz_stats.base import array_stats

    try:
        with np.errstate(all="ignore"):
            log_weights, shape = array_stats.psislw(values)
        return log_weights, float(shape)
    except ValueError:  # The largest weights are equal: they have no tail, and need no smoothing.
        return -values, 0.0 if np.ptp(values) < 1 else math.inf
