"""Microcanonical Langevin ensembles (Robnik and Seljak 2023; Sommer et al. 2025)."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple, final

from torch import Tensor

from dubito.core.errors import check_choice, check_count, check_level, check_positive
from dubito.core.model import Start
from dubito.methods.sampling.adaptation import EnergyTuner, Guard, Metric, Secant
from dubito.methods.sampling.adjusted import sample_adjusted
from dubito.methods.sampling.back_ends import open_chains
from dubito.methods.sampling.budget import affordable_gradients
from dubito.methods.sampling.chains import Target
from dubito.methods.sampling.hmc import Trajectory, leap
from dubito.methods.sampling.isokinetic import INTEGRATORS, Point, Velocity, integrate
from dubito.methods.sampling.posterior import ChainsPosterior, gather
from dubito.methods.sampling.sampler import Sampler


@final
@dataclass(frozen=True, kw_only=True)
class Microcanonical(Sampler):
    """Short chains on the gradient of all the data, each from its own trained network.

    Unless it is `adjusted` there is no Metropolis test, so `energy_variance` trades bias for speed.

    Args:
        steps: For each chain, the warm-up included.
        energy_variance: The variance of a step's energy error to aim at, for each parameter.
        decoherence: The number of steps over which a chain forgets its direction.
        preconditioning: Coordinates are scaled by (mean squared gradient + prior precision) to
            this power. -0.5 whitens a Gaussian with independent coordinates, and 0 does nothing.
        integrator: "leapfrog" takes one gradient a step, and "mclachlan" two.
        adjusted: Whether to test each stretch of about `decoherence` steps, which removes the bias.
            Steps and scales are then tuned as for `HMC`, and not by the two settings for that here.
        acceptance: The mean chance of passing that test to aim at.
    """

    steps: int | None = None
    energy_variance: float | None = None
    decoherence: float | None = None
    preconditioning: float = -0.5
    integrator: Literal["leapfrog", "mclachlan"] = "leapfrog"
    adjusted: bool = False
    acceptance: float = 0.8

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("steps", self.steps, least=2)
        check_level("acceptance", self.acceptance)
        check_positive("energy_variance", self.energy_variance)
        check_positive("decoherence", self.decoherence)
        check_choice("integrator", self.integrator, INTEGRATORS)
        if not -0.5 <= self.preconditioning <= 0:
            raise ValueError(
                f"preconditioning must be from -0.5 to 0, got {self.preconditioning!r}."
            )

    @property
    def exact(self) -> bool:
        return self.adjusted

    def sample(self, start: Start) -> ChainsPosterior:
        model, size = start.model, start.model.size
        steps = self.steps or affordable_gradients(model, effort=4 if self.adjusted else 1)
        decoherence = self.decoherence or min(100, max(10, 3 * math.sqrt(size)))
        if self.adjusted:
            decoherence = self.decoherence or min(decoherence, max(1, steps / 20))
            return sample_adjusted(
                type(self).__name__,
                start,
                partial(Trajectory.starting, leaps=decoherence),
                partial(leap, isokinetic=self.integrator),
                steps=max(2, round(steps / max(1, decoherence))),
                warmup=self.warmup,
                draws=self.count_draws(model),
                acceptance=self.acceptance,
            )
        warmup = int(self.warmup * steps)
        draws = min(self.count_draws(model), steps - warmup)
        variance = size * (self.energy_variance or _default_energy_variance(size))
        step = partial(_step, integrator=self.integrator)
        with open_chains(type(self).__name__, start, 1 + steps) as chains:
            state = State(
                Point.at_start(chains),
                Point.at_start(chains),
                Velocity.at_rest(chains),
                Metric.unit(chains),
                Secant(chains.vector(), chains.vector()),
                EnergyTuner.starting(chains, 0.1 * math.sqrt(size / model.data.rows), variance),
                Guard.starting(chains),
                chains.number(math.expm1(2 / max(decoherence, 0.1))),
            )
            chains.run(_begin, state, 1)
            state.point.check()
            chains.run(partial(step, power=float(self.preconditioning)), state, warmup)
            early = state.guard.collect()
            kept = chains.run(step, state, steps - warmup, draws)
        return gather(start, kept, steps - warmup, state.guard.collect(), early)


class State(NamedTuple):
    point: Point
    proposal: Point
    velocity: Velocity
    metric: Metric
    secant: Secant
    tuner: EnergyTuner
    guard: Guard
    refreshment: Tensor

    @property
    def position(self) -> Tensor:
        return self.point.position


def _begin(target: Target, state: State) -> None:
    state.point.differentiate(target)
    state.velocity.refresh(target, 1e6 * state.velocity.size)


def _step(target: Target, state: State, integrator: str, power: float | None = None) -> None:
    """One step, which also tunes if it is given the preconditioner's `power`."""
    point, proposal, velocity, metric, secant, tuner, guard, refreshment = state
    step_size = tuner.step_size * (guard.caution if power is None else 1)
    error = integrate(target, point, proposal, velocity, metric.scale, step_size, integrator)
    excess = tuner.excess(error, point.log_density, proposal.log_density, velocity.size)
    sound = (excess < 1e4) | (error.abs() < 10)  # False for NaN
    guard.update(sound)
    if power is not None:
        tuner.update(excess)
        rate = metric.observe(point.gradient**2, sound)
        move, change = proposal.position - point.position, proposal.gradient - point.gradient
        secant.observe(move.where(sound, 0.0), change.where(sound, 0.0), rate)
        curvature = secant.limit(metric.squares) + target.prior_precision(proposal.position)
        metric.rescale(curvature, power, sound)
    point.take(proposal, where=sound)
    # One refreshment stands for the halves at the end of this step and the start of the next.
    # After a divergence nothing is left of the old velocity, so the new one is all noise.
    velocity.along.copy_(velocity.along.where(sound, 0.0))
    velocity.spare.copy_(velocity.spare.where(sound, 0.0))
    velocity.refresh(target, refreshment)


def _default_energy_variance(size: int) -> float:
    """Few parameters are sampled with a bias of a few percent in their variances. A network with
    many predicts better for exploring faster."""
    return min(2e-3, 2e-4 * max(1, size / 100))
