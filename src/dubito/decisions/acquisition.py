"""What one candidate is worth by itself."""

import math
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Literal, final, get_args

import torch
from torch import Tensor

from dubito.core.errors import check_choice, check_nonnegative, check_seed
from dubito.core.predictive import Predictive

Goal = Literal["max", "min", "learn"]
Seeking = Literal["confidence_bound", "expected_improvement", "thompson"]
Learning = Literal["bald", "variance", "margin"]

_PROBABILITY_DRAWS = 32
_LEAST_MARGIN = 0.02  # smaller gaps between two probabilities count as ties


def log_expected_improvement(gap: Tensor, std: Tensor) -> Tensor:
    """log E max(0, gap + std Z) = log std + log(φ(z) + z Φ(z)), with z = gap / std.

    It keeps its order far below the best, where the improvement itself underflows to zero
    (Ament et al. 2023).

    >>> log_expected_improvement(torch.tensor([0.0, -40.0]), torch.tensor(1.0))
    tensor([  -0.9189, -808.2986], dtype=torch.float64)
    """
    std = std.double().clamp_min(1e-100)
    z = (gap.double() / std).clamp(-1e150, 1e300)
    log_density = -z.square() / 2 - math.log(2 * math.pi) / 2
    near = (log_density.exp() + z * torch.special.ndtr(z)).log()
    # Φ(z) / φ(z) = √(π/2) erfcx(-z / √2), and 1 + z Φ / φ tends to 1 / z².
    far = (z * math.sqrt(math.pi / 2) * torch.special.erfcx(-z / math.sqrt(2))).log1p()
    far = log_density + far.where(z > -1e4, -2 * z.abs().log())
    return std.log() + near.where(z > -1, far)


def row_width(predictive: Predictive) -> int:
    """How many outputs or classes one row's prediction has."""
    return predictive.blocks[0].summary.center[0].numel()


@final
@dataclass(frozen=True)
class Acquisition:
    """The checked settings of a search. Values are signed so that more is always better."""

    goal: Goal
    rule: Seeking | Learning
    best: float | None
    exploration: float
    target: int | None
    seed: int

    @classmethod
    def of(
        cls, goal: Goal, rule: Any, best: Any, exploration: float, target: Any, seed: int
    ) -> "Acquisition":
        check_choice("goal", goal, get_args(Goal))
        rules = get_args(Learning if goal == "learn" else Seeking)
        rule = rules[best is not None] if rule is None else rule
        check_choice(f"With goal={goal!r}, acquisition", rule, rules)
        if best is not None:
            if rule != "expected_improvement":
                raise ValueError("`best` is for expected improvement, with goal 'max' or 'min'.")
            if not math.isfinite(best := float(best)):
                raise ValueError(f"best must be the best value measured so far, got {best}.")
        check_nonnegative("exploration", exploration)
        if not isinstance(target, Integral | None):
            raise TypeError(f"target must be the number of a class or an output, got {target!r}.")
        check_seed(seed)
        return cls(
            goal, rule, best, exploration, None if target is None else int(target), int(seed)
        )

    @property
    def sign(self) -> float:
        return -1.0 if self.goal == "min" else 1.0

    def column(self, predictive: Predictive) -> slice:
        """The outputs or classes that count, among a row's flattened ones."""
        width = row_width(predictive)
        if self.target is None:
            if self.goal == "learn" or width == 1:
                return slice(None)
            if predictive.classes == width == 2:
                return slice(1, 2)
            kind = "classes" if predictive.classes else "outputs"
            raise ValueError(
                f"The model predicts {width} {kind}, so goal={self.goal!r} needs to know which. "
                "Give `target`, or use goal='learn'."
            )
        if self.goal == "learn" and predictive.classes:
            raise ValueError("A label tells about all classes at once. Give no `target` to learn.")
        if not 0 <= self.target < width:
            raise ValueError(f"target must be from 0 to {width - 1}, got {self.target}.")
        return slice(self.target, self.target + 1)

    def functions(self, predictive: Predictive, n: int) -> Tensor:
        """(n, rows, columns), from the same n functions for any rows."""
        draws = predictive.sample_functions(n, self.seed)
        draws = torch.stack([1 - draws, draws], -1) if predictive.binary else draws
        return draws.reshape(n, len(predictive), -1)[..., self.column(predictive)]

    def columns(self, predictive: Predictive, values: Tensor) -> Tensor:
        return values.reshape(len(predictive), -1)[:, self.column(predictive)]

    def moments(self, predictive: Predictive) -> tuple[Tensor, Tensor]:
        """The signed mean and the epistemic variance of what is sought, each (rows,)."""
        if predictive.classes:
            mean = self.columns(predictive, predictive.probs)
            variance = self.functions(predictive, _PROBABILITY_DRAWS).var(0, correction=0)
        else:
            mean, variance = (
                self.columns(predictive, v) for v in (predictive.mean, predictive.epistemic)
            )
        return self.sign * mean[:, 0], variance[:, 0]

    def value(self, mean: Tensor, variance: Tensor, best: Tensor | float) -> Tensor:
        """From `moments`. Thompson sampling draws among the rows with the highest bounds."""
        if self.rule == "expected_improvement":
            return log_expected_improvement(mean - best, variance.sqrt())
        return mean + self.exploration * variance.sqrt()

    def information(self, predictive: Predictive) -> Tensor:
        """What a row's targets would teach, summed over them: (rows,). For numbers, the mutual
        information is that of normal noise, log(1 + epistemic / aleatoric) / 2."""
        if predictive.classes and self.rule != "variance":
            self.column(predictive)
            worth = predictive.epistemic
            if self.rule == "margin":  # doubt matters where it could change the best class
                first, second = predictive.probs.topk(2).values.unbind(-1)
                worth = worth / (first - second + _LEAST_MARGIN).square()
            return worth.reshape(len(predictive), -1).sum(1)
        if self.rule == "margin":
            raise ValueError('acquisition="margin" is for classes. For numbers, use "bald".')
        if predictive.classes:
            return self.functions(predictive, _PROBABILITY_DRAWS).var(0, correction=0).sum(1)
        parts = predictive.epistemic, predictive.aleatoric
        return self.of_variances(*(self.columns(predictive, part) for part in parts)).sum(1)

    def of_variances(self, epistemic: Tensor, aleatoric: Tensor) -> Tensor:
        if self.rule == "variance":
            return epistemic
        return (epistemic / aleatoric.clamp_min(torch.finfo(aleatoric.dtype).tiny)).log1p() / 2
