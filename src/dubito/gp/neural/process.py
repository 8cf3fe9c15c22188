"""Training a neural process on a stream of tasks, and predicting from a context."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, final

import torch
from torch import Tensor

from dubito.core.checks import checked_device
from dubito.core.data import TensorData
from dubito.core.distributions import Bell
from dubito.core.errors import check_choice, check_count, check_positive, check_seed, require_count
from dubito.core.forecast import DrawsForecast, Forecast
from dubito.core.inputs import as_tensor, check_finite
from dubito.core.posterior import Posterior
from dubito.core.predictive import Predictive, forecast_blocks
from dubito.core.randomness import fitting_state, normal_like, stream
from dubito.core.sources import as_data, input_batches
from dubito.core.storage import saved
from dubito.core.training import Adam, training_steps
from dubito.gp.kernels import Kernel, SquaredExponential
from dubito.gp.kernels.sample import Sample
from dubito.gp.neural.network import HEADS, NeuralProcessNetwork
from dubito.gp.paths import normal

Task = tuple[Tensor, Tensor]


@saved
@final
@dataclass(frozen=True, eq=False, repr=False)
class NeuralProcessPosterior(Posterior):
    """A trained neural process and a context, which is empty at first, and whose rows it holds.

    Only the latent variable's share of the variance counts as epistemic. The rest mixes noise with
    ignorance, and is independent from row to row in samples.
    """

    network: NeuralProcessNetwork
    units: tuple[Tensor, Tensor, Tensor, Tensor]  # the centre and spread of x, then of y
    target_shape: tuple[int, ...]
    seed: int
    context: Task  # standardised

    def condition(self, x: Any, y: Any) -> "NeuralProcessPosterior":
        """With these rows as the context, in place of any other."""
        empty = (self.context[0][:0], self.context[1][:0])
        return dataclasses.replace(self, context=empty).update((x, y))

    def update(self, data: Any) -> "NeuralProcessPosterior":  # type: ignore[override]
        """With these rows added to the context."""
        batches = list(as_data(data).batches(4096))
        x = torch.cat([self.context[0], *(self._standard(batch.x, 0) for batch in batches)])
        y = torch.cat([self.context[1], *(self._standard(batch.y, 2) for batch in batches)])
        return dataclasses.replace(self, context=(x, y))

    def predict(self, x: Any, draws: int | None = None) -> Predictive:
        check_count("draws", draws)
        network, (context_x, context_y) = self.network, (part[None] for part in self.context)
        draws = (draws or 32) if network.latent_size else 1
        with torch.no_grad():
            codes = network.encode(context_x, context_y)
            mean, std = network.latent(codes)
            z = mean + std * normal((draws, 1, network.latent_size), mean, self.seed, "latent")

        def forecast(rows: Tensor) -> Forecast:
            represented = network.represent(rows[None], context_x, context_y, codes)
            mean, std = (part.double() * self.units[3] for part in network.decode(represented, z))
            shape = (draws, len(rows), *self.target_shape)
            return DrawsForecast(Bell((mean + self.units[2]).view(shape), std.view(shape)))

        size = max(1, 2**20 // max(64 * draws, HEADS * context_x.shape[1]))
        batches = (self._standard(batch, 0) for batch in input_batches(x))
        blocks = (part for rows in batches if len(rows) for part in rows.split(size))
        return Predictive(forecast_blocks(forecast, blocks), self.seed)

    def _standard(self, values: Tensor, first: int) -> Tensor:
        center, spread = self.units[first : first + 2]
        if not isinstance(values, Tensor) or values.shape[1:].numel() != len(center):
            raise ValueError(
                f"The {'targets' if first else 'inputs'} need {len(center)} columns, as in "
                f"training, but have shape {tuple(getattr(values, 'shape', ()))}."
            )
        return ((values.reshape(len(values), len(center)).to(center) - center) / spread).float()

    def __repr__(self) -> str:
        return f"NeuralProcessPosterior({self.network.settings}, {len(self.context[0])} rows)"


@final
@dataclass(frozen=True)
class NeuralProcess:
    """Learns a prior over functions from examples of them.

    Args:
        kind: "conditional", "latent", or "attentive", which is latent too.
        width: Of the hidden layers, a multiple of 8.
        steps: Batches of tasks to train on.
        learning_rate: Adam's, at its peak.
    """

    kind: Literal["conditional", "latent", "attentive"] = "attentive"
    width: int = 64
    steps: int = 3000
    learning_rate: float = 3e-3

    def __post_init__(self) -> None:
        check_choice("kind", self.kind, ("conditional", "latent", "attentive"))
        require_count("width", self.width, least=HEADS)
        require_count("steps", self.steps)
        check_positive("learning_rate", self.learning_rate)
        if self.width % HEADS:
            raise ValueError(f"width must be a multiple of {HEADS}, got {self.width}.")

    def fit(
        self,
        tasks: Iterable[Any],
        *,
        seed: int = 0,
        device: torch.device | str | None = None,
        progress: bool | None = None,
    ) -> NeuralProcessPosterior:
        """`tasks` gives pairs of inputs (tasks, points, ...) and targets (tasks, points, ...), and
        is gone through again if it ends. A random part of each task's points is its context."""
        check_seed(seed)
        place = checked_device(device) or torch.device("cpu")
        with fitting_state(seed, place):
            batches = _endless(tasks)
            first = next(batches)
            samples = [Sample(p.reshape(p.shape[:2].numel(), -1).to(place)) for p in first]
            units: Any = tuple(unit for s in samples for unit in (s.x.mean(0), s.spread))
            inputs, outputs = len(units[0]), len(units[2])
            network = NeuralProcessNetwork(self.kind, inputs, outputs, self.width, seed)
            network.to(place, torch.float32)
            empty = tuple(units[0].new_empty(0, size).float() for size in (inputs, outputs))
            process = NeuralProcessPosterior(network, units, tuple(first[1].shape[2:]), seed, empty)
            self._train(process, itertools.chain([first], batches), progress)
        return process

    def _train(
        self, process: NeuralProcessPosterior, tasks: Iterator[Task], progress: bool | None
    ) -> None:
        parameters, generator = list(process.network.parameters()), stream(process.seed, "tasks")
        theta = torch.nn.utils.parameters_to_vector(parameters).detach()
        torch.nn.utils.vector_to_parameters(theta, parameters)  # they become views of theta
        adam, numbers = Adam(theta, torch.full_like(theta, self.learning_rate)), torch.zeros(1)
        for step in training_steps(
            "NeuralProcess",
            TensorData(numbers, numbers),
            adam.state,
            batch_size=1,
            epochs=self.steps,
            seed=process.seed,
            progress=progress,
        ):
            x, y = next(tasks)
            order = torch.randperm(x.shape[1], generator=generator)
            x, y = (
                process._standard(part[:, order].flatten(0, 1), first).unflatten(0, part.shape[:2])
                for part, first in ((x, 0), (y, 2))
            )
            count = int(torch.randint(x.shape[1], (), generator=generator))
            with torch.enable_grad():
                bound = _bound(process.network, x, y, count, generator)
                grads = torch.autograd.grad(bound, parameters, materialize_grads=True)
            grad = torch.cat([part.flatten() for part in grads])
            adam.climb(grad / grad.norm().clamp_min(1), step)


def _bound(
    network: NeuralProcessNetwork, x: Tensor, y: Tensor, count: int, generator: torch.Generator
) -> Tensor:
    """On the mean log density of the points after the first `count`, given those. The context's own
    points are left out, or the network would learn to copy their noise."""
    codes = network.encode(x, y)
    (mean, std), (known_mean, known_std) = network.latent(codes), network.latent(codes[:, :count])
    represented = network.represent(x[:, count:], x[:, :count], y[:, :count], codes[:, :count])
    z = mean + std * normal_like(mean, generator)
    densities = Bell(*network.decode(represented, z)).log_prob(y[:, count:])
    ratio = std / known_std
    divergence = (ratio.square() + ((mean - known_mean) / known_std).square() - 1) / 2 - ratio.log()
    return (densities.sum() - divergence.sum()) / densities.numel()


def _endless(tasks: Iterable[Any]) -> Iterator[Task]:
    while True:
        number = -1
        for number, pair in enumerate(tasks):
            if not isinstance(pair, tuple | list) or len(pair) != 2:
                raise TypeError(f"`tasks` must give pairs (x, y), got {type(pair).__name__}.")
            x, y = as_tensor(pair[0], "inputs").double(), as_tensor(pair[1], "targets").double()
            if x.ndim < 2 or x.shape[:2] != y.shape[:2] or x.shape[1] < 2 or not y.numel():
                raise ValueError(
                    "Each batch needs inputs and targets of shape (tasks, points, ...) with at "
                    f"least two points, got {tuple(x.shape)} and {tuple(y.shape)}."
                )
            check_finite((x, y), "tasks", f" of batch {number}")
            yield x, y
        if number < 0:
            raise ValueError(
                "The tasks ran out. Give an endless stream, a list of batches, or fewer `steps`."
            )


def prior_tasks(
    kernel: Kernel | None = None,
    *,
    noise_std: float = 0.1,
    inputs: int = 1,
    points: int = 64,
    tasks: int = 16,
    seed: int = 0,
) -> Iterator[Task]:
    """Endless batches of functions from a Gaussian process, at inputs spread evenly over [-2, 2].
    By default the kernel is a squared exponential of length scale 0.5. A batch holds `tasks`
    functions of so many `inputs`, each seen at `points` places with a noise of `noise_std`."""
    check_positive("noise_std", noise_std)
    for name, count in {"inputs": inputs, "points": points, "tasks": tasks}.items():
        require_count(name, count)
    generator = stream(seed, "prior tasks")

    def uniform(*shape: int) -> Tensor:
        return 4 * torch.rand(*shape, inputs, generator=generator, dtype=torch.float64) - 2

    started = (kernel or SquaredExponential(0.5, 1.0)).started(Sample(uniform(1000)))

    def batch() -> Task:
        x = uniform(tasks, points)
        matrices = torch.stack([started.matrix(rows, rows) for rows in x])
        matrices.diagonal(dim1=1, dim2=2).add_(noise_std**2)
        return x, (torch.linalg.cholesky(matrices) @ normal_like(x[..., :1], generator))[..., 0]

    return (batch() for _ in itertools.count())
