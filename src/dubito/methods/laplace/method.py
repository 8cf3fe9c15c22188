"""A Gaussian at the trained weights (MacKay 1992; Daxberger et al. 2021)."""

import dataclasses
from dataclasses import KW_ONLY, dataclass
from typing import Literal, final, get_args

import torch
from torch import Tensor

from dubito.core.errors import check_choice, check_count
from dubito.core.method import Method
from dubito.core.model import Model, Start
from dubito.core.network import pick
from dubito.core.prior import NormalDensity
from dubito.likelihoods import Quantiles
from dubito.methods.laplace import evidence, tuning
from dubito.methods.laplace.accumulation import Accumulation
from dubito.methods.laplace.evidence import Grouping
from dubito.methods.laplace.misfit import Misfit, has_learned_scale
from dubito.methods.laplace.planning import (
    Form,
    Part,
    choose_parts,
    count_directions,
    count_outputs,
)
from dubito.methods.laplace.posterior import LaplacePosterior, normal_density
from dubito.methods.laplace.tape import find_matrices
from dubito.methods.laplace.untrained import UntrainedCheck
from dubito.methods.map import MAP
from dubito.priors import ARD
from dubito.priors.inherited import PosteriorPrior

Tuning = Literal["auto", "evidence", "validation", "none"]


@final
@dataclass(frozen=True)
class Laplace(Method):
    """The Laplace approximation with Gauss-Newton curvature. It trains only if given `start`.

    Args:
        curvature: "diagonal", "kronecker", "low_rank", "full", or "auto" for the richest form
            that is affordable, weight by weight.
        start: `MAP()`, to train first. `epochs` and `batch_size` are passed to it.
        rounds: How many times to train, each time under the prior that the evidence last favoured.
        tune: What sets the prior's scale: "evidence", "validation" (held-out log likelihood) or
            "none". "auto" leaves a prior with a given scale alone, and otherwise uses validation
            rows if there are any. Without them it starts from the evidence, and strengthens the
            prior: for labels until uncertainty costs a training row 0.008 nats, and for numbers
            until it adds at most 12% to the noise's variance, or up to 40% if the network overfits.
        precision_by: Tune one factor for the "network", one for each "layer", or also one for each
            "input" of the first layer (automatic relevance determination).
        linearized: Predict with the linearised network. If False, weight draws go through the
            network itself, which is usually far less accurate.
        rank: Of the low-rank form.
        directions: Reverse passes for each training row. By default one for each output where that
            is cheap, and else a few that mix the outputs at random.
        max_bytes: For the curvature; by default half of the device's memory.
    """

    curvature: Form = "auto"
    _: KW_ONLY
    start: MAP | None = None
    epochs: int | None = None
    batch_size: int | None = None
    rounds: int = 1
    tune: Tuning = "auto"
    precision_by: Grouping = "network"
    linearized: bool = True
    rank: int = 100
    directions: int | None = None
    max_bytes: int | None = None

    def __post_init__(self) -> None:
        check_choice("curvature", self.curvature, get_args(Form))
        check_choice("tune", self.tune, get_args(Tuning))
        check_choice("precision_by", self.precision_by, get_args(Grouping))
        for name in ("epochs", "batch_size", "rounds", "rank", "directions", "max_bytes"):
            check_count(name, getattr(self, name))
        if not isinstance(self.start, MAP | None):
            raise TypeError(f"start must be None or an instance such as MAP(), got {self.start!r}.")
        if self.start is None and (self.epochs or self.batch_size or self.rounds > 1):
            raise ValueError(
                "epochs, batch_size and rounds are for training, and Laplace() trains nothing. "
                "Give start=MAP() too."
            )

    @property
    def reinitialize(self) -> bool | None:
        return None if self.start is None else self.start.reinitialize

    def fit(self, model: Model) -> LaplacePosterior:
        if isinstance(model.likelihood, Quantiles):
            raise ValueError(
                "Laplace needs a density, which Quantiles() lacks. Use Ensemble() with it, or "
                "Heteroscedastic() with Laplace."
            )
        if self.tune == "validation" and model.validation is None:
            raise ValueError("tune='validation' needs rows. Give validation= to dubito.fit.")
        if isinstance(prior := model.prior, PosteriorPrior):
            if self.start is None:  # the network now holds the earlier mean, which is no mode
                return dataclasses.replace(self, start=MAP()).fit(model)
            if isinstance(prior.posterior, LaplacePosterior):
                return self._continued(self.start, prior.posterior, prior.strength, model)
        density = normal_density(model.prior, model.network)
        # An ensemble hands its members an automatic prior already centred on their starts.
        centered = model.begun is not None and bool(density.mean.any())
        open_scale = model.prior.automatic or density.groups is not None or centered
        asked = self.tune != "auto" or self.precision_by != "network" or self.rounds > 1
        free = self.tune != "none" and (open_scale or asked)
        groups = density.groups if isinstance(model.prior, ARD) else None
        held_back = free and self.tune == "auto" and model.validation is None
        measures_slope = held_back and not model.likelihood.labels
        slope = torch.zeros_like(model.network.weights) if measures_slope else None

        point = None
        if self.start is not None:
            self._plan(model, model.network.weights, density)  # refuse before training, not after
            model, density, point = self._trained(self.start, model, density, free, groups)
        elif model.begun is not None:
            raise ValueError("Each member must be trained. Give Laplace(start=MAP()).")
        first = self._expanded(model, density, point, slope)
        posterior = self._by_evidence(first, free, groups)
        if slope is not None:
            slope *= first.misfit.gain(posterior.noise, first.noise)
            slack = float(posterior.curvature.variance_along(slope))
            tuned = tuning.held_back_numbers(posterior, model.data.targets.numel(), slack)
        elif held_back:
            tuned = tuning.held_back_labels(posterior, model.data)
        elif model.validation is not None and self.tune != "evidence":
            tuned = tuning.by_validation(posterior, model.validation, free)
        else:
            return posterior
        return dataclasses.replace(tuned, best_evidence=float(posterior.evidence_at()))

    def _continued(
        self, method: MAP, earlier: LaplacePosterior, strength: float, model: Model
    ) -> LaplacePosterior:
        """Under an earlier Laplace posterior this is its `update`, in its form of curvature, and
        with the evidence of the new rows alone."""
        likelihood = model.likelihood
        if not likelihood.noise_size:
            misfit = Misfit.empty(likelihood, model.network.device)
            changes = {"likelihood": likelihood, "misfit": misfit, "noise": earlier.noise[:0]}
            earlier = dataclasses.replace(earlier, **changes)  # type: ignore[arg-type]
        elif repr(likelihood) != repr(earlier.likelihood):
            raise ValueError(
                f"Laplace keeps the earlier posterior's noise, which is that of "
                f"{earlier.likelihood}, not {likelihood}. Give that likelihood, or a fixed scale."
            )
        later = dataclasses.replace(
            earlier.sharpened(strength),
            network=model.network,
            trained=earlier.weights,
            linearized=self.linearized,
            best_evidence=0.0,
        ).update(
            model.data,
            epochs=self.epochs or method.epochs,
            batch_size=self.batch_size or method.batch_size,
            learning_rate=method.learning_rate,
            seed=model.seed,
            progress=model.progress,
        )
        assert isinstance(later, LaplacePosterior)
        return later

    def _trained(
        self, method: MAP, model: Model, density: NormalDensity, free: bool, groups: Tensor | None
    ) -> tuple[Model, NormalDensity, Start]:
        """Between rounds the evidence sets the prior and the noise (Immer et al. 2021)."""
        epochs, batch_size = self.epochs or method.epochs, self.batch_size or method.batch_size
        method = dataclasses.replace(method, epochs=epochs, batch_size=batch_size)
        point = method.settle(model.start(1, method.reinitialize))
        for _ in range(self.rounds - 1):
            expanded = self._expanded(_settled(point), density, point, None)
            tuned = self._by_evidence(expanded, free, groups)
            density = NormalDensity(density.mean, tuned.curvature.precision(tuned.weights))
            theta = torch.cat([tuned.weights, tuned.noise])[None]
            model = point.model.replace(prior=density)
            point = method.train(dataclasses.replace(point, model=model, theta=theta))
        return _settled(point), density, point

    def _by_evidence(
        self, posterior: LaplacePosterior, free: bool, groups: Tensor | None
    ) -> LaplacePosterior:
        if not (free or has_learned_scale(posterior.likelihood)):
            return posterior
        posterior = evidence.rescaled(posterior, *evidence.best_scale(posterior, free))
        if not free or (groups is None and self.precision_by == "network"):
            return posterior
        if groups is None:
            groups = evidence.weight_groups(posterior, self.precision_by)
        posterior = evidence.best_groups(posterior, groups.long() - groups.min())
        return evidence.rescaled(posterior, *evidence.best_scale(posterior, free))

    def _plan(
        self, model: Model, weights: Tensor, density: NormalDensity
    ) -> tuple[list[Part], int]:
        matrices = find_matrices(model.network, weights, model.example)
        outputs = count_outputs(model.network, model.example)
        cut = self.curvature == "low_rank" and self.rank < min(
            len(weights), model.data.rows * outputs
        )
        directions = self.directions or count_directions(
            matrices, model.data.rows, outputs, cut * self.rank
        )
        gradients = model.data.rows * min(directions, outputs)
        parts = choose_parts(
            self.curvature, self.rank, matrices, density.precision, gradients, self.max_bytes
        )
        return parts, directions

    def _expanded(
        self, model: Model, density: NormalDensity, point: Start | None, slope: Tensor | None
    ) -> LaplacePosterior:
        """The posterior under the prior as given, before any tuning."""
        if point is None:
            weights, noise = model.network.weights, _first_noise(model)
        else:
            weights, noise = (part.clone() for part in model.split(point.theta[0]))
        parts, directions = self._plan(model, weights, density)
        shard, team = model.shard()
        accumulation = Accumulation(shard, weights, noise, parts, directions, slope)
        watch = UntrainedCheck(model) if point is None else lambda outputs, batch: None
        curvature, misfit = accumulation.run(density.precision, watch, team.gather)
        return LaplacePosterior(
            network=model.network,
            likelihood=model.likelihood,
            seed=model.seed,
            curvature=curvature,
            misfit=misfit,
            noise=noise,
            prior_mean=density.mean[0] if density.mean.any() else None,
            trained=None if point is None else weights,
            linearized=self.linearized,
        )


def _settled(point: Start) -> Model:
    """The model with the statistics, such as batch norm's, that training left."""
    return point.model.replace(
        network=point.model.network.with_statistics(pick(point.statistics, 0))
    )


def _first_noise(model: Model) -> Tensor:
    """A single scale only multiplies the curvature, so any value will do and no pass is needed."""
    if has_learned_scale(model.likelihood) and model.likelihood.noise_size == 1:
        return model.noise_density.mean[0]
    return model.initial_noise(model.network.weights)
