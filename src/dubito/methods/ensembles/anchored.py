"""Members that are each held to their own draw from the prior (Pearce et al. 2020)."""

import dataclasses
from dataclasses import dataclass
from typing import final

import torch
from torch import Tensor

from dubito.core.data import TensorData
from dubito.core.errors import require_count
from dubito.core.model import Model, Start
from dubito.core.posterior import NetworkPosterior
from dubito.core.prior import NormalDensity
from dubito.core.randomness import normal_like, stream
from dubito.core.training import Training
from dubito.likelihoods import Gaussian
from dubito.methods.ensembles.ensemble import fit_members
from dubito.methods.map import MAP, as_posterior
from dubito.priors import FanIn, Normal

# An anchor never trains away, so the usual automatic prior would leave too much of its noise.
_AUTOMATIC = Normal(FanIn(gain=1.0, bias_std=0.5))


@dataclass(frozen=True, kw_only=True)
class Anchored(Training):
    """What ensembles with anchors share."""

    members: int = 5
    reinitialize: bool | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count("members", self.members)

    @property
    def trainer(self) -> MAP:
        return MAP(epochs=self.epochs, batch_size=self.batch_size, learning_rate=self.learning_rate)

    def anchors(self, model: Model, count: int) -> tuple[Start, Tensor]:
        """Starting points whose prior is centred on their anchors (count, size), and the anchors'
        own centre. Untrained weights start at their anchors. The automatic prior pulls towards
        them only as hard as it does in `MAP`, and anchors trained weights at perturbed copies."""
        if not isinstance(model.density, NormalDensity):
            raise ValueError(
                f"{type(self).__name__} needs a normal prior to draw anchors from, got "
                f"{model.prior}. Use priors.Normal(), or Ensemble(), which takes any prior."
            )
        start, network = model.start(count, self.reinitialize), model.network
        prior = start.model.penalized().density
        assert isinstance(prior, NormalDensity)
        fresh = torch.cat(
            [
                torch.full((weight.size,), is_fresh, device=network.device)
                for weight, is_fresh in zip(network.layout, start.fresh, strict=True)
            ]
        )
        source = _AUTOMATIC.density(network) if model.prior.automatic else prior
        anchors, center = source.sample(count, model.generator("anchors")), source.mean[0]
        weights, noise = model.split(start.theta)
        if model.prior.automatic:
            anchors, center = anchors.where(fresh, weights), center.where(fresh, network.weights)
        if self.reinitialize is not False:
            weights = anchors.where(fresh, weights)
        model = start.model.replace(prior=dataclasses.replace(prior, mean=anchors))
        return dataclasses.replace(start, model=model, theta=torch.cat([weights, noise], 1)), center


def has_known_noise(model: Model) -> bool:
    known = isinstance(model.likelihood, Gaussian) and model.likelihood.std is not None
    return known and isinstance(model.data, TensorData)


def with_noisy_targets(model: Model) -> Model:
    """With the anchors, this makes a linear model's fit an exact draw from its posterior. Noise
    that is being learned would grow to explain it, so it is added only where `std` is given."""
    if not has_known_noise(model):
        return model
    assert isinstance(model.data, TensorData) and isinstance(model.likelihood, Gaussian)
    rows = model.data.whole
    y = rows.y.to(torch.promote_types(rows.y.dtype, model.network.dtype))
    y = y + (model.likelihood.std or 0.0) * normal_like(y, stream(model.seed, "targets"))
    return model.replace(data=TensorData(rows.x, y, rows.weights, model.data.batch_size))


@final
@dataclass(frozen=True, kw_only=True)
class AnchoredEnsemble(Anchored):
    """An ensemble whose members keep the prior's spread wherever the data say nothing.

    With `Gaussian(std)` and data in tensors, each member also fits its own noisy targets.

    Args:
        members: How many.
        reinitialize: Whether they begin from fresh weights; by default only untrained ones do.
    """

    def fit(self, model: Model) -> NetworkPosterior:
        start, _ = self.anchors(model, self.members)
        if not has_known_noise(model):
            return as_posterior(self.trainer.settle(start))
        return fit_members(
            start, self.members, lambda own, _: self.trainer.fit(with_noisy_targets(own))
        )
