"""The quick Kalman filter and smoother, on covariances (Durbin and Koopman 2012, section 6.4).

Observations are whitened and taken one at a time, and once the covariances stop changing they are
no longer computed. These recursions subtract, so each checks how many digits it is about to lose
and gives up, naming the step, if that is too many. `kalman.py` then turns to square roots.

A matrix is a stack of length one, or with one entry for each step. `entries` lists the rows and
columns at which a sparse transition matrix may be other than zero, and is empty for a dense one.
"""

import math

import numpy as np

from dubito.classical.arrays import Array
from dubito.classical.compiling import compiled_bare, compiled_counting, compiled_step
from dubito.classical.tiles import LANES, ROWS, tile

CANCELLATION = 1e7  # the largest ratio of terms to their difference that is accepted
_STEADY = 1e-13
_FEW = 4  # For results with no more entries than this, plain loops beat a call to BLAS.
_MANY = 64  # With more columns or terms than this, BLAS beats tiles.


@compiled_counting
def _blas(left: Array, right: Array, result: Array) -> None:
    np.dot(left, right, result)


@compiled_bare
def _tiled(left: Array, right: Array, result: Array, lower: bool) -> None:
    """The last tiles overlap those before them, so no edge needs code of its own."""
    last, edge = len(result) - 1, result.shape[1] - LANES
    for i in range(0, last + 1, ROWS):
        rows = (i, min(i + 1, last), min(i + 2, last), min(i + 3, last))
        for j in range(0, rows[-1] + 1 if lower else edge + LANES, 2 * LANES):
            tile(left, right, result, (*rows, min(j, edge), min(j + LANES, edge)))


@compiled_step
def _product(left: Array, right: Array, result: Array, lower: bool = False) -> None:
    """With `lower`, entries above the diagonal may be left out."""
    if LANES <= result.shape[1] <= _MANY and len(right) <= _MANY:
        _tiled(left, right, result, lower)
        return
    if result.size > _FEW or len(right) > _FEW:
        _blas(left, right, result)
        return
    for i in range(len(left)):
        for j in range(right.shape[1]):
            total = 0.0
            for k in range(min(len(right), _FEW)):
                total += left[i, k] * right[k, j]
            result[i, j] = total


@compiled_step
def _move(matrix: Array, vector: Array, moved: Array) -> None:
    """moved[0] = vector @ matrix. The second row of `moved` is scratch."""
    m = len(vector)
    if m >= LANES:
        for i in range(m):
            moved[1, i] = vector[i]
        _tiled(moved[1:], matrix, moved[:1], False)
        return
    for i in range(m):
        entry = 0.0
        for j in range(m):
            entry += vector[j] * matrix[j, i]
        moved[0, i] = entry


@compiled_step
def _add(factor: float, matrix: Array, result: Array) -> None:
    """One flat loop vectorises well, however short the rows."""
    source, target = matrix.flat, result.flat
    for i in range(matrix.size):
        target[i] += factor * source[i]


@compiled_step
def _copy(matrix: Array, result: Array) -> None:
    source, target = matrix.flat, result.flat
    for i in range(matrix.size):
        target[i] = source[i]


@compiled_step
def _clear(matrix: Array) -> None:
    target = matrix.flat
    for i in range(matrix.size):
        target[i] = 0.0


@compiled_step
def _sandwich(outer: Array, entries: Array, inner: Array, work: Array, result: Array) -> None:
    """result = outer' inner outer, for a symmetric `inner`, which may be `result` itself."""
    m = len(inner)
    if len(entries):
        _clear(work)
        for entry in range(len(entries)):
            i, k = entries[entry, 0], entries[entry, 1]
            factor = outer[k, i]
            for j in range(m):
                work[i, j] += factor * inner[k, j]
        _clear(result)
        for entry in range(len(entries)):
            i, k = entries[entry, 0], entries[entry, 1]
            factor = outer[k, i]
            for j in range(np.int64(i) + 1):
                result[i, j] += factor * work[j, k]
    else:
        _product(inner, outer, work)
        _product(outer.T, work, result, True)
    for i in range(m):
        for j in range(i):
            result[j, i] = result[i, j]


@compiled_step
def _settled(matrix: Array, previous: Array) -> bool:
    """Whether the two are equal but for rounding. Then copies `matrix` to `previous`."""
    m, same = len(matrix), True
    for i in range(m):
        for j in range(m):
            change = matrix[i, j] - previous[i, j]
            if change and not change * change < _STEADY**2 * matrix[i, i] * matrix[j, j]:
                same = False
                break
        if not same:
            break
    _copy(matrix, previous)
    return same


@compiled_step
def _whiten(noise: Array, observation: Array, seen: Array, root: Array, white: Array) -> float:
    """Over the entries seen: noise = L L', `root` = L with its diagonal inverted, and `white` =
    inverse(L) observation. Gives log det L, or NaN if the noise is nearly singular."""
    log_determinant = 0.0
    for i in range(len(seen)):
        for k in range(white.shape[1]):
            white[i, k] = observation[i, k] if seen[i] else 0.0
        if not seen[i]:
            continue
        variance = noise[i, i]
        for j in range(i):
            entry = noise[i, j] if seen[j] else 0.0
            for k in range(j if seen[j] and (entry != 0 or variance != noise[i, i]) else 0):
                entry -= root[i, k] * root[j, k]
            root[i, j] = entry = entry * root[j, j]
            variance -= entry * entry
            for k in range(white.shape[1] if entry != 0 else 0):
                white[i, k] -= entry * white[j, k]
        if not variance * CANCELLATION > noise[i, i]:
            return np.nan
        root[i, i] = scale = 1 / math.sqrt(variance)
        log_determinant -= math.log(scale)
        for k in range(white.shape[1]):
            white[i, k] *= scale
    return log_determinant


@compiled_step
def _condition(
    covariance: Array, white: Array, seen: Array, gains: Array, precisions: Array, work: Array
) -> float:
    """Condition on each entry in turn, and give the log of the normalising constant, or NaN if
    too much cancels. The entries' changes to the covariance are made at the end, all at once."""
    (p, m), normalizer = white.shape, 0.0
    _product(white, covariance, gains)
    for i in range(p):
        precisions[i] = 0.0
        if not seen[i]:
            continue
        for earlier in range(i):  # Their rows hold P z / sqrt(variance).
            overlap = 0.0
            for j in range(m):
                overlap += gains[earlier, j] * white[i, j]
            for j in range(m):
                gains[i, j] -= overlap * gains[earlier, j]
        variance, size = 1.0, 0.0
        for j in range(m):
            variance += gains[i, j] * white[i, j]
            size += covariance[j, j] * white[i, j] ** 2
        if not size < CANCELLATION:
            return np.nan
        precisions[i], scale = 1 / variance, 1 / math.sqrt(variance)
        normalizer += 0.5 * math.log(2 * math.pi * variance)
        for j in range(m):
            gains[i, j] *= scale
    _product(gains.T, gains, work)
    _add(-1.0, work, covariance)
    for i in range(p):
        scale = math.sqrt(precisions[i])
        for j in range(m):
            gains[i, j] *= scale
    return normalizer


def scratch_for(m: int, p: int) -> tuple[tuple[Array, ...], tuple[Array, ...]]:
    """The working arrays of `forward` and of `backward`."""
    shared = (np.zeros((m, m)), np.zeros((m, m)), np.zeros((2, m)))
    own = (np.zeros(p), np.zeros((p, p)), np.zeros((p, m)), np.zeros(p, bool))
    return shared + own, (*shared, np.zeros((m, m)), np.zeros((2, 2 * p, m)))


@compiled_bare
def forward(
    system: tuple[Array, ...],
    entries: Array,
    correlated: bool,
    y: Array,
    start: int,
    mean: Array,
    covariance: Array,
    means: Array,
    covariances: Array,
    record: tuple[Array, ...],
    scratch: tuple[Array, ...],
) -> tuple[float, int]:
    """Filter y[start:], from the filtered state before it or else the initial one. Gives the
    log-likelihood and the step at which it gave up, or -1.

    `record` is for the smoother: each step's slot and its innovations over their variances, and
    each slot's whitened observation matrix, gains and precisions. Steady steps share a slot.
    A record of length one is only scratch.
    """
    reverse, observation, state_noise, noise, drift = system  # A is given transposed
    slots, innovations, whites, gains, precisions = record
    m, p = len(mean), y.shape[1]
    work, previous, moved, residuals, root, white, seen = scratch
    previous[0, 0] = np.nan
    total, whitening, normalizer, steady, slot = 0.0, 0.0, 0.0, False, -1
    for t in range(start, len(y)):
        changed = t == start or len(noise) > 1 or len(observation) > 1
        for i in range(p):
            present = not math.isnan(y[t, i])
            changed |= present != seen[i]
            seen[i] = present
        now = np.uint64(min(t, len(reverse) - 1))
        if changed or not steady:
            if changed:
                sensors = observation[min(t, len(observation) - 1)]
                whitening = _whiten(noise[min(t, len(noise) - 1)], sensors, seen, root, white)
            if t:
                _sandwich(reverse[now], entries, covariance, work, covariance)
                _add(1.0, state_noise[min(t, len(state_noise) - 1)], covariance)
            slot = min(slot + 1, len(gains) - 1)
            _copy(white, whites[slot])
            normalizer = _condition(covariance, white, seen, gains[slot], precisions[slot], work)
            normalizer += whitening
            if math.isnan(normalizer):
                return total, t
            steady = len(reverse) == len(state_noise) == 1 and _settled(covariance, previous)

        if t:
            which = np.uint64(min(t, len(drift) - 1))
            _move(reverse[now], mean, moved)
            for i in range(m):
                mean[i] = moved[0, i] + drift[which, i]
        row, place = np.uint64(min(t, len(slots) - 1)), np.uint64(slot)
        slots[row] = slot
        total -= normalizer
        for i in range(p):
            if not seen[i]:
                continue
            error = y[t, i]
            for j in range(i if correlated else 0):
                error -= root[i, j] * residuals[j]
            residuals[i] = error = error * root[i, i]
            for j in range(m):
                error -= white[i, j] * mean[j]
            innovations[row, i] = scaled = error * precisions[place, i]
            total -= 0.5 * error * scaled
            for j in range(m):
                mean[j] += gains[place, i, j] * error
        if len(means):
            for i in range(m):
                means[t, i] = mean[i]
            _copy(covariance, covariances[t])
    return total, -1


@compiled_step
def _inform(
    information: Array, white: Array, gains: Array, precisions: Array, pair: Array, work: Array
) -> None:
    """For each entry, last first, N becomes (I - k z')' N (I - k z') + z z' / F, which is
    N - z w' - w z'. `pair` comes to hold the rows [z; w] and [w; z], for one product."""
    p, m = white.shape
    w = pair[1, :p]
    _product(gains, information, w)
    for i in range(p - 1, -1, -1):
        for later in range(i + 1, p if precisions[i] else 0):
            along_z, along_w = 0.0, 0.0
            for j in range(m):
                along_z += white[later, j] * gains[i, j]
                along_w += w[later, j] * gains[i, j]
            for j in range(m):
                w[i, j] -= along_w * white[later, j] + along_z * w[later, j]
        size = precisions[i]
        for j in range(m):
            size += w[i, j] * gains[i, j]
        for j in range(m):
            w[i, j] -= 0.5 * size * white[i, j]
    _copy(white, pair[0, :p])
    _copy(w, pair[0, p:])
    _copy(white, pair[1, p:])
    _product(pair[0].T, pair[1], work)
    _add(-1.0, work, information)


@compiled_bare
def backward(
    transition: Array,
    entries: Array,
    start: int,
    means: Array,
    covariances: Array,
    record: tuple[Array, ...],
    score: Array,
    information: Array,
    scratch: tuple[Array, ...],
) -> int:
    """Turn filtered moments a, P into a + P r and P - P N P, in place, back to step `start`.

    `score` r and `information` N start at zero, and end as those of the step before `start`.
    Gives the step at which it gave up, or -1.
    """
    slots, innovations, whites, gains, precisions = record
    (steps, m), p = means.shape, whites.shape[1]
    work, previous, moved, shrink, pair = scratch
    dense, steady = entries[:0], False
    for step in range(steps - 1, start - 1, -1):
        t, slot = np.uint64(step), np.uint64(slots[step])
        _move(covariances[t], score, moved)
        for i in range(m):
            means[t, i] += moved[0, i]
        repeated = step < steps - 1 and slots[step] == slots[step + 1]
        steady = repeated and (steady or _settled(information, previous))
        if not repeated:
            previous[0, 0] = np.nan
        if not steady:
            _sandwich(covariances[t], dense, information, work, shrink)
            size = 1.0  # times P_ii, this bounds the terms of the smoothed variance i
            for i in range(m):
                size += covariances[t, i, i] * information[i, i]
            for i in range(m):
                if not size * covariances[t, i, i] <= CANCELLATION * (
                    covariances[t, i, i] - shrink[i, i]
                ):
                    return step
        _add(-1.0, shrink, covariances[t])

        for i in range(p - 1, -1, -1):
            if precisions[slot, i] == 0:
                continue
            entry = innovations[t, i]
            for j in range(m):
                entry -= gains[slot, i, j] * score[j]
            for j in range(m):
                score[j] += whites[slot, i, j] * entry
        now = np.uint64(min(step, len(transition) - 1))
        _move(transition[now], score, moved)
        for i in range(m):
            score[i] = moved[0, i]
        if not steady:
            _inform(information, whites[slot], gains[slot], precisions[slot], pair, work)
            _sandwich(transition[now], entries, information, work, information)
    return -1
