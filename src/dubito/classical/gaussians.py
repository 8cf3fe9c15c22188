"""A set of Gaussians, as the states of a hidden Markov model or the components of a mixture."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self, final

import numpy as np
import torch

from dubito.classical import gaussian_loops as loops
from dubito.classical.arrays import Array, check_shape, finite, missing_patterns
from dubito.classical.chain_loops import UNUSED
from dubito.classical.emissions import Emission, Observations, clusters
from dubito.core.distributions import Bell
from dubito.core.errors import check_choice, check_positive
from dubito.core.storage import saved


@final
@dataclass(frozen=True)
class Measurements(Observations):
    # For each pattern of missing values: its rows, the columns seen, and their (columns, rows).
    # With nothing missing, the first two are slices.
    groups: list[tuple[Any, Any, Array]]

    @cached_property
    def squared_spread(self) -> Array:
        """Each column's scale, squared, from the usual gap between its sorted values. Unlike a
        variance, it ignores outliers and the space between clusters."""
        squares = np.empty(self.values.shape[1])
        for i, column in enumerate(self.values.T):
            seen = column if isinstance(self.groups[0][0], slice) else column[~np.isnan(column)]
            ranked = seen[:: len(seen) // 1000 + 1].copy()
            ranked.sort()
            gaps = ranked[1:] - ranked[:-1]
            gaps.sort()
            count = int(np.count_nonzero(gaps))
            spread = gaps.item(len(gaps) - count + count // 2) * count / 2.5 if count else 1.0
            # Finer detail than this is lost to rounding.
            squares[i] = max(spread, 1e-7 * abs(ranked.item(len(ranked) // 2))) ** 2
        return squares


@saved
@final
@dataclass(frozen=True, eq=False)
class GaussianEmission(Emission):
    """`means` are (states, columns). `covariances` are (states, columns, columns), or with
    `covariance="diagonal"` the variances (states, columns). No fitted variance, in any direction,
    is below `floor` times the square of the data's own spread."""

    means: Any = None
    covariances: Any = None
    covariance: str = "full"
    floor: float = 1e-6

    @property
    def complete(self) -> bool:
        return self.means is not None and self.covariances is not None

    @property
    def columns(self) -> int | None:
        return None if self.means is None else self.means.shape[1]

    @property
    def diagonal(self) -> bool:
        return self.covariance == "diagonal"

    def checked(self, states: int) -> Self:
        check_choice("covariance", self.covariance, ("full", "diagonal"))
        check_positive("floor", self.floor)
        if self.means is None:
            if self.covariances is not None:
                raise ValueError("Give `means` along with `covariances`, or leave both out.")
            return self
        means = self._by_state(self.means, "means", states)
        if self.covariances is None:
            return replace(self, means=means)
        shape = means.shape if self.diagonal else (*means.shape, means.shape[1])
        given = finite(self.covariances, "covariances")
        given = given.reshape(shape) if given.size == means.size == states else given
        check_shape(given, f"covariances, with covariance={self.covariance!r},", shape)
        least = given.min() if self.diagonal else np.linalg.eigvalsh(given).min()
        if least <= 0 or not (self.diagonal or abs(given - given.mT).max() <= 1e-6 * given.max()):
            raise ValueError(
                "covariances must be symmetric and positive definite; their least eigenvalue is "
                f"{least:g}. If one is singular, add a small number to its diagonal."
            )
        return self._with(means, given)

    def observe(self, values: Array) -> Measurements:
        values = values.astype(float, copy=False)
        missing = np.isnan(values)
        groups: list[tuple[Any, Any, Array]]
        if missing.any():
            patterns = missing_patterns(missing)
            groups = [(rows, seen, values[rows][:, seen].T.copy()) for rows, seen in patterns]
        else:
            groups = [(slice(None), slice(None), values.T.copy())]
        return Measurements(values, np.arange(len(values)), groups)

    def admissible(self, data: Measurements) -> Self:
        return self._with(self.means, self._floored(self.covariances, data))

    def start(self, data: Measurements, states: int, random: np.random.Generator) -> Self:
        means, variances = clusters(data, states, random)
        variances = np.maximum(variances, max(self.floor, 1e-3) * data.squared_spread)
        shared = variances if self.diagonal else np.diag(variances)
        means = means if self.means is None else self.means
        return replace(self, means=means, covariances=np.stack([shared] * states))

    def log_likelihoods(self, data: Measurements) -> Array:
        table = data.scratch.array("table", len(data.values), len(self.means))
        for rows, seen, values in data.groups:
            if isinstance(rows, slice):
                loops.log_densities(values, self.means, self._whitening(self.covariances), table)
                continue
            own = self.covariances[:, seen]
            whitening = self._whitening(own if self.diagonal else own[..., seen])
            part = np.empty((len(rows), len(self.means)))
            loops.log_densities(values, self.means[:, seen].copy(), whitening, part)
            table[rows] = part
        return table

    def moments(self, data: Measurements, weights: Array) -> tuple[Array, Array, Array]:
        """Each state's total weight, and its expected sums and squares about its present mean.
        Missing values enter through their distribution given the rest of the row."""
        states = len(self.means)
        counts, sums = np.zeros(states), np.zeros(self.means.shape)
        squares = np.zeros(self.covariances.shape)
        if isinstance(data.groups[0][0], slice):
            matrices = self._as_matrices(squares)
            loops.moments(data.groups[0][2], weights, self.means, counts, sums, matrices)
            return counts, sums, squares
        for rows, seen, values in data.groups:
            if not (width := len(values)):
                continue
            count, first = np.zeros(states), np.zeros((states, width))
            second = np.zeros((states, width, 1 if self.diagonal else width))
            loops.moments(values, weights[rows], self.means[:, seen].copy(), count, first, second)
            counts += count
            if self.diagonal:
                sums[:, seen] += first
                squares[:, seen] += second[..., 0]
                squares[:, ~seen] += count[:, None] * self.covariances[:, ~seen]
                continue
            if width < len(seen):
                cross = self.covariances[:, seen]
                gain = np.linalg.solve(cross[..., seen], cross).mT  # (states, columns, seen)
                first = (gain @ first[..., None])[..., 0]
                left = self.covariances - gain @ cross
                second = gain @ second @ gain.mT + count[:, None, None] * left
            sums += first
            squares += second
        return counts, sums, squares

    def outer(self, vectors: Array) -> Array:
        """Each state's v v', in the shape of the covariances."""
        return vectors**2 if self.diagonal else vectors[:, :, None] * vectors[:, None]

    def maximized(self, data: Measurements, weights: Array, pseudocount: float = 0.0) -> Self:
        counts, sums, squares = self.moments(data, weights)
        means, covariances = self.means.copy(), self.covariances.copy()
        matrices = self._as_matrices(covariances)
        loops.recenter(counts, sums, squares.reshape(matrices.shape), UNUSED, means, matrices)
        return self._with(means, self._floored(covariances, data))

    def _with(self, means: Array, covariances: Array) -> Self:
        return type(self)(means, covariances, self.covariance, self.floor)

    def _whitening(self, covariances: Array) -> Array:
        """The inverse of each Cholesky factor, with a width of one if it is diagonal."""
        if self._has_only_variances():
            return np.power(covariances, -0.5, order="C").reshape(*covariances.shape[:2], 1)
        return np.ascontiguousarray(np.linalg.inv(np.linalg.cholesky(covariances)))

    def _has_only_variances(self) -> bool:
        return self.covariances.size == self.means.size

    def _as_matrices(self, covariances: Array) -> Array:
        return covariances.reshape(*self.means.shape, -1)

    def _floored(self, covariances: Array, data: Measurements) -> Array:
        """Clipping eigenvalues is the exact M step under the floor, so EM still never falls.
        Adding to the diagonal would not be."""
        if self._has_only_variances():
            return np.maximum(covariances, self.floor * data.squared_spread)
        units = np.sqrt(data.squared_spread[:, None]) * np.sqrt(data.squared_spread)
        values, vectors = np.linalg.eigh(covariances / units)
        lift = np.maximum(np.maximum(self.floor, 1e-14 * values[:, -1:]) - values, 0)
        lifted = covariances + (vectors * lift[:, None]) @ vectors.mT * units
        return (lifted + lifted.mT) / 2

    def sample(self, states: Array, random: np.random.Generator) -> Array:
        values = random.standard_normal((*states.shape, self.means.shape[1]))
        for state, covariance in enumerate(self.covariances):
            own = states == state
            if self.diagonal:
                values[own] *= np.sqrt(covariance)
            else:
                values[own] = values[own] @ np.linalg.cholesky(covariance).T
        return values + self.means[states]

    def distribution(self) -> Bell:
        variances = self.covariances if self.diagonal else self.covariances.diagonal(0, 1, 2)
        return Bell(torch.tensor(self.means), torch.tensor(np.sqrt(variances)))
