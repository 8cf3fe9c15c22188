"""Stochastic-gradient Langevin dynamics (Welling and Teh 2011; preconditioned as in Li et al.
2016), and plain stochastic gradient steps as a sampler (Mandt et al. 2017).

In both a step of time h takes a direction of curvature c a share h c of the way to its mean.
"""

import dataclasses
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self, final

from torch import Tensor

from dubito.core.errors import check_level, check_positive
from dubito.core.model import Start
from dubito.methods.sampling.chains import Chains, Step, Target
from dubito.methods.sampling.cycles import Cyclical, State
from dubito.methods.sampling.posterior import ChainsPosterior

_LONGEST = 0.3  # h c for stiff directions; the stiffest of all is unstable from 2


class Motion(NamedTuple):
    direction: Tensor
    noise: Tensor


@final
@dataclass(frozen=True, kw_only=True)
class SGLD(Cyclical):
    """Noisy gradient steps on minibatches. It mixes more slowly than `SGHMC`.

    Args:
        preconditioned: Whether each coordinate's steps follow its own curvature. The scales are
            fixed before drawing, so they add no bias.
        step_size: While drawing, the share of the way to their mean that stiff directions go in
            one epoch. Their variances come out too large by step_size² / 6 at most.
        exploration: That share for one step, as a cycle begins.
    """

    preconditioned: bool = True
    step_size: float = 0.6
    exploration: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        check_positive("step_size", self.step_size or 0)
        check_level("exploration", self.exploration)

    def dynamics(self, chains: Chains) -> tuple[Step, Motion]:
        step = partial(_langevin, preconditioned=bool(self.preconditioned))
        return step, Motion(chains.vector(), chains.vector())

    def hot_pace(self, batches: int) -> float:
        return max(self.exploration, min(_LONGEST, self.step_size / batches))

    def cold_pace(self, batches: int, frequency: Tensor) -> Tensor:
        return frequency.new_full(frequency.shape, min(_LONGEST, self.step_size / batches))


def _langevin(target: Target, state: State, preconditioned: bool, tune: bool = False) -> None:
    """Each noise serves half in one step and half in the next, which makes the variance of a
    Gaussian exact at any stable step size (Leimkuhler and Matthews 2013)."""
    (direction, earlier), scale = state.motion, state.metric.scale
    root = state.pace.sqrt() * state.guard.caution / state.stiffness.frequency()  # of the time
    noise = target.normal(direction)
    direction.copy_(scale * (root * scale * state.gradient + 0.5**0.5 * (earlier + noise)))
    earlier.copy_(noise)
    sound = state.move(target, root, direction)
    if tune:
        state.tune(target, sound, preconditioned)


@final
@dataclass(frozen=True, kw_only=True)
class ConstantSGD(Cyclical):
    """Preconditioned gradient steps of one size, whose only noise is that of the minibatches.

    The size is such that uncorrelated weights of a well-specified model get the posterior's
    variance. Along correlations the spread is too small, as a mean-field fit's is.

    Args:
        step_size: A factor on that size. By default it is one up to 2,000 weights and falls in
            proportion beyond, since so wide a spread in every weight drowns a large network.
    """

    step_size: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_positive("step_size", self.step_size)

    def cooled(self, temperature: float) -> Self:
        return self  # its step size does that

    def sample(self, start: Start) -> ChainsPosterior:
        factor = self.step_size or min(1.0, 2000 / start.model.size)
        return Cyclical.sample(dataclasses.replace(self, step_size=factor), start)

    def default_batch_size(self, start: Start) -> int:
        return min(super().default_batch_size(start), max(1, start.model.data.rows // 32))

    def dynamics(self, chains: Chains) -> tuple[Step, Tensor]:
        if chains.model.data.count_batches(chains.batch_size or 1) < 2:
            raise ValueError(
                "ConstantSGD has no noise if one batch holds all the rows. Give a smaller "
                "`batch_size`, or use SGLD."
            )
        return _descend, chains.vector()

    def hot_pace(self, batches: int) -> float:
        """The h at which B batches in shuffled passes leave a unit variance at the end of a pass:
        h B / (2 - h) - (1 - r) / (1 + r) = 1, with r = (1 - h)^B."""
        time = 1 / batches
        for _ in range(50):
            time = 2 / (1 + batches * (1 + (1 - time) ** batches) / 2)
        return (self.step_size or 1.0) * time

    def cold_pace(self, batches: int, frequency: Tensor) -> Tensor:
        return frequency.new_full(frequency.shape, self.hot_pace(batches))


def _descend(target: Target, state: State, tune: bool = False) -> None:
    stable = _LONGEST / state.stiffness.frequency() ** 2
    time = state.pace.where(state.pace < stable, stable) * state.guard.caution
    state.motion.copy_(state.metric.scale**2 * state.gradient)
    sound = state.move(target, time, state.motion)
    if tune:
        state.tune(target, sound)
