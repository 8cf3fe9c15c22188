"""The most probable weights."""

import dataclasses
from dataclasses import dataclass
from typing import final

import torch

from dubito.core.model import Model, Start
from dubito.core.posterior import DrawsPosterior
from dubito.core.training import Adam, Training
from dubito.methods.noise_floor import settle


@final
@dataclass(frozen=True, kw_only=True)
class MAP(Training):
    """Ordinary training, with the prior as its penalty. It has no epistemic uncertainty.

    With `validation` rows it keeps the weights that scored best on them. Without, where a learned
    noise could collapse, a fifth of the rows join late, once they have measured it.

    Args:
        reinitialize: True draws fresh weights, and False keeps the network's. By default, trained
            layers are kept. Every method that trains takes this.
    """

    reinitialize: bool | None = None

    def fit(self, model: Model) -> DrawsPosterior:
        return as_posterior(self.settle(model.start(1, self.reinitialize)))

    def settle(self, start: Start) -> Start:
        """Train, with a floor under noise that could collapse."""
        return settle(self, start, MAP.train)

    def train(self, start: Start) -> Start:
        """Climb from every starting point at once, on the same batches."""
        if start.model.team.size > 1 and len(start.theta) > 1:
            return start.divide_training(self.train)
        model = start.model.penalized()
        # A row's gradient grows as the inverse square of the scale that is predicted for it.
        spiky = getattr(model.likelihood, "scale_link", None) is not None
        adam = Adam(start.theta.clone(), self.rates(start))
        statistics = {name: stack.clone() for name, stack in start.statistics.items()}
        current = [adam.theta, *statistics.values()]
        best = current if model.validation is None else [tensor.clone() for tensor in current]
        best_score = adam.theta.new_full((len(adam.theta),), -torch.finfo(adam.theta.dtype).max)
        if model.validation is not None:
            best_score = best_score.fmax(
                model.log_likelihood(adam.theta, model.validation, statistics)
            )
        for step in self.steps(start, [*adam.state, *current, *best, best_score]):
            _, grad = model.value_and_grad(adam.theta, step.batch, statistics, training=True)
            adam.climb(adam.clipped(grad, step) if spiky else grad, step)
            # A small data set can be overfitted well before the first checkpoint.
            early = step.fraction < 0.05 and step.number >= 8 and step.number.bit_count() == 1
            if (step.checkpoint or early) and model.validation is not None:
                score = model.log_likelihood(adam.theta, model.validation, statistics)
                better = score > best_score
                for kept, now in zip([best_score, *best], [score, *current], strict=True):
                    kept.copy_(now.where(better.view(-1, *[1] * (now.ndim - 1)), kept))
        statistics = dict(zip(statistics, best[1:], strict=True))
        return dataclasses.replace(start, theta=best[0], statistics=statistics)


def as_posterior(points: Start) -> DrawsPosterior:
    model = points.model
    return DrawsPosterior(
        network=model.network,
        likelihood=model.likelihood,
        seed=model.seed,
        theta=points.theta,
        statistics=points.statistics,
    )
