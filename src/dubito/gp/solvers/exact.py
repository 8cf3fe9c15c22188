"""Exact inference, by one Cholesky factor."""

import dataclasses
from dataclasses import dataclass
from functools import cached_property
from typing import Any, final

import torch
from torch import Tensor

from dubito.core.errors import check_positive, require_count
from dubito.core.posterior import Evidence
from dubito.core.storage import saved
from dubito.gp.factors import (
    cross_matrix,
    explained_variances,
    factorize,
    less_gram,
    lower_triangle,
    solve,
    square_zeros,
    whiten,
)
from dubito.gp.kernels import Kernel
from dubito.gp.paths import by_draw, normal, prior_functions
from dubito.gp.posterior import GaussianProcess, Latent, Paths, Solver
from dubito.gp.problem import Problem
from dubito.gp.solvers.evidence import gaussian_log_density
from dubito.gp.solvers.tuning import WHOLE_ROWS, tune

MEMORY_GIB = 3.0


def check_memory(rows: int, memory_gib: float, matrices: int = 1, instead: str = "") -> None:
    if (needed := matrices * 8 * rows**2 / 2**30) > memory_gib:
        raise ValueError(
            f"An exact solve on {rows:,} rows needs {needed:,.1f} GiB, and the limit is "
            f"{memory_gib:g}. Use method={instead or 'gp.FullScale() or gp.Collapsed()'}, which "
            "can fit any number of rows, or raise the solver's `memory_gib`."
        )


def _factorized(kernel: Kernel, x: Tensor, noise: Tensor) -> tuple[Tensor, float]:
    if kernel.costly and len(x) <= 4096:  # kept, in case jitter calls for more tries
        return factorize(lower_triangle(kernel, x).clone, noise)
    return factorize(lambda: lower_triangle(kernel, x), noise)


@saved
@final
@dataclass(frozen=True, eq=False)
class ExactLatent(Latent):
    """Holds the training rows."""

    kernel: Kernel
    x: Tensor
    y: Tensor  # (rows, outputs)
    noise: Tensor  # variances (rows,), with the jitter
    jitter: float
    memory_gib: float

    def __post_init__(self) -> None:
        if not (self.y.ndim == 2 and (len(self.x),) == self.y.shape[:1] == self.noise.shape):
            raise ValueError("An exact process needs targets and a noise for each of its rows.")

    @classmethod
    def given(
        cls,
        kernel: Kernel,
        x: Tensor,
        y: Tensor,
        noise: Tensor,
        jitter: float = 0.0,
        memory_gib: float = MEMORY_GIB,
    ) -> "ExactLatent":
        factor, more = _factorized(kernel, x, noise)
        return cls(kernel, x, y, noise + more, jitter + more, memory_gib)._with(factor)

    @classmethod
    def from_saved_state(cls, factor: Tensor | None, **state: Any) -> "ExactLatent":
        return cls(**state)._with(factor)

    def saved_state(self) -> dict[str, Any]:
        """The factor is left out where it is quickly made again, which its first use does."""
        state = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return {**state, "factor": self.factor if self.kernel.costly else None}

    def _with(self, factor: Tensor | None) -> "ExactLatent":
        if factor is not None:
            vars(self)["factor"] = factor
        return self

    @cached_property
    def factor(self) -> Tensor:
        """Of K + diag(noise)."""
        check_memory(len(self.x), self.memory_gib)
        with torch.inference_mode(False), torch.no_grad():
            return _factorized(self.kernel, self.x, self.noise)[0]

    @cached_property
    def alpha(self) -> Tensor:
        with torch.inference_mode(False):
            return solve(self.factor, self.y)

    @property
    def evidence(self) -> Evidence:
        return Evidence(float(gaussian_log_density(self.factor, self.y, self.alpha)), "exact")

    @property
    def block_rows(self) -> int:
        return min(2048, max(256, 2**22 // len(self.x)))

    def moments(self, x: Tensor) -> tuple[Tensor, Tensor]:
        cross = cross_matrix(self.kernel, x, self.x)
        explained = explained_variances(self.factor, cross)
        return cross @ self.alpha, (self.kernel.diagonal(x) - explained)[:, None]

    def paths(self, n: int, seed: int) -> Paths:
        values, prior = prior_functions(self.kernel, self.x, n * self.y.shape[1], seed)
        values += self.noise.sqrt()[:, None] * normal(values.shape, values, seed, "noise")
        weights = self.alpha.repeat(1, n) - solve(self.factor, values)
        return lambda x: by_draw(prior(x) + cross_matrix(self.kernel, x, self.x) @ weights, n)

    def updated(self, more: Problem) -> "ExactLatent":
        """The factor gains rows, at a cost of n² for each."""
        old, rows = len(self.x), len(self.x) + more.rows
        check_memory(rows, self.memory_gib)
        noise = more.noise_variances + self.jitter
        below = whiten(self.factor, cross_matrix(self.kernel, more.x, self.x).T).T
        corner, jitter = factorize(
            lambda: less_gram(lower_triangle(self.kernel, more.x), below),
            noise,
            self.kernel.diagonal(more.x) + noise,
        )
        x, y = torch.cat([self.x, more.x]), torch.cat([self.y, more.residuals])
        state = self.kernel, x, y, torch.cat([self.noise, noise]), self.jitter, self.memory_gib
        if jitter:  # it has to go on all the rows alike
            return self.given(*state)
        factor = square_zeros(rows, x)
        factor[:old, :old], factor[old:, :old], factor[old:, old:] = self.factor, below, corner
        return ExactLatent(*state)._with(factor)


@final
@dataclass(frozen=True, kw_only=True)
class Exact(Solver):
    """The exact posterior for Gaussian noise: n³ time and n² memory.

    Args:
        tuning_rows: Up to this many rows, hyperparameters maximise the exact evidence. Past it they
            maximise that of blocks of neighbouring rows.
        memory_gib: A larger matrix is refused at once. The default allows 20,000 rows.
    """

    tuning_rows: int = WHOLE_ROWS
    memory_gib: float = MEMORY_GIB

    def __post_init__(self) -> None:
        require_count("tuning_rows", self.tuning_rows, least=2)
        check_positive("memory_gib", self.memory_gib)

    def fit(self, problem: Problem) -> GaussianProcess:
        self.require_gaussian(problem)
        check_memory(problem.rows, self.memory_gib)
        problem = problem.started(self.optimize)
        if self.optimize:
            problem = tune(problem, self.tuning_rows)
        return GaussianProcess.of(problem, self.condition(problem))

    def condition(self, problem: Problem) -> ExactLatent:
        y, noise = problem.residuals, problem.noise_variances
        return ExactLatent.given(problem.kernel, problem.x, y, noise, 0.0, self.memory_gib)
