"""Fitting a state-space model, by EM (Shumway and Stoffer 1982) or by a quasi-Newton search."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, final

import numpy as np
from scipy import optimize

from dubito.classical import em, kalman
from dubito.classical.arrays import Array, missing_patterns
from dubito.classical.system import System, window

COVARIANCES = ("transition_covariance", "observation_covariance")
_STEP = 1e-6  # of a finite difference, in parameters of about one
_FLOOR = 1e-12  # of a fitted variance, as a share of the variance of the data's changes


@final
@dataclass(frozen=True)
class Problem:
    series: list[tuple[Array, Any]]  # each sequence's observations and inputs
    learn: tuple[str, ...]
    tied: Array | None  # (variances, states): if given, Q is diagonal and only these are fitted
    scales: dict[str, Array]  # a usual standard deviation for each entry of both noises

    @property
    def size(self) -> int:
        return sum(len(y) for y, _ in self.series)

    def log_likelihood(self, system: System) -> float:
        return sum(
            kalman.estimate(system, *net(system, *each), "likelihood").log_likelihood
            for each in self.series
        )

    def step(self, system: System) -> tuple[float, Callable[[], System]]:
        """One iteration of EM."""
        smoothed = [kalman.smooth_pairs(system, *net(system, *each)) for each in self.series]
        if any(np.isinf(states.covariances).any() for states, _ in smoothed):
            raise ValueError(
                "The observations do not pin down the diffuse start, which EM needs. Give longer "
                'sequences, a finite `initial_covariance`, or method="likelihood".'
            )

        def update() -> System:
            parts = [
                _moments(system, *each, *posterior)
                for each, posterior in zip(self.series, smoothed, strict=True)
            ]
            moves, sights = (np.sum(side, 0) for side in zip(*parts, strict=True))
            changes = self._regress(system, "transition", moves, self.size - len(self.series))
            changes |= self._regress(system, "observation", sights, self.size)
            if "initial_mean" in self.learn:
                changes["initial_mean"] = np.mean([states.means[0] for states, _ in smoothed], 0)
            return system.changed(**changes)

        return sum(states.log_likelihood for states, _ in smoothed), update

    def _regress(self, system: System, side: str, moments: Array, count: int) -> dict[str, Array]:
        """The M step for one equation, from the second moments of [residual, state, inputs]."""
        m, size = system.states, getattr(system, side).shape[1]
        free = np.zeros(len(moments), bool)
        free[size : size + m] = side in self.learn
        free[size + m :] = f"{side}_inputs" in self.learn
        scale = np.sqrt(moments.diagonal()[free].clip(1e-300))[:, None]
        gram = moments[free][:, free] / scale / scale.T
        step = np.zeros((size, len(moments)))
        step[:, free] = (np.linalg.lstsq(gram, moments[free, :size] / scale)[0] / scale).T
        changes = {
            side: getattr(system, side) + step[:, size : size + m],
            f"{side}_inputs": getattr(system, f"{side}_inputs") + step[:, size + m :],
        }
        if (name := f"{side}_covariance") in self.learn:
            scatter = (moments[:size, :size] - step @ moments[:, :size]) / count
            units = np.outer(self.scales[name], self.scales[name])
            if self._is_tied(name):
                changes[name] = self._with_tied(system, self._tied_values(scatter / units))
            else:
                values, vectors = np.linalg.eigh(scatter / units)
                floored = (vectors * values.clip(_FLOOR)) @ vectors.T * units
                changes[name] = (floored + floored.T)[None] / 2
        return changes

    def _is_tied(self, name: str) -> bool:
        return self.tied is not None and name == "transition_covariance"

    def _tied_values(self, scaled: Array) -> Array:
        assert self.tied is not None
        return self.tied @ scaled.diagonal() / self.tied.sum(1)

    def _with_tied(self, system: System, values: Array) -> Array:
        assert self.tied is not None
        fitted = np.maximum(values, _FLOOR) @ self.tied * self.scales["transition_covariance"] ** 2
        fixed = system.transition_covariance[0].diagonal()
        return np.diag(np.where(self.tied.any(0), fitted, fixed))[None]

    def search(self, start: System, max_iter: int, tol: float) -> tuple[System, em.Convergence]:
        """L-BFGS on the likelihood itself, with forward differences for its gradient."""
        pieces = [self._free(start, name) for name in self.learn]
        cuts = np.cumsum([0, *map(len, pieces)])
        spans = {name: slice(*cuts[i : i + 2]) for i, name in enumerate(self.learn)}

        def system_at(point: Array, system: System = start, names: Any = self.learn) -> System:
            return system.changed(**{n: self._value(start, n, point[spans[n]]) for n in names})

        point = np.concatenate(pieces)
        history = [self.log_likelihood(system_at(point))]
        if not np.isfinite(history[0]):
            return start, em.Convergence(f"the objective became {history[0]}", ())

        def loss(system: System) -> float:
            """The loss from the start, for each step, so that `tol` ignores the data's units."""
            try:
                return min((history[0] - self.log_likelihood(system)) / self.size, 1e6)
            except ValueError:  # A trial step made the system explode.
                return 1e6

        def loss_and_slopes(point: Array) -> tuple[float, Array]:
            """Each difference rebuilds only the matrix that it moves."""
            system, moved = system_at(point), point + _STEP * np.eye(len(point))
            value = loss(system)
            nearby = [loss(system_at(at, system, [n])) for n in spans for at in moved[spans[n]]]
            return value, (np.array(nearby) - value) / _STEP

        def record(intermediate_result: Any) -> None:
            history.append(history[0] - intermediate_result.fun * self.size)

        options = {"maxiter": max_iter, "maxfun": 10**9, "ftol": tol / 1000, "gtol": tol}
        result = optimize.minimize(
            loss_and_slopes, point, method="L-BFGS-B", jac=True, callback=record, options=options
        )
        reason = {0: em.SETTLED, 1: em.OUT_OF_ITERATIONS}.get(result.status, "the search stalled")
        if result.status == 2 and len(history) > 1 and history[-1] - history[-2] < tol * self.size:
            reason = em.SETTLED  # The differences are too coarse to go further.
        return system_at(result.x), em.Convergence(reason, tuple(history))

    def _unit(self, name: str) -> Array:
        """The usual size of each entry of a parameter other than a covariance."""
        state, column = (self.scales[each] for each in COVARIANCES)
        if name == "initial_mean":
            return state
        rows = state if name.startswith("transition") else column
        if not name.endswith("inputs"):
            return rows[:, None] / state
        inputs = np.sqrt((np.concatenate([inputs for _, inputs in self.series]) ** 2).mean(0))
        return rows[:, None] / np.where(inputs > 0, inputs, 1.0)

    def _free(self, system: System, name: str) -> Array:
        """A parameter as numbers near one. A covariance is the inverse sinh of its root, which
        can reach zero and yet spans many orders of magnitude."""
        value = getattr(system, name)
        if name not in COVARIANCES:
            return (value / self._unit(name)).ravel()
        scaled = value[0] / np.outer(self.scales[name], self.scales[name])
        if self._is_tied(name):
            return np.arcsinh(100 * np.sqrt(self._tied_values(scaled)))
        lower = np.linalg.cholesky(scaled + 1e-10 * (1 + scaled.max()) * np.eye(len(scaled)))
        lower[np.diag_indices(len(lower))] = np.arcsinh(100 * lower.diagonal())
        return lower[np.tril_indices(len(lower))]

    def _value(self, system: System, name: str, free: Array) -> Array:
        if name not in COVARIANCES:
            return free.reshape(getattr(system, name).shape) * self._unit(name)
        if self._is_tied(name):
            return self._with_tied(system, _unfolded(free) ** 2)
        scale = self.scales[name]
        if len(scale) == 1:
            return ((_unfolded(free) ** 2 + _FLOOR) * scale**2).reshape(1, 1, 1)
        lower = np.zeros((len(scale), len(scale)))
        lower[np.tril_indices(len(scale))] = free
        lower[np.diag_indices(len(scale))] = _unfolded(lower.diagonal())
        return ((lower @ lower.T + _FLOOR * np.eye(len(scale))) * np.outer(scale, scale))[None]


def _unfolded(free: Array) -> Array:
    return np.sinh(np.maximum(np.minimum(free, 50), -50)) / 100


def net(system: System, y: Array, inputs: Any) -> tuple[Array, Array]:
    """The observations less D u, and B u."""
    drift, offset = system.offsets(inputs, len(y))
    return np.ascontiguousarray(y - offset), drift


def _moments(
    system: System, y: Array, inputs: Any, states: kalman.States, lagged: Array
) -> tuple[Array, Array]:
    """Sums of the second moments of [residual, state, inputs], for each of the two equations."""
    steps, means, spreads = len(y), states.means, states.covariances
    y, drift = net(system, y, inputs)
    inputs = np.zeros((steps, 0)) if inputs is None else inputs

    matrix = window(system.transition, 1, steps)
    residuals = means[1:] - (matrix @ means[:-1, :, None])[..., 0] - window(drift, 1, steps)
    cross = lagged - matrix @ spreads[:-1]
    own = spreads[1:] - matrix @ lagged.mT - cross @ matrix.mT
    moves = _second_moments(residuals, means[:-1], inputs[1:], own, cross, spreads[:-1])

    matrix = window(system.observation, 0, steps)
    residuals = np.nan_to_num(y - (matrix @ means[..., None])[..., 0])
    cross = -matrix @ spreads
    own = -cross @ matrix.mT
    noise, p = system.observation_covariance[0], system.columns
    sights = np.zeros(2 * (p + system.states + inputs.shape[1],))
    for rows, seen in missing_patterns(np.isnan(y)):
        # A missing residual is its regression on those seen, plus noise.
        gain = np.eye(len(sights))
        gain[:p, :p] = np.diag(seen)
        if not seen.all():
            fill = noise[~seen][:, seen] @ np.linalg.pinv(noise[seen][:, seen])
            gain[np.ix_(~seen, seen)] = fill
            sights[:p, :p] += len(rows) * (noise - gain[:p, :p] @ noise)
        parts = (each[rows] for each in (residuals, means, inputs, own, cross, spreads))
        sights += gain @ _second_moments(*parts) @ gain.T
    return moves, sights


def _second_moments(
    residuals: Array, states: Array, inputs: Array, own: Array, cross: Array, spreads: Array
) -> Array:
    joined = np.hstack([residuals, states, inputs])
    total, size = joined.T @ joined, residuals.shape[1] + states.shape[1]
    total[:size, :size] += np.block([[own.sum(0), cross.sum(0)], [cross.sum(0).T, spreads.sum(0)]])
    return total
