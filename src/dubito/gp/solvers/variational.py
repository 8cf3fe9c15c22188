"""Stochastic variational inference over inducing points (Hensman et al. 2013, 2015)."""

from dataclasses import dataclass
from typing import Any, final

from torch import Tensor

from dubito.core.errors import require_count
from dubito.gp.posterior import GaussianProcess
from dubito.gp.problem import Problem
from dubito.gp.solvers.bases import check_inducing, inducing_points, is_points, with_noise_for
from dubito.gp.solvers.trainer import Stochastic, Trainer
from dubito.gp.solvers.tuning import tune_roughly
from dubito.likelihoods.location_scale import LocationScale

FIRST_ROWS = 2048


def warm_started(problem: Problem, optimize: bool) -> Problem:
    """For numbers, from the exact evidence of a few rows as if their noise were Gaussian."""
    problem, likelihood = problem.started(optimize), problem.likelihood
    plain = isinstance(likelihood, LocationScale) and not likelihood.scale_link
    return tune_roughly(problem) if optimize and plain else problem


@final
@dataclass(frozen=True, kw_only=True)
class Variational(Stochastic):
    """For any likelihood and any number of rows: m² time a row for m inducing points.

    Args:
        inducing: How many inducing points, or the points themselves, which then stay where they
            are. By default 256, or 128 for more than two latent functions.
        mean_points: Further points that serve the mean alone, at a cost linear in their number:
            the orthogonally decoupled form.
    """

    inducing: Any = None
    mean_points: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.inducing is not None:
            check_inducing(self.inducing)
        require_count("mean_points", self.mean_points, least=0)

    @property
    def moves(self) -> bool:
        return not is_points(self.inducing)

    def points(self, problem: Problem) -> Tensor:
        usual = 256 if problem.outputs <= 2 else 128
        return inducing_points(problem, usual if self.inducing is None else self.inducing)

    def fit(self, problem: Problem) -> GaussianProcess:
        problem = warm_started(problem, self.optimize)
        points = self.points(problem)
        if self.optimize:
            problem = with_noise_for(points, problem)
        first = problem.subset(max(FIRST_ROWS, self.mean_points))
        move = self.moves and len(points) < problem.rows
        trainer = Trainer(
            self, problem, first, points, None, self.mean_points, move, self.learning_rate
        )
        if len(trainer.adam.theta):
            steps = max(200, min(1000, problem.rows // 100))
            problem, prior, weights, _ = trainer.train(1024, steps)
            return GaussianProcess.of(problem, prior.given(problem, weights))
        return GaussianProcess.of(problem, trainer.result().prior.given(problem))
