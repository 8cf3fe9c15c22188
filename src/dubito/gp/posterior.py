"""A Gaussian over functions, as a `Posterior`."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any, final

import torch
from torch import Tensor

from dubito.core.data import TensorData
from dubito.core.errors import UnavailableError, check_count, require_count
from dubito.core.forecast import DerivedForecast, Forecast, MixedForecast
from dubito.core.gaussian_forecast import GaussianOutputs
from dubito.core.inputs import Inputs, check_columns, count_rows, map_inputs, take_rows
from dubito.core.likelihood import Likelihood, Probe
from dubito.core.posterior import Evidence, Posterior
from dubito.core.predictive import Predictive, forecast_blocks
from dubito.core.sources import as_data, input_batches
from dubito.core.storage import saved
from dubito.gp.dates import in_days
from dubito.gp.kernels import Kernel
from dubito.gp.kernels.sample import as_points
from dubito.gp.problem import Problem
from dubito.gp.targets import as_targets, row_variances
from dubito.likelihoods import Gaussian

Paths = Callable[[Inputs], Tensor]  # some rows to (draws, rows, outputs), the same functions always


class Latent(ABC):
    """What a solver has learned about the latent functions."""

    if TYPE_CHECKING:  # each is a field or a property of every subclass

        @property
        def kernel(self) -> Kernel: ...

        @property
        def evidence(self) -> Evidence | None: ...

    @abstractmethod
    def moments(self, x: Inputs) -> tuple[Tensor, Tensor]:
        """Means (rows, outputs) and variances that broadcast to them. An even mixture of Gaussians
        has its parts on a first axis."""

    @abstractmethod
    def paths(self, n: int, seed: int) -> Paths: ...

    @abstractmethod
    def updated(self, more: Problem) -> "Latent":
        """After more rows, with the same hyperparameters."""

    @property
    def block_rows(self) -> int:
        return 2048


@final
@dataclass(frozen=True)
class _DrawnWhole(DerivedForecast):
    """A mixture each of whose parts, such as `part`, already draws functions from the whole."""

    part: Forecast

    def sample_functions(self, n: int, seed: int) -> Tensor:
        return self.part.sample_functions(n, seed)

    def sample(self, n: int, seed: int, noise: torch.Generator) -> Tensor:
        return self.part.sample(n, seed, noise)


@saved
@final
@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class GaussianProcess(Posterior):
    """The result of `dubito.gp.fit`. It computes in double precision, whatever it is given.

    Its fields are set by the solver. `columns` holds the names of the data frame that it was fitted
    on, if any, and a frame with other columns is refused.
    """

    latent: Latent
    likelihood: Likelihood
    outputs: int
    noise: Tensor
    input_shape: tuple[int, ...] | None  # of a row, unless a network takes the inputs as they are
    seed: int
    columns: Sequence[str] = ()  # their names, if it was fitted on a data frame

    @classmethod
    def of(cls, problem: Problem, latent: Latent, raw: bool = False) -> "GaussianProcess":
        return cls(
            latent=latent,
            likelihood=problem.likelihood,
            outputs=problem.outputs,
            noise=problem.noise,
            input_shape=None if raw else tuple(problem.x.shape[1:]),
            seed=problem.seed,
            columns=problem.columns,
        )

    @property
    def kernel(self) -> Kernel:
        """With its tuned hyperparameters."""
        return self.latent.kernel

    @property
    def jitter(self) -> float:
        """The variance that had to be added to the noise's for the kernel matrix to factorise."""
        return getattr(self.latent, "jitter", 0.0)

    @property
    def noise_std(self) -> Tensor:
        """Of Gaussian noise, shaped as one row's targets."""
        if not isinstance(self.likelihood, Gaussian):
            raise UnavailableError("`noise_std` is for Gaussian noise. Use `predict(x).aleatoric`.")
        outputs = self.noise.new_zeros(1, 1, self.outputs)
        return self.likelihood.distribution(outputs, self._noise).scale[0, 0]

    def log_evidence(self) -> Evidence:
        """The log marginal likelihood in nats. Its `kind` says how the solver estimated it."""
        if self.latent.evidence is None:
            return super().log_evidence()
        return self.latent.evidence

    def predict(self, x: Any, draws: int | None = None) -> Predictive:
        """The integrals need no draws, so `draws` changes nothing."""
        check_count("draws", draws)
        blocks = forecast_blocks(self.forecaster(), self.blocks(x))
        return self.likelihood.predictive(blocks, self.seed)

    def forecaster(self) -> Callable[[Inputs], Forecast]:
        # Every block of rows asks for the same functions.
        return partial(self._forecast, lru_cache(maxsize=2)(self.latent.paths))

    def functions(self, n: int, seed: int | None = None) -> Callable[[Any], Tensor]:
        """n functions from the posterior, to call and differentiate at any inputs. They give what
        `predict(x).sample_functions(n, seed)` does for numbers, (n, rows, ...), at no cost for
        variances."""
        require_count("n", n)
        with torch.no_grad():
            paths = self.latent.paths(n, self.seed if seed is None else seed)

        def evaluate(x: Any) -> Tensor:
            tracked = isinstance(x, Tensor) and x.requires_grad
            blocks = [self._checked(x)] if tracked else self.blocks(x)
            latent = torch.cat([paths(block) for block in blocks], 1)
            return self.likelihood.distribution(latent, self._noise.expand(n, -1)).mean

        return evaluate

    def update(self, data: Any, noise_std: Any = None) -> "GaussianProcess":  # type: ignore[override]
        """The posterior after more rows, with the same hyperparameters and prior mean."""
        if isinstance(data, tuple | list) and len(data) == 2:
            check_columns(data[0], self.columns)
            pair = [in_days(data[0]), data[1]]
            data = pair if isinstance(data, list) else tuple(pair)
        rows = as_data(data)
        batches = [rows.whole] if isinstance(rows, TensorData) else list(rows.batches(1024))
        xs = [self._checked(batch.x) for batch in batches]
        x = xs[0] if len(xs) == 1 else _joined(xs)
        y = as_targets(
            torch.cat([batch.y for batch in batches]), self.likelihood, self.noise.device
        )
        latent = self.noise.new_zeros(min(2, len(y)), self.outputs)
        self.likelihood.adapt(Probe(latent, y[:2], y, "", False))
        self.likelihood.log_prob(latent[None], y[:2], self._noise)  # both refuse wrong targets
        more = Problem(
            x=x,
            y=y,
            kernel=self.kernel,
            likelihood=self.likelihood,
            outputs=self.outputs,
            noise=self.noise,
            row_noise=row_variances(noise_std, y, self.likelihood),
            seed=self.seed,
        )
        with torch.inference_mode(False), torch.no_grad():
            return dataclasses.replace(self, latent=self.latent.updated(more))

    @property
    def _noise(self) -> Tensor:
        return self.noise.expand(1, self.likelihood.noise_size)

    def _checked(self, x: Inputs) -> Inputs:
        if self.input_shape is None:
            return map_inputs(lambda tensor: tensor.to(self.noise.device, copy=True), x)
        if not isinstance(x, Tensor):
            raise TypeError(f"The inputs must be one array or tensor, got a {type(x).__name__}.")
        points = as_points(x, self.noise.device)
        if points.shape[1:] != self.input_shape:
            raise ValueError(
                f"The inputs have shape {tuple(x.shape)}, but each row had the shape "
                f"{self.input_shape} in training. Give the same columns, with the rows first: "
                "a single row is x[None]."
            )
        return points.clone()  # draws are made later, and the caller may reuse the array

    def blocks(self, x: Any) -> Iterator[Inputs]:
        check_columns(x, self.columns)
        size = self.latent.block_rows * (1 if self.noise.is_cpu else 8)
        for batch in input_batches(in_days(x)):
            for first in range(0, count_rows(batch), size):
                yield self._checked(take_rows(batch, slice(first, first + size)))

    def _forecast(self, paths: Callable[[int, int], Paths], x: Inputs) -> Forecast:
        mean, variance = self.latent.moments(x)
        variance = variance.clamp_min(0).expand_as(mean)

        def draw(n: int, seed: int) -> Tensor:
            with torch.no_grad():
                return paths(n, seed)(x)

        def gaussian(mean: Tensor, variance: Tensor) -> Forecast:
            outputs = GaussianOutputs(mean, variance, draw)
            return self.likelihood.gaussian_forecast(outputs, self._noise)

        if mean.ndim == 2:
            return gaussian(mean, variance)
        parts = list(map(gaussian, mean, variance))
        return _DrawnWhole(MixedForecast(parts), parts[0])

    def __repr__(self) -> str:
        return f"GaussianProcess({type(self.latent).__name__}, {self.kernel}, {self.likelihood})"


@dataclass(frozen=True, kw_only=True)
class Solver(ABC):
    """A way to get from a problem to a posterior. With `optimize=False` the hyperparameters stay
    as they were given."""

    optimize: bool = True

    @abstractmethod
    def fit(self, problem: Problem) -> Posterior:
        """Tune and condition. Users call `dubito.gp.fit`, which builds the problem."""

    def require_gaussian(self, problem: Problem) -> None:
        if not isinstance(problem.likelihood, Gaussian):
            raise ValueError(
                f"gp.{type(self).__name__} needs Gaussian noise, but the likelihood is "
                f"{type(problem.likelihood).__name__}. Use method=gp.Variational()."
            )


def _joined(parts: list[Inputs]) -> Inputs:
    first = parts[0]
    if isinstance(first, dict):
        return {name: _joined([part[name] for part in parts]) for name in first}
    if isinstance(first, tuple):
        return tuple(_joined(list(each)) for each in zip(*parts, strict=True))
    return torch.cat(parts) if isinstance(first, Tensor) and first.ndim else first
