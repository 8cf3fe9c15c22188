"""Solvers that only multiply by the kernel matrix."""

import dataclasses
import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import final

import torch
from torch import Tensor

from dubito.core.data import TensorData
from dubito.core.errors import check_count, check_level, require_count
from dubito.core.posterior import Evidence
from dubito.core.randomness import derive
from dubito.core.storage import saved
from dubito.core.training import Adam, training_steps
from dubito.gp.factors import cross_matrix
from dubito.gp.kernels import Kernel
from dubito.gp.paths import by_draw, normal, prior_functions
from dubito.gp.posterior import GaussianProcess, Latent, Paths, Solver
from dubito.gp.problem import Problem
from dubito.gp.solvers.evidence import pull_back
from dubito.gp.solvers.krylov import Solution, System
from dubito.gp.solvers.operators import GridOperator, Operator, RowOperator, check_grid
from dubito.gp.solvers.tuning import tune

_MOST_ITERATIONS = 2000
_MOST_ROWS = 200_000  # without a grid


@saved
@final
@dataclass(frozen=True, eq=False)
class IterativeLatent(Latent):
    """Holds the training rows. `solved` fills in the weights and the evidence."""

    kernel: Kernel
    operator: Operator
    y: Tensor
    noise: Tensor
    rank: int
    probes: int
    tolerance: float
    seed: int
    weights: Tensor | None = None  # of the anchors, for the mean
    evidence: Evidence | None = None

    @cached_property
    def system(self) -> System:
        return System.of(self.operator, self.kernel, self.noise, self.rank, self.seed)

    @property
    def block_rows(self) -> int:
        return max(8, min(256, 2**22 // max(len(self.y), len(self.operator.anchors))))

    def _solve(self, targets: Tensor, allowed: Callable[[Tensor], Tensor | float]) -> Solution:
        solution = self.system.solve(targets, allowed, _MOST_ITERATIONS)
        if not solution.converged:
            raise ValueError(
                f"Conjugate gradients did not converge in {_MOST_ITERATIONS} iterations, with a "
                f"noise variance of {float(self.noise.min()):.3g}. Raise `rank`, give a larger "
                "noise, or use gp.Exact() or gp.FullScale()."
            )
        return solution

    def _closely(self, targets: Tensor) -> Solution:
        """So that a mean errs by at most `tolerance` times the noise's standard deviation."""
        level = self.noise.min() / self.kernel.diagonal(self.operator.anchors[:1024]).mean()
        return self._solve(targets, lambda energy: self.tolerance**2 * level + 1e-20 * energy)

    def solved(self) -> "IterativeLatent":
        alpha, rows = self._closely(self.y).values, len(self.y)
        probed = self._solve(self.system.probes(self.probes, self.seed), lambda _: 1e-6 * rows)
        logs = self.system.log_determinant(probed) + rows * math.log(2 * math.pi)
        evidence = Evidence(-float((self.y * alpha).sum() + self.y.shape[1] * logs) / 2, "Lanczos")
        done = dataclasses.replace(self, weights=self.operator.spread(alpha), evidence=evidence)
        vars(done)["system"] = self.system
        return done

    def moments(self, x: Tensor) -> tuple[Tensor, Tensor]:
        assert self.weights is not None
        cross, prior = cross_matrix(self.kernel, x, self.operator.anchors), self.kernel.diagonal(x)
        explained = self._solve(
            self.operator.gather(cross.T),
            lambda energy: (self.tolerance * (prior - energy)).maximum(1e-12 * prior),
        ).energy
        return cross @ self.weights, (prior - explained)[:, None]

    def paths(self, n: int, seed: int) -> Paths:
        assert self.weights is not None
        anchors = self.operator.anchors
        values, prior = prior_functions(self.kernel, anchors, n * self.y.shape[1], seed)
        values = self.operator.gather(values)
        values += self.system.scales * normal(values.shape, values, seed, "noise")
        weights = self.weights.repeat(1, n) - self.operator.spread(self._closely(values).values)
        return lambda x: by_draw(prior(x) + cross_matrix(self.kernel, x, anchors) @ weights, n)

    def updated(self, more: Problem) -> "IterativeLatent":
        return dataclasses.replace(
            self,
            operator=self.operator.over(torch.cat([self.operator.x, more.x])),
            y=torch.cat([self.y, more.residuals]),
            noise=torch.cat([self.noise, more.noise_variances]),
        ).solved()


def evidence_gradient(
    problem: Problem, operator: Operator, vector: Tensor, rank: int, probes: int, seed: int
) -> Tensor:
    """Without bias but for the solves' error: tr(A⁻¹ dA) is the mean of (A⁻¹z)ᵀ dA (P⁻¹z) over
    z ~ N(0, P)."""
    now, outputs = problem.with_vector(vector), problem.outputs
    system = System.of(operator, now.kernel, now.noise_variances, rank, seed)
    z = system.probes(probes, seed)
    left = system.solve(torch.cat([now.residuals, z], 1), lambda _: 1e-5 * now.rows, 200).values
    right = torch.cat([left[:, :outputs], -outputs / probes * system.precondition(z)], 1) / 2
    own = vector.detach().requires_grad_()
    with torch.enable_grad():
        tracked = problem.with_vector(own)
        pull_back(operator.forms(tracked.kernel, operator.spread(left), operator.spread(right)))
        noise = tracked.noise_variances @ torch.linalg.vecdot(left, right)
        (noise + problem.log_prior(own) + 0 * own.sum()).backward()
    assert own.grad is not None
    return own.grad


@dataclass(frozen=True, kw_only=True)
class _Iterative(Solver):
    rank: int = 256
    probes: int = 16
    tolerance: float = 1e-2
    steps: int = 20

    def __post_init__(self) -> None:
        require_count("rank", self.rank)
        require_count("probes", self.probes)
        check_level("tolerance", self.tolerance)
        require_count("steps", self.steps)

    @abstractmethod
    def check(self, problem: Problem) -> None: ...

    @abstractmethod
    def operator(self, problem: Problem) -> Operator: ...

    def fit(self, problem: Problem) -> GaussianProcess:
        self.require_gaussian(problem)
        self.check(problem)
        problem = problem.started(self.optimize)
        if self.optimize and len(problem.vector):
            problem = self._climb(tune(problem, 500))
        settings = self.rank, self.probes, self.tolerance, problem.seed
        y, noise = problem.residuals, problem.noise_variances
        latent = IterativeLatent(problem.kernel, self.operator(problem), y, noise, *settings)
        return GaussianProcess.of(problem, latent.solved())

    def _climb(self, problem: Problem) -> Problem:
        """By Adam, since the gradient is noisy."""
        adam = Adam(problem.vector, torch.full_like(problem.vector, 0.1))
        operator = self.operator(problem)
        for step in training_steps(
            type(self).__name__,
            TensorData(problem.x, problem.y),
            adam.state,
            batch_size=problem.rows,
            epochs=self.steps,
            seed=problem.seed,
            progress=problem.progress,
        ):
            seed = derive(problem.seed, step.number)
            adam.climb(
                evidence_gradient(problem, operator, adam.theta, self.rank, self.probes, seed), step
            )
        return problem.with_vector(adam.theta)


@final
@dataclass(frozen=True, kw_only=True)
class ConjugateGradients(_Iterative):
    """The exact posterior for Gaussian noise, to a tolerance, in memory linear in the rows. Each
    product takes n² time, and each new row's variance takes a solve of its own.

    Args:
        rank: Of the preconditioner.
        probes: Random vectors behind the evidence and its gradient. They follow from the seed.
        tolerance: The relative error allowed in a variance, which is only ever too large, and
            the error allowed in a mean, in standard deviations of the noise.
        steps: Of tuning on all the rows, after a start from blocks of them.
    """

    def check(self, problem: Problem) -> None:
        if problem.rows > _MOST_ROWS:
            raise ValueError(
                f"gp.ConjugateGradients takes at most {_MOST_ROWS:,} rows, got {problem.rows:,}: "
                "every iteration costs their square. Use method=gp.FullScale()."
            )

    def operator(self, problem: Problem) -> Operator:
        return RowOperator(problem.x)


@final
@dataclass(frozen=True, kw_only=True)
class KISS(_Iterative):
    """Conjugate gradients on a kernel interpolated from a grid (Wilson and Nickisch 2015), for up
    to four inputs. A product takes time linear in the rows. New inputs may lie off the grid.

    `grid` is the number of nodes along each input, or along all. By default it keeps the error
    of interpolation well below the noise, as far as 131,072 nodes allow. `rank`, `probes`,
    `tolerance` and `steps` are those of `ConjugateGradients`.
    """

    grid: int | Sequence[int] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for nodes in self.grid if isinstance(self.grid, Sequence) else [self.grid]:
            check_count("grid", nodes, least=6)

    def check(self, problem: Problem) -> None:
        check_grid(problem.kernel, problem.x)
        if self.grid is not None:
            self.operator(problem)

    def operator(self, problem: Problem) -> Operator:
        x, axes = problem.x, problem.x[0].numel()
        if self.grid is None:
            return GridOperator.fine_enough(problem.kernel, x, float(problem.noise_variances.min()))
        nodes = self.grid if isinstance(self.grid, Sequence) else [self.grid] * axes
        if len(nodes) != axes:
            raise ValueError(f"grid has {len(nodes)} sizes for {axes} inputs. Give one for each.")
        return GridOperator.sized(x, nodes)
