"""What minibatch samplers share: cycles that explore, cool and draw (Zhang et al. 2020).

The noise of minibatches heats a chain. Rather than estimate it and take it out, which works one
coordinate at a time at best, the chain goes through the rows in shuffled passes and moves little
in each, so that the noise cancels.
"""

import math
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dubito.core.errors import check_count, require_count
from dubito.core.model import Start
from dubito.core.training import default_batch_size
from dubito.methods.sampling.adaptation import Guard, Metric
from dubito.methods.sampling.back_ends import open_chains
from dubito.methods.sampling.budget import affordable_steps
from dubito.methods.sampling.chains import Chains, Target, dot
from dubito.methods.sampling.posterior import ChainsPosterior, gather
from dubito.methods.sampling.sampler import Sampler


class Stiffness(NamedTuple):
    """How far correlations raise the curvature above its diagonal.

    Scaled gradients v and w of two batches each have the covariance C of the scaled curvature,
    so E[(v·w)²] / E[v·v] = tr C² / tr C: the mean eigenvalue, weighted by itself.
    """

    previous: Tensor
    overlap: Tensor
    norm: Tensor

    def update(self, scaled: Tensor, rate: Tensor) -> None:
        self.overlap.lerp_(dot(scaled, self.previous) ** 2, rate)
        self.norm.lerp_(dot(scaled, scaled), rate)
        self.previous.copy_(scaled)

    def frequency(self) -> Tensor:
        return (self.overlap / (self.norm + 1e-30)).clamp_min(1.0).sqrt()


class State(NamedTuple):
    position: Tensor
    gradient: Tensor
    motion: Any  # what the dynamics carry from step to step
    metric: Metric
    stiffness: Stiffness
    guard: Guard
    batches: Tensor  # in a pass
    pace: Tensor  # the step size, in units that the stiff directions set
    cooling: Tensor

    def move(self, target: Target, time: Tensor, direction: Tensor) -> Tensor:
        """Move and take a batch's gradient, or go back where that is not finite. Give where not."""
        self.position.addcmul_(time, direction)
        value = target.differentiate(self.position, self.gradient)
        sound = (value + dot(self.gradient, self.gradient)).isfinite()
        for _ in target.when(~sound):
            self.position.addcmul_((-time).where(~sound, 0.0), direction)
            self.gradient.copy_(self.gradient.where(sound, 0.0))
        self.guard.update(sound)
        return sound

    def tune(self, target: Target, sound: Tensor, preconditioned: bool = True) -> None:
        metric = self.metric
        # A batch's gradient has `batches` times the variance of the whole gradient.
        rate = metric.observe(self.gradient**2 / self.batches, sound)
        curvature = metric.squares + target.prior_precision(self.position)
        if not preconditioned:  # a smooth maximum, in a form that cannot overflow
            total = curvature.sum(-1, keepdim=True)
            shares = (curvature / total) ** 2
            curvature = total * dot(shares, shares).sqrt().sqrt()
        metric.rescale(curvature, -0.5, sound)
        self.stiffness.update(metric.scale * self.gradient * self.batches.rsqrt(), rate)
        self.pace.mul_(self.cooling)


@dataclass(frozen=True, kw_only=True)
class Cyclical(Sampler):
    """Chains on minibatches. Each cycle warms up with long steps, which explore and then shrink,
    and draws with short ones.

    Args:
        epochs: Passes through the data for each chain, in all cycles together.
        batch_size: Rows for each step. A loader keeps its own, unless it only slices tensors.
        cycles: How often to warm up and draw. `warmup` is the share of each cycle.
    """

    epochs: int | None = None
    batch_size: int | None = None
    cycles: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("epochs", self.epochs)
        check_count("batch_size", self.batch_size)
        require_count("cycles", self.cycles)

    @abstractmethod
    def dynamics(self, chains: Chains) -> tuple[Callable[..., None], Any]:
        """The step, which takes `tune`, and its motion at rest."""

    @abstractmethod
    def hot_pace(self, batches: int) -> float: ...

    @abstractmethod
    def cold_pace(self, batches: int, frequency: Tensor) -> Tensor: ...

    def default_batch_size(self, start: Start) -> int:
        return default_batch_size(start)

    def sample(self, start: Start) -> ChainsPosterior:
        model = start.model
        batch_size = self.batch_size or model.data.batch_size or self.default_batch_size(start)
        batches = model.data.count_batches(batch_size)
        epochs = self.epochs or math.ceil(affordable_steps(model, batch_size) / batches)
        length = max(2, epochs * batches // self.cycles)
        length -= length % batches if length > batches else 0
        warmup = max(1, int(self.warmup * length))
        drawing = length - warmup
        count = min(self.count_draws(model), self.cycles * drawing)
        kept = start.theta.new_zeros(len(start.theta), count, model.size)
        spacing = drawing // math.ceil(count / self.cycles)
        spacing = spacing // batches * batches or spacing  # the noise cancels at the end of a pass

        early, late = [], []
        with open_chains(type(self).__name__, start, self.cycles * length, batch_size) as chains:
            step, motion = self.dynamics(chains)
            state = State(
                position=start.theta.clone(),
                gradient=chains.vector(),
                motion=motion,
                metric=Metric.unit(chains),
                stiffness=Stiffness(chains.vector(), chains.number(0), chains.number(1)),
                # At a mode, the whole gradient says nothing of the curvature until the chain moves.
                guard=Guard.starting(chains, caution=1e-5),
                batches=chains.number(batches),
                pace=chains.number(0),
                cooling=chains.number(1),
            )
            for cycle in range(self.cycles):
                hot, cool = warmup // 2, warmup - warmup // 2
                state.pace.fill_(self.hot_pace(batches))
                state.cooling.fill_(1)
                chains.run(partial(step, tune=True), state, hot)
                cold = self.cold_pace(batches, state.stiffness.frequency())
                state.cooling.copy_((cold / state.pace) ** (1 / cool))
                chains.run(partial(step, tune=True), state, cool)
                early.append(state.guard.collect())
                state.pace.copy_(self.cold_pace(batches, state.stiffness.frequency()))
                first, last = (count * each // self.cycles for each in (cycle, cycle + 1))
                chains.run(step, state, drawing, kept[:, first:last], spacing)
                late.append(state.guard.collect())
        divergences = (torch.stack(counts).sum(0) for counts in (late, early))
        return gather(start, kept, self.cycles * drawing, *divergences)
