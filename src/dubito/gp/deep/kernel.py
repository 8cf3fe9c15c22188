"""Deep kernel learning (Wilson et al. 2016)."""

from dataclasses import dataclass
from typing import final

import torch
from torch import Tensor, nn

from dubito.core import initialization
from dubito.core.data import TensorData
from dubito.core.errors import check_positive
from dubito.core.inputs import Inputs
from dubito.core.model import Model, Start
from dubito.core.randomness import stream
from dubito.core.training import Adam, default_batch_size
from dubito.gp.deep.features import DeepKernelLatent, FeatureMap
from dubito.gp.posterior import GaussianProcess, Solver
from dubito.gp.problem import Problem
from dubito.gp.solvers.evidence import evidence_of
from dubito.gp.solvers.exact import Exact, check_memory
from dubito.gp.solvers.trainer import Keeper, Stochastic, Trainer, Warp, held_out_score
from dubito.gp.solvers.variational import Variational
from dubito.likelihoods import Gaussian
from dubito.methods.map import MAP
from dubito.priors import Normal

_EXACT_ROWS = 8000
_FIRST_ROWS = 512
_SCORED_ROWS = 1000


@dataclass(frozen=True)
class NetworkSolver(Solver):
    """`network` is any module whose output is the features. A private copy of it is used, and
    `guard` is the length scale of the fixed kernel on the inputs, in units of their spread."""

    network: nn.Module
    guard: float | None = 5.0

    def check(self) -> None:
        if not isinstance(self.network, nn.Module):
            raise TypeError(f"The network must be a torch.nn.Module, got {self.network!r}.")
        check_positive("guard", self.guard)

    def started(self, problem: Problem, training: bool) -> tuple[FeatureMap, Problem, Problem]:
        """The features, the problem with its kernel, and a few rows as that kernel takes them."""
        first = problem.subset(_FIRST_ROWS)
        features = FeatureMap.of(self.network, first, self.guard)
        x = features(first.x, training and first.rows > 1)
        if not x.isfinite().all():
            raise ValueError("The network's output holds NaN or infinity. Check its weights.")
        first = first.replace(x=x, kernel=features.guarded(problem.kernel, x.shape[1]))
        first = first.started(search=False)
        if len(first.noise):  # until the features mean something, most of the targets are noise
            first = first.replace(noise=first.noise + 1.2 * self.optimize)
        started = problem.replace(kernel=first.kernel, noise=first.noise, center=first.center)
        return features, started, first


@final
@dataclass(frozen=True)
class DeepKernel(NetworkSolver, Stochastic):
    """Trains the weights that require a gradient together with the kernel on their features.

    With enough weights the evidence can be overfitted like any loss (Ober et al. 2021). So training
    is on batches, and keeps the state that best predicts a held-out share of the rows.

    Args:
        network: Any module whose output is the features. A private copy of it is trained.
        guard: The length scale of a fixed kernel on the inputs, which keeps far-off inputs
            uncorrelated, in units of their spread. None leaves it out.
        solver: `Exact()` or `Variational(...)`; by default exact for Gaussian noise and up to
            8,000 rows.
        held_out: That share, of at most 1,000 rows. The posterior is conditioned on them too.
    """

    solver: Exact | Variational | None = None
    held_out: float = 0.15

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check()
        if not isinstance(self.solver, Exact | Variational | None):
            raise TypeError(f"solver must be gp.Exact() or gp.Variational(), got {self.solver!r}.")
        if not 0 <= self.held_out <= 0.5:
            raise ValueError(f"held_out must be a share from 0 to 0.5, got {self.held_out!r}.")

    def fit(self, problem: Problem) -> GaussianProcess:
        small = isinstance(problem.likelihood, Gaussian) and problem.rows <= _EXACT_ROWS
        solver = self.solver or (Exact() if small else Variational())
        if isinstance(solver, Exact):
            solver.require_gaussian(problem)
            check_memory(
                problem.rows, solver.memory_gib, 1, "gp.DeepKernel(solver=gp.Variational())"
            )
        features, problem, first = self.started(problem, training=self.optimize)
        order = torch.randperm(problem.rows, generator=stream(problem.seed, "held out"))
        count = min(_SCORED_ROWS, int(self.held_out * problem.rows))
        held_out = problem.take(order[:count].to(problem.y.device)) if count >= 5 else None
        train = problem if held_out is None else problem.take(order[count:].to(problem.y.device))

        def apply(theta: Tensor, x: Inputs, training: bool) -> tuple[Tensor, float]:
            return features.at(theta)(x, training), 0.0

        start = _as_start(features, train)
        rates = MAP(learning_rate=self.learning_rate).rates(start).double()
        warp = Warp(apply, features.weights.double(), rates, [*features.statistics.values()])
        size = min(256, 2 * default_batch_size(start))
        steps = max(300, min(3000, 10 * train.rows // size))
        if isinstance(solver, Exact):
            theta = warp.theta
            if self.optimize:
                train, theta = self._train_exact(train, held_out, warp, size, steps)
        else:
            settings = solver.mean_points, solver.moves, solver.learning_rate
            trainer = Trainer(self, train, first, solver.points(first), warp, *settings)
            trained = trainer.train(size, steps, held_out) if self.optimize else trainer.result()
            train, prior, weights, theta = trained
        features = features.at(theta)
        problem = problem.replace(x=features(problem.x), kernel=train.kernel, noise=train.noise)
        latent = (
            solver.condition(problem)
            if isinstance(solver, Exact)
            else prior.given(problem, weights)
        )
        return GaussianProcess.of(problem, DeepKernelLatent(features, latent), raw=True)

    def _train_exact(
        self, train: Problem, held_out: Problem | None, warp: Warp, size: int, steps: int
    ) -> tuple[Problem, Tensor]:
        sizes = [len(train.vector), len(warp.theta)]
        rates = torch.cat([torch.full_like(train.vector, 0.05), warp.rates])
        adam, known = Adam(torch.cat([train.vector, warp.theta]), rates), train.subset(_SCORED_ROWS)
        keeper = Keeper([adam.theta, *warp.state])
        for step, rows in self.batches(train, [*adam.state, *warp.state], size, steps):
            theta = adam.theta.detach().requires_grad_()
            with torch.enable_grad():
                vector, weights = theta.split(sizes)
                value = evidence_of(rows, vector, warp.apply(weights, rows.x, True)[0])
                (value + train.log_prior(vector)).backward()
            assert theta.grad is not None
            adam.climb(theta.grad, step)
            if held_out is not None and step.checkpoint:
                vector, weights = adam.theta.split(sizes)
                now = known.with_vector(vector).replace(x=warp.apply(weights, known.x, False)[0])
                x = warp.apply(weights, held_out.x, False)[0]
                keeper.offer(held_out_score(now, Exact().condition(now), x, held_out.y))
        if held_out is not None:
            keeper.restore()
        vector, weights = adam.theta.split(sizes)
        return train.with_vector(vector), weights


def _as_start(features: FeatureMap, rows: Problem) -> Start:
    """The network as ordinary training sees it, whose learning rates and batch size it follows."""
    network = features.network
    model = Model(network, Gaussian(1.0), Normal(), TensorData(rows.x, rows.y))
    return Start(model, network.weights[None], {}, tuple(initialization.untrained_weights(network)))
