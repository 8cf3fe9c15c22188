"""The log posterior of a dense network and its gradient, from the fused kernel."""

import copy
import math
import threading
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import gammaln

from dubito.fused.activations import ACTIVATIONS, NONE, RELU
from dubito.fused.compiling import PANEL, aligned, call, compile_function, read, words
from dubito.fused.heads import plan_head
from dubito.fused.kernel import LayerPlan, Plan, Request, compiled_kernel
from dubito.fused.prior import plan_prior
from dubito.fused.spec import GroupedNormal, Head, Layer
from dubito.fused.threads import share
from dubito.fused.tracing import INT64, Pointer, Value, Variable, at_most, loop, when, where

TILE_ROWS = 256
_TILED_BYTES = 2**26  # Larger tables are tiled as they are read, and never copied.
_JOB_WORK = 8_000_000  # Rows x parameters that outweigh the waking of a thread.
_MOST_PARTS = 32
_NO_ROWS = np.zeros(0, dtype=np.int64)


class Workspace:
    """Hands out places in one block of scratch memory."""

    size = 0

    def reserve(self, count: int) -> int:
        start = self.size
        self.size += (math.ceil(count / PANEL) + 4) * PANEL  # with room to overrun
        return start


def plan_layers(layers: Sequence[Layer], space: Workspace) -> NDArray[np.int64]:
    plans = []
    for index, layer in enumerate(layers, start=1):
        code, slope = _activation(layer, last=index == len(layers))
        units = space.reserve(layer.outputs * TILE_ROWS)
        slopes = units if code in (NONE, RELU) else space.reserve(layer.outputs * TILE_ROWS)
        bias = -1 if layer.bias is None else layer.bias
        plan = LayerPlan(
            layer.inputs, layer.outputs, layer.weight, bias, code, slope, units, slopes
        )
        plans.append(words(plan))
    return np.stack(plans)


class DenseModel:
    """A dense network, a head and a prior over rows x (N, F) and targets y (N, T), in float32."""

    def __init__(
        self,
        layers: Sequence[Layer],
        head: Head,
        prior: GroupedNormal,
        x: NDArray,
        y: NDArray,
        row_weights: NDArray | None = None,
    ) -> None:
        self.layers, self.head = tuple(layers), head
        self._x = np.ascontiguousarray(x, dtype=np.float32)
        self.rows, self.parameters = len(x), len(prior.precision)
        widths = [self._x.shape[-1], *(layer.outputs for layer in layers)]
        if x.ndim != 2 or y.ndim != 2 or widths[:-1] != [layer.inputs for layer in layers]:
            raise ValueError(f"Inputs {x.shape} and targets {y.shape} do not fit layers {layers}.")
        self._targets = y.shape[1]
        self._head = plan_head(head, y.shape[1], widths[-1], span(layers), self.parameters)
        side = [y, np.ones(len(x)) if row_weights is None else row_weights]
        if head.family == "poisson":
            side.append(-gammaln(y.astype(np.float64) + 1).sum(axis=1))
        self._side = np.ascontiguousarray(np.column_stack(side), dtype=np.float32)
        self._tiled = _tile(self._x, self._side) if self._x.nbytes <= _TILED_BYTES else None
        self._set_prior(prior)

    def with_prior(self, prior: GroupedNormal) -> "DenseModel":
        if len(prior.precision) != self.parameters:
            raise ValueError(
                f"Expected a prior on {self.parameters} parameters, got {len(prior.precision)}."
            )
        model = copy.copy(self)
        model._set_prior(prior)
        return model

    def __copy__(self) -> "DenseModel":
        model = object.__new__(DenseModel)
        vars(model).update(vars(self))
        return model

    def __reduce__(self) -> tuple[Any, ...]:
        """The plan holds addresses, so a pickle or a deep copy is planned afresh."""
        y, weights = self._side[:, : self._targets], self._side[:, self._targets]
        return DenseModel, (self.layers, self.head, self.prior, self._x, y, weights)

    def _set_prior(self, prior: GroupedNormal) -> None:
        self.prior, self._prior = prior, plan_prior(prior, self.layers)
        self._space = Workspace()
        reserve = self._space.reserve
        reserve((self._x.shape[1] + self._side.shape[1]) * TILE_ROWS)
        self._plan = Plan(
            layers=plan_layers(self.layers, self._space),
            depth=len(self.layers),
            head=words(self._head),
            prior=words(self._prior),
            parameters=self.parameters,
            x=self._x,
            features=self._x.shape[1],
            side=self._side,
            side_width=self._side.shape[1],
            targets=self._targets,
            rows=self.rows,
            tiled=self._tiled,
            tile_rows=TILE_ROWS,
            zeros_at=reserve(max(layer.outputs for layer in self.layers)),
            sums_at=reserve(2 * self._prior.slot_count),
            gradient_at=reserve(self.parameters),
            precision_at=reserve(self.parameters),
        )
        self.plan = words(self._plan)
        self.kernel: int = compiled_kernel().address
        self._local = threading.local()

    def workspace(self) -> NDArray[np.float32]:
        """This thread's scratch memory for the kernel."""
        if not hasattr(self._local, "workspace"):
            self._local.workspace = aligned((self._space.size,))
        return self._local.workspace

    def check(self, shape: tuple[int, ...]) -> None:
        """Compiled code checks no bounds, so parameters must pass here first."""
        if len(shape) != 2 or shape[1] != self.parameters:
            raise ValueError(f"Expected parameters (chains, {self.parameters}), got {shape}.")
        if len(self._prior.mean) not in (1, shape[0]):
            raise ValueError(f"The prior has {len(self._prior.mean)} means for {shape[0]} chains.")

    def value_and_grad(
        self, theta: NDArray, rows: NDArray | None = None, likelihood_weight: float = 1.0
    ) -> tuple[NDArray[np.float64], NDArray[np.float32]]:
        """`likelihood_weight` x the log density of `rows`, (B,) or (K, B), plus the log prior.

        Maps theta (K, D) to values (K,) and gradients (K, D).
        """
        theta = _plain(theta, np.float32)
        self.check(theta.shape)
        chains = len(theta)
        if rows is None:
            rows, count, stride = _NO_ROWS, self.rows, -1
        else:
            rows = _plain(rows, np.int64)
            if rows.shape[:-1] not in ((), (chains,)):
                raise ValueError(f"Expected rows (batch,) or ({chains}, batch), got {rows.shape}.")
            count = rows.shape[-1]
            rows, stride = rows.reshape(-1), count if rows.ndim == 2 else 0

        # The split depends on the sizes alone, so the result is the same on any number of threads.
        work = count * self.parameters
        parts = 1 if work < 2 * _JOB_WORK else _parts(work, count, chains)
        values = np.empty(chains * parts)
        gradients = np.empty((chains * parts, self.parameters), dtype=np.float32)
        evaluate = _compiled_evaluate()
        shared = (
            self.kernel,
            self.plan,
            theta,
            rows,
            stride,
            count,
            float(likelihood_weight),
            parts,
            values,
            gradients,
        )
        jobs = min(chains * parts, chains * work // _JOB_WORK, _MOST_PARTS)
        if jobs < 2:
            valid = evaluate((*shared, self.workspace(), 0, chains * parts))
        else:
            edges = [chains * parts * job // jobs for job in range(jobs + 1)]
            valid = all(
                share(
                    lambda job: evaluate((*shared, self.workspace(), *edges[job : job + 2])), jobs
                )
            )
        if not valid:
            raise IndexError(
                f"Rows must be from 0 to {self.rows - 1}, got {rows.min()} to {rows.max()}."
            )
        if parts == 1:
            return values, gradients
        with np.errstate(over="ignore", invalid="ignore"):
            return values.reshape(chains, -1).sum(1), gradients.reshape(chains, parts, -1).sum(1)


def _plain(array: NDArray, dtype: type) -> NDArray:
    """C-ordered and writable, which is the one form that the entry point is compiled for."""
    return array if array.dtype == dtype and array.flags.carray else array.astype(dtype, order="C")


def _parts(work: int, count: int, chains: int) -> int:
    """A power of two, which divides evenly among most numbers of cores."""
    most = max(1, min(work // _JOB_WORK, count // TILE_ROWS, _MOST_PARTS // max(chains, 1)))
    return 1 << (most.bit_length() - 1)


def span(layers: Sequence[Layer]) -> int:
    """How much of the parameter vector the layers reach."""
    weights = [layer.weight + layer.inputs * layer.outputs for layer in layers]
    return max(weights + [layer.bias + layer.outputs for layer in layers if layer.bias is not None])


def _activation(layer: Layer, last: bool) -> tuple[int, float]:
    """The products apply a hidden ReLU themselves. Other linear pieces are leaky ReLUs."""
    if layer.activation == ("identity" if last else "relu"):
        return NONE if last else RELU, 0.0
    slopes = {"identity": 1.0, "relu": 0.0}
    name = "leaky_relu" if layer.activation in slopes else layer.activation
    return list(ACTIVATIONS).index(name), slopes.get(layer.activation, layer.slope)


def _tile(x: NDArray, side: NDArray) -> NDArray[np.float32]:
    """All rows as (panels, features, PANEL). The last row is repeated at weight zero."""
    rows = np.minimum(np.arange(len(x) + -len(x) % PANEL), len(x) - 1)
    table = np.hstack([x[rows], side[rows]])
    table[len(x) :, x.shape[1] :] = 0
    panels = table.reshape(-1, PANEL, table.shape[1]).transpose(0, 2, 1)
    tiled = aligned((len(panels) + 1, *panels.shape[1:]))  # with room to overrun
    tiled[:-1] = panels
    return tiled


def evaluate(
    kernel: Value,
    plan: Pointer,
    theta: Pointer,
    rows: Pointer,
    stride: Value,
    count: Value,
    weight: Value,
    parts: Value,
    values: Pointer,
    gradients: Pointer,
    workspace: Pointer,
    first: Value,
    last: Value,
) -> Value:
    """Evaluate the pairs (chain, part of the rows) from `first` to `last`, and say whether all
    rows exist. `stride` is the distance between the chains' rows, or -1 for all rows in order."""
    sizes = read(Plan, plan)
    panels = (count + (PANEL - 1)) // PANEL
    valid = Variable(1, INT64)
    for pair in loop(first, last):
        chain, part = pair // parts, pair % parts
        start, stop = (at_most(panels * p // parts * PANEL, count) for p in (part, part + 1))
        chosen = Pointer(where(stride < 0, 0, (rows + chain * stride).address).code, INT64)
        for i in loop(start, where(stride < 0, 0, stop)):
            valid.value = where((chosen[i] < 0) | (chosen[i] >= sizes.rows), 0, valid.value)
        with when(valid.value == 1):
            source, target = theta + chain * sizes.parameters, gradients + pair * sizes.parameters
            prior = where(part == 0, chain, -1)
            request = Request(plan, workspace, source, target, chosen, start, stop, weight, prior)
            values[pair] = call(kernel, request)
    return valid.value


@cache
def _compiled_evaluate() -> Any:
    matrix, vector = np.empty((1, 1), np.float32), np.empty(1, np.float32)
    example = (0, _NO_ROWS, matrix, _NO_ROWS, 0, 0, 0.0, 0, np.empty(1), matrix, vector, 0, 0)
    return compile_function(evaluate, example)
