"""Ensembles whose wide limit is the neural tangent kernel's posterior (He et al. 2020)."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import final

import torch
from torch import Tensor

from dubito.core.data import Batch, TensorData
from dubito.core.forecast import Forecast
from dubito.core.inputs import Inputs, take_rows
from dubito.core.model import Model, Start
from dubito.core.network import Network
from dubito.core.posterior import DrawsPosterior, NetworkPosterior
from dubito.core.storage import saved
from dubito.core.training import Step
from dubito.methods.ensembles.anchored import Anchored, with_noisy_targets
from dubito.methods.ensembles.ensemble import fit_members
from dubito.methods.joint import JointTraining, bound_for_backward, train_jointly

_STORED_VALUES = 2**24  # of the offsets of all training rows
# Steps of the central difference, which balance its bias against each type's rounding.
_STEPS = {torch.float64: 1e-5, torch.float32: 0.02}


@saved
@final
@dataclass(frozen=True, eq=False)
class Tangent:
    """δ(x) = ∇f(x; origin) · direction, by a central difference: forward-mode differentiation
    fails on recurrent layers and fused attention."""

    network: Network  # with the statistics that go with the origin
    origin: Tensor
    direction: Tensor

    def __call__(self, x: Inputs) -> Tensor:
        step = max(_STEPS.get(weight.dtype, 0.25) for weight in self.network.layout)
        ends = self.origin + step * torch.stack([self.direction, -self.direction])
        ahead, behind = self.network.outputs(ends, x)
        return (ahead - behind) / (2 * step)


@saved
@final
@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class TangentPosterior(DrawsPosterior):
    """One trained network, plus a fixed random function."""

    tangent: Tangent

    def forecaster(self, draws: int) -> Callable[[Inputs], Forecast]:
        weights, noise = self.theta[:, : self.network.size], self.theta[:, self.network.size :]
        return lambda x: self.likelihood.forecast(
            self.network.outputs(weights, x, self.statistics) + self.tangent(x), noise
        )


@final
@dataclass(frozen=True, kw_only=True)
class NTKEnsemble(Anchored):
    """`AnchoredEnsemble`, with a fixed random function added to each member.

    A network's random start has only the last layer's share of the tangent kernel as its
    covariance, and the function adds the other layers' share. It is no part of `sample_weights`.

    Args:
        members: How many.
        reinitialize: Whether they begin from fresh weights; by default only untrained ones do.
    """

    def fit(self, model: Model) -> NetworkPosterior:
        start, center = self.anchors(model, 2 * self.members)
        network = start.model.network
        anchors = start.model.density.mean  # type: ignore[attr-defined]
        directions = anchors[self.members :] - center
        last = network.trace(model.example).last_matrices
        biases = {f"{name.rpartition('.')[0]}.bias".lstrip(".") for name in last}
        for weight in network.layout:
            if weight.name in last | biases:
                directions[:, weight.span] = 0
        origins = model.split(start.theta)[0]

        def fit_member(own: Model, k: int) -> TangentPosterior:
            return self._train(with_noisy_targets(own), Tangent(network, origins[k], directions[k]))

        return fit_members(start, self.members, fit_member)

    def _train(self, model: Model, tangent: Tangent) -> TangentPosterior:
        network, tables = model.network, _Offsets(model, tangent)

        def backward(training: JointTraining, step: Step) -> None:
            offset = tables.of(step.batch)
            with bound_for_backward(network, training.parameters, training.statistics):
                outputs = network.call(step.batch.x) + offset
                training.log_likelihood(outputs[None], step).backward()

        def outputs(point: Start, x: Inputs) -> Tensor:
            return network.outputs(model.split(point.theta)[0], x, point.statistics) + tangent(x)

        end = train_jointly(self, model.start(), backward, outputs=outputs)
        return TangentPosterior(
            network=network,
            likelihood=end.model.likelihood,
            seed=model.seed,
            theta=end.theta,
            statistics=end.statistics,
            tangent=tangent,
        )


class _Offsets:
    """The function on training batches, computed once for all rows where they can be looked up."""

    def __init__(self, model: Model, tangent: Tangent) -> None:
        network, self.tangent = model.network, tangent
        values = model.data.rows * torch.Size(network.trace(model.example).output_shape).numel()
        self.tabulated = isinstance(model.data, TensorData) and values <= _STORED_VALUES
        self.size = network.block_rows(model.example, 2)
        self.x, self.table = None, torch.empty(0)

    def of(self, batch: Batch) -> Tensor:
        if not self.tabulated:
            return self.tangent(batch.x)
        if batch.all_x is not self.x:
            self.x, firsts = batch.all_x, range(0, len(batch.all_y), self.size)
            blocks = (take_rows(self.x, slice(first, first + self.size)) for first in firsts)
            self.table = torch.cat([self.tangent(block) for block in blocks])
        return self.table if batch.index is None else self.table[batch.index]
