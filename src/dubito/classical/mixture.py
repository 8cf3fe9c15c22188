"""Gaussian mixtures, by EM or by variational Bayes (Bishop 2006, sections 9.2 and 10.2)."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self, final

import numpy as np
from scipy.special import digamma, gammaln

from dubito.classical import em
from dubito.classical.arrays import Array, log, table
from dubito.classical.chains import normalized_rows
from dubito.classical.emissions import check_observed
from dubito.classical.estimator import Estimator, generator
from dubito.classical.gaussians import GaussianEmission, Measurements
from dubito.core.errors import check_choice, check_positive, require_count
from dubito.core.storage import saved


class _Mixture(NamedTuple):
    counts: Array  # the rows that each component explains
    gaussians: GaussianEmission


@saved
@final
@dataclass(eq=False, repr=False)
class GaussianMixture(Estimator):
    """Rows (rows, columns) from `n_components` Gaussians. Under EM, NaN is missing.

    `method="variational"` puts a Dirichlet prior on the weights and a normal-Wishart one, centred
    on the data's mean and covariance, on each Gaussian. It empties the components that are not
    needed, and its objective is a lower bound on the log evidence.

    Args:
        n_components: How many Gaussians.
        covariance: "full" or "diagonal".
        method: "em" or "variational".
        weight_prior: The Dirichlet prior's concentration; by default 1 / n_components.
        floor: The least variance, as a share of the square of the data's own spread.
        max_iter: The most updates in a run.
        tol: A run ends when an update gains less than this, in nats a row.
        n_init: Runs from different starts, of which the best is kept.
        random_state: The seed of those starts.
    """

    n_components: int = 1
    _: KW_ONLY
    covariance: str = "full"
    method: str = "em"
    weight_prior: float | None = None
    floor: float = 1e-6
    max_iter: int = 1000
    tol: float = 1e-5
    n_init: int = 5
    random_state: Any = 0

    def fit(self, x: Any, y: None = None) -> Self:
        """Find `weights_`, `means_` and `covariances_`. `y` is ignored."""
        em.check_settings(self.max_iter, self.tol, self.n_init)
        require_count("n_components", count := self.n_components)
        check_choice("method", self.method, ("em", "variational"))
        check_positive("weight_prior", self.weight_prior)
        blank = GaussianEmission(covariance=self.covariance, floor=self.floor).checked(count)
        values = table(x, "The data", missing=self.method == "em")
        check_observed(values)
        if len(values) < count:
            raise ValueError(f"{len(values)} rows are too few for {count} components.")
        data, random = blank.observe(values), generator(self.random_state)
        step, concentration = partial(_em_step, data), 0.0
        if self.method == "variational":
            concentration = self.weight_prior or 1 / count
            whole = blank.start(data, 1, random).maximized(data, np.ones((len(values), 1)))
            step = partial(_variational_step, data, whole, concentration)
        even = np.full(count, len(values) / count)
        starts = (_Mixture(even, blank.start(data, count, random)) for _ in range(self.n_init))
        runs = (em.climb(step, start, self.max_iter, self.tol, len(values)) for start in starts)
        (counts, gaussians), self.convergence_ = em.best_of(runs)
        self.weights_ = (counts + concentration) / (counts + concentration).sum()
        self.means_, self.covariances_ = gaussians.means, gaussians.covariances
        self._keep_columns(x)
        return self

    def score_samples(self, x: Any) -> Array:
        """Each row's log density, at the fitted weights, means and covariances."""
        return self._posterior(x)[1]

    def log_likelihood(self, x: Any) -> float:
        """The total over rows, in nats."""
        return float(self.score_samples(x).sum())

    def score(self, x: Any, y: None = None) -> float:
        """The mean over rows, for scikit-learn's searches."""
        return float(self.score_samples(x).mean())

    def predict_proba(self, x: Any) -> Array:
        """(rows, components)."""
        return self._posterior(x)[0]

    def predict(self, x: Any) -> Array:
        """Each row's most probable component."""
        return self.predict_proba(x).argmax(1)

    def sample(self, n: int, random_state: Any = None) -> tuple[Array, Array]:
        """New rows, and the component of each."""
        require_count("n", n)
        gaussians, random = self._gaussians(), generator(random_state)
        components = random.choice(len(self.weights_), n, p=self.weights_)
        return gaussians.sample(components, random), components

    def _check_fitted(self) -> None:
        self._gaussians().checked(len(self.weights_))

    def _gaussians(self) -> GaussianEmission:
        self._require_fit("means_")
        kind = "full" if self.covariances_.ndim == 3 else "diagonal"
        return GaussianEmission(self.means_, self.covariances_, kind)

    def _posterior(self, x: Any) -> tuple[Array, Array]:
        gaussians = self._gaussians()
        self._check_columns(x)
        data = gaussians.observe(table(x, "The data", gaussians.columns))
        return normalized_rows(gaussians.log_likelihoods(data) + log(self.weights_), data.scratch)


def _em_step(data: Measurements, now: _Mixture) -> tuple[float, Callable[[], _Mixture]]:
    scores = now.gaussians.log_likelihoods(data)
    scores += log(now.counts / now.counts.sum())
    shares, totals = normalized_rows(scores, data.scratch)
    return totals.sum(), lambda: _Mixture(shares.sum(0), now.gaussians.maximized(data, shares))


def _variational_step(
    data: Measurements, prior: GaussianEmission, concentration: float, now: _Mixture
) -> tuple[float, Callable[[], _Mixture]]:
    """A component's posterior is precision ~ Wishart(dof, inverse(dof * covariance)) and mean ~
    N(its mean, inverse(strength * precision)). The prior has strength 1 and dof the size of a
    block: all columns, or each alone if covariances are diagonal."""
    counts, gaussians = now
    columns = gaussians.means.shape[1]
    size = 1 if gaussians.diagonal else columns
    blocks, halves = columns // size, np.arange(size) / 2
    alpha, strength, dof = concentration + counts, 1 + counts, size + counts
    log_weights = digamma(alpha) - digamma(alpha.sum())
    # E log det(precision), less the log determinant of E precision.
    slack = blocks * digamma(dof[:, None] / 2 - halves).sum(1) - columns * np.log(dof / 2)
    scores = gaussians.log_likelihoods(data)
    scores += log_weights + slack / 2 - columns / (2 * strength)
    shares, totals = normalized_rows(scores, data.scratch)

    def relative(matrices: Array) -> Array:
        """Eigenvalues of each matrix times E precision."""
        if gaussians.diagonal:
            return matrices / gaussians.covariances
        whitening = np.linalg.inv(np.linalg.cholesky(gaussians.covariances))
        return np.linalg.eigvalsh(whitening @ matrices @ whitening.mT)

    ratios = relative(prior.covariances)
    gap = prior.means - gaussians.means
    divergence = (
        (columns * (1 / strength - 1 + np.log(strength)) + relative(gaussians.outer(gap)).sum(1))
        / 2
        + (dof - size) / 2 * (slack + columns * np.log(dof / 2))
        + (ratios.sum(1) - columns * dof - size * np.log(ratios / dof[:, None]).sum(1)) / 2
        + blocks * (gammaln(size / 2 - halves) - gammaln(dof[:, None] / 2 - halves)).sum(1)
        + (gammaln(concentration) - gammaln(alpha) + counts * log_weights)
    ).sum() + (gammaln(alpha.sum()) - gammaln(len(alpha) * concentration))

    def update() -> _Mixture:
        # The prior counts as one more row, at its own mean.
        weight, sums, squares = gaussians.moments(data, shares)
        steps = (sums + gap) / (1 + weight[:, None])
        scatter = prior.covariances + squares + gaussians.outer(gap)
        scatter -= (gaussians.outer(steps).T * (1 + weight)).T
        covariances = (scatter.T / (size + weight)).T
        return _Mixture(
            weight, replace(gaussians, means=gaussians.means + steps, covariances=covariances)
        )

    return totals.sum() - divergence, update
