"""The square-root Kalman filter and smoother, with exact diffuse starts.

A state is its mean plus a sum of independent sources, each a row of `sources` (2m, m). The first
m rows are multiplied by numbers with a flat prior (the diffuse part), and the others by standard
normal ones. Every step is a sequence of Givens rotations of such rows (Morf and Kailath 1975), so
a covariance is only ever formed as S'S. The smoother works on the multipliers, which rotations
relate from step to step. It inverts nothing, so singular covariances need no special care.

A matrix is a stack of length one, or with one entry for each step.
"""

import math

import numpy as np

from dubito.classical.arrays import Array
from dubito.classical.compiling import compiled_in_order

# A sum that cancels to this share of its terms is zero: among diffuse sources, and among others.
_DIFFUSE_ZERO, _ZERO = 1e-9, 1e-14


@compiled_in_order
def _multiply(left: Array, right: Array, result: Array, zero: float) -> None:
    for j in range(right.shape[1]):
        first, stop = 0, len(right)  # A season's transitions are nearly all zeros.
        while first < stop and right[first, j] == 0:
            first += 1
        while first < stop and right[stop - 1, j] == 0:
            stop -= 1
        for i in range(len(left)):
            total, size = 0.0, 0.0
            for k in range(np.uint64(first), np.uint64(stop)):
                term = left[i, k] * right[k, j]
                total, size = total + term, size + abs(term)
            result[i, j] = 0.0 if abs(total) < zero * size else total


@compiled_in_order
def _gather(work: Array, pivot: int, start: int, stop: int, column: int, zero: float) -> None:
    """Rotate rows start to stop against the pivot row, until only it has an entry in `column`."""
    for row in range(start, stop):
        if work[row, column] == 0:
            continue
        length = math.hypot(work[pivot, column], work[row, column])
        cosine, sine = work[pivot, column] / length, work[row, column] / length
        for j in range(np.uint64(column), np.uint64(work.shape[1])):
            a, b = work[pivot, j], work[row, j]
            work[pivot, j] = cosine * a + sine * b
            rest = cosine * b - sine * a
            work[row, j] = 0.0 if abs(rest) < zero * abs(sine * a) else rest
        work[row, column] = 0.0


@compiled_in_order
def _step(
    system: tuple[Array, ...],
    y: Array,
    t: int,
    moves: bool,
    mean: Array,
    sources: Array,
    work: Array,
) -> float:
    """Move to step t, if `moves`, and condition on y[t]. Gives the log-likelihood of y[t].

    `work` has the columns [y - y[t] | state | the old multipliers, if there is room], and the
    rows [sources (2m) | state noise (m) | observation noise (p) | a spare pivot | the mean].
    """
    transition, observation, state_root, noise_root, drift = system
    m, p = len(mean), y.shape[1]
    pivot, center = 3 * m + p, 3 * m + p + 1
    for i in range(len(work)):
        for j in range(work.shape[1]):
            work[i, j] = 0.0
    for i in range(work.shape[1] - p - m):
        work[i, p + m + i] = 1.0
    now = transition[min(t, len(transition) - 1)]
    states = work[:, p : p + m]
    if moves:
        _multiply(sources[:m], now.T, states[:m], _DIFFUSE_ZERO)
        _multiply(sources[m:], now.T, states[m:], _ZERO)
    for j in range(m):
        states[center, j] = drift[min(t, len(drift) - 1), j] if moves else mean[j]
        for i in range(m):
            if moves:
                states[2 * m + i, j] = state_root[min(t, len(state_root) - 1), i, j]
                states[center, j] += now[j, i] * mean[i]
            else:
                states[i, j], states[m + i, j] = sources[i, j], sources[m + i, j]
    seen = observation[min(t, len(observation) - 1)]
    _multiply(states[:m], seen.T, work[:m, :p], _DIFFUSE_ZERO)
    _multiply(states[m:], seen.T, work[m:, :p], _ZERO)
    for j in range(p):
        work[center, j] -= y[t, j]
        for i in range(p):
            work[3 * m + i, j] = noise_root[min(t, len(noise_root) - 1), i, j]

    total = 0.0
    for column in range(p):
        if math.isnan(y[t, column]):
            continue
        for j in range(work.shape[1]):
            work[pivot, j] = 0.0
        _gather(work, pivot, 0, m, column, _DIFFUSE_ZERO)
        error = work[center, column]
        if work[pivot, column] != 0:
            # A diffuse source explains the observation, which adds no term but a Jacobian.
            total -= math.log(work[pivot, column])
        else:
            _gather(work, pivot, m, pivot, column, _ZERO)
            std = work[pivot, column]
            if std == 0:  # The model is certain of this observation.
                size = abs(y[t, column])
                for j in range(m):
                    size += abs(seen[column, j] * states[center, j])
                total -= np.inf if abs(error) > 1e-8 * size else 0.0
                continue
            total -= math.log(std) + 0.5 * ((error / std) ** 2 + math.log(2 * math.pi))
        for row in range(m, center + 1):
            if row != pivot and work[row, column] != 0:
                factor = work[row, column] / work[pivot, column]
                for j in range(np.uint64(column), np.uint64(work.shape[1])):
                    part = factor * work[pivot, j]
                    rest = work[row, j] - part
                    work[row, j] = 0.0 if abs(rest) < _ZERO * abs(part) else rest
    for j in range(m):
        _gather(work, m + j, m + j + 1, pivot, p + j, _ZERO)
    return total


@compiled_in_order
def covariance(diffuse: Array, root: Array, result: Array) -> None:
    """root'root. A state that a diffuse source reaches has infinite variance."""
    _multiply(root.T, root, result, 0.0)
    for j in range(len(result)):
        unknown = False
        for i in range(len(diffuse)):
            unknown |= diffuse[i, j] != 0
        for i in range(len(result) if unknown else 0):
            result[i, j] = result[j, i] = np.inf if i == j else 0.0


@compiled_in_order
def forward(
    system: tuple[Array, ...],
    y: Array,
    least: int,
    moves: bool,
    mean: Array,
    sources: Array,
    means: Array,
    roots: Array,
    covariances: Array,
) -> tuple[float, int]:
    """Filter from `mean` and `sources`, which are updated, for `least` steps and then while
    the state is diffuse. Gives the log-likelihood and the steps taken. `moves` says whether a
    transition comes before the first. The last three arrays are filled, unless they are empty."""
    m, p = len(mean), y.shape[1]
    work, total = np.empty((3 * m + p + 2, p + m)), 0.0
    for t in range(len(y)):
        if t >= least and not sources[:m].any():
            return total, t
        total += _step(system, y, t, moves or t > 0, mean, sources, work)
        for j in range(m):
            mean[j] = work[-1, p + j]
            for i in range(2 * m):
                sources[i, j] = work[i, p + j]
        for j in range(m if len(means) else 0):
            means[t, j] = mean[j]
            for i in range(2 * m if len(roots) else 0):
                roots[t, i, j] = sources[i, j]
        if len(covariances):
            covariance(sources[:m], sources[m:], covariances[t])
    return total, len(y)


@compiled_in_order
def backward(
    system: tuple[Array, ...],
    y: Array,
    last: Array,
    means: Array,
    roots: Array,
    covariances: Array,
    lagged: Array,
) -> None:
    """Turn filtered `means` into smoothed ones, and fill `covariances` and, unless it is empty,
    `lagged[t]` = Cov(x_t+1, x_t).

    `last` (3m + 1, 2m) describes the last step's multipliers given all data. Its rows are m
    diffuse sources, 2m ordinary ones and the mean.
    """
    m, p = means.shape[1], y.shape[1]
    work = np.empty((3 * m + p + 2, p + 3 * m))
    stack = np.zeros((4 * m + p + 1, 2 * m))  # the rows of `last`, then those that a step adds
    state, later = np.empty((3 * m + 1, m)), np.empty((3 * m + 1, m))
    for t in range(len(y) - 1, -1, -1):
        if t < len(y) - 1:
            # The filter's step again, rounding alike, now also tracking the old multipliers.
            _step(system, y, t + 1, t >= 0, means[t], roots[t], work)
            _multiply(last[:m], work[: 2 * m, p + m :], stack[:m], _DIFFUSE_ZERO)
            _multiply(last[m:], work[: 2 * m, p + m :], stack[m:], 0.0)
            if len(lagged):
                _multiply(stack[m : 3 * m], roots[t], state[m:], 0.0)
                _multiply(later[m:-1].T, state[m:-1], lagged[t], 0.0)
            for j in range(2 * m):
                last[-1, j] = stack[3 * m, j] + work[-1, p + m + j]
                stack[3 * m, j] = 0.0
                for i in range(m + p):
                    stack[3 * m + 1 + i, j] = work[2 * m + i, p + m + j]
            for j in range(2 * m):
                _gather(stack, m + j, m + j + 1, len(stack), j, 0.0)
            for i in range(3 * m):
                for j in range(2 * m):
                    last[i, j] = stack[i, j]
        _multiply(last[:m], roots[t], later[:m], _DIFFUSE_ZERO)
        _multiply(last[m:], roots[t], later[m:], 0.0)
        covariance(later[:m], later[m:-1], covariances[t])
        for j in range(m):
            means[t, j] += later[-1, j]
