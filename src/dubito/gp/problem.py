"""Checked rows, a kernel and a likelihood: what every solver is given."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from dubito.core.inputs import Inputs, take_rows
from dubito.core.likelihood import Likelihood, constant
from dubito.core.randomness import stream
from dubito.gp.kernels import Kernel
from dubito.gp.kernels.sample import Sample
from dubito.likelihoods import Gaussian, Poisson
from dubito.likelihoods.location_scale import LocationScale

_SAMPLE_ROWS = 2048
_PRIOR_ROWS = 200  # the prior on hyperparameters fades out by this many rows
PRIOR_STD = 1.5  # of a hyperparameter's logarithm
_STRETCHES = (1.0, 0.3, 0.1, 0.03)
NOISE_SHARES = (0.1, 0.3, 0.7)  # of the targets' standard deviation


@dataclass(frozen=True, eq=False, kw_only=True)
class Problem:
    """The latent functions, `outputs` of them, are independent and share one kernel and noise."""

    x: Inputs
    y: Tensor
    kernel: Kernel
    likelihood: Likelihood
    outputs: int
    noise: Tensor  # the log of its standard deviation, (1,), or empty if it is not learned
    row_noise: Tensor | None = None  # known variances (rows,), in place of the likelihood's
    center: Tensor | None = None  # of the prior on `vector`
    columns: Sequence[str] = ()  # the inputs' names, if they came as a data frame
    seed: int = 0
    progress: bool | None = None

    @property
    def rows(self) -> int:
        return len(self.y)

    def replace(self, **changes: Any) -> "Problem":
        return dataclasses.replace(self, **changes)

    def take(self, index: Tensor | slice) -> "Problem":
        row_noise = None if self.row_noise is None else self.row_noise[index]
        return self.replace(x=take_rows(self.x, index), y=self.y[index], row_noise=row_noise)

    def subset(self, rows: int) -> "Problem":
        """At most so many rows. A smaller subset lies within a larger."""
        if rows >= self.rows:
            return self
        order = torch.randperm(self.rows, generator=stream(self.seed, "subset"))
        return self.take(order[:rows].to(self.y.device))

    # With location-scale noise

    @cached_property
    def residuals(self) -> Tensor:
        """(rows, targets), in the units of the latent functions."""
        assert isinstance(self.likelihood, LocationScale)
        settings = self.likelihood.offset, self.likelihood.unit
        offset, unit = (constant(values, self.y.dtype, self.y.device) for values in settings)
        return (self.y.reshape(self.rows, -1) - offset) / unit

    @property
    def noise_variances(self) -> Tensor:
        """(rows,)."""
        likelihood = self.likelihood
        assert isinstance(likelihood, LocationScale)
        if self.row_noise is not None:
            return self.row_noise
        if not len(self.noise):
            return self.y.new_full((self.rows,), (likelihood.fixed_scale or 0.0) ** 2)
        floor = likelihood.floor[0] / likelihood.unit[0] ** 2
        return ((2 * self.noise).exp() + floor).expand(self.rows)

    # Hyperparameters

    @property
    def vector(self) -> Tensor:
        return torch.cat([self.kernel.vector(self.noise), self.noise])

    def split(self, vector: Tensor) -> tuple[Tensor, Tensor]:
        """The kernel's part and the noise."""
        size = len(vector) - len(self.noise)
        return vector[:size], vector[size:]

    def with_vector(self, vector: Tensor) -> "Problem":
        own, noise = self.split(vector)
        return self.replace(kernel=self.kernel.with_vector(own), noise=noise)

    def log_prior(self, vector: Tensor) -> Tensor | float:
        """On a few rows the evidence alone has peaks at absurd hyperparameters. A weak prior
        around where they start rules those out, and is gone when there are rows enough. It stays
        for labels, whose evidence never peaks if the classes can be separated."""
        weight = 1.0 if self.likelihood.labels else 1 - self.rows / _PRIOR_ROWS
        if self.center is None or weight <= 0:
            return 0.0
        return (vector - self.center).square().sum() * (-weight / PRIOR_STD**2 / 2)

    def started(self, search: bool) -> "Problem":
        """With the kernel's values settled from the data. If `search`, they are the best of a few
        length scales and noise levels, since from a poor start the evidence often climbs to where
        everything is noise."""
        part = self.subset(_SAMPLE_ROWS)
        sample = part._sample()
        plain = self.replace(kernel=self.kernel.started(sample))
        if self.center is None:
            plain = plain.replace(center=plain.vector)
        if not (search and isinstance(self.likelihood, Gaussian)) or self.kernel.costly:
            return plain
        few = self.subset(256)
        noises = [self.noise + math.log(s / NOISE_SHARES[0]) for s in NOISE_SHARES]
        diagonals = torch.stack([few.replace(noise=n).noise_variances for n in noises]).diag_embed()
        kernels = [self.kernel.started(sample.replace(stretch=s)) for s in _STRETCHES[1:]]
        candidates, scores = [], []
        for kernel in (plain.kernel, *kernels):
            factor, failed = torch.linalg.cholesky_ex(kernel.matrix(few.x, few.x) + diagonals)
            white = torch.linalg.solve_triangular(factor, few.residuals, upper=False)
            logs = self.outputs * factor.diagonal(dim1=1, dim2=2).log().sum(1)
            values = (-white.square().sum((1, 2)) / 2 - logs).masked_fill(failed > 0, -math.inf)
            for noise, value in zip(noises, values.nan_to_num(-math.inf), strict=True):
                candidates.append(plain.replace(kernel=kernel, noise=noise))
                scores.append(value + plain.log_prior(candidates[-1].vector))
        return candidates[int(torch.stack(scores).argmax())]

    def _sample(self) -> Sample:
        if isinstance(self.likelihood, LocationScale):
            variance = (self.likelihood.spread[0] / self.likelihood.unit[0]) ** 2
            return Sample(self.x, self.residuals[:, 0], variance)
        if isinstance(self.likelihood, Poisson):
            logs = (self.y.reshape(self.rows, -1)[:, 0] + 0.5).log()
            return Sample(self.x, logs - logs.mean(), float(logs.var(correction=0)) + 0.1)
        return Sample(self.x, None, 4.0 if self.likelihood.labels else 1.0)
