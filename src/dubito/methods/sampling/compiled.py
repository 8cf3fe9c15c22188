"""Chains whose steps are traced into machine code around the fused kernel, one chain a thread."""

import inspect
import itertools
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dubito.core.model import Start
from dubito.fused.compiling import (
    Floats,
    Integer,
    Integers,
    Real,
    aligned,
    call,
    compile_function,
    denormals_flushed,
    digest,
    read,
    words,
)
from dubito.fused.dense import DenseModel
from dubito.fused.generator import normal_pair, seed_state, shuffle_part, uniform
from dubito.fused.kernel import Plan, Request
from dubito.fused.tensors import PADDING, WIDTH, Stored, Symbol
from dubito.fused.threads import share
from dubito.fused.tracing import (
    DOUBLE,
    INT32,
    INT64,
    Pointer,
    Value,
    Variable,
    blocks,
    convert,
    loop,
    repeat,
    when,
    where,
)
from dubito.methods.sampling.chains import Chains, Step, Thinning, leaves, replace_leaves

_COMPILED: dict[str, Any] = {}


class Job(NamedTuple):
    """Some steps of one chain."""

    kernel: Integer
    callback: Integer  # if not null, takes the kernel's request too, and adds to its results
    plan: Integers
    workspace: Floats
    chain: Integer
    weight: Real  # of a batch's log likelihood
    batches: Integer  # in a pass
    order: Integers  # the next batch's number, then the shuffled rows; null without batches
    random: Integers
    memory: Floats  # a vector of noise, the state's vectors, and then its numbers in float64
    stride: Integer  # between vectors
    start: Integer
    stop: Integer
    draws: Floats
    first_draw: Integer
    spacing: Integer


class CompiledChains(Chains):
    """A state's float32 tensors are its vectors, and its float64 tensors are its numbers."""

    def __init__(
        self,
        start: Start,
        batch_size: int | None,
        advance: Callable[[int], None],
        kernel: DenseModel | None = None,
    ) -> None:
        super().__init__(start, batch_size, advance)
        kernel = kernel or self.model.fused
        assert kernel is not None
        self._dense, data = kernel, self.model.data
        self._dense.check(tuple(start.theta.shape))
        self._batches = 1 if batch_size is None else data.count_batches(batch_size)
        self._orders = [
            np.r_[0, : data.rows].astype(np.int64) if self._batches > 1 else None
            for _ in self.seeds
        ]
        self._random = aligned((len(self.seeds), len(seed_state(0))), np.int32)
        self._random[:] = [seed_state(seed) for seed in self.seeds]

    def number(self, value: float, precise: bool = False) -> Tensor:
        return torch.full((len(self.seeds), 1), value, dtype=torch.float64)

    def get_state(self) -> Any:
        return self._random, self._orders

    def set_state(self, state: Any) -> None:
        self._random[:], self._orders = state

    def take_steps(self, step: Step, state: Any, steps: range, thinning: Thinning) -> None:
        run = _compiled(step, state)
        vectors = [leaf.numpy() for leaf in leaves(state) if leaf.dtype != torch.float64]
        numbers = [leaf.numpy() for leaf in leaves(state) if leaf.dtype == torch.float64]
        chains, size = self.start.theta.shape
        stride = math.ceil(size / PADDING) * PADDING
        end = (1 + len(vectors)) * stride
        memory = aligned((chains, end + math.ceil(2 * len(numbers) / PADDING) * PADDING))
        places = [memory[:, (1 + i) * stride :][:, :size] for i in range(len(vectors))]
        places += [memory[:, end:].view(np.float64)[:, i : i + 1] for i in range(len(numbers))]
        draws = thinning.draws.numpy()

        def job(chain: int) -> Job:
            return Job(
                kernel=self._dense.kernel,
                callback=0,
                plan=self._dense.plan,
                workspace=self._dense.workspace(),
                chain=chain,
                weight=self._batches * self.model.scale(None),
                batches=self._batches,
                order=self._orders[chain],
                random=self._random[chain],
                memory=memory[chain],
                stride=stride,
                start=steps.start,
                stop=steps.stop,
                draws=draws[chain],
                first_draw=thinning.first,
                spacing=thinning.spacing,
            )

        for place, leaf in zip(places, vectors + numbers, strict=True):
            place[...] = leaf
        self.dispatch(run, job, memory, steps)
        for place, leaf in zip(places, vectors + numbers, strict=True):
            leaf[...] = place

    def dispatch(self, run: Any, job: Callable[[int], Job], memory: NDArray, steps: range) -> None:
        """Give each chain's job to the compiled step. A job belongs to the thread that made it."""
        share(lambda chain: run((words(job(chain)),)), len(memory))


class TracedTarget:
    """`chains.Target` for one chain in compiled code."""

    def __init__(self, job: Job) -> None:
        self.job, self.plan, self.random = job, read(Plan, job.plan), job.random.to(INT32)
        self.noise = Stored(job.memory, self.plan.parameters)
        self.precision = Stored(job.workspace + self.plan.precision_at, self.plan.parameters)

    def differentiate(self, position: Stored, gradient: Stored) -> Symbol:
        job, rows = self.job, self.plan.rows
        batched = job.order.address != 0
        batch = Variable(0, INT64)
        with when(batched):
            batch.value = job.order[0]
            job.order[0] = (batch.value + 1) % job.batches
        start, stop = (rows * (batch.value + i) // job.batches for i in (0, 1))
        with when(batched):
            shuffle_part(self.random, job.order + 1, start, stop, rows)
        order = job.order + where(batched, convert(1, INT64), 0)
        request = Request(
            job.plan,
            job.workspace,
            position.pointer,
            gradient.pointer,
            order,
            start,
            stop,
            job.weight,
            job.chain,
        )
        gradient.version += 1
        self.precision.version += 1
        value = Variable(call(job.kernel, request), DOUBLE)
        with when(job.callback != 0):
            value.value += call(job.callback, request)
        return Symbol.number(value.value)

    def prior_precision(self, position: Stored) -> Symbol:
        return self.precision

    def normal(self, like: Symbol) -> Symbol:
        if like.size is None:
            return Symbol.number(convert(normal_pair(self.random)[0].lane(0), DOUBLE))
        noise = self.noise.pointer
        for i in loop(0, like.size, 2 * WIDTH):
            noise[i, WIDTH], noise[i + WIDTH, WIDTH] = normal_pair(self.random)
        self.noise.version += 1
        return self.noise * 1

    def uniform(self, like: Symbol) -> Symbol:
        return Symbol.number(uniform(self.random))

    def when(self, condition: Symbol) -> Iterator[None]:
        with when(condition.formula(None)):
            yield


def _compiled(step: Any, state: Any) -> Any:
    function = getattr(step, "func", step)
    options = sorted(getattr(step, "keywords", {}).items())
    folders = Path(__file__).parent, Path(inspect.getfile(function)).parent
    layout = replace_leaves(state, lambda leaf: leaf.dtype)
    key = repr((function.__module__, function.__qualname__, options, layout, *map(digest, folders)))

    def run_chain(block: Pointer) -> Value:
        job = read(Job, block)
        target = TracedTarget(job)
        size = target.plan.parameters
        count = sum(leaf.dtype != torch.float64 for leaf in leaves(state))
        vectors = (Stored(job.memory + i * job.stride, size) for i in itertools.count(1))
        after = (job.memory + (1 + count) * job.stride).to(DOUBLE)
        numbers = (Stored(after + i) for i in itertools.count())
        traced = replace_leaves(
            state, lambda leaf: next(numbers if leaf.dtype == torch.float64 else vectors)
        )
        with denormals_flushed():
            for number in loop(job.start, job.stop):
                if hasattr(traced, "remaining"):
                    traced.remaining.copy_(1)
                    for _ in repeat(lambda: traced.remaining.formula(None) > 0):
                        step(target, traced)
                else:
                    step(target, traced)
                since = number - job.first_draw
                with when((since >= 0) & (since % job.spacing == 0)):
                    draw = job.draws + since // job.spacing * size
                    for i, lanes in blocks(size, (WIDTH, 1)):
                        draw[i, lanes] = traced.position.pointer[i, lanes]
        return job.stop

    if key not in _COMPILED:
        _COMPILED[key] = compile_function(run_chain, (np.zeros(1, np.int64),), key)
    return _COMPILED[key]
