"""Run a sampler's step on many chains, by PyTorch or as compiled code.

A step is a function `step(target, state)` that changes its state in place. The state is a nest of
named tuples of tensors: vectors (chains, size), and numbers (chains, 1) from `Chains.number`. It
is ordinary PyTorch code that never branches on a value, so a GPU is never waited for. Where the
model has a fused kernel, the same function is traced into machine code, one chain a thread,
or on a GPU into one kernel with a block of threads for each chain. For other small networks that
machine code calls PyTorch for the gradient alone.
`dubito.fused.tensors` lists the tensor methods that it may use. Options that change the code are
bound with `functools.partial`; numbers belong in the state, so they need no new compilation.

If the state has a number `remaining`, the runner counts transitions in place of steps. The step
takes one off when a transition ends, and while none remain it must leave the chain as it is.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from dubito.core.checkpoints import Passes, Stage
from dubito.core.data import Batch
from dubito.core.model import Model, Start
from dubito.core.randomness import derive

_CHUNK_SECONDS = 0.25  # between looks at the progress bar and at Ctrl-C
_TRANSITIONS = 25  # in a chunk, where PyTorch's chains wait for each other
_LEAPS = 32  # between looks at whether a GPU has finished them


class Target(Protocol):
    """What a step can ask of the model and of its chain's random stream."""

    def differentiate(self, position: Tensor, gradient: Tensor) -> Tensor:
        """Write the gradient of the log posterior, and give its value up to a constant, in
        float64. With a batch size, each call takes the next batch of a shuffled pass."""

    def prior_precision(self, position: Tensor) -> Tensor:
        """The prior's curvature, at the position that was last differentiated."""

    def normal(self, like: Tensor) -> Tensor:
        """Standard normal noise for a vector or a number. Use a vector before drawing the next."""

    def uniform(self, like: Tensor) -> Tensor:
        """A number between 0 and 1."""

    def when(self, condition: Tensor) -> Iterable[None]:
        """`for _ in when(condition):` may skip its body where the condition fails, or may not. So
        the body must change nothing there, draw no noise, and leave its results in the state."""


Step = Callable[[Target, Any], None]


def dot(first: Tensor, second: Tensor) -> Tensor:
    return (first * second).sum(-1, keepdim=True)


def leaves(state: Any) -> Iterator[Tensor]:
    for part in state:
        yield from leaves(part) if isinstance(part, tuple) else [part]


def replace_leaves(state: Any, replace: Callable[[Tensor], Any]) -> Any:
    parts = (replace_leaves(p, replace) if isinstance(p, tuple) else replace(p) for p in state)
    return getattr(state, "_make", tuple)(parts)


@dataclass(frozen=True)
class Thinning:
    """`draws[:, i]` takes `position` after step number `first + i * spacing`, counted from zero."""

    position: Tensor
    draws: Tensor
    first: int
    spacing: int


class Chains(ABC):
    """The chains of one fit. Each has its own random stream, from the seed and its index."""

    def __init__(
        self, start: Start, batch_size: int | None, advance: Callable[[int], None]
    ) -> None:
        self.start, self.model, self.batch_size = start, start.model, batch_size
        numbers = range(start.first, start.first + len(start.theta))
        self.seeds = [derive(self.model.seed, "chain", k) for k in numbers]
        self._advance, self._chunk = advance, 1

    @abstractmethod
    def number(self, value: float, precise: bool = False) -> Tensor:
        """A number for each chain. `precise` asks for float64, which must not meet a vector."""

    @abstractmethod
    def take_steps(self, step: Step, state: Any, steps: range, thinning: Thinning) -> None: ...

    @abstractmethod
    def get_state(self) -> Any:
        """For a checkpoint: the random streams, and the place in the data."""

    @abstractmethod
    def set_state(self, state: Any) -> None: ...

    def chunk(self, state: Any) -> int:
        """How many steps to take at once. It must not change the draws."""
        return self._chunk

    def vector(self, value: float = 0.0) -> Tensor:
        return torch.full_like(self.start.theta, value)

    def run(
        self, step: Step, state: Any, steps: int, kept: Tensor | int = 0, spacing: int | None = None
    ) -> Tensor:
        """Give `state.position` (chains, draws, size) at evenly spaced steps, up to the last.
        `kept` is the tensor to fill, or the number of draws."""
        position = state.position
        if not isinstance(kept, Tensor):
            kept = position.new_zeros(len(position), kept, position.shape[1])
        draws = kept.shape[1]
        spacing = spacing or max(1, steps // max(1, draws))
        thinning = Thinning(position, kept, steps - 1 - (draws - 1) * spacing, spacing)
        assert thinning.first >= 0
        stage = Stage(self.model.checkpoint, self.model.team, [*leaves(state), kept, self])
        self._advance(done := stage.done)
        while done < steps:
            count, began = min(self.chunk(state), steps - done), time.perf_counter()
            self.take_steps(step, state, range(done, done + count), thinning)
            pace = count / max(time.perf_counter() - began, 1e-6)
            self._chunk = max(1, min(16 * self._chunk, int(pace * _CHUNK_SECONDS)))
            done += count
            stage.reached(done, last=done == steps)
            self._advance(count)
        return kept


class EndlessBatches:
    """Batches, each with its size against the mean size. Weighted by that, the noise of a pass
    cancels even if its last batch is a single row. With no size, each is None: all the rows."""

    def __init__(self, model: Model, size: int | None) -> None:
        device = None if model.checkpoint is None else model.network.device
        self._passes = Passes(model.data, size or 0, partial(derive, model.seed, "pass"), device)
        self._mean_size = size and model.data.rows / model.data.count_batches(size)
        self._rest = self._passes.rest()

    def __next__(self) -> tuple[Batch | None, float]:
        if not self._mean_size:
            return None, 1.0
        while (batch := next(self._rest, None)) is None:
            self._rest = self._passes.rest()
        return batch, batch.rows / self._mean_size

    def get_state(self) -> Any:
        return self._passes.get_state()

    def set_state(self, state: Any) -> None:
        self._passes.set_state(state)
        self._rest = self._passes.rest()


class TorchChains(Chains):
    """All chains at once, for any network and device. They share their batches."""

    def __init__(
        self, start: Start, batch_size: int | None, advance: Callable[[int], None]
    ) -> None:
        super().__init__(start, batch_size, advance)
        device = start.theta.device
        self._generators = [torch.Generator(device).manual_seed(seed) for seed in self.seeds]
        self._batches, self._transitions = EndlessBatches(self.model, batch_size), 0

    def number(self, value: float, precise: bool = False) -> Tensor:
        theta = self.start.theta
        return theta.new_full((len(theta), 1), value, dtype=torch.float64 if precise else None)

    def take_steps(self, step: Step, state: Any, steps: range, thinning: Thinning) -> None:
        if hasattr(state, "remaining"):
            self._take_transitions(step, state, steps, thinning)
            return
        for number in steps:
            step(self, state)
            draw, remainder = divmod(number - thinning.first, thinning.spacing)
            if draw >= 0 and not remainder:
                thinning.draws[:, draw] = thinning.position

    def _take_transitions(self, step: Step, state: Any, steps: range, thinning: Thinning) -> None:
        # A chain draws noise while it waits for the others. New streams make that harmless.
        for generator, seed in zip(self._generators, self.seeds, strict=True):
            generator.manual_seed(derive(seed, self._transitions))
        self._transitions += len(steps)
        remaining, draws = state.remaining.fill_(len(steps)), thinning.draws
        rows = torch.arange(len(draws), device=draws.device)
        while remaining.any():
            for _ in range(1 if draws.is_cpu else _LEAPS):
                before = remaining.clone()
                step(self, state)
                for _ in self.when(remaining < before) if draws.shape[1] else ():
                    since = steps.stop - before.long() - thinning.first
                    due = (remaining < before) & (since >= 0) & (since % thinning.spacing == 0)
                    slots = (since[:, 0] // thinning.spacing).clamp(0, draws.shape[1] - 1)
                    draws[rows, slots] = thinning.position.where(due, draws[rows, slots])

    def chunk(self, state: Any) -> int:
        return _TRANSITIONS if hasattr(state, "remaining") else self._chunk

    def get_state(self) -> Any:
        streams = [generator.get_state() for generator in self._generators]
        return streams, self._transitions, self._batches.get_state()

    def set_state(self, state: Any) -> None:
        streams, self._transitions, place = state
        for generator, stream in zip(self._generators, streams, strict=True):
            generator.set_state(stream)
        self._batches.set_state(place)

    def differentiate(self, position: Tensor, gradient: Tensor) -> Tensor:
        batch, share = next(self._batches)
        value, result = self.model.value_and_grad(position, batch, self.start.statistics)
        torch.mul(result, share, out=gradient)
        return value[:, None]

    def prior_precision(self, position: Tensor) -> Tensor:
        return self.model.prior_curvature(position)

    def normal(self, like: Tensor) -> Tensor:
        noise = torch.empty_like(like)
        for row, generator in zip(noise, self._generators, strict=True):
            row.normal_(generator=generator)
        return noise

    def uniform(self, like: Tensor) -> Tensor:
        return torch.special.ndtr(self.normal(like))

    def when(self, condition: Tensor) -> Iterable[None]:
        return () if condition.is_cpu and not condition.any() else (None,)
