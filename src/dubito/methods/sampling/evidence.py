"""The evidence of a model, by annealed importance sampling from its prior."""

import math
import warnings
from dataclasses import dataclass
from typing import Any, final

import torch
from torch import Tensor

from dubito.core.checkpoints import Stage
from dubito.core.errors import require_count
from dubito.core.model import Model, Start
from dubito.core.posterior import Evidence
from dubito.core.progress import progress_bar
from dubito.core.team import Team
from dubito.methods.sampling.annealing import Annealer, log_mean_weight

_PILOTS = 12  # in each process
_MOST_VALUES = 2**26  # in the particles


@final
@dataclass(frozen=True, kw_only=True)
class Annealing:
    """For a sampler's `evidence`. It takes about steps x (leaps + 1) gradients for each particle.

    Args:
        particles: Independent runs from the prior to the posterior.
        steps: Temperatures on the way.
        leaps: Leapfrog steps at each temperature.
    """

    particles: int = 48
    steps: int = 1000
    leaps: int = 4

    def __post_init__(self) -> None:
        require_count("particles", self.particles, least=2)
        require_count("steps", self.steps)
        require_count("leaps", self.leaps)

    def estimate(self, start: Start, automatic: bool) -> dict[str, Any]:
        """The fields `evidence` and `evidence_error` of a posterior. `automatic` says whether the
        prior was left to the method."""
        model = start.model
        self._check(start, automatic)
        alone, shares = model.replace(team=Team()), math.ceil(self.particles / 2)
        parts = model.team.divide(shares, lambda pairs: self._run(alone, pairs), model.network)
        value, error = log_mean_weight(torch.cat(parts))
        if not math.isfinite(value):
            raise ValueError(
                "The likelihood is zero or NaN for every annealed particle. Give a narrower prior, "
                "or scale the inputs to about one."
            )
        if error > 0.5:
            warnings.warn(
                f"The log evidence {value:.1f} rests on few of the {self.particles} particles, "
                "and is likely to be too low. Give Annealing more `steps`.",
                RuntimeWarning,
                stacklevel=4,
            )
        return {"evidence": Evidence(value, "annealing"), "evidence_error": error}

    def _check(self, start: Start, automatic: bool) -> None:
        model = start.model
        if automatic and not all(start.fresh):
            raise ValueError(
                "The automatic prior is centred on trained weights, so its evidence would count "
                "the data twice. Give prior=priors.Normal(std=...), or reinitialize=True."
            )
        if start.statistics:
            raise ValueError(
                "Batch norm's statistics come from the data, so this network has no evidence. Use "
                "uncertain= to leave its normalisation layers fixed."
            )
        if (self.particles + _PILOTS) * model.size > _MOST_VALUES:
            raise ValueError(
                f"Annealing {self.particles} particles over {model.size:,} parameters is out of "
                "reach. Use uncertain='last_layer', or the evidence of Laplace."
            )

    def _run(self, model: Model, pairs: range) -> Tensor:
        def prior(theta: Tensor) -> tuple[Tensor, Tensor]:
            weights, noise = model.split(theta)
            first, second = model.density.value_and_grad(weights), noises.value_and_grad(noise)
            return first[0] + second[0], torch.cat([first[1], second[1]], 1)

        noises, count = model.noise_density, _PILOTS + 2 * len(pairs)
        generator = model.generator("annealing", pairs.start)
        draws = torch.cat([each.sample(count, generator) for each in (model.density, noises)], 1)
        annealer = Annealer(
            prior, model.likelihood_value_and_grad, draws, self.steps, _PILOTS, self.leaps
        )
        stage = Stage(model.checkpoint, model.team, [*annealer.state, generator])
        with progress_bar("Annealing", self.steps, model.progress) as advance:
            advance(stage.done)
            for number in range(stage.done, self.steps):
                annealer.advance(number, generator)
                stage.reached(number + 1, last=number + 1 == self.steps)
                advance(1)
        return annealer.log_weights
