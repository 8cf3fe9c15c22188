"""Curvature that couples whole matrices, by its eigenvectors: all of them, or the leading ones."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self, final

import torch
from torch import Tensor

from dubito.core.products import linear
from dubito.core.storage import saved
from dubito.methods.laplace.bases import times
from dubito.methods.laplace.curvature import (
    Block,
    Gather,
    Gradients,
    Sums,
    check_curvature,
    gram,
    is_uniform,
    total,
)
from dubito.methods.laplace.gradients import dense
from dubito.methods.laplace.layers import WeightMatrix


@saved
@final
@dataclass(frozen=True, eq=False)
class SpectralBlock(Block):
    """H = √P basis diag(eigenvalues) basis' √P. Outside the basis, only the prior is left."""

    basis: Tensor  # (size, rank), orthonormal
    precision: Tensor  # (size,)
    missed: float = 0.0  # the sum of the eigenvalues left out, over that of those kept

    @property
    def form(self) -> str:
        return "full" if self.basis.shape[0] == self.basis.shape[1] else "low_rank"

    @property
    def spectrum(self) -> Tensor:
        return self.eigenvalues

    def _root(self, own: Tensor) -> Tensor:
        """W, with W W' = H / own."""
        return (
            self.basis.double() * (self.precision / own).sqrt()[:, None] * self.eigenvalues.sqrt()
        )

    def put_precision(self, flat: Tensor) -> None:
        _put(self.matrices, self.precision, flat)

    def with_prior(self, precision: Tensor) -> Self:
        own = _take(self.matrices, precision)
        if is_uniform(ratios := self.precision / own):
            return dataclasses.replace(
                self, eigenvalues=self.eigenvalues * ratios[0], precision=own
            )
        basis, singular, _ = torch.linalg.svd(self._root(own), full_matrices=False)
        return dataclasses.replace(
            self, eigenvalues=singular.square().to(own), basis=basis.to(own), precision=own
        )

    def log_determinant(self, precision: Tensor) -> Tensor:
        own = _take(self.matrices, precision)
        if is_uniform(ratios := self.precision / own):  # right to first order in other priors too
            return (self.eigenvalues * (ratios @ self.basis.square())).double().log1p().sum()
        root = self._root(own)
        inner = root.T @ root + torch.eye(root.shape[1], device=root.device)
        return 2 * torch.linalg.cholesky(inner).diagonal().log().sum()

    def project(self, gradients: Gradients) -> tuple[Tensor, Tensor | None]:
        whitened = _stacked(self.matrices, gradients) * self.precision.rsqrt()
        inside = times(whitened[..., None, :], self.basis[None])[..., 0, :]
        if self.form == "full":
            return inside, None
        # Subtracting vectors, not their squared lengths, keeps a small remainder accurate.
        return inside, whitened - times(inside[..., None, :], self.basis.T[None])[..., 0, :]

    def covariance(
        self, projected: tuple[Tensor, Tensor | None], scale: float, joint: bool
    ) -> Tensor:
        inside, outside = projected
        result = gram(inside, 1 / (self.eigenvalues + scale), joint)
        if outside is None:
            return result
        return result + gram(outside, outside.new_full((), 1 / scale), joint)

    def color(self, flat: Tensor, scale: float) -> None:
        z = _take(self.matrices, flat)
        inside = z @ self.basis
        offsets = (inside * (self.eigenvalues + scale).rsqrt()) @ self.basis.T
        if self.form != "full":
            offsets += (z - inside @ self.basis.T) * scale**-0.5
        _put(self.matrices, offsets * self.precision.rsqrt(), flat)

    def quadratic(self, flat: Tensor) -> Tensor:
        z = _take(self.matrices, flat) * self.precision.sqrt()
        return z.square().sum(1) + (z @ self.basis).square() @ self.eigenvalues


@final
class FullSums(Sums):
    def __init__(self, matrices: Sequence[WeightMatrix], precision: Tensor) -> None:
        self.matrices, self.precision = tuple(matrices), _take(matrices, precision)
        # Squaring the Jacobian squares its condition number, which single precision cannot hold.
        self.sum = precision.new_zeros(2 * self.precision.shape, dtype=torch.float64)

    def add(self, gradients: Gradients) -> None:
        rows = _stacked(self.matrices, gradients).flatten(0, 1).double()
        step = max(128, len(self.sum) // 8)
        for end in range(step, len(self.sum) + step, step):  # `eigh` reads only the lower triangle
            self.sum[end - step : end, :end].addmm_(rows[:, end - step : end].T, rows[:, :end])

    def finish(self, gather: Gather) -> SpectralBlock:
        scales = self.precision.double().rsqrt()
        whitened = total(gather, self.sum).mul_(scales).mul_(scales[:, None])
        check_curvature(whitened)
        values, vectors = (part.to(self.precision) for part in torch.linalg.eigh(whitened))
        return _block(self.matrices, values.clamp_min(0), vectors, self.precision)


@final
class LowRankSums(Sums):
    """An incremental singular value decomposition of the gradients (Brand 2002). It loses nothing
    while they span at most `rank` directions, and never overstates the curvature."""

    def __init__(self, matrices: Sequence[WeightMatrix], precision: Tensor, rank: int) -> None:
        self.matrices, self.precision = tuple(matrices), _take(matrices, precision)
        self.rank = min(rank, len(self.precision))
        self.rows: list[Tensor] = []
        self.dropped = precision.new_zeros((), dtype=torch.float64)

    def add(self, gradients: Gradients) -> None:
        rows = _stacked(self.matrices, gradients).flatten(0, 1) * self.precision.rsqrt()
        for part in rows.split(max(self.rank, 64)):
            if sum(map(len, self.rows)) > 3 * self.rank:
                # Rounding here only changes which weak directions are dropped.
                _, leading, dropped = _leading(torch.cat(self.rows), self.rank * 3 // 2, rows.dtype)
                self.rows, self.dropped = [leading], self.dropped + dropped
            self.rows.append(part)

    def finish(self, gather: Gather) -> SpectralBlock:
        joined = torch.cat(list(gather(torch.cat(self.rows))))
        values, rows, dropped = _leading(joined, self.rank, torch.float64)
        kept = values > values[-1] * 1e-13
        basis = (rows[kept] * values[kept].rsqrt().to(rows)[:, None]).T
        block = _block(self.matrices, values[kept].to(rows), basis, self.precision)
        missed = (total(gather, self.dropped) + dropped) / values.sum().clamp_min(1e-300)
        return dataclasses.replace(block, missed=max(0.0, float(missed)))


def _block(
    matrices: tuple[WeightMatrix, ...], values: Tensor, basis: Tensor, precision: Tensor
) -> SpectralBlock:
    flushed = torch.nn.functional.hardshrink(basis, 1e-15).contiguous()  # no slow denormals
    return SpectralBlock(matrices, values, flushed, precision)


def _leading(rows: Tensor, rank: int, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """The largest eigenvalues of rows' rows, rising; eigenvectors times their roots; and the sum
    of the other eigenvalues."""
    parts = rows.split(max(1, 2**22 // len(rows)), 1)  # in `dtype`, a slice at a time
    inner = rows.new_zeros(len(rows), len(rows), dtype=torch.float64)
    for part in (part.to(dtype) for part in parts):
        inner += linear(part, part)
    check_curvature(inner)
    values, vectors = torch.linalg.eigh(inner)
    mixing = vectors[:, -rank:].T.to(dtype)
    leading = torch.cat([linear(mixing, part.T.to(dtype)).to(rows) for part in parts], 1)
    return values[-rank:], leading, values[:-rank].sum()


def _take(matrices: Sequence[WeightMatrix], flat: Tensor) -> Tensor:
    return torch.cat([matrix.take(flat).flatten(-3) for matrix in matrices], -1)


def _put(matrices: Sequence[WeightMatrix], values: Tensor, flat: Tensor) -> None:
    for matrix, part in zip(matrices, values.split([m.size for m in matrices], -1), strict=True):
        matrix.put(part.unflatten(-1, matrix.shape), flat)


def _stacked(matrices: Sequence[WeightMatrix], gradients: Gradients) -> Tensor:
    return torch.cat([dense(gradients[matrix], matrix).flatten(2) for matrix in matrices], 2)
