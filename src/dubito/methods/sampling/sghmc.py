"""Stochastic-gradient Hamiltonian Monte Carlo (Chen et al. 2014), preconditioned.

If a direction swings by w radians in a pass, with friction c a pass, the noise of minibatches
makes its variance too large by a share of about w⁴ / 24c. The friction suits a typical direction,
and stiff ones are f times as fast (see `Stiffness`), so their excess is f w³ / 24.
"""

import dataclasses
from dataclasses import dataclass
from typing import Self, final

from torch import Tensor

from dubito.core.errors import check_level, check_positive
from dubito.methods.sampling.chains import Chains, Step, Target
from dubito.methods.sampling.cycles import Cyclical, State

_STEP_SIZE = 0.7
_WIDEST_ANGLE = 0.25  # radians a step; beyond it the integrator's own error passes 2%


@final
@dataclass(frozen=True, kw_only=True)
class SGHMC(Cyclical):
    """Chains with momentum on minibatches, for large tables and ordinary networks.

    Args:
        step_size: While drawing, the radians by which a chain swings in one epoch, where weights
            are uncorrelated. Variances come out too large by about step_size³ / 24. By
            default it is 0.7, and as much larger as the default temperature is lower.
        exploration: The radians by which stiff directions swing in one step, as a cycle begins.
    """

    step_size: float | None = None
    exploration: float = 0.3

    def __post_init__(self) -> None:
        super().__post_init__()
        check_positive("step_size", self.step_size)
        check_level("exploration", self.exploration)

    def cooled(self, temperature: float) -> Self:
        """So large a network gets few passes, and would hardly move from one draw to the next."""
        step_size = self.step_size or _STEP_SIZE / temperature
        return dataclasses.replace(self, temperature=temperature, step_size=step_size)

    def _angle(self, batches: int) -> float:
        return (self.step_size or _STEP_SIZE) / batches

    def dynamics(self, chains: Chains) -> tuple[Step, Tensor]:
        return _step, chains.vector()

    def hot_pace(self, batches: int) -> float:
        return max(self.exploration, min(_WIDEST_ANGLE, self._angle(batches)))

    def cold_pace(self, batches: int, frequency: Tensor) -> Tensor:
        return (self._angle(batches) * frequency ** (-1 / 3)).clamp_max(_WIDEST_ANGLE)


def _step(target: Target, state: State, tune: bool = False) -> None:
    momentum, metric = state.motion, state.metric
    time = state.pace * state.guard.caution / state.stiffness.frequency()
    sound = state.move(target, time, metric.scale * momentum)
    if tune:
        state.tune(target, sound)
    momentum.mul_((1 - time).where(sound, 0.0))
    momentum.addcmul_(time, metric.scale * state.gradient)
    momentum.addcmul_((2 * time).sqrt(), target.normal(momentum))
