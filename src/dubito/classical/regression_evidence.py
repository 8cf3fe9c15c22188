"""The prior and the noise at which a linear regression's evidence peaks (MacKay 1992)."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from dubito.classical import em
from dubito.classical.arrays import Array

_NEAR = 1.0  # nats: once a step gains less, the climb has chosen its peak and may leap
_STRIDE = 30.0  # the largest factor by which a leap changes a variance


class Solution(NamedTuple):
    variances: Array  # of the prior, for each input
    noise: float  # its variance
    log_evidence: float
    mean: Array
    determined: Array  # the share of each weight's prior variance that the data remove
    misfit: float  # the sum of squared residuals
    basis: Array  # rows along which the scaled weights are independent
    left: Array  # the share of the prior variance that remains along each

    def scores(self) -> tuple[Array, Array]:
        """`determined`, kept inside (0, 1), and the squared z-score of each weight given the
        others (Tipping and Faul 2003)."""
        used = self.determined.clip(1e-300, 1 - 1e-15)
        return used, self.mean**2 / (self.variances * used * (1 - used)).clip(1e-300)


class Design:
    """Inputs and targets reduced to a triangle, which stands for `rows` independent rows."""

    def __init__(self, triangle: Array, rows: int) -> None:
        self.x, self.y, self.rows = triangle[:, :-1], triangle[:, -1], rows
        self._shape: Array | None = None

    def solve(self, variances: Array, noise: float) -> Solution:
        size = variances.max() or 1.0
        if self._shape is None or (abs(variances / size - self._shape) > 1e-13 * self._shape).any():
            # A prior that only changes in size keeps its decomposition.
            self._shape = variances / size
            self._svd = np.linalg.svd(self.x * np.sqrt(self._shape), full_matrices=False)
        directions, singular, basis = self._svd
        along, signal = directions.T @ self.y, size * singular**2
        outside = np.square(self.y - directions @ along).sum()
        left = noise / (signal + noise)
        log_evidence = -0.5 * (
            self.rows * math.log(2 * math.pi * noise)
            - np.log(left).sum()
            + (outside + left @ along**2) / noise
        )
        mean = np.sqrt(variances * size) * (singular * along / (signal + noise) @ basis)
        determined = signal / (signal + noise) @ basis**2
        misfit = outside + np.square(left * along).sum()
        return Solution(variances, noise, log_evidence, mean, determined, misfit, basis, left)


class Search:
    """For the prior's variances and the noise at which the evidence peaks."""

    def __init__(self, design: Design, noise_std: float | None, max_iter: int, tol: float) -> None:
        self.design, self.noise_std, self.max_iter, self.tol = design, noise_std, max_iter, tol
        self.rows = max(design.rows, 1)
        self.total = design.y @ design.y / self.rows or 1.0
        # With no fewer inputs than rows the evidence can peak at no noise at all. One imagined
        # residual, a tenth of the targets' variance, then keeps the error bars open.
        self.imagined = float(noise_std is None and design.x.shape[1] >= design.rows)

    def climb(self, variances: Array, own: Array | None) -> tuple[Solution, em.Convergence]:
        """The variances marked `own` move alone, and the rest by one factor. With None, none do."""
        near = False

        def step(now: Solution) -> tuple[float, Callable[[], Solution]]:
            def update() -> Solution:
                nonlocal near
                bold = self._propose(now, variances, own, bold=True)
                if near and own is not None and own.any():
                    leap = self.design.solve(_leap(now, bold[0], own), bold[1])
                    if self._objective(leap) >= height + self.tol * self.rows:
                        return leap
                new = self.design.solve(*bold)
                if not self._objective(new) >= height:
                    new = self.design.solve(*self._propose(now, variances, own, bold=False))
                near = self._objective(new) < height + _NEAR
                return new

            height = self._objective(now)
            return height, update

        noise = self.noise_std**2 if self.noise_std else self.total / 10
        start = self.design.solve(variances, noise)
        return em.climb(step, start, self.max_iter, self.tol, self.rows)

    def sparingly(self, variances: Array) -> tuple[Solution, em.Convergence]:
        """Among many inputs some fit the noise by chance, and the best of p gains about log p nats
        (Foster and George 1994). So an input gets a variance of its own only for more than that.
        The others share one, which keeps the doubt about them in the error bars."""
        own, price = np.zeros(len(variances), bool), math.log(len(variances)) + 1
        run = best = self.climb(variances, own)
        record, misses = run[1].objective, 0
        while misses < 3 and not own.all():  # Several inputs may stand out only together.
            used, scores = run[0].scores()
            peaks = scores.clip(1) - 1 - np.log(scores.clip(1))
            gains = np.where(own, -np.inf, (peaks - np.log1p(-used) - scores * used) / 2)
            own = own | (gains > price)
            own[gains.argmax()] = True
            run = self.climb(variances, own)
            misses += 1
            if (value := run[1].objective - price * own.sum()) > record:
                best, record, misses = run, value, 0
        return best

    def _objective(self, now: Solution) -> float:
        penalty = math.log(now.noise) + self.total / 10 / now.noise
        return now.log_evidence - self.imagined * penalty / 2

    def _propose(
        self, now: Solution, start: Array, own: Array | None, bold: bool
    ) -> tuple[Array, float]:
        """MacKay's update is quick, and EM's is sure not to lower the evidence."""
        variances, noise, used = now.variances, now.noise, now.determined
        if own is not None and used.any():
            squares, shares = now.mean**2, used.copy()
            if not own.all():
                squares[~own] = (squares / start)[~own].mean() * start[~own]
                shares[~own] = used[~own].mean()
            variances = (
                squares / shares.clip(1e-300) if bold else squares + variances * (1 - shares)
            )
        if self.noise_std is None and self.design.rows:
            misfit = now.misfit + self.imagined * self.total / 10
            count = self.rows + self.imagined
            free = max(count - used.sum(), 1e-12)
            noise = misfit / free if bold else (misfit + noise * used.sum()) / count
            noise = max(noise, 1e-14 * self.total)  # An exact fit has no best noise.
        return variances, noise


def _leap(now: Solution, variances: Array, own: Array) -> Array:
    """Each of `own` goes to where the evidence peaks if the others stay, which MacKay's update
    takes hundreds of steps to reach for a weak input. None drops to zero, so any can return."""
    used, scores = now.scores()
    factors = ((scores - 1) * (1 - used)).clip(used / _STRIDE, used * _STRIDE) / used
    return np.where(own & (used < 0.5), now.variances * factors, variances)
