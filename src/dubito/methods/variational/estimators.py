"""Four estimates of the gradient of E[log likelihood] under independent normal weights.

Each gives the gradients for the means and for the log standard deviations.
"""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import final

import torch
from torch import Tensor

from dubito.core.data import Batch
from dubito.core.distributions import IGNORED
from dubito.core.interception import Interception, LayerCall, probe_usage
from dubito.core.model import Model
from dubito.core.network import pick
from dubito.core.randomness import derive
from dubito.core.training import Step
from dubito.methods.variational.layers import flipout_noise, local_noise, suits_local
from dubito.methods.variational.method import Drawer, average
from dubito.methods.variational.noise import NoisePool

Gradients = tuple[Tensor, Tensor]
Estimator = Callable[[Tensor, Tensor, Step, float], Gradients]  # of mean, std, step and KL weight


def reparameterized(
    drawer: Drawer, mean: Tensor, std: Tensor, step: Step, kl_weight: float
) -> Gradients:
    """Bayes by Backprop (Blundell et al. 2015): the chain rule through mean + std ε."""
    shift = std * drawer.noise(step)
    grad = drawer.gradient(mean + shift, step, kl_weight)
    return average(grad), average(shift.mul_(grad))


def graves(drawer: Drawer, mean: Tensor, std: Tensor, step: Step, kl_weight: float) -> Gradients:
    """A variance's gradient is half the curvature, taken as a squared gradient (Graves 2011).

    The paper squares the gradient of each row's own target. Here the targets are drawn from the
    model: the rows' gradients then have mean zero, so the square of their sum is an unbiased
    estimate of the Fisher information at any batch size. That is the curvature itself for a
    generalised linear model.
    """
    model, batch = drawer.objective.model, step.batch
    shift, scale = std * drawer.noise(step), model.scale(batch)
    theta, generator = mean + shift, model.generator("graves", step.number)
    grad, scores = torch.empty_like(theta), torch.empty_like(theta)
    for k, vector in enumerate(theta):
        leaves = _leaves(model, vector)
        with (
            torch.enable_grad(),
            model.network.bound(leaves[:-1], pick(drawer.statistics, k), True),
        ):
            outputs, noise = model.network.call(batch.x)[None], leaves[-1][None]
            (scale * model.batch_log_likelihood(outputs, batch, noise)).backward(retain_graph=True)
            _collect(leaves, grad[k])
            distribution = model.likelihood.distribution(outputs, noise)
            imagined = distribution.sample(generator)[0].detach()
            if model.likelihood.labels:
                unknown = model.likelihood.targets(batch.y, distribution) < 0
                imagined = imagined.masked_fill(unknown, IGNORED)
            rows = distribution.log_prob(imagined).reshape(batch.rows, -1).sum(1)
            (
                rows if batch.weights is None else rows * batch.weights.to(rows).sqrt()
            ).sum().backward()
            _collect(leaves, scores[k])
    spread = scores.mul_(std).square_().mul_(-scale)
    return _with_sampled_prior(drawer, grad, spread, mean, shift, kl_weight)


def by_rows(
    drawer: Drawer, estimate: Estimator, mean: Tensor, std: Tensor, step: Step, kl_weight: float
) -> Gradients:
    """An estimator that calls the network itself, with each process taking some of the rows."""

    def own(rows: Batch) -> list[Tensor]:
        gradients = estimate(mean, std, dataclasses.replace(step, batch=rows), kl_weight)
        return [*gradients, *drawer.statistics.values()]

    grad, spread, *_ = drawer.objective.model.team.over_rows(step.batch, own, mean.device)
    return grad, spread


@final
class RowWise:
    """Local reparameterisation or Flipout, in the layers where they are exact.

    With `local`, dense layers on plain rows draw their outputs. Other layers that are called once,
    with the rows first, use Flipout. Any other weight (recurrent, tied, an embedding) has one draw
    that serves every use.
    """

    def __init__(self, drawer: Drawer, local: bool) -> None:
        self._drawer, self._local, self._model = drawer, local, drawer.objective.model
        self._pools: dict[int, NoisePool] = {}
        network = self._model.network
        usage = probe_usage(network, self._model.example, training=True)
        names: set[str] = set()
        for name, use in usage.items():
            call = use.calls[0] if use.once else None
            if call and call.kind != "embedding" and _rows_first(call, 2):
                names |= {name} if usage[call.weight.name].once else set()
        self._caught = {
            k: weight for k, weight in enumerate(network.layout) if weight.name in names
        }
        self._shared = network.weights.new_ones(self._model.size)
        for weight in self._caught.values():
            self._shared[weight.span] = 0

    def __call__(self, mean: Tensor, std: Tensor, step: Step, kl_weight: float) -> Gradients:
        drawer, model, batch = self._drawer, self._model, step.batch
        noise = drawer.noise(step)
        shift = std * noise
        shared = shift * self._shared
        grad, spread = torch.empty_like(shift), torch.empty_like(shift)
        for k in range(drawer.draws):
            leaves, scales = _leaves(model, mean + shared[k]), _leaves(model, std)
            noises = model.network.unflatten(model.split(noise[k])[0])
            own = {weight.name: (scales[i], noises[i]) for i, weight in self._caught.items()}
            handler = partial(self._layer, own, step, k)
            caught = [leaves[i] for i in self._caught]
            with (
                torch.enable_grad(),
                model.network.bound(leaves[:-1], pick(drawer.statistics, k), True),
            ):
                interception = Interception(list(self._caught.values()), caught, handler)
                with interception:
                    outputs = model.network.call(batch.x)
                value = model.batch_log_likelihood(outputs[None], batch, leaves[-1][None])
                value = model.scale(batch) * value
                with interception:
                    value.backward()
            _collect(leaves, grad[k])
            _collect(scales, spread[k])
        spread.mul_(std).addcmul_(grad, shared)
        return _with_sampled_prior(drawer, grad, spread, mean, shift, kl_weight)

    def _layer(
        self, own: dict[str, tuple[Tensor, Tensor]], step: Step, draw: int, call: LayerCall
    ) -> Tensor:
        def normal(shape: Sequence[int], purpose: str) -> Tensor:
            keys = step.number, draw % self._drawer.distinct, call.weight.name, purpose
            return self._pool(torch.Size(shape).numel()).take(shape, *keys)

        x, (std, noise) = call.inputs, own[call.weight.name]
        bias_std = own[call.bias.name][0] if call.bias else None
        rows_first = _rows_first(call, step.batch.rows)
        if self._local and rows_first and suits_local(x, call.feature_axis):
            extra = local_noise(call.apply, x, std, bias_std, normal)
            return call.plain().add(extra, alpha=1 if draw < self._drawer.distinct else -1)
        shifts = std * noise, torch.mul(*own[call.bias.name]) if call.bias else None
        if rows_first:
            return call.plain() + flipout_noise(call.apply, x, *shifts, call.feature_axis, normal)
        return call.plain() + call.apply(x, *shifts)

    def _pool(self, count: int) -> NoisePool:
        bits = max(16, count.bit_length())
        if bits not in self._pools:
            seed = derive(self._model.seed, "rows", bits + 64 * self._model.team.rank)
            self._pools[bits] = NoisePool(2**bits, seed, self._shared)
        return self._pools[bits]


def _rows_first(call: LayerCall, rows: int) -> bool:
    return call.inputs.ndim > -call.feature_axis and len(call.inputs) == rows


def _leaves(model: Model, theta: Tensor) -> list[Tensor]:
    """The uncertain parameters, then the likelihood's noise, ready for a backward pass."""
    weights, noise = model.split(theta.detach())
    return [part.requires_grad_() for part in (*model.network.unflatten(weights), noise)]


def _collect(leaves: Sequence[Tensor], out: Tensor) -> None:
    """Move the leaves' gradients into one vector."""
    parts = [torch.zeros_like(leaf) if leaf.grad is None else leaf.grad for leaf in leaves]
    torch.cat([part.flatten() for part in parts], out=out)
    for leaf in leaves:
        leaf.grad = None


def _with_sampled_prior(
    drawer: Drawer, grad: Tensor, spread: Tensor, mean: Tensor, shift: Tensor, kl_weight: float
) -> Gradients:
    if drawer.objective.prior.sampled is not None:
        pull = drawer.objective.add_sampled_prior(torch.zeros_like(grad), mean + shift, kl_weight)
        grad, spread = grad + pull, spread.addcmul_(pull, shift)
    return average(grad), average(spread)
