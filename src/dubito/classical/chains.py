"""Exact inference on chains of discrete states, for hidden Markov models and CRFs alike.

The quick recursions multiply scaled probabilities. That loses nothing while every transition is
at least `FLOOR` of the largest, since a state that underflows is then refilled from the others.
Smaller transitions are raised to the floor, and the posterior says how much of its mass took such
a step. If that is more than rounding, the slower recursions on logarithms give the answer.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, final

import numpy as np

from dubito.classical import chain_loops as loops
from dubito.classical.arrays import Array, Scratch


class Smoothed(NamedTuple):
    totals: Array  # (sequences,) the log of the sum over all paths
    marginals: Array  # (steps, states)
    moves: Array  # (1 or sequences, states, states) expected transitions


class _Moves(NamedTuple):
    exact: Array
    floored: Array
    peak: float
    raised: bool


def _few(states: int) -> tuple[int, ...]:
    """Chains of up to eight states get code of their own, compiled when first met."""
    return (0,) * states if states <= 8 else ()


def scaled_rows(table: Array, scratch: Scratch) -> tuple[Array, Array]:
    """exp(table) with each row divided by its maximum, and the logarithms of those maxima."""
    odds, peaks = scratch.array("odds", *table.shape), scratch.array("peaks", len(table))
    loops.shift(_few(table.shape[1]), table, odds, peaks)
    return np.exp(odds, out=odds), peaks


def normalized_rows(table: Array, scratch: Scratch) -> tuple[Array, Array]:
    """Each row's softmax and log-sum-exp."""
    odds, peaks = scaled_rows(table, scratch)
    mass = odds @ np.ones(odds.shape[1])
    odds /= mass[:, None]
    return odds, peaks + np.log(mass)


def check_possible(totals: Array) -> None:
    if totals.min() == -np.inf:
        raise ValueError(
            f"Sequence {totals.argmin()} has probability zero under the model, so its states are "
            "undefined. Look for a symbol or transition that the model rules out; fitting with a "
            "`pseudocount` leaves room for unseen ones."
        )


@final
@dataclass(slots=True)
class Chain:
    """A path scores initial[z_0] + sum of transition[z_t-1, z_t] + sum of table[rows[t], z_t].

    Scores are logarithms, and -inf rules a choice out. Sequence s spans the steps from bounds[s]
    to bounds[s + 1]. Results live in `scratch`, until its next use.
    """

    initial: Array
    transition: Array
    table: Array
    rows: Array
    bounds: Array
    scratch: Scratch = field(default_factory=Scratch)

    def __post_init__(self) -> None:
        states = len(self.initial)  # Compiled code does not check its indices.
        if (*self.transition.shape, *self.table.shape[1:]) != (states,) * 3:
            raise ValueError(
                f"There are {states} states, but transitions of shape {self.transition.shape} and "
                f"scores of shape {self.table.shape}."
            )

    def totals(self) -> Array:
        """The log of the sum over all paths, for each sequence."""
        moves = self._moves()
        return self.smooth().totals if moves.raised else self._forward(moves, alone=True)[0]

    def filter(self) -> tuple[Array, Array]:
        """The totals, and each step's probabilities given the steps up to it."""
        if (moves := self._moves()).raised:
            totals, filtered, _ = self._in_logs(0)
            return totals, np.exp(filtered, out=filtered)
        return self._forward(moves, alone=True)[:2]

    def smooth(self, by_sequence: bool = False) -> Smoothed:
        return self.begin(by_sequence)[1]()

    def begin(self, by_sequence: bool = False) -> tuple[Array, Callable[[], Smoothed]]:
        """The totals, and a function that finishes smoothing, for at most one call."""
        groups = len(self.bounds) - 1 if by_sequence else 1
        exact, floored, peak, raised = moves = self._moves()
        if peak == -np.inf:
            done = self._in_logs(groups)
            return done.totals, lambda: done
        totals, marginals, odds, scales = self._forward(moves)

        def finish() -> Smoothed:
            pairs, few = np.zeros((groups, *exact.shape)), _few(len(exact))
            loops.backward(
                few, floored.T.copy(), odds, self.rows, self.bounds, marginals, scales, pairs
            )
            if raised and np.vdot(pairs.sum(0), floored - exact) > 1e-14:
                return self._in_logs(groups)
            return Smoothed(totals, marginals, pairs * exact)

        if not raised:
            return totals, finish
        done = finish()
        return done.totals, lambda: done

    def viterbi(self) -> tuple[Array, Array]:
        """The best path's score for each sequence, and those paths end to end. A table that lives
        in `scratch` has a row for each step, and may be overwritten."""
        path, totals = np.empty(len(self.rows), np.int64), np.empty(len(self.bounds) - 1)
        if few := _few(len(self.initial)):
            loops.viterbi_of_few(few, self._arrays(), path, totals)
        else:
            best = self.table if self.table is self.scratch.get("table") else self._steps()
            loops.viterbi(self._arrays(), best, path, totals)
        return totals, path

    def sample(self, n: int, random: np.random.Generator) -> Array:
        """(n, steps) paths from the posterior of a single sequence."""
        totals, filtered, _ = self._in_logs(0)
        check_possible(totals)
        paths = np.empty((n, len(filtered)), np.int64)
        loops.walk_back(filtered, self.transition, random.random(paths.shape), paths)
        return paths

    def _arrays(self) -> tuple[Array, ...]:
        return self.initial, self.transition, self.table, self.rows, self.bounds

    def _steps(self) -> Array:
        return self.scratch.array("steps", len(self.rows), len(self.initial))

    def _moves(self) -> _Moves:
        exact, floored = np.empty(self.transition.shape), np.empty(self.transition.shape)
        return _Moves(exact, floored, *loops.odds_of_moves(self.transition, exact, floored))

    def _forward(self, moves: _Moves, alone: bool = False) -> tuple[Array, Array, Array, Array]:
        """With no backward pass to come, a step's probabilities may overwrite its odds."""
        odds, peaks = scaled_rows(self.table, self.scratch)
        filtered = odds if alone and self.table is self.scratch.get("table") else self._steps()
        scales = self.scratch.array("scales", len(self.rows))
        totals, few = np.empty(len(self.bounds) - 1), _few(len(self.initial))
        loops.forward(
            few, self._arrays(), moves.floored, moves.peak, odds, peaks, filtered, scales, totals
        )
        return totals, filtered, odds, scales

    def _in_logs(self, groups: int) -> Smoothed:
        marginals, totals = self._steps(), np.empty(len(self.bounds) - 1)
        moves = np.zeros((groups, *self.transition.shape))
        loops.in_logs(self._arrays(), marginals, totals, moves)
        return Smoothed(totals, marginals, moves)


def markov_paths(
    initial: Array, transition: Array, shape: tuple[int, int], random: np.random.Generator
) -> Array:
    """(draws, steps) states of a Markov chain with these probabilities."""
    paths = np.empty(shape, np.int64)
    loops.walk(initial, transition, random.random(shape), paths)
    return paths
