"""Filtering and smoothing of one sequence.

The square-root recursions take the first steps, for as long as the state is diffuse or the quick
recursions would lose too many digits, which may be to the end. The quick ones take the rest.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple, final

import numpy as np

from dubito.classical import kalman_loops, root_loops
from dubito.classical.arrays import Array
from dubito.classical.system import System, root, window

_LEAST_NOISE = 1e-4  # of a predicted variance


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


class _Run(NamedTuple):
    total: float
    trouble: int  # a step that needs square roots, or -1
    mean: Array  # the last filtered state, with its covariance or else its sources
    spread: Array


def estimate(system: System, y: Array, drift: Array, goal: str) -> States:
    """`goal` is "likelihood", which keeps no moments, "filter" or "smooth". `y` is net of D u."""
    kept, m = 0 if goal == "likelihood" else len(y), system.states
    means, covariances = np.empty((kept, m)), np.empty((kept, m, m))
    run = _run(system, y, drift, goal == "smooth", means, covariances)
    return States(means, covariances, run.total)


def last_state(system: System, y: Array, drift: Array) -> tuple[Array, Array, float]:
    """The last step's filtered mean and sources, and the log-likelihood."""
    m = system.states
    total, _, mean, spread = _run(system, y, drift, False, np.empty((0, m)), np.empty((0, m, m)))
    sources = np.vstack([np.zeros((m, m)), root(spread)]) if len(spread) == m else spread
    return mean, sources, total


def _run(
    system: System, y: Array, drift: Array, smooth: bool, means: Array, covariances: Array
) -> _Run:
    steps, m, least = len(y), system.states, 0
    while (run := _attempt(system, y, drift, least, smooth, means, covariances)).trouble >= 0:
        least = 3 * run.trouble + m if 6 * run.trouble + m < steps else steps
    if run.total != run.total or not math.isfinite(run.mean.sum() + run.spread.sum()):
        raise ValueError(
            "The state grew past the range of floating point. Look for a transition matrix with "
            "an eigenvalue above 1 whose direction is never observed."
        )
    return run


def _attempt(
    system: System,
    y: Array,
    drift: Array,
    least: int,
    smooth: bool,
    means: Array,
    covariances: Array,
) -> _Run:
    """With at least `least` steps by square roots."""
    (steps, p), m = y.shape, system.states
    mean, spread, total, head = system.initial_mean.copy(), system.initial_covariance.copy(), 0.0, 0
    if least or np.count_nonzero(system.diffuse):
        careful, sources = root_arrays(system, drift, 0, steps), system.initial_sources.copy()
        roots = np.empty((steps if smooth else 0, 2 * m, m))  # Only the pages written take memory.
        wanted = covariances[:0] if smooth else covariances
        total, head = root_loops.forward(
            careful, y, least, False, mean, sources, means, roots, wanted
        )
        spread = sources[m:].T @ sources[m:] if head < steps else sources
    score, information = np.zeros(m), np.zeros((m, m))
    if head < steps:
        transition, noise = system.transition, system.observation_covariance
        stacks = (transition.mT.copy(), system.observation, system.transition_covariance, noise)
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
            spread,
            means,
            covariances,
            record,
            ahead,
        )
        total += rest
        if smooth and trouble < 0:
            entries = entries[:, ::-1].copy()
            trouble = kalman_loops.backward(
                transition, entries, head, means, covariances, record, score, information, back
            )
        if trouble >= 0:
            return _Run(total, trouble, mean, spread)
    if smooth and head:
        # The state is its filtered mean plus S'e, and later data make e ~ N(S r, I - S N S').
        remaining = np.eye(m) - sources[m:] @ information @ sources[m:].T
        if remaining.diagonal().min() * kalman_loops.CANCELLATION < 1:
            return _Run(total, head, mean, spread)
        last = _multipliers(root(remaining), sources[m:] @ score)
        root_loops.backward(careful, y[:head], last, means, roots, covariances, covariances[:0])
    return _Run(total, -1, mean, spread)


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
    steps = len(y)
    filtered = estimate(system, y, drift, "filter").covariances
    if steps > 1 and np.isfinite(filtered).all():
        transition = window(system.transition, 1, steps)
        noise = window(system.transition_covariance, 1, steps)
        moved = transition @ filtered[:-1]
        ahead = moved @ transition.mT + noise
        scale = np.sqrt(ahead.diagonal(0, 1, 2).max(0).clip(1e-300))
        # The noise bounds what Rauch, Tung and Striebel's gain loses to rounding.
        if np.linalg.eigvalsh(noise / scale / scale[:, None]).min() > _LEAST_NOISE:
            states = estimate(system, y, drift, "smooth")
            return states, states.covariances[1:] @ np.linalg.solve(ahead, moved)
    return pairs_by_roots(system, y, drift)


def pairs_by_roots(system: System, y: Array, drift: Array) -> tuple[States, Array]:
    steps, m = len(y), system.states
    means, roots = np.empty((steps, m)), np.empty((steps, 2 * m, m))
    covariances, lagged = np.empty((steps, m, m)), np.empty((steps - 1, m, m))
    careful = root_arrays(system, drift, 0, steps)
    mean, sources = system.initial_mean.copy(), system.initial_sources.copy()
    total, _ = root_loops.forward(
        careful, y, steps, False, mean, sources, means, roots, covariances[:0]
    )
    last = _multipliers(np.eye(m), np.zeros(m))
    root_loops.backward(careful, y, last, means, roots, covariances, lagged)
    return States(means, covariances, total), lagged
