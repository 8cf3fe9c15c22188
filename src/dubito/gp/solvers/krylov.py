"""Preconditioned conjugate gradients, and the Lanczos estimate of a log determinant that comes
with them (Gardner et al. 2018)."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from dubito.core.randomness import stream
from dubito.gp.factors import greedy_cholesky, pivoted_cholesky, root, whiten
from dubito.gp.kernels import Kernel
from dubito.gp.paths import normal
from dubito.gp.solvers.operators import Operator, RowOperator

_PRECONDITIONER_VALUES = 2**26
_GREEDY_ROWS = 1000


class Solution(NamedTuple):
    values: Tensor  # A⁻¹ b
    energy: Tensor  # bᵀ A⁻¹ b for each column, approached from below
    steps: Tensor  # (iterations, columns)
    ratios: Tensor
    converged: bool

    def log_forms(self) -> Tensor:
        """zᵀ log(P^-½ A P^-½) z for each column's unit vector z along P^-½ b."""
        diagonal = 1 / self.steps
        diagonal[1:] += (self.ratios / self.steps)[:-1]
        beside = (self.ratios.sqrt() / self.steps)[:-1]
        values, vectors = torch.linalg.eigh(diagonal.T.diag_embed() + beside.T.diag_embed(-1))
        return (vectors[:, 0].square() * values.clamp_min(1e-300).log()).sum(1)


@dataclass(frozen=True, eq=False)
class System:
    """A = W K Wᵀ + D, with the preconditioner P = F Fᵀ + D from a partial Cholesky factor.

    A - P is positive semi-definite, so a residual's rᵀ P⁻¹ r bounds its error rᵀ A⁻¹ r. Every
    column is run until that bound is met: accuracy never rests on a count of iterations.
    """

    operator: Operator
    kernel: Kernel
    prepared: Tensor | None
    scales: Tensor  # D^½, (rows, 1)
    directions: Tensor  # U, where P⁻¹ = D^-½ (I - U Uᵀ) D^-½
    factor: Tensor  # R, where D^-½ F = U Rᵀ

    @classmethod
    def of(
        cls, operator: Operator, kernel: Kernel, noise: Tensor, rank: int, seed: int
    ) -> "System":
        rank = min(rank, max(16, _PRECONDITIONER_VALUES // max(len(noise), len(operator.anchors))))
        enough = float(noise.min()) / len(noise)
        anchors, prepared = operator.anchors, operator.prepare(kernel)
        if isinstance(operator, RowOperator) and len(anchors) <= min(2 * rank, _GREEDY_ROWS):
            assert prepared is not None
            # A rank that covers every row makes the solves exact, at little cost.
            features = greedy_cholesky(prepared, rank, enough if rank < len(anchors) else 0.0)
        else:
            _, features = pivoted_cholesky(kernel, anchors, rank, stream(seed, "pivots"), enough)
        scales = noise.sqrt()[:, None]
        features = operator.gather(features).div_(scales)
        inner = features.T @ features
        inner.diagonal().add_(1)
        factor = root(inner)
        directions = whiten(factor, features.T).T
        return cls(operator, kernel, prepared, scales, directions, factor)

    def multiply(self, values: Tensor) -> Tensor:
        spread = self.operator.spread(values)
        product = self.operator.gather(self.operator.product(self.kernel, self.prepared, spread))
        return product + self.scales.square() * values

    def precondition(self, values: Tensor) -> Tensor:
        scaled = values / self.scales
        return (
            torch.addmm(scaled, self.directions, self.directions.T @ scaled, alpha=-1) / self.scales
        )

    def probes(self, count: int, seed: int) -> Tensor:
        """Draws from N(0, P)."""
        first = normal((len(self.factor), count), self.scales, seed, "low rank")
        second = normal((len(self.scales), count), self.scales, seed, "diagonal")
        return self.scales * (self.directions @ (self.factor.T @ first) + second)

    def log_determinant(self, probed: Solution) -> Tensor:
        """Of A, from the solution for `probes`."""
        known = 2 * (self.factor.diagonal().log().sum() + self.scales.log().sum())
        return known + len(self.scales) * probed.log_forms().mean()

    def solve(
        self, targets: Tensor, allowed: Callable[[Tensor], Tensor | float], iterations: int
    ) -> Solution:
        """`allowed` maps each column's energy so far to the error that may be left in it."""
        values, residual = torch.zeros_like(targets), targets.clone()
        direction = self.precondition(residual)
        bound = torch.linalg.vecdot(residual, direction, dim=0)
        steps: list[Tensor] = []
        ratios: list[Tensor] = []
        energy, converged = torch.zeros_like(bound), False
        while not converged and len(steps) < iterations:
            image = self.multiply(direction)
            curvature = torch.linalg.vecdot(direction, image, dim=0)
            moving = (curvature > 0) & (bound > 1e-30 * energy)
            step = (bound / curvature).where(moving, 1.0)
            values = torch.addcmul(values, direction, step * moving)
            residual = torch.addcmul(residual, image, step * moving, value=-1)
            energy = energy + step * bound * moving
            smoothed = self.precondition(residual)
            before, bound = bound, torch.linalg.vecdot(residual, smoothed, dim=0)
            ratio = (bound / before).where(moving, 0.0).clamp_min(0)
            direction = torch.addcmul(smoothed, direction, ratio)
            steps.append(step)
            ratios.append(ratio)
            converged = bool((bound <= allowed(energy)).all())
        return Solution(values, energy, torch.stack(steps), torch.stack(ratios), converged)
