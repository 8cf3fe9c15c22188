"""Split conformal intervals for numbers."""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal, final

import numpy as np
import torch
from torch import Tensor

from dubito.conformal.ranks import Ranked, as_parts, row_weights
from dubito.core.errors import check_choice, check_level
from dubito.core.predictive import Predictive, check_predictive, checked_targets
from dubito.core.storage import saved


@saved
@final
@dataclass(frozen=True, eq=False, repr=False)
class Intervals:
    """A rule from a predictive and a level to (lower, upper).

    A target's score is how far it lies outside a band, in some unit. Each column of targets
    (rows, columns) has its own threshold; positions of any larger shape share one.

    >>> rule = Intervals.fit(Predictive.from_gaussian(torch.zeros(19), 1.0), torch.arange(1, 20))
    >>> rule(Predictive.from_gaussian(torch.zeros(1), 2.0), 0.9)
    (tensor([-36.0000]), tensor([36.0000]))
    """

    score: Literal["std", "quantile"] = "std"
    band: tuple[float, float] = (0.05, 0.95)
    equal_tails: bool = False
    ranked: tuple[tuple[Ranked, ...], ...] = ()  # by tail if they are apart, then by column

    @classmethod
    def fit(
        cls, predictive: Predictive, y: Any, weights: Any = None, **options: Any
    ) -> "Intervals":
        """From held-out rows.

        Args:
            weights: Under covariate shift, how much likelier each row is in the new data.

        Keyword Args:
            score (str): "std" gives mean ± threshold * std (Lei et al., 2018). "quantile" moves the
                quantiles `band` in or out (Romano, Patterson and Candès, 2019), and is the default
                for the `Quantiles` likelihood, with its outermost pair.
            equal_tails (bool): Bound the misses below and above separately, each at (1 - level) /
                2.
        """
        return cls.pooled([(predictive, y, weights)], **options)

    @classmethod
    def pooled(cls, parts: Iterable[Any], **options: Any) -> "Intervals":
        """As `fit`, from several `(predictive, y)` or `(predictive, y, weights)`."""
        held_out = as_parts(parts)
        check_predictive(held_out[0].predictive, numbers="Intervals")
        if levels := held_out[0].predictive.blocks[0].known_levels:
            options = {"score": "quantile", "band": (levels[0], levels[-1])} | options
        rule = cls(**options)
        scores, mass, positions = [], [], 1
        for predictive, y, weights in held_out:
            targets = checked_targets(predictive, y, numbers="Intervals").double()
            lower, upper, unit = rule._band(predictive)
            below, above = lower - targets, targets - upper
            tails = torch.stack([below, above]) if rule.equal_tails else below.maximum(above)[None]
            tails /= unit
            scores.append(tails.reshape(len(tails), -1, _columns(targets)).cpu().numpy())
            per_row = scores[-1].shape[1] // len(targets)
            mass.append(row_weights(weights, len(targets)).repeat(per_row))
            positions = max(positions, per_row)
        joined = np.concatenate(mass)
        ranked = tuple(
            tuple(Ranked.of(column, joined, positions) for column in tail.T)
            for tail in np.concatenate(scores, 1)
        )
        return dataclasses.replace(rule, ranked=ranked)

    def __post_init__(self) -> None:
        check_choice("score", self.score, ("std", "quantile"))
        if not 0 < self.band[0] <= self.band[1] < 1:
            raise ValueError(f"band must be two rising levels in (0, 1), got {self.band}.")

    def __call__(
        self, predictive: Predictive, level: float = 0.9, weights: Any = None
    ) -> tuple[Tensor, Tensor]:
        check_predictive(predictive, numbers="Intervals")
        check_level("level", level)
        mean = predictive.mean
        if _columns(mean) != len(self.ranked[0]):
            raise ValueError(
                f"These predictions have {_columns(mean)} columns, but the held-out ones had "
                f"{len(self.ranked[0])}. Calibrate on the outputs of the same model."
            )
        weights = None if weights is None else row_weights(weights, len(mean))
        level = (1 + level) / 2 if self.equal_tails else level
        limits = [
            torch.tensor(np.stack([ranked.threshold(level, weights) for ranked in tail], -1))
            for tail in self.ranked
        ]
        lower, upper, unit = (part.reshape(len(mean), -1) for part in self._band(predictive))
        lower, upper = lower - limits[0].to(unit) * unit, upper + limits[-1].to(unit) * unit
        if self.score == "quantile" or self.equal_tails:  # a negative limit can cross the bounds
            crossed, middle = lower > upper, (lower + upper) / 2
            lower, upper = middle.where(crossed, lower), middle.where(crossed, upper)
        # One step outwards, or rounding could drop every target that ties with a bound.
        infinity = mean.new_tensor(torch.inf)
        lower, upper = (
            lower.to(mean.dtype).nextafter(-infinity),
            upper.to(mean.dtype).nextafter(infinity),
        )
        if predictive.blocks[0].whole_numbers:
            lower = lower.ceil().clamp_min(0)
            upper = upper.floor().maximum(lower)
        return lower.view(mean.shape), upper.view(mean.shape)

    def _band(self, predictive: Predictive) -> tuple[Tensor, Tensor, Tensor]:
        if self.score == "quantile":
            lower, upper = predictive.quantile(self.band).double()
            return lower, upper, torch.ones_like(lower)
        mean = predictive.mean.double()
        return mean, mean, predictive.std.double().clamp_min(1e-150)


def _columns(values: Tensor) -> int:
    return values.shape[1] if values.ndim == 2 else 1
