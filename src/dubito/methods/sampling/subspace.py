"""Sampling in a few directions through a trained network (Izmailov et al. 2019)."""

import dataclasses
from dataclasses import KW_ONLY, dataclass
from typing import Literal, final, get_args

import torch
from torch import Tensor

from dubito.core.errors import check_choice, check_count, check_positive, require_count
from dubito.core.method import Method
from dubito.core.model import Model, Start
from dubito.core.network import pick
from dubito.core.randomness import normal_like
from dubito.methods.ensembles.moments import refreshed_statistics
from dubito.methods.ensembles.swag import SWAG
from dubito.methods.map import MAP
from dubito.methods.sampling.budget import suits_whole_gradients
from dubito.methods.sampling.microcanonical import Microcanonical
from dubito.methods.sampling.plane import Plane
from dubito.methods.sampling.posterior import ChainsPosterior, monitored
from dubito.methods.sampling.sampler import Sampler
from dubito.methods.sampling.sghmc import SGHMC

Directions = Literal["path", "random"]
_MOST_VALUES = 2**30  # in the basis


@final
@dataclass(frozen=True)
class Subspace(Method):
    """Trains, and then samples the posterior along a few directions through the result, and the
    likelihood's noise. They hold only part of the doubt, so calibrate afterwards.

    Args:
        sampler: Any sampler; its `start` is not used. By default `Microcanonical()`, or `SGHMC()`
            where gradients of all the rows are too costly.
        rank: How many directions, at most the number of uncertain weights.
        directions: "path" for the principal directions of the end of training, or "random".
        epochs: Of training.
        batch_size: In training.
        reinitialize: Whether training begins from fresh weights; by default only untrained ones do.
        temperature: Divides the log likelihood while sampling. Above one it widens the posterior.
    """

    sampler: Sampler | None = None
    rank: int = 20
    _: KW_ONLY
    directions: Directions = "path"
    epochs: int | None = None
    batch_size: int | None = None
    reinitialize: bool | None = None
    temperature: float = 1.0

    def __post_init__(self) -> None:
        if not isinstance(self.sampler, Sampler | None):
            raise TypeError(f"Subspace takes a sampler, such as NUTS(); got {self.sampler!r}.")
        if self.sampler and self.sampler.evidence:
            raise ValueError("Directions chosen from the data give no evidence. Leave it out.")
        require_count("rank", self.rank)
        check_choice("directions", self.directions, get_args(Directions))
        check_count("epochs", self.epochs)
        check_count("batch_size", self.batch_size)
        check_positive("temperature", self.temperature)

    def fit(self, model: Model) -> ChainsPosterior:
        rank = min(self.rank, model.network.size)
        if rank * model.size > _MOST_VALUES:
            raise ValueError(
                f"{rank} directions among {model.size:,} parameters are too many to hold. "
                "Lower `rank`, or give uncertain= to fit."
            )
        draws = (self.sampler or Microcanonical()).count_draws(model)
        start = model.start(1, self.reinitialize)
        point, spanning = (self._path if self.directions == "path" else self._random)(start, rank)
        whole, noise = point.model, torch.eye(point.model.likelihood.noise_size).to(spanning)
        shared = {field.name: getattr(whole, field.name) for field in dataclasses.fields(Model)}
        shared["temperature"] *= self.temperature
        basis = torch.block_diag(_orthonormal(spanning, rank), noise)
        plane = Plane(**shared, untempered=whole, center=point.theta, basis=basis)
        sampler = self.sampler or (Microcanonical() if suits_whole_gradients(plane) else SGHMC())
        sampler = dataclasses.replace(sampler, draws=draws)
        # Chains begin a little apart: by about the least spread that the rows could leave.
        offsets = point.theta.new_empty(sampler.chains, plane.size)
        offsets = normal_like(offsets, model.generator("plane")) * 0.01 / model.data.rows**0.5
        statistics = pick(point.statistics, torch.zeros(sampler.chains, dtype=torch.long))
        posterior = sampler.sample_together(Start(plane, offsets, statistics, start.fresh))
        return monitored(posterior, whole)

    def _path(self, start: Start, rank: int) -> tuple[Start, Tensor]:
        method = SWAG(epochs=self.epochs, batch_size=self.batch_size, rank=2 * rank, draws=1)
        path = method.fit(start.model.replace(begun=start))
        model = start.model.replace(likelihood=path.likelihood)
        own = refreshed_statistics(model, model.split(path.mean)[0]) if start.statistics else {}
        statistics = {name: values[None] for name, values in own.items()}
        return Start(model, path.mean[None], statistics, start.fresh), model.split(path.root)[0]

    def _random(self, start: Start, rank: int) -> tuple[Start, Tensor]:
        point = MAP(epochs=self.epochs, batch_size=self.batch_size).settle(start)
        model = point.model
        spread = model.density.with_fixed_scales().curvature(model.split(point.theta)[0]).rsqrt()
        return point, spread * normal_like(spread.expand(rank, -1), model.generator("directions"))


def _orthonormal(vectors: Tensor, rank: int) -> Tensor:
    """The leading principal directions of some rows, without those that are only rounding."""
    _, values, directions = torch.linalg.svd(vectors, full_matrices=False)
    return directions[:rank][values[:rank] > 1e-5 * values[0]]
