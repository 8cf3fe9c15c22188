"""Bayesian linear regression, with its prior and noise set by the evidence (MacKay 1992)."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self, final

import numpy as np
from scipy.linalg import lapack
from sklearn.base import RegressorMixin

from dubito.classical import em
from dubito.classical.arrays import Array, finite, table
from dubito.classical.estimator import Estimator
from dubito.classical.forecasts import gaussian_predictive
from dubito.classical.regression_evidence import Design, Search, Solution
from dubito.core.errors import check_positive
from dubito.core.predictive import Predictive
from dubito.core.storage import saved

MOST_INPUTS = 5000
_ROWS_AN_INPUT = 4  # with fewer, a precision for every input overfits


@saved
@final
@dataclass(eq=False, repr=False)
class BayesianLinearRegression(RegressorMixin, Estimator):
    """y = x . coef + intercept + noise, with a normal prior on `coef` and a flat one on the
    intercept. `prior_precision` and `noise_std` maximise the evidence unless they are given. With
    `relevance` each input has a precision of its own, which prunes the useless ones (Tipping 2001).
    `fit_intercept=False` puts the line through the origin. The search for the evidence's peak ends
    after `max_iter` updates, or one that gains under `tol` nats a row.

    >>> model = BayesianLinearRegression(1.0, 1.0, fit_intercept=False).fit([[1.0]], [2.0])
    >>> model.coef_.round(6), model.covariance_.round(6)
    (array([1.]), array([[0.5]]))
    """

    prior_precision: Any = None  # one number, or one for each input
    noise_std: float | None = None
    _: KW_ONLY
    relevance: bool = False
    fit_intercept: bool = True
    max_iter: int = 1000
    tol: float = 1e-9

    def fit(self, x: Any, y: Any) -> Self:
        """Fit to inputs (rows, columns) and targets (rows,), forgetting any earlier rows."""
        return self._learn(x, y, None, 0)

    def partial_fit(self, x: Any, y: Any) -> Self:
        """Add rows. The result is that of one fit to all rows so far, which are not kept."""
        return self._learn(x, y, getattr(self, "triangle_", None), getattr(self, "n_rows_", 0))

    def log_evidence(self) -> float:
        """The exact log probability of all training targets, given the prior and the noise."""
        self._require_fit("coef_")
        return self.log_evidence_

    @property
    def covariance_(self) -> Array:
        """The posterior covariance of `coef_`."""
        self._require_fit("coef_")
        return self.root_.T @ self.root_

    def predict(self, x: Any, return_std: bool = False) -> Any:
        """The mean, and if asked the standard deviation with the noise included."""
        inputs = self._inputs(x)
        mean = inputs @ self.coef_ + self.intercept_
        return (mean, np.sqrt(self._epistemic(inputs) + self.noise_std_**2)) if return_std else mean

    def predict_distribution(self, x: Any) -> Predictive:
        """Each row's Gaussian, whose epistemic part is the doubt about the line."""
        inputs = self._inputs(x)
        mean, noise = inputs @ self.coef_ + self.intercept_, self.noise_std_
        centered, root, height = inputs - self.center_, self.root_, self._height_std

        def lines(n: int, random: np.random.Generator) -> Array:
            white = random.standard_normal((n, len(root) + 1))
            return mean + white[:, :-1] @ root @ centered.T + height * white[:, -1:]

        return gaussian_predictive(
            mean[:, None],
            self._epistemic(inputs)[:, None],
            np.array(noise**2),
            lines,
            lambda n, random: noise * random.standard_normal((n, len(mean))),
        )

    def log_likelihood(self, x: Any, y: Any) -> float:
        """The total of each target's log predictive density, in nats."""
        return float(self.predict_distribution(x).log_prob(_targets(y)).sum())

    @property
    def _height_std(self) -> float:
        """At the inputs' mean, where the line's height is independent of its slopes."""
        return self.noise_std_ / math.sqrt(self.n_rows_) if self.fit_intercept else 0.0

    def _epistemic(self, inputs: Array) -> Array:
        variances = np.empty(len(inputs))
        for first in range(0, len(inputs), 1024):  # blocks that stay in cache
            spread = (inputs[first : first + 1024] - self.center_) @ self.root_.T
            variances[first : first + 1024] = np.einsum("ij,ij->i", spread, spread)
        return variances + self._height_std**2

    def _inputs(self, x: Any) -> Array:
        self._require_fit("coef_")
        self._check_columns(x)
        return table(x, "x", len(self.coef_), missing=False)

    def _learn(self, x: Any, y: Any, triangle: Any, rows: int) -> Self:
        em.check_settings(self.max_iter, self.tol)
        check_positive("noise_std", self.noise_std)
        inputs = table(x, "x", missing=False) if triangle is None else self._inputs(x)
        targets, width = _targets(y), inputs.shape[1]
        if len(targets) != len(inputs):
            raise ValueError(f"x has {len(inputs)} rows, but y has {len(targets)}.")
        if width > MOST_INPUTS:
            raise ValueError(f"x has {width} columns, and the limit is {MOST_INPUTS}.")
        # The triangle of a QR holds all that matters of the rows, without squaring their condition.
        fresh = triangle is None
        triangle = _extended(np.empty((0, width + 2)) if fresh else triangle, inputs, targets)
        rows, first = rows + len(inputs), int(self.fit_intercept)
        # Integrating out the intercept centres the data, and uses up one row.
        reduced = triangle[first:, 1:] if rows > first else np.zeros((1, width + 1))
        # What is left of a constant column is rounding.
        reduced = reduced * (np.linalg.norm(reduced, axis=0) > 1e-13 * abs(triangle[0, 1:]))
        solution, self.convergence_ = self._maximize(Design(reduced, rows - first))

        self.triangle_, self.n_rows_ = triangle, rows
        if fresh:
            self._keep_columns(x)
        means = first * triangle[0, 1:] / triangle[0, 0]
        self.coef_, self.center_ = solution.mean, means[:-1]
        self.intercept_ = float(means[-1] - self.center_ @ self.coef_)
        self.noise_std_, self.relevance_ = math.sqrt(solution.noise), solution.determined
        self.prior_precision_ = 1 / solution.variances.clip(1e-300)
        basis = solution.basis
        scaled = basis.T * np.sqrt(solution.left) @ basis
        if len(basis) < width:  # Directions that no row reaches keep their prior.
            scaled += np.eye(width) - basis.T @ basis
        self.root_ = scaled * np.sqrt(solution.variances)
        self.log_evidence_ = float(solution.log_evidence - first * math.log(rows) / 2)
        return self

    def _maximize(self, design: Design) -> tuple[Solution, em.Convergence]:
        search, width = Search(design, self.noise_std, self.max_iter, self.tol), design.x.shape[1]
        sizes = (design.x**2).sum(0) / search.rows
        sizes = np.where(sizes > 0, sizes, sizes.max() or 1.0)
        variances, every = search.total / (width * sizes), np.ones(width, bool)
        if self.prior_precision is not None:
            given = finite(self.prior_precision, "prior_precision")
            if given.shape not in ((), (width,)) or given.min() <= 0 or self.relevance:
                raise ValueError(
                    f"prior_precision must be one number above zero or {width} of them, and cannot "
                    f"go with `relevance`; got {self.prior_precision!r}."
                )
            return em.best_of([search.climb(np.ones(width) / given, None)])
        if not self.relevance:  # Inputs in unlike units give the evidence a peak for each unit.
            starts = 100.0 ** np.unique(np.log10(variances) // 2)
            return em.best_of(search.climb(np.full(width, start), ~every) for start in starts)
        if design.rows > _ROWS_AN_INPUT * width:
            return em.best_of([search.climb(variances, every)])
        return em.best_of([search.sparingly(variances)])


def _extended(triangle: Array, inputs: Array, targets: Array) -> Array:
    """The triangle with the rows [1, inputs, targets] added, a block that stays in cache at a time.
    On narrow blocks LAPACK's recursive QR is several times quicker than its usual one."""
    width = triangle.shape[1]
    size = max(1024, 8 * width)
    for first in range(0, len(inputs), size):
        old, span = len(triangle), slice(first, first + size)
        block = np.empty((old + len(inputs[span]), width), order="F")
        block[:old], new = triangle, block[old:]
        new[:, 0], new[:, 1:-1], new[:, -1] = 1, inputs[span], targets[span]
        panel = min(*block.shape, max(8, width // 16))
        triangle = np.triu(lapack.dgeqrt(panel, block, overwrite_a=1)[0][:width])
    return triangle


def _targets(y: Any) -> Array:
    return table(y, "y", 1, missing=False)[:, 0]
