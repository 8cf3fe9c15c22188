"""The matrices of a linear-Gaussian state-space model."""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, final

import numpy as np

from dubito.classical.arrays import Array, check_shape, finite, numbers, table
from dubito.core.storage import saved


@saved
@final
@dataclass(frozen=True, eq=False)
class System:
    """x_t = A_t x_t-1 + B u_t + N(0, Q_t) from t = 1, and y_t = C_t x_t + D u_t + N(0, R_t).

    A, C, Q and R are stacks, with one matrix or one for each step. An infinite initial variance
    makes that state diffuse.
    """

    transition: Array  # A (1 or steps, states, states)
    observation: Array  # C (1 or steps, columns, states)
    transition_covariance: Array  # Q
    observation_covariance: Array  # R
    transition_inputs: Array  # B (states, inputs)
    observation_inputs: Array  # D (columns, inputs)
    initial_mean: Array
    initial_covariance: Array

    @classmethod
    def from_saved_state(cls, **arrays: Array) -> "System":
        """Compiled loops check no indices, so a file's shapes are checked here."""
        system = cls(**arrays)
        m, p, inputs = system.states, system.columns, system.transition_inputs.shape[-1]
        shapes = ((m, m), (p, m), (m, m), (p, p), (m, inputs), (p, inputs), (m,), (m, m))
        for number, (field, shape) in enumerate(zip(fields(cls), shapes, strict=True)):
            array = arrays[field.name]
            steps = (max(len(array), 1),) if number < 4 else ()
            check_shape(array, field.name, steps + shape)
        return system

    @property
    def states(self) -> int:
        return len(self.initial_mean)

    @property
    def columns(self) -> int:
        return self.observation.shape[1]

    @cached_property
    def diffuse(self) -> Array:
        return self.initial_covariance.diagonal() == np.inf

    @cached_property
    def roots(self) -> tuple[Array, Array]:
        return root(self.transition_covariance), root(self.observation_covariance)

    @cached_property
    def initial_sources(self) -> Array:
        """(2 states, states): the rows of the diffuse part's root, then those of the rest."""
        proper = np.where(self.diffuse[:, None] | self.diffuse, 0.0, self.initial_covariance)
        return np.vstack([np.diag(self.diffuse), root(proper)])

    def changed(self, **arrays: Array) -> "System":
        """With other values for any but `initial_covariance`, whose root is kept."""
        system = replace(self, **arrays)
        vars(system).update(diffuse=self.diffuse, initial_sources=self.initial_sources)
        return system

    def offsets(self, inputs: Any, steps: int, start: int = 0) -> tuple[Array, Array]:
        """B u and D u for `steps` steps, or rows of zeros. Checks that the stacks reach so far."""
        for name in _STACKS:
            if 1 < (length := len(getattr(self, name))) < start + steps:
                raise ValueError(
                    f"{name} has matrices for {length} steps, but {start + steps} are "
                    "needed. Give one for every step, those to be forecast included."
                )
        count = self.transition_inputs.shape[1]
        if (inputs is None) != (count == 0):
            raise ValueError(
                f"The model takes {count} inputs at each step, but `inputs` is "
                f"{'missing' if count else 'given'}. Use them in every call or in none."
            )
        if inputs is None:
            return np.zeros((1, self.states)), np.zeros((1, self.columns))
        inputs = table(inputs, "inputs", count, missing=False)
        if len(inputs) != steps:
            raise ValueError(f"inputs needs one row for each of {steps} steps, got {len(inputs)}.")
        return inputs @ self.transition_inputs.T, inputs @ self.observation_inputs.T


_STACKS = tuple(field.name for field in fields(System)[:4])


def window(stack: Array, start: int, stop: int) -> Array:
    return stack if len(stack) == 1 else stack[start:stop]


def root(covariances: Array) -> Array:
    """S with S'S equal to each matrix, which may be singular or badly scaled."""
    variances = np.maximum(covariances.diagonal(0, -2, -1), 0)
    if np.count_nonzero(covariances) == np.count_nonzero(variances):
        return np.sqrt(covariances, order="C")
    scale = np.sqrt(variances)[..., None, :]
    safe = np.where(scale > 0, scale, 1.0)
    values, vectors = np.linalg.eigh(covariances / safe / safe.mT)
    values[values < 1e-15 * values.shape[-1]] = 0
    return np.ascontiguousarray(np.sqrt(values)[..., None] * vectors.mT * scale)


def matrices(value: Any, name: str, rows: int, columns: int) -> Array:
    """A stack, from one matrix or one for each step. A single row may be given as a vector."""
    return _stacked(finite(value, name), name, rows, columns)


def _stacked(array: Array, name: str, rows: int, columns: int) -> Array:
    if array.ndim < 2 and array.size == rows * columns and 1 in (rows, columns):
        array = array.reshape(rows, columns)
    if array.ndim not in (2, 3) or array.shape[-2:] != (rows, columns) or not len(array):
        raise ValueError(
            f"{name} must have the shape ({rows}, {columns}), or (steps, {rows}, {columns}) if it "
            f"varies; got {array.shape}."
        )
    return array.reshape(-1, rows, columns)


def covariances(value: Any, name: str, size: int) -> Array:
    """A stack, from matrices, a vector of variances, or one variance for every entry."""
    array = finite(value, name)
    if array.shape in ((), (size,)):
        array = array * np.eye(size)
    array = _stacked(array, name, size, size)
    variances = array.diagonal(0, 1, 2)
    if np.count_nonzero(array) == np.count_nonzero(variances > 0):
        return array
    scale = np.sqrt(np.where(variances > 0, variances, abs(array).max()))[:, None]
    scaled = array / scale / scale.mT
    # The allowance is for matrices that were worked out in single precision.
    if variances.min() < 0 or max(abs(scaled - scaled.mT).max(), -_least(scaled)) > 1e-5:
        raise ValueError(
            f"{name} must be symmetric and positive semi-definite; its least eigenvalue is "
            f"{_least(array):g}, and it differs from its transpose by "
            f"{abs(array - array.mT).max():g}."
        )
    if _least(scaled) < 0:
        array = root(array).mT @ root(array)
    return (array + array.mT) / 2


def _least(stack: Array) -> float:
    return np.linalg.eigvalsh(stack).min()


def initial_covariance(value: Any, size: int) -> Array:
    """Like any other covariance, but an infinite variance is allowed."""
    array = numbers(value, "initial_covariance").astype(float)
    if array.shape in ((), (size,)):
        array = np.diag(np.broadcast_to(array, size))
    if array.shape != (size, size):
        raise ValueError(f"initial_covariance must be ({size}, {size}), got {array.shape}.")
    diffuse = array.diagonal() == np.inf
    if not np.count_nonzero(diffuse):
        return covariances(array, "initial_covariance", size)[0]
    array[diffuse] = array[:, diffuse] = 0
    array = covariances(array, "initial_covariance", size)[0]
    array[diffuse, diffuse] = np.inf
    return array
