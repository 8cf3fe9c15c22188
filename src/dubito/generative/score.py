"""A noise-conditional score network, sampled by annealed Langevin steps (Song and Ermon 2019)."""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Self, final

import torch
from torch import Tensor, nn

from dubito.core.data import Batch, TensorData
from dubito.core.errors import check_positive, require_count
from dubito.core.randomness import normal_like
from dubito.core.storage import saved
from dubito.generative.bits import uniform_like
from dubito.generative.model import Generative
from dubito.generative.networks import Parts, adopted, default_width, in_blocks
from dubito.methods.sampling.annealing import Particles, langevin_step
from dubito.nn import MLP

_PROBES = 8  # backward passes for a divergence: enough for an exact one of as many columns


@final
class _Conditioned(nn.Module):
    def __init__(self, width: int, seed: int) -> None:
        super().__init__()
        self.dense = MLP([width + 1, *[default_width(width)] * 3, width], "silu", seed)
        *_, weight, _ = self.dense.parameters()
        nn.init.zeros_(weight)  # so that the model starts as a normal

    def forward(self, x: Tensor, noise: Tensor) -> Tensor:
        return self.dense(torch.cat([x.flatten(1), noise.log()[:, None] / 2], 1))


@saved
@final
@dataclass(kw_only=True, eq=False)
class ScoreModel(Generative):
    """The scores of the data under every level of noise down to `least_noise` standard deviations.

    A `network` takes noisy rows, scaled to unit variance, and their noise levels (rows,), and gives
    a value for each of a row's. It corrects the best linear denoiser (Karras et al. 2022).
    """

    network: nn.Module | None = None
    least_noise: float = 0.01
    batch_size: int = 512

    _networks = ("network",)
    _whitens = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_positive("least_noise", self.least_noise)
        if self.least_noise >= 1:
            raise ValueError(f"least_noise must be below 1, got {self.least_noise!r}.")

    def fit(self, x: Any) -> Self:
        """Fit to rows of any shape: an array, a frame, a `Dataset` or a loader."""
        return self._fit(x, "real")

    def score(self, x: Any, noise: float = 0.1) -> Tensor:
        """The gradient of the log density of data with `noise` standard deviations added."""
        check_positive("noise", noise)
        rows = self.layout.read(x)
        gradient = in_blocks(lambda rows: self._score(rows, noise), rows, values=self._values)
        return self.layout.written_gradient(gradient)

    def log_prob(self, x: Any, steps: int = 32) -> Tensor:
        """Each row's log density under the probability flow (Song et al. 2021, appendix D.2).

        A scaled row u follows du = -network(u, noise) d arctan(noise) to a standard normal, here in
        `steps` of the midpoint rule. Past eight columns the flow's divergence is estimated.
        """
        require_count("steps", steps, least=4)
        width, first = self.layout.width, math.hypot(1, self.least_noise)
        # Even in the root of the noise's angle, so that steps are short where the density is sharp.
        low, high = (math.atan(self._level(end)) ** 0.5 for end in (0, 1))
        angles = (torch.linspace(low, high, steps + 1, dtype=torch.float64) ** 2).tolist()

        def follow(scaled: Tensor) -> Tensor:
            total, generator = scaled.new_zeros(len(scaled)), self._stream("probes")
            for start, end in pairwise(angles):
                noise, middle = (
                    torch.full_like(total, math.tan(a)) for a in (start, (start + end) / 2)
                )
                halfway = scaled - (end - start) / 2 * self._correction(scaled, noise)
                correction, divergence = self._with_divergence(halfway, middle, generator)
                scaled, total = (
                    scaled - (end - start) * correction,
                    total - (end - start) * divergence,
                )
            return total - (scaled.square() + math.log(2 * math.pi)).sum(1) / 2

        values = in_blocks(follow, self.layout.read(x) / first, values=4 * self._values)
        return values - width * math.log(first) - self.layout.log_volume

    def sample(self, n: int, seed: int = 0, steps: int = 200) -> Tensor:
        """At each of `steps` levels, a Langevin step and then a step of the reverse diffusion (Song
        et al. 2021). Without the second, chains lag behind and the modes' weights come out wrong.
        """
        require_count("steps", steps, least=10)
        generator = self._stream("sample", seed)
        levels = self._level(torch.linspace(1, 0, steps)).tolist()

        def descend(rows: Tensor) -> Tensor:
            rows = normal_like(rows, generator) * math.hypot(1, levels[0])
            for noise, lower in pairwise([*levels, 0.0]):

                def field(rows: Tensor, noise: float = noise) -> tuple[Tensor, Tensor]:
                    return rows.new_zeros(len(rows)), self._score(rows, noise)

                start = Particles.at(field, rows)
                moved, _ = langevin_step(field, start, noise / 3, generator, adjusted=False)
                rows = moved.position + noise * (noise - lower) * moved.gradient
            return rows

        return self.layout.written(in_blocks(descend, self._zeros(n), values=self._values))

    def _level(self, fraction: Any) -> Any:
        """Geometric, up to a noise that drowns the distance between any two modes."""
        most = 10 * math.sqrt(self.layout.width)
        return self.least_noise * (most / self.least_noise) ** fraction

    def _correction(self, scaled: Tensor, noise: Tensor) -> Tensor:
        return self.parts.network(self.layout.shaped(scaled), noise).reshape(scaled.shape)

    @torch.inference_mode(False)
    @torch.enable_grad()
    def _with_divergence(
        self, scaled: Tensor, noise: Tensor, generator: torch.Generator
    ) -> tuple[Tensor, Tensor]:
        """Each probe has random signs on its own columns (Hutchinson 1989). All rows share it."""
        scaled, count = scaled.clone().requires_grad_(), min(_PROBES, self.layout.width)
        correction = self._correction(scaled, noise.clone())
        signs = normal_like(scaled[0], generator).sign()
        owners = torch.randperm(len(signs), generator=generator, device=signs.device) % count
        divergence = torch.zeros_like(scaled[:, 0])
        for number in range(count):
            probe = signs * (owners == number)
            (pulled,) = torch.autograd.grad(correction, scaled, probe.expand_as(scaled), True)
            divergence += pulled @ probe
        return correction.detach(), divergence

    def _score(self, rows: Tensor, noise: float) -> Tensor:
        spread = math.hypot(1, noise)
        correction = self._correction(rows / spread, rows.new_full((len(rows),), noise))
        return correction / (noise * spread) - rows / spread**2

    def _build(self) -> nn.Module:
        width, zeros = self.layout.width, self._zeros(2)
        if self.network is None:
            return Parts(network=_Conditioned(width, self.seed))
        example = self.layout.shaped(zeros), zeros[:, 0] + 1
        return Parts(network=adopted(self.network, example, width, "network"))

    def _train(self, data: TensorData) -> None:
        def objective(batch: Batch, generator: torch.Generator, fraction: float) -> Tensor:
            """Denoising score matching, weighted so that every level's target has unit variance."""
            rows, kick = (
                self.layout.spread_ties(batch.x, generator),
                normal_like(batch.x, generator),
            )
            noise = self._level(uniform_like(rows[:, :1], generator))
            spread = (1 + noise.square()).sqrt()
            correction = self._correction((rows + noise * kick) / spread, noise[:, 0])
            return -(correction - (noise * rows - kick) / spread).square().sum(1)

        self._climb_validated(objective, data, 0.64 / default_width(self.layout.width))
