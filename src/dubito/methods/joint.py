"""Training a network beside parameters of a method's own, such as dropout rates or a head."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from dubito.core.data import Batch
from dubito.core.model import Start
from dubito.core.network import Network, Statistics
from dubito.core.randomness import derive
from dubito.core.training import Adam, Step, Training
from dubito.methods.noise_floor import Outputs, plain_outputs, settle


def train_jointly(
    method: Training,
    start: Start,
    backward: Callable[["JointTraining", Step], None],
    extras: Sequence[tuple[Tensor, float]] = (),
    state: Sequence[Tensor] = (),
    outputs: Outputs = plain_outputs,
) -> Start:
    """Climb from one starting point, and update `extras` in place, each at its learning rate.

    `backward` backpropagates all of the objective but the prior, and `state` is whatever else it
    updates. `outputs` is needed where the predictions are not the plain network's.

    Under `torchrun` each process is given its part of a batch. Gradients and statistics are
    averaged, and `state` follows the first process.
    """

    def train(phase: Training, point: Start) -> Start:
        return JointTraining(point, phase.rates(point), extras).run(phase, backward, state)

    return settle(method, start, train, outputs)


class JointTraining:
    """The leaves that `backward` computes with."""

    def __init__(self, start: Start, rates: Tensor, extras: Sequence[tuple[Tensor, float]]) -> None:
        self.start, self.model = start, start.model
        if rank := self.model.team.rank:  # other rows, other noise
            self.model = self.model.replace(seed=derive(self.model.seed, "process", rank))
        own = [tensor for tensor, _ in extras]
        self._adam = Adam(
            torch.cat([start.theta[0], *(tensor.detach().flatten() for tensor in own)]),
            torch.cat([rates, *(rates.new_full((t.numel(),), rate) for t, rate in extras)]),
        )
        self._grad = torch.zeros_like(self._adam.theta)
        self.theta = self._adam.theta[None, : self.model.size]
        self.statistics = {name: stack[0].clone() for name, stack in start.statistics.items()}
        self.parameters = [rates.new_empty(weight.shape) for weight in self.model.network.layout]
        self.noise = rates.new_empty(1, self.model.likelihood.noise_size)
        # Each leaf and its gradient are views of the flat vectors, so that a step copies nothing.
        leaves = [*self.parameters, self.noise, *own]
        sizes = [leaf.numel() for leaf in leaves]
        for leaf, values, grad in zip(
            leaves, self._adam.theta.split(sizes), self._grad.split(sizes), strict=True
        ):
            leaf.data = values.view(leaf.shape)
            leaf.requires_grad_().grad = grad.view(leaf.shape)
        self._leaves = leaves

    def run(
        self,
        method: Training,
        backward: Callable[["JointTraining", Step], None],
        state: Sequence[Tensor],
    ) -> Start:
        model, adam = self.model, self._adam
        density, (weights, noise) = model.penalized().density, model.split(self.theta)
        weights_grad, noise_grad = model.split(self._grad[None, : model.size])

        def differentiate(step: Step, rows: Batch) -> list[Tensor]:
            with torch.enable_grad():
                backward(self, dataclasses.replace(step, batch=rows))
            return [self._grad, *self.statistics.values()]

        for step in method.steps(self.start, [*adam.state, *self.statistics.values(), *state]):
            self._grad[model.size :] = 0
            weights_grad.copy_(density.value_and_grad(weights)[1])
            if noise.numel():
                noise_grad.copy_(model.noise_density.value_and_grad(noise)[1])
            model.team.over_rows(step.batch, partial(differentiate, step), model.network.device)
            model.team.follow(state)
            adam.climb(self._grad, step)
        for leaf in self._leaves:
            leaf.requires_grad_(False).grad = None
        statistics = {name: values[None] for name, values in self.statistics.items()}
        return dataclasses.replace(self.start, theta=self.theta.clone(), statistics=statistics)

    def log_likelihood(self, outputs: Tensor, step: Step) -> Tensor:
        """Of all the data, estimated from the step's batch and averaged over draws of outputs."""
        noise = self.noise.expand(len(outputs), -1)
        values = self.model.batch_log_likelihood(outputs, step.batch, noise)
        return self.model.scale(step.batch) * values.mean()


@contextmanager
def bound_for_backward(
    network: Network, parameters: Sequence[Tensor], statistics: Statistics
) -> Iterator[list[Tensor]]:
    """`Network.bound` in training mode, for parameters that may be computed from others.

    Their gradients go on to those others at the end, since reentrant checkpointing would pass
    through a shared graph more than once.
    """
    cast = [p.to(weight.dtype) for p, weight in zip(parameters, network.layout, strict=True)]
    leaves = [p if p.is_leaf else p.detach().requires_grad_() for p in cast]
    with network.bound(leaves, statistics, training=True):
        yield leaves
    reached = [
        (p, leaf.grad)
        for p, leaf in zip(cast, leaves, strict=True)
        if p is not leaf and leaf.grad is not None
    ]
    if reached:
        torch.autograd.backward([p for p, _ in reached], [grad for _, grad in reached])
