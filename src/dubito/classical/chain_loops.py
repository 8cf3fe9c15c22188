"""Compiled recursions along chains of discrete states (Rabiner 1989). `chains.py` drives them.

Step t has the scores `table[rows[t]]`, so that repeated symbols share one row. Sequence s spans
the steps from `bounds[s]` to `bounds[s + 1]`.

Indices are unsigned where that spares a check for negative ones.

`few` is a tuple with an entry for each state, or empty. Its length is known to the compiler, which
then unrolls the loops over states: with so few, a loop costs more to enter than to run.
"""

import math
from typing import Any

import numpy as np

from dubito.classical.arrays import Array
from dubito.classical.compiling import compiled, compiled_step

FLOOR = 1e-140  # see chains.py
UNUSED = 1e-100  # A state with less weight than this has no data, and keeps its parameters.


@compiled
def shift(few: tuple, table: Array, shifted: Array, peaks: Array) -> None:
    """Take each row's maximum out of it. A row that rules out every state becomes flat."""
    states = len(few) or table.shape[1]
    for row in range(len(table)):
        peak = table[row, 0]
        for j in range(states):
            peak = table[row, j] if table[row, j] > peak else peak
        peaks[row] = peak
        for j in range(states):
            shifted[row, j] = table[row, j] - peak if peak > -np.inf else 0.0


@compiled
def odds_of_moves(transition: Array, exact: Array, floored: Array) -> tuple[float, bool]:
    """exp(transition) over its largest entry, without and with the floor. Gives the logarithm of
    that entry, and whether the floor made a difference."""
    peak, raised = -np.inf, False
    for score in transition.flat:
        peak = max(peak, score)
    for i in range(len(exact)):
        for j in range(len(exact)):
            exact[i, j] = math.exp(transition[i, j] - peak)
            floored[i, j] = max(exact[i, j], FLOOR)
            raised |= not exact[i, j] >= FLOOR
    return peak, raised


@compiled
def forward(
    few: tuple,
    chain: tuple[Array, ...],
    moves: Array,
    move_peak: float,
    odds: Array,
    peaks: Array,
    filtered: Array,
    scales: Array,
    totals: Array,
) -> None:
    """The scaled forward pass. `odds` and `moves` are exponentials of scores less their peaks."""
    initial, _, table, rows, bounds = chain
    states = len(few) or len(moves)
    ahead = np.empty(states)
    for s in range(len(totals)):
        # The start may rule out the states that fit best, so the first step is done in logarithms.
        before: Any = np.uint64(bounds[s])
        for j in range(states):
            ahead[j] = initial[j] + table[rows[before], j]
        total, product = _normalize(ahead, ahead), 1.0
        for j in range(states):
            filtered[before, j] = ahead[j] if total > -np.inf else 1 / states
        for t in range(before + np.uint64(1), np.uint64(bounds[s + 1])):
            row, mass = np.uint64(rows[t]), 0.0
            if len(few):
                for j in range(states):
                    value = 0.0
                    for i in range(states):
                        value += filtered[before, i] * moves[i, j]
                    value *= odds[row, j]
                    ahead[j] = value
                    mass += value
            else:
                _times(filtered[before], moves, ahead)
                for j in range(states):
                    ahead[j] *= odds[row, j]
                    mass += ahead[j]
            scale = 1 / mass
            for j in range(states):
                filtered[t, j] = ahead[j] * scale
            scales[t], before = scale, t
            total += peaks[row] + move_peak
            product *= mass
            if not 1e-100 < product < 1e100:  # One logarithm serves many steps.
                total, product = total + math.log(product), 1.0
        totals[s] = total + math.log(product)


@compiled_step
def _times(vector: Array, matrix: Array, result: Array) -> None:
    """vector @ matrix, four rows at a time so that `result` is stored less often."""
    states = len(vector)
    for j in range(states):
        result[j] = 0.0
    for block in range(states // 4):
        i = 4 * block
        a, b, c, d = vector[i], vector[i + 1], vector[i + 2], vector[i + 3]
        for j in range(states):
            pair = a * matrix[i, j] + b * matrix[i + 1, j]
            result[j] += pair + c * matrix[i + 2, j] + d * matrix[i + 3, j]
    for i in range(states - states % 4, states):
        a = vector[i]
        for j in range(states):
            result[j] += a * matrix[i, j]


@compiled
def backward(
    few: tuple,
    reverse: Array,
    odds: Array,
    rows: Array,
    bounds: Array,
    marginals: Array,
    scales: Array,
    pairs: Array,
) -> None:
    """Turn filtered probabilities into smoothed ones, in place. `reverse` is the transposed
    transition matrix. `pairs`, with one matrix or one for each sequence, times the transition
    matrix is then the expected number of each move."""
    states, held = len(few) or len(reverse), 0
    beta = np.empty(states)
    # The outer products wait here, to be summed by one matrix product.
    lefts, rights = np.empty((256, states)), np.empty((256, states))
    for s in range(len(bounds) - 1):
        for j in range(states):
            beta[j] = 1.0
        group = min(s, len(pairs) - 1)
        for step in range(bounds[s + 1] - 1, bounds[s], -1):
            t, before = np.uint64(step), np.uint64(step - 1)
            row, scale, slot = np.uint64(rows[t]), scales[t], np.uint64(held)
            for j in range(states):
                rights[slot, j] = odds[row, j] * scale * beta[j]
            if len(few):
                for i in range(states):
                    value = 0.0
                    for j in range(states):
                        value += rights[slot, j] * reverse[j, i]
                    beta[i] = value
            else:
                _times(rights[slot], reverse, beta)
            for i in range(states):
                lefts[slot, i] = marginals[before, i]
                marginals[before, i] *= beta[i]
            held += 1
            if held == len(lefts):
                _add_products(lefts, rights, pairs[group])
                held = 0
        if held and (len(pairs) > 1 or s == len(bounds) - 2):
            _add_products(lefts[:held], rights[:held], pairs[group])
            held = 0


@compiled
def _add_products(lefts: Array, rights: Array, total: Array) -> None:
    product = np.dot(lefts.T, rights)
    for i in range(len(total)):
        for j in range(len(total)):
            total[i, j] += product[i, j]


@compiled
def _normalize(scores: Array, weights: Array) -> float:
    """Write the softmax of `scores` to `weights`, and give their log-sum-exp."""
    peak, mass = -np.inf, 0.0
    for score in scores:
        peak = max(peak, score)
    for i in range(len(scores)):
        weights[i] = math.exp(scores[i] - peak) if scores[i] > peak - 745 else 0.0
        mass += weights[i]
    if mass == 0:
        return -np.inf
    for i in range(len(scores)):
        weights[i] /= mass
    return peak + math.log(mass)


@compiled
def in_logs(chain: tuple[Array, ...], marginals: Array, totals: Array, moves: Array) -> None:
    """Both passes on logarithms, where nothing underflows. With no `moves` it stops after the
    first, and `marginals` holds the logarithms of the filtered probabilities."""
    initial, transition, table, rows, bounds = chain
    states = len(initial)
    scores, weights, smoothed = np.empty(states), np.empty(states), np.empty(states)
    for s in range(len(totals)):
        start, stop = bounds[s], bounds[s + 1]
        totals[s] = 0.0
        for t in range(start, stop):
            for j in range(states):
                reach = initial[j]
                if t > start:
                    for i in range(states):
                        scores[i] = marginals[t - 1, i] + transition[i, j]
                    reach = _normalize(scores, weights)
                marginals[t, j] = reach + table[rows[t], j]
            mass = _normalize(marginals[t], weights)
            totals[s] += mass
            for j in range(states):
                marginals[t, j] -= mass if mass > -np.inf else 0.0
        if not len(moves):
            continue
        for t in range(stop - 1, start - 1, -1):
            last = t == stop - 1
            for i in range(states):
                smoothed[i] = math.exp(marginals[t, i]) if last else 0.0
            for j in range(0 if last else states):
                for i in range(states):
                    scores[i] = marginals[t, i] + transition[i, j]
                _normalize(scores, weights)  # p(state i now | state j next, the past)
                for i in range(states):
                    smoothed[i] += weights[i] * marginals[t + 1, j]
                    moves[min(s, len(moves) - 1), i, j] += weights[i] * marginals[t + 1, j]
            for i in range(states):
                marginals[t, i] = smoothed[i]


@compiled
def viterbi_of_few(few: tuple, chain: tuple[Array, ...], path: Array, totals: Array) -> None:
    """On the way out, path[t] holds the best source of every state, in four bits each."""
    initial, transition, table, rows, bounds = chain
    states = len(few)
    best, ahead = np.empty(states), np.empty(states)
    for s in range(len(totals)):
        for j in range(states):
            best[j] = initial[j] + table[rows[bounds[s]], j]
        for t in range(np.uint64(bounds[s] + 1), np.uint64(bounds[s + 1])):
            row, sources = np.uint64(rows[t]), 0
            for j in range(states):
                top, source = best[0] + transition[0, j], 0
                for i in range(1, states):
                    value = best[i] + transition[i, j]
                    source = max(source, i * (value > top))  # A branch would be mispredicted.
                    top = value if value > top else top
                ahead[j] = top + table[row, j]
                sources |= source << 4 * j
            for j in range(states):
                best[j] = ahead[j]
            path[t] = sources
        state = 0
        for j in range(states):
            state = j if best[j] > best[state] else state
        totals[s] = best[state]
        for step in range(bounds[s + 1] - 1, bounds[s] - 1, -1):
            place = np.uint64(step)
            path[place], state = state, (path[place] >> 4 * state) & 15


@compiled
def viterbi(chain: tuple[Array, ...], best: Array, path: Array, totals: Array) -> None:
    """The forward pass keeps only maxima, which vectorises. The way back finds their places.
    `best` may be the table itself, if that has a row for each step."""
    initial, transition, table, rows, bounds = chain
    states = len(initial)
    ahead = np.empty(states)
    for s in range(len(totals)):
        before: Any = np.uint64(bounds[s])
        for j in range(states):
            best[before, j] = initial[j] + table[rows[before], j]
        for t in range(before + np.uint64(1), np.uint64(bounds[s + 1])):
            row = np.uint64(rows[t])
            _max_plus(best[before], transition, ahead)
            for j in range(states):
                best[t, j] = ahead[j] + table[row, j]
            before = t
        state = np.uint64(np.argmax(best[before]))
        totals[s], path[before] = best[before, state], state
        for step in range(bounds[s + 1] - 2, bounds[s] - 1, -1):
            place, top, source = np.uint64(step), -np.inf, 0
            for i in range(states):
                value = best[place, i] + transition[i, state]
                source = i if value > top else source
                top = value if value > top else top
            path[place], state = source, np.uint64(source)


@compiled_step
def _max_plus(vector: Array, matrix: Array, result: Array) -> None:
    states = len(vector)
    for j in range(states):
        result[j] = -np.inf
    for block in range((states + 3) // 4):
        i = max(0, min(4 * block, states - 4))  # The last block may overlap, which does no harm.
        a, b, c, d = vector[i], vector[i + 1], vector[i + 2], vector[i + 3]
        for j in range(states):
            p, q = a + matrix[i, j], b + matrix[i + 1, j]
            u, v = c + matrix[i + 2, j], d + matrix[i + 3, j]
            p, u = p if p > q else q, u if u > v else v
            p = p if p > u else u
            result[j] = p if p > result[j] else result[j]


@compiled
def collect(marginals: Array, rows: Array, weights: Array) -> None:
    """Sum the marginals of the steps that share a row of the table."""
    for t in range(len(rows)):
        row = np.uint64(rows[t])
        for j in range(marginals.shape[1]):
            weights[row, j] += marginals[t, j]


@compiled
def reestimate(counts: Array, pseudocount: float, probs: Array) -> None:
    """Rows of probabilities from expected counts, in place. Zeros stay zero, and a row with no
    counts stays as it was."""
    for i in range(len(probs)):
        total = 0.0
        for j in range(probs.shape[1]):
            total += counts[i, j] + pseudocount if probs[i, j] > 0 else 0.0
        for j in range(probs.shape[1] if total > UNUSED else 0):
            probs[i, j] = (counts[i, j] + pseudocount) / total if probs[i, j] > 0 else 0.0


@compiled
def reestimate_chain(
    marginals: Array,
    bounds: Array,
    moves: Array,
    pseudocount: float,
    initial: Array,
    transition: Array,
) -> tuple[Array, Array]:
    """New first and transition probabilities, in one call, which on short chains is the cost."""
    starts, first, later = np.zeros((1, len(initial))), initial.copy(), transition.copy()
    for s in range(len(bounds) - 1):
        for j in range(len(initial)):
            starts[0, j] += marginals[bounds[s], j]
    reestimate(starts, pseudocount, first.reshape(1, -1))
    reestimate(moves[0], pseudocount, later)
    return first, later


@compiled
def _pick(weights: Array, uniform: float) -> int:
    left, choice = uniform * weights.sum(), 0
    for i in range(len(weights)):
        if weights[i] > 0 and left >= 0:
            left, choice = left - weights[i], i
    return choice


@compiled
def walk(initial: Array, transition: Array, uniforms: Array, paths: Array) -> None:
    """Draw paths (draws, steps) of a Markov chain."""
    for n in range(len(paths)):
        for t in range(paths.shape[1]):
            paths[n, t] = _pick(transition[paths[n, t - 1]] if t else initial, uniforms[n, t])


@compiled
def walk_back(filtered: Array, transition: Array, uniforms: Array, paths: Array) -> None:
    """Draw paths from the posterior, last step first. Both matrices hold logarithms."""
    steps, states = filtered.shape
    scores, weights = np.empty(states), np.empty(states)
    for n in range(len(paths)):
        for t in range(steps - 1, -1, -1):
            for i in range(states):
                onward = transition[i, paths[n, t + 1]] if t < steps - 1 else 0.0
                scores[i] = filtered[t, i] + onward
            _normalize(scores, weights)
            paths[n, t] = _pick(weights, uniforms[n, t])
