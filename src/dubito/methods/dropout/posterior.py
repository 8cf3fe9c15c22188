"""One set of weights under random masks."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Self, final

from torch import Tensor

from dubito.core.errors import UnavailableError
from dubito.core.model import Start
from dubito.core.network import pick
from dubito.core.randomness import derive
from dubito.core.storage import saved
from dubito.methods.dropout.masks import hard_mask, relaxed_mask, stratified
from dubito.methods.dropout.own import OwnDropout
from dubito.methods.rescaled import Factors, RescaledPosterior, along


@saved
@final
@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class DropoutPosterior(RescaledPosterior):
    """A draw is one mask for all rows, so it is one function."""

    rates: dict[str, float]  # on the inputs of each matrix, by name
    axes: dict[str, int]  # on which those inputs lie
    relaxed: bool = False
    own_layers: bool = False

    @classmethod
    def at(cls, point: Start, **masks: Any) -> Self:
        model = point.model
        network = model.network.with_statistics(pick(point.statistics, 0))
        return cls(
            network=network,
            likelihood=model.likelihood,
            seed=model.seed,
            theta=point.theta,
            **masks,
        )

    def factors(self, n: int, seed: int, least_rate: float = 0.0) -> Factors:
        factors = {}
        for weight in self.network.layout:
            if weight.name in self.rates:
                axis, rate = self.axes[weight.name], self.rates[weight.name]
                uniform = stratified(n, (weight.shape[axis],), derive(seed, weight.name))
                mask = self._mask(uniform.to(self.theta), rate, least_rate)
                factors[weight.name] = [along(mask, axis, len(weight.shape))]
        return factors

    def predictive_factors(self, n: int) -> Factors:
        """At a rate below 1 / n most units would never be dropped, and the variance would be
        missed. Each is then dropped once, in part, which keeps its mean and variance."""
        return self.factors(n, self.seed, 1 / n if n > 1 else 0.0)

    def _mask(self, uniform: Tensor, rate: float, least_rate: float) -> Tensor:
        if rate < least_rate:
            odds = rate / (1 - rate) * (1 - least_rate) / least_rate
            return 1 + math.sqrt(odds) * (hard_mask(uniform, least_rate) - 1)
        if self.relaxed:
            return relaxed_mask(uniform, uniform.new_tensor(rate).logit())
        return hard_mask(uniform, rate)

    @property
    def varies_backbone(self) -> bool:
        return self.own_layers

    def surroundings(self, n: int) -> Callable[[Tensor], AbstractContextManager[Any]]:
        if self.own_layers:
            return OwnDropout(self.network, n, self.seed).draw
        return super().surroundings(n)

    def sample_weights(self, n: int, seed: int | None = None) -> dict[str, Tensor]:
        if self.own_layers:
            raise UnavailableError(
                "Some of the network's dropout amounts to no change of its uncertain weights. Use "
                "`predict(x).sample_functions`, or give MCDropout a `rate`."
            )
        return super().sample_weights(n, seed)
