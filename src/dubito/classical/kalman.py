"""Filtering and smoothing of one sequence.

The square-root recursions take the first steps, for as long as the state is diffuse or the quick
recursions would lose too many digits, which may be to the end. The quick ones take the rest.
"""

from dataclasses import dataclass
from typing import final

import numpy as np

from dubito.classical import kalman_loops, root_loops
from dubito.classical.arrays import Array
from dubito.classical.system import System, root, window


@final
@dataclass(frozen=True, eq=False)
class States:
    """Gaussian beliefs about the state at each step. A diffuse state that the data have not yet
    pinned down has infinite variance. `means` are (steps, states), `covariances` are (steps,
    states, states), and `log_likelihood` is the sequence's total in nats."""

    means: Array
    covariances: Array
    log_likelihood: float

    @property
    def stds(self) -> Array:
        """Standard deviations, (steps, states)."""
        return np.sqrt(self.covariances.diagonal(0, 1, 2))


def root_arrays(system: System, drift: Array, start: int, stop: int) -> tuple[Array, ...]:
    """What the square-root recursions take, for the steps from `start` to `stop`."""
    stacks = (system.transition, system.observation, *system.roots)
    return (*(window(stack, start, stop) for stack in stacks), drift)


def estimate(system: System, y: Array, drift: Array, goal: str) -> States:
    """`goal` is "likelihood", which keeps no moments, "filter" or "smooth". `y` is net of D u."""
    steps, m = len(y), system.states
    kept = 0 if goal == "likelihood" else steps
    means, covariances = np.empty((kept, m)), np.empty((kept, m, m))
    head = min(int(np.count_nonzero(system.diffuse)), steps)
    while True:
        total, trouble = _attempt(system, y, drift, head, goal == "smooth", means, covariances)
        if trouble < 0:
            break
        head = 3 * trouble + m if 6 * trouble + m < steps else steps
    if total != total or not np.isfinite(means[-1:]).all():
        raise ValueError(
            "The state grew past the range of floating point. Look for a transition matrix with "
            "an eigenvalue above 1 whose direction is never observed."
        )
    return States(means, covariances, total)


def _attempt(
    system: System,
    y: Array,
    drift: Array,
    head: int,
    smooth: bool,
    means: Array,
    covariances: Array,
) -> tuple[float, int]:
    """With `head` steps by square roots: the log-likelihood, and a step that needs them or -1."""
    (steps, p), m = y.shape, system.states
    mean, covariance, total = system.initial_mean.copy(), system.initial_covariance.copy(), 0.0
    if head:
        careful, sources = root_arrays(system, drift, 0, steps), system.initial_sources()
        roots = np.empty((head if smooth else 0, 2 * m, m))
        wanted = covariances[: 0 if smooth else head]
        total = root_loops.forward(careful, y[:head], False, mean, sources, means, roots, wanted)
        if head < steps and sources[:m].any():
            return total, head
        covariance = sources[m:].T @ sources[m:]
    score, information = np.zeros(m), np.zeros((m, m))
    if head < steps:
        transition, noise = system.transition, system.observation_covariance
        stacks = (transition, system.observation, system.transition_covariance, noise)
        correlated = bool(np.count_nonzero(noise) > len(noise) * p)
        size, entries = steps if smooth else 1, _entries(transition)
        shapes = ((size, p), (size, p, m), (size, p, m), (size, p))
        record = (np.empty(size, np.int64), *map(np.empty, shapes))
        ahead, back = kalman_loops.scratch_for(m, p)
        rest, trouble = kalman_loops.forward(
            (*stacks, drift),
            entries,
            correlated,
            y,
            head,
            mean,
            covariance,
            means,
            covariances,
            record,
            ahead,
        )
        total += rest
        if smooth and trouble < 0:
            reverse, entries = transition.mT.copy(), entries[:, ::-1].copy()
            trouble = kalman_loops.backward(
                reverse, entries, head, means, covariances, record, score, information, back
            )
        if trouble >= 0:
            return total, trouble
    if smooth and head:
        # The state is its filtered mean plus S'e, and later data make e ~ N(S r, I - S N S').
        remaining = np.eye(m) - sources[m:] @ information @ sources[m:].T
        if remaining.diagonal().min() * kalman_loops.CANCELLATION < 1:
            return total, head
        last = _multipliers(root(remaining), sources[m:] @ score)
        root_loops.backward(careful, y[:head], last, means, roots, covariances, covariances[:0])
    return total, -1


def _entries(transition: Array) -> Array:
    """Where a large and sparse transition matrix, such as a season's, is not zero."""
    m = transition.shape[1]
    if m > 24 and len(entries := np.argwhere(transition.any(0))) < 3 * m:
        return np.ascontiguousarray(entries, np.uint64)
    return np.empty((0, 2), np.uint64)


def _multipliers(spread: Array, mean: Array) -> Array:
    m = len(mean)
    last = np.zeros((3 * m + 1, 2 * m))
    last[:m, :m], last[2 * m : 3 * m, m:], last[-1, m:] = np.eye(m), spread, mean
    return last


def smooth_pairs(system: System, y: Array, drift: Array) -> tuple[States, Array]:
    """The smoothed states, and Cov(x_t+1, x_t) for each step but the last."""
    steps, m = len(y), system.states
    means, roots = np.empty((steps, m)), np.empty((steps, 2 * m, m))
    covariances, lagged = np.empty((steps, m, m)), np.empty((steps - 1, m, m))
    careful = root_arrays(system, drift, 0, steps)
    mean, sources = system.initial_mean.copy(), system.initial_sources()
    total = root_loops.forward(careful, y, False, mean, sources, means, roots, covariances[:0])
    last = _multipliers(np.eye(m), np.zeros(m))
    root_loops.backward(careful, y, last, means, roots, covariances, lagged)
    return States(means, covariances, total), lagged
