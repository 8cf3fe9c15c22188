"""What a method gives: beliefs about a network's output after the data."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import singledispatch
from typing import Any, final

import torch
from torch import Tensor

from dubito.core.errors import UnavailableError, check_count
from dubito.core.forecast import Forecast, MixedForecast, choose_draws
from dubito.core.inputs import Inputs, count_rows, take_rows
from dubito.core.likelihood import Likelihood
from dubito.core.network import Network, pick
from dubito.core.predictive import Predictive, forecast_blocks
from dubito.core.randomness import derive
from dubito.core.sources import input_batches
from dubito.core.storage import saved


@saved
class Evidence(float):
    """A log marginal likelihood in nats, which knows how it was estimated."""

    kind: str

    def __new__(cls, value: float, kind: str) -> "Evidence":
        evidence = super().__new__(cls, value)
        evidence.kind = kind
        return evidence

    def __getnewargs__(self) -> tuple[float, str]:  # type: ignore[override]
        return float(self), self.kind

    def saved_state(self) -> dict[str, Any]:
        return {"value": float(self), "kind": self.kind}


class Posterior(ABC):
    """The result of `dubito.fit`. It never changes, and threads can share it."""

    @abstractmethod
    def predict(self, x: Any, draws: int | None = None) -> Predictive:
        """The predictive distribution for inputs like those of training, or a loader of them."""

    def sample_weights(self, n: int, seed: int | None = None) -> dict[str, Tensor]:
        """n draws of each uncertain weight, (n, *shape), by name."""
        raise UnavailableError("This posterior is over functions. Use `sample_functions`.")

    def log_evidence(self) -> Evidence:
        """The log marginal likelihood in nats, with the `kind` of estimate that it is."""
        raise UnavailableError(
            "This method gives no estimate of the evidence. Laplace and the variational methods do."
        )

    def diagnostics(self) -> Any:
        """For chains: R-hat, effective sample sizes, divergences and a verdict."""
        raise UnavailableError("Diagnostics are for chains. Fit a sampler, such as Microcanonical.")

    def update(self, data: Any, **options: Any) -> "Posterior":
        """A new, uncalibrated posterior after more rows. The earlier rows are not needed.

        For a network, the options are `epochs`, `batch_size`, `learning_rate`, `strength` (which
        multiplies the hold of what was learned before), `seed` and `progress`.
        """
        return updated(self, data, **options)


@singledispatch
def updated(posterior: Posterior, data: Any, **options: Any) -> Posterior:
    """`methods.continual` registers the kinds that can be updated."""
    raise UnavailableError(
        f"A {type(posterior).__name__} cannot be updated without the earlier rows. Fit with "
        "Laplace(start=MAP()), MeanField() or dubito.gp, which can, or fit again on all the rows."
    )


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class NetworkPosterior(Posterior):
    """A posterior over a network's weights, and the likelihood's noise after them."""

    network: Network
    likelihood: Likelihood
    seed: int

    @property
    def default_draws(self) -> int:
        return 32

    @abstractmethod
    def draw(self, n: int, seed: int) -> tuple[Tensor, dict[str, Tensor]]:
        """n parameter vectors (n, size), and any statistics (n, ...) that go with them."""

    def forecaster(self, draws: int) -> Callable[[Inputs], Forecast]:
        """A function of a block of rows. Every block must see the same draws."""
        theta, statistics = self.draw(draws, self.seed)
        weights, noise = theta[:, : self.network.size], theta[:, self.network.size :]
        return lambda x: self.likelihood.forecast(
            self.network.outputs(weights, x, statistics), noise
        )

    @property
    def varies_backbone(self) -> bool:
        """Whether draws differ in the layers before the uncertain weights."""
        return False

    def block_rows(self, x: Inputs, draws: int) -> int:
        return self.network.block_rows(x, draws)

    def blocks(self, x: Any, draws: int) -> Iterator[Inputs]:
        """The inputs in blocks that are small enough to predict at once."""
        for batch in input_batches(x):
            rows = count_rows(batch)
            size = self.block_rows(batch, draws) if rows else 1
            yield from (take_rows(batch, slice(i, i + size)) for i in range(0, rows, size))

    def predict(self, x: Any, draws: int | None = None) -> Predictive:
        check_count("draws", draws)
        draws = draws or self.default_draws
        blocks = forecast_blocks(self.forecaster(draws), self.blocks(x, draws))
        return self.likelihood.predictive(blocks, self.seed)

    def sample_weights(self, n: int, seed: int | None = None) -> dict[str, Tensor]:
        check_count("n", n)
        theta, _ = self.draw(n, self.seed if seed is None else seed)
        parts = self.network.unflatten(theta[:, : self.network.size].clone())
        return {weight.name: part for weight, part in zip(self.network.layout, parts, strict=True)}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.network.size} weights, {self.likelihood})"


@saved
@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class DrawsPosterior(NetworkPosterior):
    """A finite set of equally likely parameter vectors."""

    theta: Tensor  # (draws, size)
    statistics: dict[str, Tensor] = field(default_factory=dict)  # each (draws, ...)

    def __post_init__(self) -> None:
        size = self.network.size + self.likelihood.noise_size
        if self.theta.ndim != 2 or not len(self.theta) or self.theta.shape[1] != size:
            raise ValueError(f"The draws must be (draws, {size}), got {tuple(self.theta.shape)}.")

    @property
    def default_draws(self) -> int:
        return len(self.theta)

    def draw(self, n: int, seed: int) -> tuple[Tensor, dict[str, Tensor]]:
        if n == len(self.theta):
            return self.theta, self.statistics
        index = choose_draws(len(self.theta), n, seed).to(self.theta.device)
        return self.theta[index], pick(self.statistics, index)

    def forecaster(self, draws: int) -> Callable[[Inputs], Forecast]:
        return super().forecaster(min(draws, len(self.theta)))  # repeats would only skew the mix


@saved
@final
@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class MixedPosterior(NetworkPosterior):
    """An even mixture of posteriors over one network."""

    members: Sequence[NetworkPosterior]

    @property
    def default_draws(self) -> int:
        return sum(member.default_draws for member in self.members)

    def draw(self, n: int, seed: int) -> tuple[Tensor, dict[str, Tensor]]:
        owners = choose_draws(len(self.members), n, seed)
        thetas, stacks = [], []
        for k, count in enumerate(owners.bincount().tolist()):
            if count:
                theta, own = self.members[k].draw(count, derive(seed, k))
                shared = self.members[k].network.statistics
                thetas.append(theta)
                stacks.append({name: s.expand(count, *s.shape) for name, s in shared.items()} | own)
        order = owners.argsort().argsort()
        statistics = {name: torch.cat([s[name] for s in stacks])[order] for name in stacks[0]}
        return torch.cat(thetas)[order], statistics

    def forecaster(self, draws: int) -> Callable[[Inputs], Forecast]:
        each = [m.forecaster(math.ceil(draws / len(self.members))) for m in self.members]
        return lambda x: MixedForecast([forecast(x) for forecast in each])

    @property
    def varies_backbone(self) -> bool:
        return any(member.varies_backbone for member in self.members)

    def block_rows(self, x: Inputs, draws: int) -> int:
        return min(member.block_rows(x, draws) for member in self.members)
