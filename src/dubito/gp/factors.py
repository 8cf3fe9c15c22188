"""Cholesky factors of kernel matrices, whole and partial.

Large ones on a CPU go to SciPy's LAPACK, which works in place where PyTorch makes two copies, and
which is up to twice as fast as PyTorch's MKL on processors that are not Intel's.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from scipy.linalg import blas, lapack
from threadpoolctl import ThreadpoolController
from torch import Tensor

from dubito.gp.kernels import Kernel

JITTERS = (0.0, 1e-12, 1e-10, 1e-8, 1e-6, 1e-4)  # shares of the median diagonal, tried in turn
_INDUCING_JITTER = 1e-10
_LEAST_PIVOT = 1e-13  # of its row's variance: anything less is rounding error


class SingularError(ValueError):
    """A covariance matrix that no reasonable jitter makes positive definite."""


@cache
def _openblas() -> ThreadpoolController:
    return ThreadpoolController().select(internal_api="openblas")


def one_scipy_thread() -> Any:
    """Idle threads spin, so OpenBLAS's and PyTorch's taking turns slow small jobs many times."""
    return _openblas().limit(limits=1)


def _by_scipy(matrix: Tensor) -> bool:
    """Tuning holds SciPy to one thread, which many of PyTorch's outrun until memory matters."""
    return matrix.is_cpu and len(matrix) >= (160 if torch.get_num_threads() <= 2 else 8000)


def row_spans(rows: int, columns: int, like: Tensor) -> list[slice]:
    """Blocks of rows whose share of a kernel matrix stays in cache."""
    size = max(32, (2**17 if like.is_cpu else 2**25) // max(1, columns))
    return [slice(first, min(first + size, rows)) for first in range(0, rows, size)]


def square_zeros(rows: int, like: Tensor) -> Tensor:
    """NumPy asks for huge pages, and touches none until they are written."""
    return torch.from_numpy(np.zeros((rows, rows))) if like.is_cpu else like.new_zeros(rows, rows)


def cross_matrix(kernel: Kernel, x1: Tensor, x2: Tensor) -> Tensor:
    spans = row_spans(len(x1), len(x2), x1)
    if kernel.costly or len(spans) == 1:
        return kernel.matrix(x1, x2)
    return torch.cat([kernel.matrix(x1[span], x2) for span in spans])


def lower_triangle(kernel: Kernel, x: Tensor) -> Tensor:
    """The kernel matrix with zeros above its diagonal, at half the cost of the whole."""
    if kernel.costly:
        return kernel.matrix(x, x).tril_()
    matrix = square_zeros(len(x), x)
    for span in row_spans(len(x), len(x), x):
        matrix[span, : span.stop] = kernel.matrix(x[span], x[: span.stop])
        matrix[span, span].tril_()
    return matrix


def less_gram(matrix: Tensor, features: Tensor) -> Tensor:
    """The lower triangle of matrix - features featuresᵀ, in place of that of `matrix`."""
    if not _by_scipy(matrix):
        return matrix.addmm_(features, features.T, alpha=-1).tril_()
    columns = features.contiguous().numpy().T
    blas.dsyrk(-1.0, columns, 1.0, matrix.numpy().T, trans=1, lower=0, overwrite_c=1)
    return matrix


def factorize(
    build: Callable[[], Tensor], noise: Tensor | float, scale: Tensor | None = None
) -> tuple[Tensor, float]:
    """The factor of the lower triangle from `build` with `noise` on its diagonal, and the jitter
    that had to be added too. `scale` is the diagonal that rounding errors are relative to, where
    the matrix is a difference of larger ones."""
    for share in JITTERS:
        matrix = build()
        diagonal = matrix.diagonal().add_(noise)
        sizes = diagonal.clone() if scale is None else scale
        jitter = share * float(sizes.median()) if share else 0.0
        diagonal.add_(jitter)
        if _by_scipy(matrix):
            # LAPACK reads by columns, so it sees the transpose.
            failed = lapack.dpotrf(matrix.numpy().T, lower=0, clean=0, overwrite_a=1)[1]
        else:
            matrix, failed = torch.linalg.cholesky_ex(matrix)
        if not failed and (matrix.diagonal().square() > _LEAST_PIVOT * sizes).all():
            return matrix, jitter
        del matrix, diagonal
    raise SingularError(
        f"The kernel matrix is not finite and positive definite, even with {JITTERS[-1]:g} of its "
        "diagonal added. Check the kernel and the size of the inputs, or give a larger noise."
    )


def invert(factor: Tensor) -> Tensor:
    """The lower triangle of (L Lᵀ)⁻¹, at least. It may take the factor's place."""
    if not _by_scipy(factor):
        return torch.cholesky_inverse(factor)
    lapack.dpotri(factor.numpy().T, lower=0, overwrite_c=1)
    return factor


def whiten(factor: Tensor, values: Tensor) -> Tensor:
    """L⁻¹ values."""
    return torch.linalg.solve_triangular(factor, values, upper=False)


def explained_variances(factor: Tensor, cross: Tensor) -> Tensor:
    """The diagonal of cross (L Lᵀ)⁻¹ crossᵀ."""
    tracked = factor.requires_grad or cross.requires_grad
    if tracked or torch.get_num_threads() > 1 or len(cross) < 64 or not _by_scipy(factor):
        return torch.linalg.vector_norm(whiten(factor, cross.T), dim=0).square()
    with one_scipy_thread():
        white = blas.dtrsm(1.0, factor.numpy().T, cross.numpy().T, trans_a=1)
    return torch.from_numpy(np.einsum("ij,ij->j", white, white))


def solve(factor: Tensor, values: Tensor) -> Tensor:
    """(L Lᵀ)⁻¹ values, without the copy of L that `torch.cholesky_solve` makes."""
    return torch.linalg.solve_triangular(factor.mT, whiten(factor, values), upper=True)


def root(matrix: Tensor) -> Tensor:
    """A differentiable factor that never waits for a GPU. It is NaN where there is none."""
    factor, failed = torch.linalg.cholesky_ex(matrix)
    marks = torch.where(failed > 0, torch.nan, 0.0)[..., None, None]
    return factor + marks if factor.requires_grad else factor.add_(marks)


def inducing_matrix(kernel: Kernel, points: Tensor) -> Tensor:
    """With the jitter that points free to meet each other need."""
    matrix = kernel.matrix(points, points)
    return matrix + torch.diag(_INDUCING_JITTER * matrix.diagonal() + 1e-200)


def greedy_cholesky(matrix: Tensor, rank: int, enough: float) -> Tensor:
    """The features of `pivoted_cholesky` in one call, for a small stored matrix. Each pivot is the
    row with the most variance left, which does no harm where most rows can be pivots."""
    values = matrix.cpu().numpy()
    with one_scipy_thread():
        upper, order, found, _ = lapack.dpstrf(values.T, max(enough, 1e-11 * values.max()))
    features = np.triu(upper[: min(rank, max(found, 1))])[:, order.argsort()]
    return torch.from_numpy(features.T).to(matrix.device)


def pivoted_cholesky(
    kernel: Kernel, x: Tensor, rank: int, generator: torch.Generator, enough: float = 0.0
) -> tuple[Tensor, Tensor]:
    """Chosen rows, and features (rows, rank) whose inner products approach the kernel matrix.

    Pivots are drawn in proportion to the variance that is left, a few at a time (Chen et al. 2022),
    which covers the data without chasing its outliers. It stops early once no row has more than
    `enough` left.
    """
    rank, left = min(rank, len(x)), kernel.diagonal(x).clone()
    floor, free = 1e-11 * left.mean() + 1e-200, torch.ones_like(left)
    features, pivots, done = x.new_zeros(rank, len(x)), [], 0
    while done < rank and not (done and enough and left.max() < floor.clamp_min(enough / 10) * 10):
        count = min(rank - done, 1 + done // 8, 64)
        clocks = torch.empty(len(x), dtype=x.dtype).exponential_(generator=generator).to(x.device)
        chosen = (left.maximum(floor) * free / clocks).topk(count).indices
        known = features[:done]
        columns = torch.addmm(
            cross_matrix(kernel, x[chosen], x), known[:, chosen].T, known, alpha=-1
        )
        values, vectors = torch.linalg.eigh(columns[:, chosen])
        new = (vectors * values.rsqrt().where(values > floor, 0.0)).T @ columns
        features[done : done + count] = new
        left -= new.square().sum(0)
        free.index_fill_(0, chosen, 0.0)
        pivots.append(chosen)
        done += count
    return torch.cat(pivots), features[:done].T
