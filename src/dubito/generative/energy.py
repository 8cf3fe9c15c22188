"""Energy-based models of real numbers, trained without their partition function."""

import math
from dataclasses import dataclass
from typing import Any, Self, final

import torch
from torch import Tensor, nn
from torch.nn import functional

from dubito.core.data import Batch, TensorData
from dubito.core.errors import check_choice, check_count, check_positive, require_count
from dubito.core.randomness import normal_like
from dubito.core.storage import saved
from dubito.generative.annealing import annealed_draws
from dubito.generative.model import Estimate, Generative
from dubito.generative.networks import Parts, adopted, default_width, in_blocks, with_gradient
from dubito.methods.sampling.annealing import anneal, log_mean_weight
from dubito.nn import MLP

_MOST_EXACT = 64  # columns, each of which costs a backward pass


@saved
@final
@dataclass(kw_only=True, eq=False)
class EnergyModel(Generative):
    """p(x) ∝ exp(-network(x)) times a broad normal, which keeps the integral finite.

    `objective` is "exact" score matching (Hyvärinen 2005), "sliced" (Song et al. 2019),
    "denoising" with `noise` standard deviations added (Vincent 2011), or "contrastive" estimation
    against the normal (Gutmann and Hyvärinen 2010). The default is the last for up to ten columns,
    since scores say little of the weights of separate modes, and "denoising" for more.
    """

    network: nn.Module | None = None
    objective: str | None = None
    noise: float = 0.1

    _networks = ("network",)
    _whitens = True

    def __post_init__(self) -> None:
        super().__post_init__()
        objectives = (None, "exact", "sliced", "denoising", "contrastive")
        check_choice("objective", self.objective, objectives)
        check_positive("noise", self.noise)

    def fit(self, x: Any) -> Self:
        """Fit to rows of any shape: an array, a frame, a `Dataset` or a loader."""
        return self._fit(x, "real")

    def score(self, x: Any) -> Tensor:
        """The gradient of the log density at each row."""
        rows, density = self.layout.read(x), with_gradient(self._log_unnormalized)
        gradient = in_blocks(lambda rows: density(rows)[1], rows, values=self._values)
        return self.layout.written_gradient(gradient)

    def log_partition(self, *, chains: int = 500, steps: int | None = None) -> Estimate:
        """log Z from `chains` annealed over `steps`, which `log_prob` uses from then on. It tends
        to be too low, so raise `steps` until it settles."""
        require_count("chains", chains, least=4)
        check_count("steps", steps)
        generator = self._stream("partition")
        steps = steps or min(500, 100 + 10 * self.layout.width)
        start = _spread(self.layout.width) * normal_like(self._zeros(chains), generator)
        log_weights = anneal(_base, with_gradient(self._tilt), start, steps, generator, leaps=2)[1]
        self._log_partition = Estimate(*log_mean_weight(log_weights))
        return self._log_partition

    def log_prob(self, x: Any) -> Tensor:
        """The log density of each row: exact, up to the error of log Z."""
        values = in_blocks(self._log_unnormalized, self.layout.read(x), values=self._values)
        return values - (self._log_partition or self.log_partition()).value - self.layout.log_volume

    def sample(self, n: int, seed: int = 0, steps: int = 100) -> Tensor:
        """`n` particles after `steps` of annealing, resampled and moved apart by Langevin steps."""
        require_count("steps", steps)
        generator, tilt = self._stream("sample", seed), with_gradient(self._tilt)

        def draw(zeros: Tensor) -> Tensor:
            spread = _spread(self.layout.width)
            return annealed_draws(_base, tilt, zeros[:, None], spread, steps, generator)[:, 0]

        return self.layout.written(in_blocks(draw, self._zeros(n), values=self._values // 4))

    def _tilt(self, rows: Tensor) -> Tensor:
        return self.parts.offset - self.parts.network(self.layout.shaped(rows)).reshape(len(rows))

    def _log_unnormalized(self, rows: Tensor) -> Tensor:
        return _base(rows)[0] + self._tilt(rows)

    def _build(self) -> nn.Module:
        width = self.layout.width
        if self.objective == "exact" and width > _MOST_EXACT:
            raise ValueError(
                f"Exact score matching takes up to {_MOST_EXACT} columns, got {width}. "
                "Choose objective='sliced' or 'denoising'."
            )
        if self.network is None:
            dense = MLP([width, *[default_width(width)] * 2, 1], "silu", self.seed)
            network: nn.Module = nn.Sequential(nn.Flatten(), dense)
        else:
            network = adopted(self.network, self.layout.shaped(self._zeros(2)), 1, "network")
        return Parts(network=network, offset=nn.Parameter(torch.zeros(())))

    def _train(self, data: TensorData) -> None:
        kind = self.objective or ("contrastive" if self.layout.width <= 10 else "denoising")

        @torch.enable_grad()
        def objective(batch: Batch, generator: torch.Generator, fraction: float) -> Tensor:
            rows = self.layout.spread_ties(batch.x, generator)
            noise = normal_like(rows, generator)
            if kind == "contrastive":  # Against the base, the log odds of being data are the tilt.
                real, fake = self._tilt(torch.cat([rows, _spread(rows.shape[1]) * noise])).chunk(2)
                return functional.logsigmoid(real) + functional.logsigmoid(-fake)
            if kind == "denoising":  # Opposite noises cancel the term of order 1 / noise.
                noise = torch.cat([noise, -noise])
                rows = rows.repeat(2, 1) + self.noise * noise
            rows.requires_grad_()
            score = _gradient(self._log_unnormalized(rows), rows)
            if kind == "denoising":
                trace = (score * noise).sum(1) / self.noise
            elif kind == "sliced":
                trace = (_gradient(score * noise.sign(), rows) * noise.sign()).sum(1)
            else:
                diagonal = [_gradient(part, rows)[:, i] for i, part in enumerate(score.unbind(1))]
                trace = torch.stack(diagonal).sum(0)
            return -(trace + score.square().sum(1) / 2).view(-1, batch.rows).mean(0)

        self._climb_validated(objective, data, 0.64 / default_width(self.layout.width))


def _spread(width: int) -> float:
    """Of the base: broader than the data, but by so little that its draws still fall among them."""
    return 1 + 0.7 / math.sqrt(width)


def _base(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The normal's log density, and its gradient."""
    variance = _spread(rows.shape[1]) ** 2
    values = -(rows.square() / variance + math.log(2 * math.pi * variance)).sum(1) / 2
    return values, -rows / variance


def _gradient(values: Tensor, rows: Tensor) -> Tensor:
    return torch.autograd.grad(values.sum(), rows, create_graph=True)[0]
