"""One output of a prediction that has several."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import final

import torch
from torch import Tensor

from dubito.core.forecast import DerivedForecast, Summary
from dubito.core.predictive import Predictive


def one_output(predictive: Predictive, index: int) -> Predictive:
    """From numbers (rows, outputs) to (rows,), with the same intervals."""

    def interval(_: Predictive, level: float) -> tuple[Tensor, ...]:
        return tuple(end[:, index] for end in predictive.interval(level))

    marginal = predictive.map(lambda block: _Marginal(block, index))
    return dataclasses.replace(marginal, conformal=interval)


@final
@dataclass(frozen=True)
class _Marginal(DerivedForecast):
    index: int

    @property
    def shape(self) -> torch.Size:
        return self.base.shape[:1]

    @property
    def summary(self) -> Summary:
        return Summary(*(part[:, self.index] for part in self.base.summary))

    def log_prob(self, y: Tensor) -> Tensor:
        return self.base.log_prob(y[:, None].expand(self.base.shape))[:, self.index]

    def cdf(self, y: Tensor) -> Tensor:
        return self.base.cdf(y[:, None].expand(self.base.shape))[:, self.index]

    def quantiles(self, levels: Sequence[float]) -> Tensor:
        return self.base.quantiles(levels)[..., self.index]

    def sample_functions(self, n: int, seed: int) -> Tensor:
        return self.base.sample_functions(n, seed)[..., self.index]

    def sample(self, n: int, seed: int, noise: torch.Generator) -> Tensor:
        return self.base.sample(n, seed, noise)[..., self.index]
