"""A posterior and new rows, as a model that begins where the posterior is."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, final

import torch
from torch import Tensor

from dubito.core.backbone import after_backbone
from dubito.core.checks import checked_rows
from dubito.core.errors import check_seed
from dubito.core.model import SKILLED, Model, Start
from dubito.core.prior import NormalDensity
from dubito.core.randomness import derive, fitting_state
from dubito.core.sources import as_data
from dubito.priors.inherited import PosteriorPrior

_SMALL_NETWORK = 10**7


@final
@dataclass(frozen=True, eq=False)
class _Resumed(Model):
    """What is known of the noise carries over too."""

    noise_belief: NormalDensity = field(kw_only=True)

    @property
    def noise_density(self) -> NormalDensity:
        return self.noise_belief


@contextmanager
def resumed(
    prior: PosteriorPrior,
    data: Any,
    noise: Tensor | NormalDensity,
    seed: int | None,
    progress: bool | None,
) -> Iterator[Start]:
    """Inside, the state is as `dubito.fit` leaves it for a method. `noise` is its value, or a
    belief about it."""
    posterior = prior.posterior
    seed = derive(posterior.seed, "update") if seed is None else seed
    check_seed(seed)
    rows = as_data(data)
    with fitting_state(seed, posterior.network.device):
        network, likelihood = prior.resumed(posterior.network, posterior.likelihood)
        rows = checked_rows(rows, network, likelihood)
        rows = after_backbone(network, rows, progress) or rows
        parts = network, likelihood, prior, rows, None, int(seed), progress
        if isinstance(noise, NormalDensity):
            model: Model = _Resumed(*parts, noise_belief=noise)
            noise = noise.mean[0]
        else:
            model = Model(*parts)
        # A new task needs the steps of training from scratch, which a large network cannot bear.
        small = network.used_size(model.example) < _SMALL_NETWORK
        fresh = small and likelihood.skill(*model.sample_outputs(prior.mean)) < SKILLED
        theta = torch.cat([prior.mean, noise])
        statistics = {name: values[None].clone() for name, values in network.statistics.items()}
        yield Start(model, theta[None], statistics, (fresh,) * len(network.layout))
