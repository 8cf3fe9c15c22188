"""What samplers with a Metropolis test share: the books of a transition, and the warm-up.

A transition takes many gradients, and not as many in each chain. So a step is one leap, whichever
transition it belongs to, and no chain waits for another's trajectory to end.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dubito.core.model import Start
from dubito.methods.sampling.adaptation import DualAveraging, Window
from dubito.methods.sampling.back_ends import open_chains
from dubito.methods.sampling.chains import Chains, Step, Target
from dubito.methods.sampling.isokinetic import Point
from dubito.methods.sampling.posterior import ChainsPosterior, gather

DIVERGENT = 1000.0  # an error in the energy
_STUCK = 4.0  # divergent transitions in a row, beyond which the steps shorten


class Ledger(NamedTuple):
    """Sums over the transitions since it was last cleared."""

    acceptance: Tensor
    leaps: Tensor
    divergences: Tensor
    cut_short: Tensor


class Walk(NamedTuple):
    """The part of a state that outlasts a transition."""

    point: Point
    scale: Tensor
    step_size: Tensor
    remaining: Tensor
    fresh: Tensor  # 1 if the next leap begins a transition
    tuning: Tensor  # 1 in the warm-up
    streak: Tensor  # of divergent transitions after it
    tuner: DualAveraging
    window: Window
    ledger: Ledger

    def conclude(
        self, target: Target, ended: Tensor, acceptance: Tensor, leaps: Tensor, diverged: Tensor
    ) -> Tensor:
        """Enter the transitions that have ended, and give where they count."""
        active = self.remaining > 0
        counted = ended & active
        self.fresh.copy_(ended | ~active)
        for _ in target.when(counted):
            self.remaining.copy_((self.remaining - 1).where(counted, self.remaining))
            self.ledger.acceptance.add_(acceptance.where(counted, 0.0))
            self.ledger.leaps.add_(leaps.where(counted, 0.0))
            self.ledger.divergences.add_(diverged & counted)
            tuned = counted & (self.tuning > 0)
            self.tuner.update(acceptance, tuned)
            held = self.tuner.mean_log_step - self._caution(diverged, counted & ~tuned)
            log_step = self.tuner.log_step.where(tuned, held)
            self.step_size.copy_(log_step.exp().where(counted, self.step_size))
            self.window.observe(self.point.position, self.point.gradient, tuned)
        return counted

    def _caution(self, diverged: Tensor, where: Tensor) -> Tensor:
        """By how much to shorten the steps, in logs.

        In the neck of a funnel, such as a learned scale makes, the tuned step can diverge at its
        first leap, and the chain would never leave. Shorter steps free it. They depart from the
        exact chain only after a run of divergences, which is reported anyway.
        """
        calmer = (self.streak - 0.25).where(self.streak > _STUCK, 0.0)
        streak = (self.streak + 1).clamp_max(3 * _STUCK).where(diverged, calmer)
        self.streak.copy_(streak.where(where, self.streak))
        return (self.streak - _STUCK).clamp_min(0.0) * math.log(2)


def sample_adjusted(
    label: str,
    start: Start,
    build: Callable[[Chains, Walk], Any],
    step: Step,
    *,
    steps: int,
    warmup: float,
    draws: int,
    acceptance: float,
) -> ChainsPosterior:
    """`build` makes the state for `step`, which holds the walk as `walk`."""
    tuning = int(warmup * steps)
    drawing = steps - tuning
    with open_chains(label, start, 1 + steps) as chains:
        walk = Walk(
            Point.at_start(chains),
            chains.vector(start.model.data.rows**-0.5),
            step_size=chains.number(0.02),
            remaining=chains.number(0),
            fresh=chains.number(1),
            tuning=chains.number(1),
            streak=chains.number(0),
            tuner=DualAveraging.aiming(chains, acceptance),
            window=Window.empty(chains),
            ledger=Ledger(*(chains.number(0, precise=True) for _ in Ledger._fields)),
        )
        walk.point.begin(chains)
        state = build(chains, walk)
        for length, rescales in _windows(tuning):
            walk.tuner.restart(walk.step_size)
            chains.run(step, state, length)
            walk.step_size.copy_(walk.tuner.mean_log_step.exp())
            if rescales:
                walk.window.rescale(walk.scale, walk.step_size)
        early = walk.ledger.divergences[:, 0].long()
        for number in (walk.tuning, *walk.ledger):
            number.zero_()
        kept = chains.run(step, state, drawing, min(draws, drawing))
    accepted, leaps, late, cut_short = torch.cat(walk.ledger, 1).T
    return gather(
        start,
        kept,
        drawing,
        late.long(),
        early,
        acceptance=accepted / drawing,
        leaps=leaps.long(),
        cut_short=cut_short / drawing,
        step_size=walk.tuner.mean_log_step[:, 0].exp(),
    )


def _windows(steps: int) -> list[tuple[int, bool]]:
    """Lengths that double, each ending in new scales, and then one for the step size alone."""
    left = steps - max(10, steps // 6)
    lengths: list[int] = []
    while left >= 10:
        length = max(10, sum(lengths))
        lengths.append(length if left >= 3 * length else left)
        left -= lengths[-1]
    return [*((length, True) for length in lengths), (steps - sum(lengths), False)]
