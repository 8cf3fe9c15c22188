"""Corrections that are linear in the logits, fitted by maximum likelihood."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, final

import numpy as np
import torch
from torch import Tensor

from dubito.calibration.labels import LabelCorrection, labelled
from dubito.core.predictive import Predictive
from dubito.core.softmax import log_softmax, softmax
from dubito.core.storage import saved

_CHUNK_VALUES = 2**18
_LEAST_LOG = -1e4  # where a slope multiplies a log probability, which may be -inf


@saved
@final
@dataclass(frozen=True, eq=False)
class Temperature(LabelCorrection):
    """Divides the logits by one number (Guo et al., 2017). The order of the classes is kept."""

    temperature: float

    @classmethod
    def fit(cls, predictive: Predictive, y: Any) -> "Temperature":
        """From a model's predictions for held-out rows, and their targets."""
        return cls.pooled([(predictive, y)])

    @classmethod
    def pooled(cls, parts: Iterable[Any], least_gain: float = 0.0) -> "Temperature":
        """From several `(predictive, y)`. The temperature stays at one unless another raises the
        total log likelihood by `least_gain`."""
        log_probs, labels = labelled(parts, "Temperature")
        own = log_probs.gather(1, labels[:, None])[:, 0]
        if not (possible := own.isfinite()).all():  # no temperature changes a probability of zero
            log_probs, own = log_probs[possible], own[possible]
        inverse, gain = _best_inverse(log_probs.clamp_min_(-1e15), float(own.double().sum()))
        return cls(log_probs.shape[1], 1 / inverse if gain > least_gain else 1.0)

    def correct(self, logits: Tensor) -> Tensor:
        return logits if self.temperature == 1 else logits * (1 / self.temperature)


def _best_inverse(log_probs: Tensor, own: float) -> tuple[float, float]:
    """The 1 / T that is best, and its gain in log likelihood, by bracketed Newton steps.

    The loss is convex in b = 1 / T. A penalty of (b - 1)² / 50 for sharpening keeps b finite where
    every label is predicted correctly.
    """
    chunks = log_probs.split(max(1, _CHUNK_VALUES // log_probs.shape[1]))
    tops = [chunk.amax(1) for chunk in chunks]

    def loss(b: float) -> tuple[float, float, float]:
        totals = torch.zeros(3, dtype=torch.float64)
        for chunk, top in zip(chunks, tops, strict=True):
            probs = softmax(b * chunk)
            normalizer = b * top - probs.amax(1).log()
            mean = probs.mul_(chunk).sum(1)
            variance = probs.mul_(chunk).sum(1) - mean.square()
            totals += torch.stack([normalizer, mean, variance]).double().sum(1)
        value, slope, curvature = totals.tolist()
        past = max(b - 1, 0)
        return value - b * own + past**2 / 50, slope - own + past / 25, curvature + (b > 1) / 25

    low, high, b = 1e-9, 1e4, 1.0
    first, slope, curvature = loss(b)
    value = first
    for _ in range(100):
        low, high = (b, high) if slope < 0 else (low, b)
        step = b - slope / max(curvature, 1e-300)
        if abs(step - b) < 1e-4 * b or high < low * 1.0001:
            break
        b = step if low < step < high else max(math.sqrt(low * high), b / 4)
        value, slope, curvature = loss(b)
    return b, first - value


@saved
@final
@dataclass(frozen=True, eq=False)
class VectorScaling(LabelCorrection):
    """A slope and an intercept for each class's log probability (Guo et al., 2017), drawn towards
    plain temperature scaling so that a rare class stays sensible."""

    slopes: Tensor
    intercepts: Tensor

    @classmethod
    def fit(cls, predictive: Predictive, y: Any) -> "VectorScaling":
        """From a model's predictions for held-out rows, and their targets."""
        from scipy.optimize import minimize

        log_probs, labels = labelled([(predictive, y)], "VectorScaling")
        inverse = 1 / Temperature.fit(predictive, y).temperature
        inputs = (log_probs.double() * inverse).clamp_min(_LEAST_LOG)

        def loss(changes: np.ndarray) -> tuple[float, np.ndarray]:
            slopes, intercepts = torch.from_numpy(changes).chunk(2)
            logs = log_softmax(inputs * (1 + slopes) + intercepts)
            errors = logs.exp()
            errors[torch.arange(len(labels)), labels] -= 1
            gradient = torch.cat([(errors * inputs).sum(0), errors.sum(0)]).numpy() + changes
            return changes @ changes / 2 - float(logs.gather(1, labels[:, None]).sum()), gradient

        best = minimize(loss, np.zeros(2 * inputs.shape[1]), jac=True, method="L-BFGS-B").x
        slopes, intercepts = torch.from_numpy(best).chunk(2)
        return cls(inputs.shape[1], inverse * (1 + slopes), intercepts)

    def correct(self, logits: Tensor) -> Tensor:
        log_probs = log_softmax(logits).clamp_min(-1e15)
        return torch.addcmul(self.intercepts.to(logits), log_probs, self.slopes.to(logits))


@saved
@final
@dataclass(frozen=True, eq=False)
class Platt(LabelCorrection):
    """A logistic regression on each class's log odds against the rest, with smoothed labels
    (Platt, 1999). The results are scaled to add up to one."""

    slopes: Tensor
    intercepts: Tensor

    @classmethod
    def fit(cls, predictive: Predictive, y: Any) -> "Platt":
        """From a model's predictions for held-out rows, and their targets."""
        from scipy.optimize import minimize

        def loss(line: np.ndarray, x: np.ndarray, soft: np.ndarray) -> tuple[float, np.ndarray]:
            scores = line[0] * x + line[1]
            odds = 1 + np.exp(-abs(scores))
            errors = np.copysign(1 / odds - 0.5, scores) + (0.5 - soft)
            value = np.log(odds).sum() + np.maximum(scores, 0).sum() - soft @ scores
            return value, np.array([errors @ x, errors.sum()])

        log_probs, labels = labelled([(predictive, y)], "Platt")
        lines = []
        for k, x in enumerate(_log_odds(log_probs.double()).T.contiguous().numpy()):
            hit = (labels == k).numpy()
            soft = np.where(hit, (hit.sum() + 1) / (hit.sum() + 2), 1 / ((~hit).sum() + 2))
            lines.append(minimize(loss, np.zeros(2), (x, soft), "L-BFGS-B", jac=True).x)
        return cls(len(lines), *torch.from_numpy(np.array(lines)).T)

    def correct(self, logits: Tensor) -> Tensor:
        scores = _log_odds(logits) * self.slopes.to(logits) + self.intercepts.to(logits)
        return torch.nn.functional.logsigmoid(scores)


def _log_odds(logits: Tensor) -> Tensor:
    log_probs = log_softmax(logits).clamp_min(_LEAST_LOG)
    top = log_probs.argmax(-1, keepdim=True)
    # The top probability may round to one, so its complement is summed from the others.
    others = log_probs.scatter(-1, top, -torch.inf).logsumexp(-1, keepdim=True)
    return log_probs - (-log_probs.exp()).log1p().scatter_(-1, top, others)
