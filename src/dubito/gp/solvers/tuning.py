"""Choosing hyperparameters by the evidence."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from dubito.core.randomness import stream
from dubito.gp.kernels import Kernel
from dubito.gp.kernels.kernel import Value
from dubito.gp.kernels.radial import Radial
from dubito.gp.kernels.sample import Sample
from dubito.gp.problem import PRIOR_STD, Problem
from dubito.gp.solvers.ascent import maximize
from dubito.gp.solvers.evidence import evidence_of
from dubito.gp.solvers.neighbors import cells

WHOLE_ROWS = 3000  # by default, up to so many rows are tuned on their exact evidence
_FIRST_ROWS = 500
_BLOCK_ROWS = 1500
_BLOCKS = 6
_MANY_INPUTS, _ROWS_AN_INPUT = 8, 20
_IDLE_LENGTH = 30.0  # in units of its spread: an input with a longer length scale costs little


def _summed_evidence(blocks: Sequence[Problem]) -> Callable[[Tensor], Tensor]:
    blocks = [stored(block) for block in blocks]

    def evidence(vector: Tensor) -> Tensor:
        first, *others = (evidence_of(block, vector) for block in blocks)
        return sum(others, first)

    return evidence


def tune_on_blocks(problem: Problem, blocks: Sequence[Problem], tolerance: float) -> Problem:
    """By the sum of the blocks' exact evidences."""
    evidence = _summed_evidence(blocks)

    def objective(vector: Tensor) -> Tensor:
        return evidence(vector) + problem.log_prior(vector)

    counted = problem.take(slice(sum(block.rows for block in blocks)))
    return problem.with_vector(maximize(objective, problem.vector, counted, tolerance=tolerance))


def _is_crowded(problem: Problem) -> bool:
    """Whether the rows are too few to settle a length scale for each input."""
    kernel = problem.kernel
    free = isinstance(kernel, Radial) and "lengthscale" not in kernel.fixed
    free &= kernel.hyperparameters[:1] == ("lengthscale",)
    width = kernel.lengthscale.numel() if free else 0  # type: ignore[attr-defined]
    return width >= _MANY_INPUTS and problem.rows < _ROWS_AN_INPUT * width


def _tune_crowded(problem: Problem) -> Problem:
    """There the evidence peaks where idle inputs explain the noise, and predictions can be worse
    than a constant's. So two simpler accounts compete: that all inputs matter alike, and that few
    matter, each at a price of some nats."""
    assert problem.center is not None
    evidence, center = _summed_evidence([problem]), problem.center
    usual = Sample(problem.x).lengthscale.log()  # length scales come first in the vector
    start, width = problem.vector, len(usual)

    def given_lengths(vector: Tensor) -> Tensor:
        return evidence(vector) + problem.log_prior(torch.cat([center[:width], vector[width:]]))

    def tied(short: Tensor) -> Tensor:
        return torch.cat([usual + short[0], short[1:]])

    def alike(short: Tensor) -> Tensor:
        return given_lengths(tied(short)) - (short[0] / PRIOR_STD).square() / 2

    def few(vector: Tensor) -> Tensor:
        relevance = (2 * (usual - vector[:width])).exp() / width  # (spread / length scale)²
        return given_lengths(vector) - (_IDLE_LENGTH**2 * relevance).log1p().sum()

    short = torch.cat([(start[:width] - usual).mean()[None], start[width:]])
    short, long = (
        maximize(f, at, problem, tolerance=0.01) for f, at in ((alike, short), (few, start))
    )
    # The second has many more ways to fit the noise, so it must win by a margin.
    return problem.with_vector(long if few(long) > alike(short) + width / 5 else tied(short))


def tune_roughly(problem: Problem) -> Problem:
    """On a few rows, as a start for something dearer."""
    return tune_on_blocks(problem, [problem.subset(_FIRST_ROWS)], 0.2)


def tune(problem: Problem, whole_rows: int = WHOLE_ROWS) -> Problem:
    """By the exact evidence up to `whole_rows`. Past that, by blocks of neighbouring rows, which
    show the short scales that predictions rest on, and one block from all over the data."""
    if not len(problem.vector):
        return problem
    if problem.kernel.costly:
        return tune_on_blocks(problem, [problem.subset(whole_rows)], 0.01)
    if problem.rows <= whole_rows and _is_crowded(problem):
        return _tune_crowded(problem)
    if problem.rows > 3 * _FIRST_ROWS:
        problem = tune_roughly(problem)
    if problem.rows <= whole_rows:
        small = problem.rows < 200
        return tune_on_blocks(problem, [problem], 2e-3 if small else 2e-4)
    size = min(_BLOCK_ROWS, whole_rows)
    every = cells(problem, size)
    count = round(_BLOCKS * size / len(every[0]))
    chosen = torch.randperm(len(every), generator=stream(problem.seed, "cells"))[:count]
    blocks = [problem.take(every[k]) for k in chosen.tolist()]
    return tune_on_blocks(problem, [*blocks, problem.subset(_FIRST_ROWS)], 0.05)


@dataclass(frozen=True, eq=False)
class _Stored(Kernel):
    """A multiple of a matrix, whose inputs are row numbers."""

    hyperparameters = ("variance",)
    values: Tensor
    variance: Value = None

    def matrix(self, x1: Tensor, x2: Tensor) -> Tensor:
        return self.variance * self.values[x1.long(), x2.long().T]


def stored(problem: Problem) -> Problem:
    """The same for tuning, but with a costly kernel's matrix computed once."""
    kernel = problem.kernel
    if not kernel.costly:
        return problem
    variance = kernel.variance  # type: ignore[attr-defined]
    matrix = _Stored(kernel.matrix(problem.x, problem.x) / variance, variance, fixed=kernel.fixed)
    return problem.replace(x=torch.arange(problem.rows).to(problem.x)[:, None], kernel=matrix)
