"""Corrections that map each class's probability through a curve, and then add them up to one."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, Self, final

import numpy as np
import torch
from torch import Tensor

from dubito.calibration.labels import LabelCorrection, labelled
from dubito.calibration.scaling import Temperature
from dubito.core.errors import check_count
from dubito.core.predictive import Predictive
from dubito.core.softmax import log_softmax, softmax
from dubito.core.storage import saved
from dubito.metrics.honesty import bin_edges

Steps = tuple[np.ndarray, np.ndarray]  # the inner edges of bins (a, b], and each bin's value


@dataclass(frozen=True, eq=False, repr=False)
class StepCorrection(LabelCorrection):
    steps: tuple[Steps, ...]  # for each class
    temperature: float = 1.0  # applied first

    @classmethod
    def _fitted(cls, predictive: Predictive, y: Any, bins: int, temperature: float = 1.0) -> Self:
        check_count("bins", bins)
        log_probs, labels = labelled([(predictive, y)], cls.__name__)
        columns = softmax(log_probs.double() / temperature).T.contiguous().numpy()
        steps = (cls._steps(p, (labels == k).numpy(), bins) for k, p in enumerate(columns))
        return cls(len(columns), tuple(steps), temperature)

    @staticmethod
    @abstractmethod
    def _steps(stated: np.ndarray, hit: np.ndarray, bins: int) -> Steps: ...

    def correct(self, logits: Tensor) -> Tensor:
        probs = softmax(log_softmax(logits).double() / self.temperature).cpu().numpy()
        # An edge may be a held-out value, which rounding must not carry into the next bin.
        lower = probs * (1 - 1e-5 * (1 - probs))
        columns = [v[edges.searchsorted(lower[..., k])] for k, (edges, v) in enumerate(self.steps)]
        # A trace of the old probability orders classes that land on the same step.
        return torch.from_numpy(np.stack(columns, -1) + 1e-5 * probs).log().to(logits)


def _frequencies(edges: np.ndarray, stated: np.ndarray, hit: np.ndarray) -> np.ndarray:
    """Each bin's share of hits, with one more row that is as the model says: so none is zero."""
    index, bins = edges.searchsorted(stated), len(edges) + 1
    count = np.bincount(index, minlength=bins)
    middles = (np.append(0, edges) + np.append(edges, 1)) / 2
    said = (np.bincount(index, stated, bins) + middles) / (count + 1)
    return (np.bincount(index, hit, bins) + said) / (count + 1)


@saved
@final
@dataclass(frozen=True, eq=False, repr=False)
class HistogramBinning(StepCorrection):
    """How often the class came true in each bin of equal width (Zadrozny and Elkan, 2001)."""

    @classmethod
    def fit(cls, predictive: Predictive, y: Any, bins: int = 15) -> "HistogramBinning":
        """From a model's predictions for held-out rows, and their targets, in `bins` bins."""
        return cls._fitted(predictive, y, bins)

    @staticmethod
    def _steps(stated: np.ndarray, hit: np.ndarray, bins: int) -> Steps:
        edges = bin_edges(stated, bins, "width")
        return edges, _frequencies(edges, stated, hit)


@saved
@final
@dataclass(frozen=True, eq=False, repr=False)
class Isotonic(StepCorrection):
    """The rising step function that fits best (Zadrozny and Elkan, 2002)."""

    @classmethod
    def fit(cls, predictive: Predictive, y: Any) -> "Isotonic":
        """From a model's predictions for held-out rows, and their targets."""
        return cls._fitted(predictive, y, 1)

    @staticmethod
    def _steps(stated: np.ndarray, hit: np.ndarray, bins: int) -> Steps:
        from scipy.optimize import isotonic_regression

        points, index, count = np.unique(stated, return_inverse=True, return_counts=True)
        fitted = isotonic_regression(np.bincount(index, hit) / count, weights=count)
        starts = fitted.blocks[:-1]
        edges = (points[starts[1:] - 1] + points[starts[1:]]) / 2
        # Half a row keeps the end steps off zero and one, which no count of rows can prove.
        return edges, fitted.x[starts].clip(0.5 / (len(hit) + 1), 1 - 0.5 / (len(hit) + 1))


@saved
@final
@dataclass(frozen=True, eq=False, repr=False)
class ScalingBinning(StepCorrection):
    """Temperature scaling, then each bin's mean probability (Kumar, Liang and Ma, 2019).

    The paper's bins hold equal numbers of rows. With many classes nearly all of those lie at zero,
    so the edges of bins of equal width are added.
    """

    @classmethod
    def fit(cls, predictive: Predictive, y: Any, bins: int = 15) -> "ScalingBinning":
        """From a model's predictions for held-out rows, and their targets, in `bins` bins."""
        return cls._fitted(predictive, y, bins, Temperature.fit(predictive, y).temperature)

    @staticmethod
    def _steps(stated: np.ndarray, hit: np.ndarray, bins: int) -> Steps:
        edges = np.union1d(bin_edges(stated, bins, "mass"), bin_edges(stated, bins, "width"))
        return edges, _frequencies(edges, stated, stated)
