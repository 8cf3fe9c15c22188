"""Compiled steps around PyTorch's gradient, for a small network that the fused kernel cannot take.

A step's own arithmetic is some hundreds of PyTorch calls, and costs more than such a network's
gradient. So the step and the prior run as machine code, which calls back for the likelihood.
"""

import ctypes
import math
from collections.abc import Callable, Generator
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dubito.core.data import Batch
from dubito.core.model import Model, Start
from dubito.core.network import pick
from dubito.core.prior import NormalDensity
from dubito.core.tuned import TunedPath
from dubito.fused.compiling import words
from dubito.fused.dense import DenseModel
from dubito.fused.kernel import Request
from dubito.fused.spec import GroupedNormal, Head, Layer
from dubito.methods.sampling.chains import EndlessBatches
from dubito.methods.sampling.compiled import CompiledChains, Job

_Callback = ctypes.CFUNCTYPE(ctypes.c_double, ctypes.POINTER(ctypes.c_int64))
_FIELDS = [Request._fields.index(name) for name in ("theta", "gradient", "chain")]


class CallingChains(CompiledChains):
    """The chains take turns on one thread, and share their batches."""

    def __init__(
        self, start: Start, batch_size: int | None, advance: Callable[[int], None]
    ) -> None:
        super().__init__(start, None, advance, _prior_kernel(start.model))
        self.batch_size, self._source = batch_size, EndlessBatches(self.model, batch_size)
        self._batch: tuple[Batch | None, float] = None, 1.0
        self._failure: BaseException | None = None

    def get_state(self) -> Any:
        return super().get_state(), self._source.get_state()

    def set_state(self, state: Any) -> None:
        super().set_state(state[0])
        self._source.set_state(state[1])

    def dispatch(self, run: Any, job: Callable[[int], Job], memory: NDArray, steps: range) -> None:
        answers = self._answers(torch.from_numpy(memory).view(-1))
        next(answers)
        callback = _Callback(answers.send)
        address = ctypes.cast(callback, ctypes.c_void_p).value
        jobs = [job(chain)._replace(callback=address) for chain in range(len(memory))]
        size = 1 if self.batch_size else len(steps)  # a step on a minibatch takes one gradient
        for first in steps[::size]:
            self._batch = next(self._source)
            for each in jobs:
                run((words(each._replace(start=first, stop=first + size)),))
                if self._failure is not None:
                    raise self._failure

    def _answers(self, memory: Tensor) -> Generator[float, Any, None]:
        """Answers each `Request` with the log likelihood, and adds its gradient to the prior's.

        No exception can pass through machine code, so one is kept for later, and NaN ends the
        trajectory. A function could be hit by Ctrl-C before it reached its `try`; this cannot.
        """
        model, value = self.model, math.nan

        @cache
        def vector(address: int) -> Tensor:
            return memory[None, (address - memory.data_ptr()) // memory.itemsize :][:, : model.size]

        try:
            while True:
                request = yield value
                torch.set_flush_denormal(False)  # or any thread that starts now would inherit it
                position, gradient, chain = (request[field] for field in _FIELDS)
                batch, share = self._batch
                statistics = pick(self.start.statistics, slice(chain, chain + 1))
                values, slopes = model.likelihood_value_and_grad(
                    vector(position), batch, statistics
                )
                total = vector(gradient).add_(slopes)
                if share != 1:
                    total.mul_(share)
                value = values.item()
        except GeneratorExit:
            raise
        except BaseException as failure:
            self._failure = failure
        while True:
            yield math.nan


def _prior_kernel(model: Model) -> DenseModel:
    """The fused kernel over no rows, which leaves the prior."""
    assert isinstance(model.density, NormalDensity)
    nothing, size = np.zeros((0, 1)), model.size
    flat = GroupedNormal(np.zeros((1, size)), np.zeros(size), np.full(size, -1), 1.0, 1.0)
    kernel = DenseModel([Layer(1, 1, 0, None)], Head("bernoulli"), flat, nothing, nothing)
    return TunedPath(kernel, 0.0).with_prior(model.density, model.noise_density)
