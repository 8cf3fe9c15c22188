"""A matrix's curvature, diagonal in a Kronecker product of bases (George et al. 2018, EKFAC).

The bases are the eigenvectors of the curvature's two partial traces, and the diagonal is measured
from every row's own gradient, so shared weights need no further approximation. A side without a
basis keeps the weights' own axes; with neither, this is the diagonal form.
"""

import dataclasses
from dataclasses import dataclass
from typing import Self, final

import torch
from torch import Tensor

from dubito.core.storage import saved
from dubito.methods.laplace.bases import (
    add_products,
    eigenvectors,
    rotated,
    rotated_matrices,
    times,
)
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
from dubito.methods.laplace.gradients import Gradient, Lookup, Outer, dense_chunks
from dubito.methods.laplace.layers import WeightMatrix


@saved
@final
@dataclass(frozen=True, eq=False)
class KroneckerBlock(Block):
    """An offset is left @ z @ right', where z has independent entries of precision
    `eigenvalues` + `_prior`. `left` is orthogonal, and right' diag(precision) right = I."""

    left: Tensor | None  # (groups, outputs, outputs)
    right: Tensor | None  # (groups, inputs, inputs)
    precision: Tensor  # (groups, 1, inputs), or for each weight in the diagonal form

    @property
    def form(self) -> str:
        return "diagonal" if self.left is None and self.right is None else "kronecker"

    @property
    def _prior(self) -> Tensor | float:
        return self.precision if self.right is None else 1.0

    @property
    def spectrum(self) -> Tensor:
        return self.eigenvalues / self._prior

    def _variances(self, scale: float) -> Tensor:
        return (self.eigenvalues + scale * self._prior).reciprocal_()

    def put_precision(self, flat: Tensor) -> None:
        self.matrices[0].put(self.precision.expand_as(self.eigenvalues), flat)

    def with_prior(self, precision: Tensor) -> Self:
        own = matrix_precision(self.matrices[0], precision, self.form == "diagonal")
        if self.right is None:
            return dataclasses.replace(self, precision=own)
        # With the new prior whitened away, output i has the curvature C diag(eigenvalues_i) C'.
        factor = self.right * (self.precision * own.rsqrt()).mT
        if is_uniform(own / self.precision):
            right = self.right * (self.precision / own).sqrt().mT
            eigenvalues = self.eigenvalues * factor.square().sum(1, keepdim=True)
        else:  # exact if the curvature is a Kronecker product, and else its nearest of this form
            trace = (factor * self.eigenvalues.sum(1, keepdim=True)) @ factor.mT
            vectors = eigenvectors(trace.detach())
            right = vectors * own.rsqrt().mT
            eigenvalues = self.eigenvalues @ (factor.mT @ vectors).square()
        return dataclasses.replace(self, eigenvalues=eigenvalues, right=right, precision=own)

    def log_determinant(self, precision: Tensor) -> Tensor:
        return self.with_prior(precision).spectrum.log1p().sum(dtype=torch.float64)

    def project(self, gradients: Gradients) -> Gradient:
        return rotated(gradients[self.matrices[0]], self.left, self.right)

    def covariance(self, projected: Gradient, scale: float, joint: bool) -> Tensor:
        if isinstance(projected, Lookup):
            (values, columns), prior = projected, self.precision.expand_as(self.eigenvalues)
            precision = self.eigenvalues[0].T[columns] + scale * prior[0].T[columns]
            return gram(values.flatten(2), precision.flatten(1).reciprocal_(), joint)
        variances = self._variances(scale)
        if isinstance(projected, Outer) and projected.single:
            each = times(projected.right[0, :, 0].square(), variances.mT)
            return gram(projected.left.flatten(2), each.flatten(1), joint)
        chunks = dense_chunks(projected, self.matrices[0])
        return torch.cat([gram(chunk.flatten(2), variances.flatten(), joint) for chunk in chunks])

    def output_variance(self, inputs: Tensor, scale: float, probs: Tensor | None) -> Tensor:
        """Of the layer's own outputs, less their mean under `probs` if given. `inputs` is
        (positions, inputs), already multiplied by `right`."""
        each = inputs.square() @ self._variances(scale)[0].T  # along each column of `left`
        left = None if self.left is None else self.left[0]
        variance = each if left is None else each @ left.square().T
        if probs is None:
            return variance
        center = probs if left is None else probs @ left
        pull = each * center
        shared = torch.linalg.vecdot(pull, center)[:, None]
        return (variance - 2 * (pull if left is None else pull @ left.T) + shared).clamp_min_(0)

    def color(self, flat: Tensor, scale: float) -> None:
        z = self.matrices[0].take(flat) * self._variances(scale).sqrt_()
        left, right = (None if basis is None else basis.mT for basis in (self.left, self.right))
        self.matrices[0].put(rotated_matrices(z, left, right), flat)

    def quadratic(self, flat: Tensor) -> Tensor:
        inverse = None if self.right is None else self.right * self.precision.mT
        z = rotated_matrices(self.matrices[0].take(flat), self.left, inverse)
        return (z.square() * (self.eigenvalues + self._prior)).sum((1, 2, 3))


@final
class KroneckerSums(Sums):
    def __init__(self, matrix: WeightMatrix, precision: Tensor, left: bool, right: bool) -> None:
        groups, outputs, inputs = matrix.shape
        self.matrix, self.needs_basis = matrix, left or right
        self.precision = matrix_precision(matrix, precision, not self.needs_basis)
        # Partial traces until `fix_basis`, and bases after it.
        self.left = precision.new_zeros(groups, outputs, outputs) if left else None
        self.right = precision.new_zeros(groups, inputs, inputs) if right else None
        self.squares = precision.new_zeros(matrix.shape)

    def observe(self, gradients: Gradients) -> None:
        gradient = gradients[self.matrix]
        if not self.needs_basis or isinstance(gradient, Lookup):
            return
        sides = ((self.left, 0), (self.right, 1))
        for trace, side in ((trace, side) for trace, side in sides if trace is not None):
            if isinstance(gradient, Outer):
                own, other = gradient[side], gradient[1 - side]
                squares = other.square().sum((0, -1) if len(own) == 1 else -1, keepdim=True)
                vectors = own * squares.sqrt_()
            else:
                vectors = (gradient if side else gradient.mT).transpose(2, 3)
            add_products(trace, vectors, vectors)

    def fix_basis(self, gather: Gather) -> None:
        if self.left is not None:
            self.left = eigenvectors(total(gather, self.left))
        if self.right is not None:
            scales = self.precision.rsqrt()
            self.right = eigenvectors(total(gather, self.right) * scales * scales.mT) * scales.mT

    def add(self, gradients: Gradients) -> None:
        gradient = rotated(gradients[self.matrix], self.left, self.right)
        if isinstance(gradient, Lookup):
            squares = gradient.values.square().sum(0).flatten(0, 1)
            self.squares[0].T.index_add_(0, gradient.columns.flatten(), squares)
        elif isinstance(gradient, Outer) and gradient.single:
            left = _squared(gradient.left, self.left is not None).sum(0)
            add_products(self.squares, left, _squared(gradient.right, self.right is not None)[0])
        else:
            for chunk in dense_chunks(gradient, self.matrix):
                self.squares += _squared(chunk, self.needs_basis).sum((0, 1))

    def finish(self, gather: Gather) -> KroneckerBlock:
        check_curvature(squares := total(gather, self.squares))
        return KroneckerBlock((self.matrix,), squares, self.left, self.right, self.precision)


def _squared(values: Tensor, fresh: bool) -> Tensor:
    """In place, if no other block can hold these values."""
    return values.square_() if fresh else values.square()


def varies_by_output(matrix: WeightMatrix, precision: Tensor) -> bool:
    own = matrix.take(precision.detach())
    return not torch.equal(own, own[:, :1].expand_as(own))


def matrix_precision(matrix: WeightMatrix, precision: Tensor, diagonal: bool) -> Tensor:
    """The prior's precision, by input alone where that says it all."""
    own = matrix.take(precision)
    if diagonal and (precision.requires_grad or varies_by_output(matrix, precision)):
        return own
    if not diagonal and varies_by_output(matrix, precision):
        raise ValueError(
            f"The prior's precision on {matrix.name} differs between its outputs, and the "
            "Kronecker form allows one for each input. Use curvature='full' or 'diagonal'."
        )
    # The mean of equal rows, written to be exact and still share the gradient among them.
    return own[:, :1].detach() + (own - own.detach()).mean(1, keepdim=True)
