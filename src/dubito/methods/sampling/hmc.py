"""Hamiltonian Monte Carlo (Neal 2011), and its isokinetic form (Robnik et al. 2025, "Metropolis
adjusted microcanonical Hamiltonian Monte Carlo")."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, final

from torch import Tensor

from dubito.core.errors import check_count, check_level
from dubito.core.model import Start
from dubito.methods.sampling.adjusted import DIVERGENT, Walk, sample_adjusted
from dubito.methods.sampling.budget import affordable_gradients
from dubito.methods.sampling.chains import Chains, Target, dot
from dubito.methods.sampling.isokinetic import Point, Velocity, integrate
from dubito.methods.sampling.posterior import ChainsPosterior
from dubito.methods.sampling.sampler import Sampler


@final
@dataclass(frozen=True, kw_only=True)
class HMC(Sampler):
    """Trajectories of a random length on the gradient of all the data, with a Metropolis test.

    Args:
        steps: Trajectories for each chain, the warm-up included.
        leaps: The mean number of leapfrog steps in one.
        acceptance: The mean chance of acceptance to aim at.
    """

    steps: int | None = None
    leaps: int | None = None
    acceptance: float = 0.8

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("steps", self.steps, least=2)
        check_count("leaps", self.leaps)
        check_level("acceptance", self.acceptance)

    @property
    def exact(self) -> bool:
        return True

    def sample(self, start: Start) -> ChainsPosterior:
        model = start.model
        budget = affordable_gradients(model, effort=10)
        leaps = self.leaps or min(100, max(min(8, budget // 20), min(model.size, budget // 200)))
        return sample_adjusted(
            type(self).__name__,
            start,
            partial(Trajectory.starting, leaps=leaps),
            leap,
            steps=self.steps or min(2000, max(20, budget // leaps)),
            warmup=self.warmup,
            draws=self.count_draws(model),
            acceptance=self.acceptance,
        )


class Trajectory(NamedTuple):
    walk: Walk
    tip: Point
    velocity: Velocity  # Hamiltonian dynamics use `along` alone, as the momentum
    kinetic: Tensor  # the energy's change so far
    leaps: Tensor
    length: Tensor
    mean_length: Tensor

    @classmethod
    def starting(cls, chains: Chains, walk: Walk, leaps: float) -> "Trajectory":
        numbers = (chains.number(value, precise=True) for value in (0, 0, 0, leaps))
        return cls(walk, Point.at_start(chains), Velocity.at_rest(chains), *numbers)

    @property
    def position(self) -> Tensor:
        return self.walk.point.position

    @property
    def remaining(self) -> Tensor:
        return self.walk.remaining


def leapfrog(target: Target, tip: Point, momentum: Tensor, walk: Walk) -> None:
    """In coordinates divided by the walk's scale, where the mass is one."""
    stride = walk.step_size * walk.scale
    momentum.addcmul_(stride / 2, tip.gradient)
    tip.position.addcmul_(stride, momentum)
    tip.differentiate(target)
    momentum.addcmul_(stride / 2, tip.gradient)


def leap(target: Target, state: Trajectory, isokinetic: str | None = None) -> None:
    """One step of Hamiltonian dynamics, or of the isokinetic integrator that is named."""
    walk, tip, velocity, kinetic, leaps, length, mean_length = state
    along, spare, size = velocity
    fresh, noise, extra = walk.fresh > 0, target.normal(along), target.normal(spare)
    share, chance = target.uniform(spare), target.uniform(spare)
    for _ in target.when(fresh):
        tip.take(walk.point, where=fresh)
        squares = dot(noise, noise)
        unit = (squares + extra**2).rsqrt() if isokinetic else 1.0
        along.copy_((unit * noise).where(fresh, along))
        spare.copy_((unit * extra).where(fresh, spare))
        kinetic.copy_((squares * (0.0 if isokinetic else -0.5)).where(fresh, kinetic))
        leaps.copy_(leaps.where(~fresh, 0.0))
        # A fixed length could resonate with the target, and come back to where it began.
        length.copy_((share * (2 * mean_length - 1)).where(fresh, length))

    if isokinetic:
        time = walk.step_size * size.sqrt()
        # From a point to itself, so this is the change in kinetic energy alone.
        kinetic.add_(integrate(target, tip, tip, velocity, walk.scale, time, isokinetic))
        error = kinetic - (tip.log_density - walk.point.log_density)
    else:
        leapfrog(target, tip, along, walk)
        error = kinetic + dot(along, along) / 2 - (tip.log_density - walk.point.log_density)
    leaps.add_(1)

    # Giving up on the way is reversible only for NaN, which the path back would meet as well.
    ended = (leaps >= length) | ~error.isfinite()
    sound = error.isfinite() & (error < DIVERGENT)
    acceptance = (-error).clamp_max(0.0).exp().where(sound, 0.0)
    accepted = ended & (chance < acceptance) & (walk.remaining > 0)
    for _ in target.when(accepted):
        walk.point.take(tip, where=accepted)
    walk.conclude(target, ended, acceptance, leaps, ~sound)
