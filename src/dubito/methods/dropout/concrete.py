"""Dropout whose rates are learned (Gal, Hron and Kendall 2017)."""

import math
from dataclasses import dataclass
from typing import final

import torch
from torch import Tensor
from torch.nn import functional

from dubito.core.errors import check_level
from dubito.core.model import Model
from dubito.core.prior import NormalDensity
from dubito.core.training import Step, Training
from dubito.methods.dropout.inserted import InsertedDropout
from dubito.methods.dropout.masks import insertion_points, relaxed_mask
from dubito.methods.dropout.posterior import DropoutPosterior
from dubito.methods.joint import JointTraining, train_jointly


@final
@dataclass(frozen=True, kw_only=True)
class ConcreteDropout(Training):
    """Inserts dropout as `MCDropout(rate)` does, and learns a rate for each matrix.

    A matrix M with K inputs and rate p adds Σ precision · M² / 2(1 - p) - K H(p) to the loss, where
    H is a coin's entropy. The posterior's `rates` holds the result. Each starts at `initial_rate`.
    """

    initial_rate: float = 0.05
    reinitialize: bool | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_level("initial_rate", self.initial_rate)

    def fit(self, model: Model) -> DropoutPosterior:
        if not isinstance(model.density, NormalDensity):
            raise ValueError(
                f"ConcreteDropout's penalty is that of a normal prior, got {model.prior}. "
                "Use priors.Normal(), or MCDropout(rate), which takes any prior."
            )
        axes, intercepted = insertion_points(model)
        start = model.start(1, self.reinitialize)
        density, layout = start.model.penalized().density, start.model.network.layout
        assert isinstance(density, NormalDensity)
        logit = math.log(self.initial_rate / (1 - self.initial_rate))
        logits, order = start.theta.new_full((len(axes),), logit), list(axes)
        matrices = {k: weight for k, weight in enumerate(layout) if weight.name in axes}
        inputs = logits.new_tensor([w.shape[axes[w.name]] for w in matrices.values()])

        def mask(name: str, uniform: Tensor) -> Tensor:
            return relaxed_mask(uniform, logits[order.index(name)])

        dropout = InsertedDropout(axes, intercepted, mask)

        def backward(training: JointTraining, step: Step) -> None:
            squares = torch.stack(
                [
                    (training.parameters[k].flatten() - density.mean[0, weight.span]).square()
                    @ density.precision[weight.span]
                    for k, weight in matrices.items()
                ]
            )
            entropy = functional.softplus(logits) - logits * logits.sigmoid()
            # 1 / (1 - p) is 1 + e^logit, and the prior itself supplies the one.
            dropout.backward(training, step, squares @ logits.exp() / 2 - inputs @ entropy)

        point = train_jointly(self, start, backward, [(logits, 0.03)])
        rates = dict(zip(order, logits.sigmoid().tolist(), strict=True))
        return DropoutPosterior.at(point, rates=rates, axes=axes, relaxed=True)
