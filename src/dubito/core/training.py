"""The one training loop, its settings and its optimiser."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from dubito.core.checkpoints import Checkpoint, Passes, Stage
from dubito.core.data import Batch, Data
from dubito.core.errors import check_count, check_positive
from dubito.core.initialization import typical_size
from dubito.core.method import Method
from dubito.core.model import Start
from dubito.core.progress import progress_bar
from dubito.core.randomness import derive
from dubito.core.team import Team

_CHECKPOINTS = 20  # times in a run at which to look for divergence and to validate


@dataclass(frozen=True)
class Step:
    batch: Batch
    number: int  # from one
    total: int
    checkpoint: bool  # one of a few evenly spaced steps, the last among them

    @property
    def fraction(self) -> float:
        return (self.number - 1) / self.total

    @property
    def rate(self) -> float:
        """A factor for the learning rate: a short warm-up, then a cosine down to zero."""
        return min(1.0, 20 * self.number / self.total) * (1 + math.cos(math.pi * self.fraction)) / 2


def training_steps(
    label: str,
    data: Data,
    state: Sequence[Tensor],
    *,
    batch_size: int,
    epochs: int,
    seed: int,
    progress: bool | None,
    lone_rows: bool = True,
    checkpoint: Checkpoint | None = None,
    team: Team | None = None,
) -> Iterator[Step]:
    """Go through the batches of every epoch. `state` is all that the caller updates.

    Without `lone_rows` a batch of one row, which batch norm cannot take, is passed over.
    """
    device = None if checkpoint is None else state[0].device
    passes = Passes(data, batch_size, lambda epoch: derive(seed, "epoch", epoch), device)
    stage = Stage(checkpoint, team or Team(), [*state, passes])
    total, number = epochs * data.count_batches(batch_size), stage.done
    spacing = math.ceil(total / _CHECKPOINTS)
    with progress_bar(label, total, progress) as advance:
        advance(number)
        while passes.epoch < epochs:
            for batch in passes.rest():
                number = min(number + 1, total)
                step = Step(batch, number, total, (total - number) % spacing == 0)
                if lone_rows or batch.rows > 1:
                    yield step
                if step.checkpoint and not _finite(state):
                    raise ValueError(
                        f"Training diverged by step {number}: the weights are not finite. "
                        "Lower `learning_rate`, or scale the inputs to about one."
                    )
                advance(1)
                if number < total:
                    stage.reached(number)
    stage.reached(total, last=True)


def _finite(state: Sequence[Tensor]) -> bool:
    """The least and greatest entries tell, with no temporary of a tensor's size."""
    return all(math.isfinite(end) for t in state if t.numel() for end in t.detach().aminmax())


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """The settings of everything that trains. Left at None, each follows the model and the data.

    Args:
        epochs: Passes over the data.
        batch_size: Rows in a step. By default, a loader's own. One that augments or streams its
            rows always keeps its own.
        learning_rate: At its peak, before it falls to zero.
    """

    epochs: int | None = None
    batch_size: int | None = None
    learning_rate: float | None = None

    def __post_init__(self) -> None:
        check_count("epochs", self.epochs)
        check_count("batch_size", self.batch_size)
        check_positive("learning_rate", self.learning_rate)


@dataclass(frozen=True, kw_only=True)
class Training(Schedule, Method):
    """A method that trains a network."""

    def steps(self, start: Start, state: Sequence[Tensor]) -> Iterator[Step]:
        """`training_steps` over a model's data, with these settings."""
        model, (size, epochs, _) = start.model, self.plan(start)
        return training_steps(
            type(self).__name__,
            model.data,
            state,
            batch_size=size,
            epochs=epochs,
            seed=model.seed,
            progress=model.progress,
            lone_rows=not model.network.statistics,
            checkpoint=model.checkpoint,
            team=model.team,
        )

    def plan(self, start: Start) -> tuple[int, int, int]:
        """The batch size, the number of epochs and the number of steps."""
        data = start.model.data
        size = self.batch_size or data.batch_size or self.default_batch_size(start)
        epochs = self.epochs or _default_epochs(start, data.count_batches(size))
        return size, epochs, epochs * data.count_batches(size)

    def default_batch_size(self, start: Start) -> int:
        return default_batch_size(start)

    def rates(self, start: Start) -> Tensor:
        """Adam's step for each parameter: a fixed share of an untrained weight's size, and for a
        trained one a share that falls with the layer's width (Yang et al. 2021, "muP")."""
        network = start.model.network
        rates = start.theta.new_full((start.model.size,), 0.03)  # the noise's, which is in logs
        for weight, fresh in zip(network.layout, start.fresh, strict=True):
            size = typical_size(weight, start.theta[0, weight.span])
            if weight.role == "gain" or (weight.role == "bias" and weight.fan_in == 1):
                size = min(size, 1 / math.sqrt(weight.size))
            width = weight.shape[-1] if weight.role == "embedding" else weight.fan_in
            share = 0.15 if fresh else 0.08 / math.sqrt(width)
            rates[weight.span] = self.learning_rate or share * size
        return rates


def default_batch_size(start: Start) -> int:
    model = start.model
    affordable = max(8, 2**27 // model.network.trace(model.example).total)
    return min(affordable, 256 if model.data.rows <= 256 else 128)


def _default_epochs(start: Start, per_epoch: int) -> int:
    parameters = start.model.network.used_size(start.model.example)
    steps = 2000 if parameters < 10**5 else 1000 if parameters < 10**7 else 200
    passes = 10 if all(start.fresh) else 2
    return math.ceil(max(steps, min(passes * per_epoch, 50_000)) / per_epoch)


class Adam:
    """Adam, climbing, on one tensor with a learning rate for each entry of its last axis.

    `torch.optim` has no such rates, and its first step imports the compiler, which takes longer
    than a small fit.
    """

    def __init__(self, theta: Tensor, rates: Tensor) -> None:
        self.theta, self.inverse_rates = theta, 1 / rates
        self.momentum, self.squares = torch.zeros_like(theta), torch.zeros_like(theta)
        self._scratch = torch.empty_like(theta)

    @property
    def state(self) -> list[Tensor]:
        return [self.theta, self.momentum, self.squares]

    def clipped(self, grad: Tensor, step: Step) -> Tensor:
        """Each row held to three times its usual norm. Through the momentum, one spike would push
        every weight the same way for many steps."""
        if step.number <= 10:
            return grad
        usual = (self.squares.sum(-1, keepdim=True) / (1 - 0.99 ** (step.number - 1))).sqrt()
        return grad * (3 * usual / grad.norm(dim=-1, keepdim=True)).clamp_max(1)

    def climb(self, grad: Tensor, step: Step) -> None:
        self.momentum.lerp_(grad, 0.1)
        # The added constant also keeps a dead unit's entry from decaying into slow denormals.
        self.squares.mul_(0.99).addcmul_(grad, grad, value=0.01).add_(1e-18)
        correction = math.sqrt(1 - 0.99**step.number) / (1 - 0.9**step.number)
        divisor = torch.sqrt(self.squares, out=self._scratch).mul_(self.inverse_rates)
        self.theta.addcdiv_(self.momentum, divisor, value=step.rate * correction)
