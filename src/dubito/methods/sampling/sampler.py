"""What every sampler shares: its settings, and the way from a model to a posterior."""

import dataclasses
from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, Self

import torch

from dubito.core.errors import check_count, check_level, check_positive, require_count
from dubito.core.method import Method
from dubito.core.model import Model, Start
from dubito.methods.map import MAP
from dubito.methods.sampling.evidence import Annealing
from dubito.methods.sampling.posterior import ChainsPosterior, monitored
from dubito.methods.variational.objective import has_automatic_prior

_BY_CHAIN = ("theta", "statistics", "divergences", "warmup_divergences", "record")
_CROWDED = (
    10_000  # weights, beyond which a classifier's posterior is far less sure than it is right
)
_COLDEST = 0.1


@dataclass(frozen=True, kw_only=True)
class Sampler(Method):
    """Markov chains over the uncertain weights. Settings left at None follow the model's size.

    Args:
        chains: How many chains.
        draws: Kept from each chain, evenly spaced after the warm-up; at most one a step.
        max_bytes: For the draws of all chains. They are thinned further to fit.
        warmup: The share of the steps that tunes the step size and the coordinates' scales.
        start: How to train before sampling, or None to begin at once.
        reinitialize: Whether chains begin from fresh weights; by default only untrained ones do.
        evidence: `Annealing()`, to estimate the evidence as well.
        temperature: Divides the log likelihood. By default it is one, which is the posterior
            itself. Only `SGHMC`, `SGLD` and `Microcanonical` without its test go lower, for a
            classifier of over 10,000 weights under the automatic prior: to 10,000 / weights, and
            0.1 at the least.
    """

    chains: int = 4
    draws: int | None = None
    max_bytes: int = 2**31
    warmup: float = 0.5
    start: MAP | None = MAP()  # noqa: RUF009 (it is frozen)
    reinitialize: bool | None = None
    evidence: Annealing | None = None
    temperature: float | None = None

    def __post_init__(self) -> None:
        for name in ("chains", "max_bytes"):
            require_count(name, getattr(self, name))
        check_count("draws", self.draws)
        check_level("warmup", self.warmup)
        check_positive("temperature", self.temperature)
        if not isinstance(self.start, MAP | None):
            raise TypeError(
                f"start must be a MAP, such as MAP(epochs=50), or None; got {self.start!r}."
            )
        if not isinstance(self.evidence, Annealing | None):
            raise TypeError(f"evidence must be Annealing() or None, got {self.evidence!r}.")

    @abstractmethod
    def sample(self, start: Start) -> ChainsPosterior:
        """Run one chain from each of the starting points as they are."""

    @property
    def exact(self) -> bool:
        """Whether a Metropolis test removes the bias of its steps."""
        return False

    def cooled(self, temperature: float) -> Self:
        """The sampler for a network that predicts better at that temperature than at one."""
        return self if self.exact else dataclasses.replace(self, temperature=temperature)

    def fit(self, model: Model) -> ChainsPosterior:
        self.count_draws(model)  # refuse before training, not after
        reinitialize = self.reinitialize
        if reinitialize is None and self.start is not None:
            reinitialize = self.start.reinitialize
        start = model.start(self.chains, reinitialize)
        evidence = self.evidence.estimate(start, model.prior.automatic) if self.evidence else {}
        if self.start is not None:
            start = self.start.train(start)
        sampler, temperature = self, max(_COLDEST, _CROWDED / model.network.size)
        if self.temperature is None and temperature < 1 and model.likelihood.labels:
            sampler = self.cooled(temperature) if has_automatic_prior(model) else self
        posterior = monitored(sampler.sample_together(start), start.model)
        return dataclasses.replace(posterior, **evidence)

    def sample_together(self, start: Start) -> ChainsPosterior:
        """`sample` at the sampler's temperature, with the chains divided among the processes."""
        model = start.model
        if self.temperature is not None:
            model = model.replace(temperature=model.temperature * self.temperature)

        def sample(own: Start) -> dict[str, Any]:
            posterior = self.sample(own)
            return {name: getattr(posterior, name) for name in _BY_CHAIN}

        return ChainsPosterior(
            network=model.network,
            likelihood=model.likelihood,
            seed=model.seed,
            chains=len(start.theta),
            temperature=model.temperature,
            **_joined(dataclasses.replace(start, model=model).divide(sample)),
        )

    def count_draws(self, model: Model) -> int:
        """For each chain. Every draw is a pass of the network at prediction, and a copy in
        memory."""
        each = self.chains * model.size * model.network.dtype.itemsize
        if each > self.max_bytes:
            raise ValueError(
                f"One draw from each of {self.chains} chains takes {each:,} bytes, and max_bytes "
                f"is {self.max_bytes:,}. Raise it, use fewer chains, or give uncertain= to fit."
            )
        values = 500_000 if self.exact else 50_000  # a reference needs enough draws to be judged
        usual = max(1, min(250, max(10, values // model.size), 2**26 // model.size))
        return min(self.draws or usual, self.max_bytes // each)


def _joined(parts: list[Any]) -> Any:
    if len(parts) == 1:
        return parts[0]
    if isinstance(parts[0], dict):
        return {name: _joined([part[name] for part in parts]) for name in parts[0]}
    return torch.cat(parts)
