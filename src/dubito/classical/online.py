"""A Kalman filter that takes observations as they come, and forecasts from where it stands."""

from dataclasses import dataclass
from typing import Any, Self, final

import numpy as np

from dubito.classical import root_loops
from dubito.classical.arrays import Array, check_shape, numbers, table
from dubito.classical.forecasts import gaussian_predictive
from dubito.classical.kalman import States, root_arrays
from dubito.classical.kalman_loops import CANCELLATION
from dubito.classical.system import System, root, window
from dubito.core.errors import require_count
from dubito.core.predictive import Predictive
from dubito.core.storage import saved


def check_possible(log_likelihood: float) -> None:
    if not log_likelihood > -np.inf:
        raise ValueError(
            "An observation differs from a value that the model is certain of, so the data are "
            "impossible. Give `observation_covariance` a variance above zero."
        )


@saved
@final
@dataclass(eq=False)
class OnlineFilter:
    """The state's `mean` and `covariance` given the `steps` observations so far, and their total
    `log_likelihood`. `StateSpaceModel.online` makes one."""

    system: System
    mean: Array
    sources: Array  # see root_loops.py
    steps: int = 0
    log_likelihood: float = 0.0

    def __post_init__(self) -> None:
        m = self.system.states
        check_shape(self.mean, "mean", (m,))
        check_shape(self.sources, "sources", (2 * m, m))
        require_count("steps", self.steps, least=0)

    @property
    def covariance(self) -> Array:
        """Infinite on the diagonal for a diffuse state that is not yet pinned down."""
        m = self.system.states
        result = np.empty((m, m))
        root_loops.covariance(self.sources[:m], self.sources[m:], result)
        return result

    def update(self, y: Any, inputs: Any = None) -> Self:
        """Take one step's observation, in which NaN is missing."""
        row = None if inputs is None else numbers(inputs, "inputs").reshape(1, -1)
        return self.extend(numbers(y, "The observation").reshape(1, -1), row)

    def extend(self, y: Any, inputs: Any = None) -> Self:
        """Take several steps' observations."""
        values = table(y, "The data", self.system.columns)
        total, self.mean, self.sources, *_ = self._run(values, inputs, keep=False)
        self.steps += len(values)
        self.log_likelihood += total
        return self

    def forecast(self, steps: int = 1, inputs: Any = None) -> Predictive:
        """The next observations. Samples are whole paths."""
        require_count("steps", steps)
        return self._predictive(np.full((steps, self.system.columns), np.nan), inputs, joint=True)

    def one_step_ahead(self, y: Any, inputs: Any = None) -> Predictive:
        """Each of the next observations `y`, from those before it. The filter does not move."""
        return self._predictive(table(y, "The data", self.system.columns), inputs, joint=False)

    def simulate(
        self, n: int, steps: int, inputs: Any, random: np.random.Generator
    ) -> tuple[Array, Array]:
        """n paths of the next states (n, steps, states), and of the observations less noise."""
        system, m = self.system, self.system.states
        drift, offset = system.offsets(inputs, steps, self.steps)
        transition, observation, state_root, *_ = self._arrays(drift, steps)
        states = _noise(state_root, n, steps, random) + drift
        state = self.mean + random.standard_normal((n, m)) @ self.sources[m:]
        for t in range(steps):
            if t or self.steps:
                state = state @ transition[min(t, len(transition) - 1)].T + states[:, t]
            states[:, t] = state
        return states, (observation @ states[..., None])[..., 0] + offset

    def noise(self, n: int, steps: int, random: np.random.Generator) -> Array:
        """n draws of the next steps' observation noise."""
        return _noise(
            window(self.system.roots[1], self.steps, self.steps + steps), n, steps, random
        )

    def _arrays(self, drift: Array, steps: int) -> tuple[Array, ...]:
        return root_arrays(self.system, drift, self.steps, self.steps + steps)

    def _run(self, y: Array, inputs: Any, keep: bool) -> tuple[float, Array, Array, Array, Array]:
        m, kept = self.system.states, len(y) if keep else 0
        drift, offset = self.system.offsets(inputs, len(y), self.steps)
        mean, sources = self.mean.copy(), self.sources.copy()
        means, roots = np.empty((kept, m)), np.empty((kept, 2 * m, m))
        net, arrays = np.ascontiguousarray(y - offset), self._arrays(drift, len(y))
        total, _ = root_loops.forward(
            arrays, net, len(y), self.steps > 0, mean, sources, means, roots, np.empty((0, m, m))
        )
        check_possible(total)
        return total, mean, sources, means, roots

    def _predictive(self, y: Array, inputs: Any, joint: bool) -> Predictive:
        steps, m = len(y), self.system.states
        *_, means, roots = self._run(y, inputs, keep=True)
        drift, offset = self.system.offsets(inputs, steps, self.steps)
        transition, observation, state_root, noise_root, _ = self._arrays(drift, steps)
        # Each observation is read from the filtered state before it, through C A.
        reach = observation @ transition
        mean = (reach @ np.concatenate([self.mean[None], means[:-1]])[..., None])[..., 0]
        mean += (observation @ drift[..., None])[..., 0]
        roots = np.concatenate([self.sources[None], roots[:-1]])
        fresh = np.broadcast_to(state_root @ observation.mT, (steps, m, self.system.columns))
        spread = np.concatenate([roots @ reach.mT, fresh], 1)
        weights = (abs(observation) @ abs(transition)).sum(2)
        if not self.steps:  # No transition comes before the first step.
            mean[0], spread[0, 2 * m :] = observation[0] @ self.mean, 0
            spread[0, : 2 * m] = self.sources @ observation[0].T
            weights = np.maximum(weights, abs(observation[0]).sum(1))
        diffuse = np.flatnonzero(spread[:, :m].any((1, 2)))
        weights = np.broadcast_to(weights, mean.shape)[diffuse, None]
        size = abs(roots[diffuse, :m]).max(2, keepdims=True) * weights
        if (unknown := (abs(spread[diffuse, :m]) > 1e-9 * size).any((1, 2))).any():
            raise ValueError(
                f"Step {self.steps + diffuse[unknown][-1]} cannot be predicted: the "
                "observations before it do not pin down the diffuse start. Start later, or give "
                "a finite `initial_covariance`."
            )
        mean, spread = mean + offset, spread[:, m:]
        frozen = OnlineFilter(self.system, self.mean, self.sources, self.steps)
        inputs = None if inputs is None else numbers(inputs, "inputs").copy()

        def signal(n: int, random: np.random.Generator) -> Array:
            if joint:
                return frozen.simulate(n, steps, inputs, random)[1]
            return mean + _noise(spread, n, steps, random)

        return gaussian_predictive(
            mean,
            (spread**2).sum(1),
            (noise_root**2).sum(1),
            signal,
            lambda n, random: frozen.noise(n, steps, random),
        )


def from_filtered(system: System, states: States, start: int, inputs: Any) -> Predictive | None:
    """Each observation from `start`, out of the filtered state before it. It is several times
    quicker than `OnlineFilter.one_step_ahead`, but None if a state is diffuse or digits cancel."""
    steps, before = len(states.means), states.covariances[start - 1 : -1]
    if not (start and np.isfinite(before[0]).all()):
        return None
    drift, offset = (window(each, start, steps) for each in system.offsets(inputs, steps))
    transition, observation, state_root, noise_root, _ = root_arrays(system, drift, start, steps)
    reach, fresh = observation @ transition, state_root @ observation.mT
    mean = (reach @ states.means[start - 1 : -1, :, None] + observation @ drift[..., None])[..., 0]
    spread, noise = reach @ before @ reach.mT + fresh.mT @ fresh, (noise_root**2).sum(1)
    epistemic = spread.diagonal(0, 1, 2).clip(0)
    size = (reach**2 @ before.diagonal(0, 1, 2)[..., None])[..., 0]
    if (size > CANCELLATION * (epistemic + noise)).any():
        return None
    return gaussian_predictive(
        mean + offset,
        epistemic,
        noise,
        lambda n, random: mean + offset + _noise(root(spread), n, len(mean), random),
        lambda n, random: _noise(noise_root, n, len(mean), random),
    )


def _noise(roots: Array, n: int, steps: int, random: np.random.Generator) -> Array:
    return (random.standard_normal((n, steps, 1, roots.shape[1])) @ roots)[:, :, 0]
