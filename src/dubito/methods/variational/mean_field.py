"""Independent normal weights (Hinton and van Camp 1993)."""

import dataclasses
from dataclasses import dataclass
from functools import partial
from typing import Literal, final, get_args

import torch
from torch import Tensor

from dubito.core.errors import check_choice
from dubito.core.model import Model
from dubito.core.training import Adam
from dubito.methods.variational import estimators
from dubito.methods.variational.family import IndependentNormals
from dubito.methods.variational.method import Drawer, Variational
from dubito.methods.variational.objective import Objective, SplitPrior
from dubito.methods.variational.posterior import VariationalPosterior

EstimatorName = Literal["auto", "reparameterized", "local", "flipout", "graves"]


@dataclass(frozen=True)
class Factorized(Variational):
    """Training of independent normals, with the KL term's gradient written out."""

    estimator: EstimatorName = "auto"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("estimator", self.estimator, get_args(EstimatorName))

    def prior(self, objective: Objective, mean: Tensor, std: Tensor) -> SplitPrior:
        return objective.prior

    def train(self, objective: Objective) -> VariationalPosterior:
        estimate, drawer = self.estimate(objective)
        means = Adam(objective.start.theta[0].clone(), objective.rates)
        scales = Adam(objective.std.log(), objective.std.new_tensor(objective.spread_rate))
        mean, std, scratch = means.theta, torch.empty_like(means.theta), objective.std.clone()
        state = [*means.state, *scales.state, *drawer.statistics.values()]
        for step in self.steps(objective.start, state):
            weight = objective.temperature * self.warmth(step)
            grad, spread = estimate(mean, torch.exp(scales.theta, out=std), step, weight)
            prior = self.prior(objective, mean, std)
            # -KL has the slopes -precision (mean - center), and 1 - precision std² in log std.
            offsets = torch.sub(mean, prior.center, out=scratch)
            means.climb(grad.addcmul_(prior.precision, offsets, value=-weight), step)
            spread.addcmul_(prior.precision, std.mul_(std), value=-weight)
            scales.climb(spread.add_(weight), step)
        std = scales.theta.exp()
        objective = dataclasses.replace(objective, prior=self.prior(objective, mean, std))
        return objective.posterior(IndependentNormals(mean, std), drawer.statistics)

    def estimate(self, objective: Objective) -> tuple[estimators.Estimator, Drawer]:
        name = _choose(objective.model) if self.estimator == "auto" else self.estimator
        drawer = self.drawer(objective, objective.model.size, name == "reparameterized")
        if name == "reparameterized":
            return partial(estimators.reparameterized, drawer), drawer
        own: estimators.Estimator = partial(estimators.graves, drawer)
        own = own if name == "graves" else estimators.RowWise(drawer, name == "local")
        return partial(estimators.by_rows, drawer, own), drawer


def _choose(model: Model) -> EstimatorName:
    """Noise for each row doubles the cost of a layer, which pays only if the uncertain layers are
    a small part of the network: a last layer, or adapters."""
    parameters = sum(p.numel() for p in model.network.module.parameters())
    return "local" if 10 * model.network.size <= parameters else "reparameterized"


@final
@dataclass(frozen=True)
class MeanField(Factorized):
    """An independent normal for each weight.

    Args:
        estimator: Of the gradient. "reparameterized" shares one draw of the weights among the
            rows of a batch. "local" and "flipout" give each row its own, for less variance at
            about twice the cost. "graves" takes the scales' gradient from the curvature. "auto"
            is "local" if most of the network is fixed, and "reparameterized" otherwise.
    """
