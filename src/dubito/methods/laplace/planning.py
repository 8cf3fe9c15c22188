"""Which form each weight's curvature takes, how finely it is measured, and whether it fits."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from dubito.core.inputs import Inputs
from dubito.core.network import Network
from dubito.methods.laplace.curvature import Sums
from dubito.methods.laplace.kronecker import KroneckerSums, varies_by_output
from dubito.methods.laplace.layers import WeightMatrix
from dubito.methods.laplace.spectral import FullSums, LowRankSums

Form = Literal["auto", "diagonal", "kronecker", "low_rank", "full"]

EXACT_OUTPUTS = 256  # the most outputs a row that get a reverse pass each
_EXACT_WORK = 2**33  # multiplications, for a reverse pass from every output of every row
_SAMPLES = 8192  # gradients that suffice otherwise, over all rows
_FULL_WORK = 2**36
_FULL_RANK = 2048
_FULL_VALUES = 2**24
_FULL_VECTOR = 512  # the longest vector that gets a dense block of its own
_WIDEST_FACTOR = 5000
_WIDEST_UNREAD = 512
_BATCH_VALUES = 2**23


@dataclass(frozen=True)
class Part:
    """One block to be."""

    matrices: tuple[WeightMatrix, ...]
    rank: int | None = None  # for a block that couples all its weights
    left: bool = False
    right: bool = False

    @property
    def size(self) -> int:
        return sum(matrix.size for matrix in self.matrices)

    def nbytes(self, itemsize: int) -> int:
        """At the peak, with the workspace of the eigendecomposition."""
        if self.rank == self.size:
            return 4 * 8 * self.size**2
        if self.rank is not None:
            return 10 * itemsize * self.size * self.rank + 4 * 8 * (4 * self.rank) ** 2
        groups, outputs, inputs = self.matrices[0].shape
        factors = groups * (self.left * outputs**2 + self.right * inputs**2)
        return itemsize * (3 * factors + 4 * self.size)

    def sums(self, precision: Tensor) -> Sums:
        if self.rank is None:
            return KroneckerSums(self.matrices[0], precision, self.left, self.right)
        if self.rank == self.size:
            return FullSums(self.matrices, precision)
        return LowRankSums(self.matrices, precision, self.rank)


def row_work(matrices: Sequence[WeightMatrix]) -> int:
    """About how many multiplications these matrices take for one row and direction."""
    return sum(m.positions * (m.shape[1] if m.lookup else m.size) for m in matrices)


def count_outputs(network: Network, x: Inputs) -> int:
    """Of one row."""
    return math.prod(network.trace(x).output_shape)


def count_directions(
    matrices: Sequence[WeightMatrix], rows: int, outputs: int, rank: int = 0
) -> int:
    """One for each output if that is cheap. Otherwise fewer, which mix outputs at random. `rank`
    is that of a low-rank form, whose basis each gradient also meets."""
    work = row_work(matrices) + rank * sum(matrix.size for matrix in matrices)
    if outputs <= EXACT_OUTPUTS and rows * outputs * work <= _EXACT_WORK:
        return outputs
    most = 8 if row_work(matrices) < 2**26 else 2
    return min(outputs, most, math.ceil(_SAMPLES / rows))


def choose_parts(
    form: Form,
    rank: int,
    matrices: Sequence[WeightMatrix],
    precision: Tensor,
    gradients: int,
    limit: int | None,
) -> list[Part]:
    """`gradients` is how many the data give, which bounds the curvature's rank."""
    whole, size = tuple(matrices), len(precision)
    limit = limit or _memory(precision.device) // 2
    exact = min(size, gradients)

    def by_matrix(widest: int, strict: bool = False) -> list[Part]:
        return [_factored(matrix, precision, widest, strict) for matrix in matrices]

    def nbytes(parts: list[Part]) -> int:
        return sum(part.nbytes(precision.itemsize) for part in parts)

    if form == "auto":
        cheap = exact <= _FULL_RANK and size * exact <= _FULL_VALUES
        options = [by_matrix(widest) for widest in (_WIDEST_FACTOR, 1024, 256, 0)]
        if size <= 256 or (cheap and gradients * size * exact <= _FULL_WORK):
            options.insert(0, [Part(whole, size if size <= 1.5 * exact or size <= 256 else exact)])
        parts = next((parts for parts in options if nbytes(parts) <= limit), options[-1])
    elif form in ("full", "low_rank"):
        parts = [Part(whole, size if form == "full" else min(rank, size))]
    else:
        parts = by_matrix(_WIDEST_FACTOR if form == "kronecker" else 0, strict=True)
    if nbytes(parts) > limit:
        smaller = {"kronecker": by_matrix(_WIDEST_FACTOR), "diagonal": by_matrix(0)}
        fitting = [
            f"curvature={name!r} ({nbytes(each) / 2**30:.2g} GiB), "
            for name, each in smaller.items()
            if nbytes(each) <= limit
        ]
        raise ValueError(
            f"curvature={form!r} over {size:,} weights needs {nbytes(parts) / 2**30:,.2f} GiB, "
            f"and the limit is {limit / 2**30:,.2f} GiB. Use {''.join(fitting)}"
            "uncertain='last_layer', or a larger `max_bytes`."
        )
    return parts


def _factored(matrix: WeightMatrix, precision: Tensor, widest: int, strict: bool) -> Part:
    _, outputs, inputs = matrix.shape
    if matrix.row_axis is None and not strict:  # each row's whole gradient meets each factor
        widest = min(widest, _WIDEST_UNREAD)
    small = matrix.size <= min(widest, _FULL_VECTOR)
    if matrix.lookup or (not strict and varies_by_output(matrix, precision)):
        return Part((matrix,), matrix.size if small else None)
    if outputs == 1 and matrix.bias_start is None and matrix.positions > 1 and not small:
        return Part((matrix,))  # the gains of a wide normalisation layer
    return Part((matrix,), None, 1 < outputs <= widest, 1 < inputs <= widest)


def _memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    if not hasattr(os, "sysconf"):  # Windows
        return 2**34
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def batch_rows(
    network: Network, matrices: Sequence[WeightMatrix], x: Inputs, directions: int, dense: bool
) -> int:
    """How many rows to differentiate at a time. `dense` if a block joins all their gradients."""
    trace = network.trace(x)
    first = trace.first_use({matrix.name for matrix in matrices})
    values = sum(call.size for call in trace.calls[first:])
    values += directions * count_outputs(network, x)
    for matrix in matrices:
        groups, outputs, inputs = matrix.shape
        if dense or matrix.row_axis is None:
            values += directions * matrix.size
        if matrix.row_axis is not None:
            width = matrix.positions if matrix.lookup else inputs
            values += matrix.positions * groups * (directions * outputs + width)
    scale = 1 if network.device.type == "cpu" else 16
    rows = min(scale * min(1024, _BATCH_VALUES // values), network.block_rows(x))
    # On too few rows, a large network spends its time reading its weights.
    return max(1, rows, min(16, network.used_size(x) // max(values, 8 * trace.widest)))
