"""What samplers give."""

import dataclasses
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, final

import torch
from torch import Tensor

from dubito.core.checks import checked_rows
from dubito.core.data import Batch
from dubito.core.errors import UnavailableError
from dubito.core.forecast import Forecast
from dubito.core.inputs import Inputs
from dubito.core.model import Model, Start
from dubito.core.posterior import DrawsPosterior, Evidence
from dubito.core.sources import as_data
from dubito.core.storage import saved
from dubito.methods.sampling.diagnostics import Diagnostics
from dubito.methods.sampling.leave_one_out import LeaveOneOut
from dubito.methods.sampling.plane import Plane
from dubito.methods.sampling.smoothing import smoothed

_WATCHED_ROWS = 32
_MOST_PREDICTIONS = 1024  # that diagnostics look at; each takes about a millisecond
_ASTRAY = 3.0  # nats a target behind the best chain


@saved
@final
@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ChainsPosterior(DrawsPosterior):
    """Draws from Markov chains. `theta` holds one chain after another, each in order."""

    chains: int
    divergences: Tensor  # (chains,): the steps that were undone while drawing
    warmup_divergences: Tensor  # (chains,)
    record: dict[str, Tensor] = field(default_factory=dict)  # each (chains,), while drawing
    watched: Tensor | None = None  # (draws, values): predictions for a few training rows
    evidence: Evidence | None = None
    evidence_error: float | None = None  # its standard error
    smooth: bool = False  # whether the predictive density fills the gaps between draws
    temperature: float = 1.0  # which divided the log likelihood

    def forecaster(self, draws: int) -> Callable[[Inputs], Forecast]:
        plain = super().forecaster(draws)
        return (lambda x: smoothed(plain(x))) if self.smooth else plain

    def log_evidence(self) -> Evidence:
        if self.evidence is None:
            raise UnavailableError(
                "Chains alone give no estimate of the evidence. Give the sampler "
                "evidence=Annealing(), or use Laplace or a variational method."
            )
        return self.evidence

    def diagnostics(self, x: Any = None) -> Diagnostics:
        """Whether the chains agree on their predictions: for inputs x, or else for a few of the
        training rows. Weights would not do, since many sets of them give one function."""
        values = self._by_chain(self._predictions(x)).double()
        where = "some of the training rows" if x is None else "these inputs"
        return Diagnostics.of(values, self.divergences, self.record, where, self.temperature)

    def leave_one_out(self, data: Any) -> LeaveOneOut:
        """How well each row would be predicted by a fit without it. Give training rows."""
        return LeaveOneOut.of(self._log_likelihoods(data), self.temperature)

    def to_arviz(self, data: Any = None) -> Any:
        """The draws as ArviZ's `DataTree`, with each row's log likelihood if given the data."""
        try:
            from arviz_base import from_dict
        except ModuleNotFoundError:
            raise UnavailableError("This needs ArviZ. Run `pip install arviz-base`.") from None
        weights, noise = self._split()
        names = (weight.name for weight in self.network.layout)
        posterior = dict(zip(names, self.network.unflatten(weights), strict=True))
        posterior |= {"noise": noise} if noise.numel() else {}
        posterior |= {} if self.watched is None else {"predictions": self.watched}
        groups = {"posterior": posterior}
        if data is not None:
            groups["log_likelihood"] = {"y": torch.cat(list(self._log_likelihoods(data)), 1)}

        def array(draws: Tensor) -> Any:  # a copy, and never bfloat16, which NumPy lacks
            return self._by_chain(draws).to(self.theta.dtype, copy=True).numpy()

        return from_dict({g: {name: array(v) for name, v in groups[g].items()} for g in groups})

    def _by_chain(self, values: Tensor) -> Tensor:
        return values.unflatten(0, (self.chains, -1)).cpu()

    def _split(self) -> tuple[Tensor, Tensor]:
        return self.theta[:, : self.network.size], self.theta[:, self.network.size :]

    def _outputs(self, x: Inputs) -> tuple[Tensor, Tensor]:
        weights, noise = self._split()
        with torch.no_grad():
            return self.network.outputs(weights, x, self.statistics), noise

    def _predictions(self, x: Any) -> Tensor:
        if x is None:
            if self.watched is None:
                raise UnavailableError("No predictions were kept. Give inputs: diagnostics(x).")
            return self.watched
        parts: list[Tensor] = []
        for block in self.blocks(x, len(self.theta)):
            parts.append(_some(self.likelihood.distribution(*self._outputs(block)).mean))
            if sum(part.shape[1] for part in parts) >= _MOST_PREDICTIONS:
                break
        if not parts:
            raise ValueError("The inputs have no rows.")
        return _some(torch.cat(parts, 1))

    def _log_likelihoods(self, data: Any) -> Iterator[Tensor]:
        """(draws, rows), a block of rows at a time."""
        for batch in checked_rows(as_data(data), self.network, self.likelihood).batches(1024):
            size = self.block_rows(batch.x, len(self.theta))
            for first in range(0, batch.rows, size):
                part = batch.take(slice(first, first + size))
                outputs, noise = self._outputs(part.x)
                yield self.likelihood.log_prob(outputs, part.y, noise)

    def watch(self, batch: Batch) -> "ChainsPosterior":
        """The same, keeping its predictions for some rows, the noise, and last the rows' log
        likelihood for each target."""
        rows = min(_WATCHED_ROWS, self.block_rows(batch.x, len(self.theta)))
        batch = batch.take(slice(rows))
        outputs, noise = self._outputs(batch.x)
        try:
            means = self.likelihood.distribution(outputs, noise).mean
            fit = self.likelihood.log_prob(outputs, batch.y, noise).sum(1, keepdim=True)
        except UnavailableError:  # the outputs are features, say, and no distribution
            means, fit = outputs, noise.new_zeros(len(noise), 1)
        parts = _some(means, 2 * _WATCHED_ROWS), noise, fit / batch.y.numel()
        return dataclasses.replace(self, watched=torch.cat(parts, 1))


def _some(values: Tensor, most: int = _MOST_PREDICTIONS) -> Tensor:
    """From (draws, ...), evenly spaced columns."""
    values = values.flatten(1)
    count = min(most, values.shape[1])
    return values[:, torch.linspace(0, values.shape[1] - 1, count, dtype=torch.float64).long()]


def monitored(posterior: ChainsPosterior, model: Model) -> ChainsPosterior:
    """The posterior, as users get it. A chain that has gone far astray is named at once."""
    posterior = posterior.watch(model.data.sample[0])
    assert posterior.watched is not None
    fits = posterior.watched[:, -1].view(posterior.chains, -1).median(1).values.nan_to_num(-1e30)
    if (gap := float(fits.max() - fits.min())) > _ASTRAY:
        warnings.warn(
            f"Chain {int(fits.argmin())} fits the training rows {gap:.3g} nats a target worse than "
            "the best chain, and is part of every prediction. See `posterior.diagnostics()`, and "
            "train longer with `start=MAP(epochs=...)` or take more steps.",
            RuntimeWarning,
            stacklevel=4,
        )
    return dataclasses.replace(posterior, smooth=True)


def gather(
    start: Start,
    draws: Tensor,
    steps: int,
    divergences: Tensor,
    warmup_divergences: Tensor,
    **record: Tensor,
) -> ChainsPosterior:
    """From draws (chains, count, size) that took `steps` steps. A stuck chain is an error."""
    worst = int(divergences.max())
    if worst > steps / 2 or not draws.sum().isfinite():
        raise ValueError(
            f"A chain diverged at {worst} of its {steps} steps after the warm-up: the log "
            "posterior or its gradient is not finite there, or the warm-up was too short. Scale "
            "the inputs to about one, check the network for NaN, take more steps, or train longer "
            "with `start=MAP(epochs=...)`."
        )
    count, theta = draws.shape[1], draws.flatten(0, 1)
    return ChainsPosterior(
        network=start.model.network,
        likelihood=start.model.likelihood,
        seed=start.model.seed,
        theta=start.model.lift(theta) if isinstance(start.model, Plane) else theta,
        statistics={name: s.repeat_interleave(count, 0) for name, s in start.statistics.items()},
        chains=len(draws),
        divergences=divergences,
        warmup_divergences=warmup_divergences,
        record={"steps": torch.full_like(divergences, steps), **record},
    )
