"""A fitted model of a table: from any frame to a `Predictive`."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, final

import torch
from torch import Tensor

from dubito.calibration import Temperature
from dubito.calibration.labels import LabelCorrection
from dubito.conformal import Intervals, Sets, row_keys
from dubito.core.dense import dense_outputs
from dubito.core.forecast import DrawsForecast, Forecast, MixedForecast
from dubito.core.posterior import DrawsPosterior, Posterior
from dubito.core.predictive import Predictive, forecast_blocks
from dubito.core.shelf import Shelf, fetch
from dubito.core.storage import saved
from dubito.tables.columns import Cells, Schema
from dubito.tables.features import Features, Scaled, seen
from dubito.tables.frames import as_frame
from dubito.tables.logarithm import LogNormal
from dubito.tables.novelty import Novelty

_READ_CELLS = 2**21
_BLOCK_VALUES = 2**19


@saved
@final
@dataclass(frozen=True, eq=False)
class Member:
    posterior: Posterior
    logarithm: bool = False  # whether it models the target's
    gains: Tensor | None = None  # on its inputs

    def forecast(self, x: Tensor, compiled: bool = True) -> DrawsForecast:
        draws, x = self.posterior, seen(x, self.gains)
        assert isinstance(draws, DrawsPosterior)
        weights, noise = draws.theta.tensor_split([draws.network.size], 1)
        if not compiled and (layers := draws.network.dense_layers(x)):
            outputs = dense_outputs(layers, weights.double(), x.double())
        else:
            outputs = draws.network.outputs(weights, x)
        # In single precision, sums over draws would round differently from batch to batch.
        distribution = draws.likelihood.distribution(outputs.double(), noise.double())
        if self.logarithm:
            distribution = LogNormal(**distribution.tensors())
        return DrawsForecast(distribution)


@saved
@final
@dataclass(frozen=True, eq=False)
class TableModel:
    schema: Schema
    features: Features
    members: Sequence[Member]  # one of any kind, or several sets of draws, mixed evenly
    temperature: Temperature | None = None
    rule: Sets | Intervals | None = None  # of the predictions before the temperature
    novelty: Novelty | None = None
    surprise: float = 0.0  # the share of probability that all classes get alike

    def predict(self, X: Any, whole: bool = True, compiled: bool = True) -> Predictive:
        """Without `whole` there are no sets and no `unfamiliar`, which saves their cost. Without
        `compiled` Numba is not loaded, and the results differ in the seventh digit."""
        return self.predict_cells(self._parts(X), whole, compiled)

    def unfamiliar(self, X: Any) -> Tensor:
        """As `predict(X).unfamiliar`, but no network runs."""
        assert self.novelty is not None
        blocks = self._blocks(self._parts(X), _BLOCK_VALUES // self.features.width)
        flags = [self.novelty(self.features, scaled) for scaled in blocks]
        return torch.cat([torch.zeros(0, dtype=torch.bool), *flags])

    def _parts(self, X: Any) -> Iterator[Cells]:
        frame, size = as_frame(X), max(1, _READ_CELLS // len(self.schema.columns))
        return (self.schema.read(frame[i : i + size]) for i in range(0, len(frame), size))

    def _blocks(self, parts: Iterable[Cells], size: int) -> Iterator[Scaled]:
        size = max(32, size)
        for cells in parts:
            for first in range(0, len(cells), size):
                yield self.features.scaled(cells[first : first + size])

    def predict_cells(
        self, parts: Iterable[Cells], whole: bool = False, compiled: bool = True
    ) -> Predictive:
        sets = [m.posterior for m in self.members if isinstance(m.posterior, DrawsPosterior)]
        outputs = sum(len(each.theta) * each.network.layout[-1].size for each in sets)
        size = _BLOCK_VALUES // max(outputs, self.features.width)
        keys, flags, shelf = [], [], Shelf()

        def blocks() -> Iterator[Scaled]:
            for scaled in self._blocks(parts, size):
                if whole and self.novelty:
                    keys.append(shelf.put(row_keys(tuple(p for p in scaled if p.numel()))))
                    flags.append(shelf.put(self.novelty(self.features, scaled)))
                yield scaled

        if sets:
            forecasts = forecast_blocks(partial(self._forecast, compiled), blocks())
            predictive = sets[0].likelihood.predictive(forecasts, sets[0].seed)
        else:
            predictive = self.members[0].posterior.predict(map(self.features.expand, blocks()))
        if flags:
            predictive = dataclasses.replace(
                predictive, flags=torch.cat(fetch(tuple(flags))), keys=torch.cat(fetch(tuple(keys)))
            )
        tempered = self.temperature(predictive) if self.temperature else predictive
        if self.surprise:
            tempered = _Floor(tempered.classes or 0, self.surprise)(tempered)
        if not (whole and (rule := self.rule)):
            return tempered
        return dataclasses.replace(tempered, conformal=partial(_region, rule, predictive))

    def _forecast(self, compiled: bool, scaled: Scaled) -> Forecast:
        x = self.features.expand(scaled)
        return _pooled([member.forecast(x, compiled) for member in self.members])


@final
@dataclass(frozen=True)
class _Floor(LabelCorrection):
    share: float

    def correct(self, logits: Tensor) -> Tensor:
        return (logits.softmax(-1) * (1 - self.share) + self.share / self.classes).log()


def _region(rule: Sets | Intervals, untempered: Predictive, _: Predictive, level: float) -> Any:
    if isinstance(rule, Sets):
        return rule(untempered, level)
    # Dependence between rows is a reason to widen an interval, never to narrow it.
    (lower, upper), own = rule(untempered, level), untempered.interval(level)
    return lower.minimum(own[0]), upper.maximum(own[1])


def _pooled(parts: list[DrawsForecast]) -> Forecast:
    """One set of draws if the parts are of a kind and size, since its quantiles are quicker."""
    each = [part.distribution for part in parts]
    if len({(type(distribution), distribution.shape) for distribution in each}) > 1:
        return MixedForecast(parts)
    joined = {name: torch.cat([d.tensors()[name] for d in each]) for name in each[0].tensors()}
    return DrawsForecast(dataclasses.replace(each[0], **joined))
