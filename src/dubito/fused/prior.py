"""The log density of `spec.GroupedNormal`, and its gradient."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dubito.fused.compiling import LANES, Floats, Integer, Integers, Real, Reals
from dubito.fused.elementary import log
from dubito.fused.spec import GroupedNormal, Layer
from dubito.fused.tracing import (
    DOUBLE,
    FLOAT,
    Pointer,
    Value,
    Variable,
    blocks,
    convert,
    join,
    loop,
)

_MOST_ROWS = 256  # to add up in single precision


class PriorPlan(NamedTuple):
    mean: Floats
    mean_stride: Integer  # between chains
    precision: Floats
    slots: Integers  # each parameter's group + 1
    slot_count: Integer
    shapes: Reals  # shape + n / 2, by slot
    rate: Real
    matrices: Integers  # (start, rows, columns), covering all parameters; a column has one group
    matrix_count: Integer


def plan_prior(prior: GroupedNormal, layers: Sequence[Layer]) -> PriorPlan:
    mean = np.array(prior.mean, dtype=np.float32, order="C", ndmin=2)
    slots = np.asarray(prior.groups, dtype=np.int64) + 1
    size = len(slots)
    if mean.shape[1:] != (size,) or np.shape(prior.precision) != (size,) or slots.min() < 0:
        raise ValueError(
            f"Expected a mean (chains, {size}), a precision ({size},) and groups from -1, got "
            f"{mean.shape}, {np.shape(prior.precision)} and groups from {slots.min() - 1}."
        )
    matrices, covered = [], 0
    for start, rows, columns in sorted(_matrices(slots, layers)):
        if start >= covered:
            matrices += [(covered, 1, start - covered), (start, rows, columns)]
            covered = start + rows * columns
    matrices.append((covered, 1, size - covered))
    shapes = prior.shape + np.bincount(slots) / 2
    return PriorPlan(
        mean,
        size if len(mean) > 1 else 0,
        np.array(prior.precision, dtype=np.float32),
        slots,
        len(shapes),
        shapes,
        prior.rate,
        np.array(matrices, dtype=np.int64),
        len(matrices),
    )


def _matrices(slots: NDArray, layers: Sequence[Layer]) -> Iterator[tuple[int, int, int]]:
    """Stretches whose rows share their groups, which may overlap. Summing by group is scalar work,
    so the rows are summed first. Any long run of one group can be read as such rows."""
    for layer in layers:
        groups = slots[layer.weight :][: layer.outputs * layer.inputs].reshape(-1, layer.inputs)
        if (groups == groups[0]).all():
            yield layer.weight, layer.outputs, layer.inputs
    edges = np.flatnonzero(np.diff(slots, prepend=-1, append=-1))
    for run in np.flatnonzero(np.diff(edges) >= 4 * LANES):
        stop = edges[run + 1]
        for start in range(edges[run], stop - LANES, _MOST_ROWS * LANES):
            yield start, min(_MOST_ROWS, (stop - start) // LANES), LANES


def add_prior(
    plan: PriorPlan,
    chain: Value,
    theta: Pointer,
    gradient: Pointer,
    precision: Pointer,
    sums: Pointer,
) -> Value:
    """Add to `gradient`, write each parameter's expected `precision`, and give the log density."""
    mean = plan.mean + chain * plan.mean_stride
    for slot in loop(0, plan.slot_count):
        sums[slot] = 0
    for first, lanes, rows in _columns(plan):
        total = Variable(0, FLOAT, lanes)
        for i in rows:
            offset = theta[i, lanes] - mean[i, lanes]
            total.value += plan.precision[i, lanes] * offset * offset
        for lane in range(lanes):
            sums[plan.slots[first + lane]] += total.value.lane(lane)

    value = Variable(-0.5 * sums[0], DOUBLE)
    factors = sums
    factors[0] = 1
    for slot in loop(1, plan.slot_count):
        rate = plan.rate + 0.5 * sums[slot]
        value.value -= plan.shapes[slot] * log(rate)
        factors[slot] = plan.shapes[slot] / rate

    for first, lanes, rows in _columns(plan):
        factor = convert(join([factors[plan.slots[first + lane]] for lane in range(lanes)]), FLOAT)
        for i in rows:
            precision[i, lanes] = expected = factor * plan.precision[i, lanes]
            gradient[i, lanes] -= expected * (theta[i, lanes] - mean[i, lanes])
    return value.value


def _columns(plan: PriorPlan) -> Iterator[tuple[Value, int, Iterator[Value]]]:
    """Each block of columns: its first parameter, its width, and a loop down its rows."""
    for matrix in loop(0, plan.matrix_count):
        start, rows, columns = (plan.matrices[3 * matrix + i] for i in range(3))
        for column, lanes in blocks(columns, (LANES, 4, 1)):
            yield start + column, lanes, loop(start + column, start + rows * columns, columns)
