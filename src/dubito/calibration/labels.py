"""What all corrections of class probabilities share."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, final

import torch
from torch import Tensor

from dubito.conformal.ranks import as_parts, row_weights
from dubito.core.distributions import pick_labels, sample_classes
from dubito.core.forecast import DerivedForecast, Summary, entropy
from dubito.core.predictive import Predictive, check_predictive
from dubito.core.softmax import log_softmax


@dataclass(frozen=True, eq=False)
class LabelCorrection(ABC):
    """It acts on the probabilities after they are averaged over the draws, which calibrates an
    ensemble better than correcting each member does (Rahaman and Thiery, 2021)."""

    classes: int

    @abstractmethod
    def correct(self, logits: Tensor) -> Tensor:
        """New logits from old, with the classes last. Both are up to a constant."""

    def __call__(self, predictive: Predictive) -> Predictive:
        check_predictive(predictive, labels=type(self).__name__)
        if predictive.classes != self.classes:
            raise ValueError(
                f"These predictions have {predictive.classes} classes, but the held-out ones had "
                f"{self.classes}. Calibrate on the outputs of the same model."
            )
        blocks = list(map(partial(CorrectedForecast, correct=self.correct), predictive.blocks))
        return dataclasses.replace(predictive, blocks=blocks, conformal=None)


def labelled(parts: Iterable[Any], name: str) -> tuple[Tensor, Tensor]:
    """Log probabilities (targets, classes) and labels, on the CPU, of the rows that count."""
    all_logits, all_labels = [], []
    for predictive, y, weights in as_parts(parts):
        check_predictive(predictive, labels=name)
        counted = torch.from_numpy(row_weights(weights, len(predictive)) > 0)
        masks = counted.split([block.shape[0] for block in predictive.blocks])
        for (block, labels), mask in zip(predictive.with_targets(y), masks, strict=True):
            labels, mask = labels[mask], mask.to(labels.device)
            logits = block.class_scores(mask.nonzero()[:, 0])[labels >= 0]
            all_logits.append(log_softmax(logits).cpu())
            all_labels.append(labels[labels >= 0].cpu())
    if not sum(map(len, all_labels)):
        raise ValueError("Every label is ignored (-100), so there is nothing to calibrate on.")
    return torch.cat(all_logits), torch.cat(all_labels)


@final
@dataclass(frozen=True)
class CorrectedForecast(DerivedForecast):
    correct: Callable[[Tensor], Tensor]

    def class_scores(self, rows: Tensor | slice = slice(None)) -> Tensor:
        return self.correct(self.base.class_scores(rows))

    @cached_property
    def summary(self) -> Summary:
        """Entropy that the correction adds is aleatoric. Any that it removes comes from both parts
        in proportion."""
        log_probs = log_softmax(self.class_scores())
        _, epistemic, aleatoric = self.base.summary
        total = entropy(log_probs)
        before = (epistemic + aleatoric).clamp_min(torch.finfo(total.dtype).tiny)
        epistemic = epistemic * (total / before).clamp_max(1)
        return Summary(log_probs, epistemic, (total - epistemic).clamp_min(0))

    def log_prob(self, y: Tensor) -> Tensor:
        return pick_labels(log_softmax(self.class_scores()), y)

    def sample_functions(self, n: int, seed: int) -> Tensor:
        """Each draw gives up the same share of every class that lost probability, and passes it to
        those that gained. The map is linear, so the draws' mean is the corrected `probs`."""
        draws = self.base.sample_functions(n, seed)
        old, new = self.base.summary.center.exp(), self.summary.center.exp()
        tiny = torch.finfo(old.dtype).tiny
        lost, gains = (1 - new / old.clamp_min(tiny)).clamp_min(0), (new - old).clamp_min(0) + tiny
        moved = draws * lost
        return draws - moved + moved.sum(-1, keepdim=True) * (gains / gains.sum(-1, keepdim=True))

    def sample(self, n: int, seed: int, noise: torch.Generator) -> Tensor:
        return sample_classes(self.sample_functions(n, seed), noise)
