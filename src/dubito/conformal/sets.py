"""Split conformal sets of classes. NumPy does the work: its sorts and masks are vectorised."""

import dataclasses
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, final

import numpy as np
import torch
from torch import Tensor

from dubito.conformal.ranks import Ranked, as_parts, row_weights
from dubito.conformal.ties import hash_rows, position_keys, uniform
from dubito.core.errors import (
    UnavailableError,
    check_choice,
    check_count,
    check_level,
    check_nonnegative,
)
from dubito.core.predictive import Predictive, check_predictive, checked_targets
from dubito.core.softmax import log_softmax, softmax
from dubito.core.storage import saved

Score = Literal["threshold", "adaptive", "regularized"]

# Each score is raised by up to this share of itself, at random, which breaks ties.
_JITTER, _LEAST_JITTER = 1e-4, 1e-300
_ROUNDING = 2e-6  # by which a row's score may differ from one batch to another
_WORST = 1e30  # the threshold score of a probability of zero
_CHUNK_VALUES = 2**18  # so that the temporaries stay in cache


@dataclass(frozen=True)
class _Chunk:
    """Some positions of a predictive, counted row by row."""

    span: slice
    logits: Tensor  # (positions, classes)
    row_keys: np.ndarray | None
    per_row: int

    def keys(self, index: np.ndarray) -> np.ndarray:
        if self.row_keys is None:
            return hash_rows(self.logits.numpy())[index]
        rows, positions = np.divmod(index + self.span.start, self.per_row)
        return position_keys(self.row_keys[rows], positions)

    def jittered(self, scores: np.ndarray, index: np.ndarray, labels: np.ndarray) -> np.ndarray:
        values = np.minimum(scores[index, labels], _WORST, dtype=np.float64)
        shares = uniform(self.keys(index), labels + 1)
        return values + shares * (_JITTER * abs(values) + _LEAST_JITTER)


def _chunks(predictive: Predictive) -> Iterator[_Chunk]:
    keys = None if predictive.keys is None else predictive.keys.cpu().numpy()
    start = 0
    for block in predictive.blocks:
        per_row, size = block.shape[1:].numel(), max(1, _CHUNK_VALUES // (block.classes or 1))
        rows = max(1, size // per_row)
        for first in range(0, block.shape[0], rows):
            for part in block.class_scores(slice(first, first + rows)).flatten(0, -2).split(size):
                yield _Chunk(slice(start, start + len(part)), part.cpu(), keys, per_row)
                start += len(part)


@saved
@final
@dataclass(frozen=True, eq=False, repr=False)
class Sets:
    """A rule from a predictive and a level to a mask of classes.

    >>> held_out = Predictive.from_logits([[2.0, 0.0, -2.0]] * 10)
    >>> Sets.fit(held_out, [0] * 8 + [1] * 2)(Predictive.from_logits([[0.0, 0.0, -9.0]]), 0.9)
    tensor([[ True,  True, False]])
    """

    classes: int
    score: Score = "threshold"
    by_class: bool = False
    allow_empty: bool = False
    penalty: float = 0.01
    free_classes: int = 1
    ranked: tuple[Ranked, ...] = ()  # one, or one for each class

    @classmethod
    def fit(cls, predictive: Predictive, y: Any, weights: Any = None, **options: Any) -> "Sets":
        """From held-out rows.

        Args:
            weights: Under covariate shift, how much likelier each row is in the new data.

        Keyword Args:
            score (str): "threshold" gives the smallest sets (Sadinle, Lei and Wasserman, 2019).
                "adaptive" covers hard and easy rows more evenly (APS; Romano, Sesia and Candès,
                2020). "regularized" adds `penalty` for each class past the first `free_classes`
                (RAPS; Angelopoulos et al., 2021).
            by_class (bool): Cover each class at the level. A class with too few rows is in every
                set.
            allow_empty (bool): Drop even the top class where its score is too high.
        """
        return cls.pooled([(predictive, y, weights)], **options)

    @classmethod
    def pooled(cls, parts: Iterable[Any], **options: Any) -> "Sets":
        """As `fit`, from several `(predictive, y)` or `(predictive, y, weights)`."""
        held_out = as_parts(parts)
        check_predictive(held_out[0].predictive, labels="Sets")
        rule = cls(held_out[0].predictive.classes or 0, **options)
        columns, positions = [], 1
        for predictive, y, weights in held_out:
            rule._check(predictive)
            labels = checked_targets(predictive, y).flatten().cpu().numpy()
            per_row = len(labels) // len(predictive)
            mass = row_weights(weights, len(predictive)).repeat(per_row) * (labels >= 0)
            positions = max(positions, per_row)
            for chunk in _chunks(predictive):
                index = np.flatnonzero(mass[chunk.span])
                own = labels[chunk.span][index]
                scores = chunk.jittered(rule._scores(chunk), index, own) if len(own) else own
                columns.append((scores.astype(float), mass[chunk.span][index], own))
        scores, mass, labels = map(np.concatenate, zip(*columns, strict=True))
        groups = (labels == k for k in range(rule.classes)) if rule.by_class else [mass > 0]
        ranked = tuple(Ranked.of(scores[group], mass[group], positions) for group in groups)
        return dataclasses.replace(rule, ranked=ranked)

    def __post_init__(self) -> None:
        check_choice("score", self.score, ("threshold", "adaptive", "regularized"))
        check_count("free_classes", self.free_classes, 0)
        check_nonnegative("penalty", self.penalty)

    def __call__(self, predictive: Predictive, level: float = 0.9, weights: Any = None) -> Tensor:
        self._check(predictive)
        check_level("level", level)
        first = predictive.blocks[0]
        mask = np.empty((len(predictive) * first.shape[1:].numel(), self.classes), bool)
        if weights is None:
            shared = self._limits(level, None)
        else:
            weights = row_weights(weights, len(predictive)).repeat(first.shape[1:].numel())
        for chunk in _chunks(predictive):
            limits = shared if weights is None else self._limits(level, weights[chunk.span])
            self._select(chunk, limits, mask[chunk.span])
        shaped = torch.from_numpy(mask).view(len(predictive), *first.shape[1:], self.classes)
        return shaped.to(first.class_scores(slice(0)).device)

    def with_ties(self, predictive: Predictive, level: float = 0.9) -> Tensor:
        """The sets with every tie kept, which needs no random numbers and so can be exported."""
        if self.score != "threshold":
            raise UnavailableError(
                f"Sets with score={self.score!r} are randomised, so they cannot be exported. "
                "Calibrate with score='threshold', or leave 'prediction_set' out of `outputs`."
            )
        log_probs = predictive.log_probs
        inside = -log_probs <= torch.from_numpy(self._limits(level, None)).to(log_probs)
        classes = torch.arange(self.classes, device=log_probs.device)
        top = classes == log_probs.argmax(-1, keepdim=True)
        return inside if self.allow_empty else inside | top

    def _limits(self, level: float, weights: np.ndarray | None) -> np.ndarray:
        limits = np.stack([ranked.threshold(level, weights) for ranked in self.ranked], -1)
        return limits + _ROUNDING * abs(limits)

    def _select(self, chunk: _Chunk, limits: np.ndarray, mask: np.ndarray) -> None:
        scores = self._scores(chunk)
        capped = np.minimum(limits, _WORST)
        upper = np.where(limits >= _WORST, np.inf, limits).astype(scores.dtype)
        lower = np.nextafter((capped - 2 * _JITTER * abs(capped)).astype(scores.dtype), -np.inf)
        np.less_equal(scores, np.nextafter(upper, np.inf), out=mask)
        # Only a score this near its limit needs its random number.
        index, labels = np.divmod(np.flatnonzero(mask & (scores >= lower)), self.classes)
        if len(index):
            own = np.broadcast_to(limits, scores.shape)[index, labels]
            mask[index, labels] = chunk.jittered(scores, index, labels) <= own
        if not self.allow_empty:
            mask[np.arange(len(mask)), chunk.logits.numpy().argmax(1)] = True

    def _scores(self, chunk: _Chunk) -> np.ndarray:
        """(positions, classes), higher where a class is less plausible."""
        if self.score == "threshold":
            return log_softmax(chunk.logits).neg_().numpy()
        probs = softmax(chunk.logits)
        order = torch.from_numpy(probs.numpy().argsort(1))
        rising = probs.gather(1, order)
        shares = uniform(chunk.keys(np.arange(len(probs))), np.zeros(1))
        # The mass of likelier classes and a random share of the class's own, less one. Summed from
        # the unlikely end, it keeps the small probabilities that a sum near one would round away.
        scores = rising.cumsum(1).neg_().addcmul_(rising, torch.tensor(shares[:, None]).to(probs))
        if self.score == "regularized":
            ranks = torch.arange(self.classes, 0, -1)
            scores += self.penalty * (ranks - self.free_classes).clamp_min(0)
        return probs.scatter_(1, order, scores).numpy()

    def _check(self, predictive: Predictive) -> None:
        check_predictive(predictive, labels="Sets")
        if predictive.classes != self.classes:
            raise ValueError(
                f"These predictions have {predictive.classes} classes, but the held-out ones had "
                f"{self.classes}. Calibrate on the outputs of the same model."
            )
