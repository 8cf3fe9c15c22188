"""Gradients in the bases of a Kronecker block. Most of a fit's arithmetic is here, on tensors too
large to copy for the sake of their layout."""

from collections.abc import Callable

import torch
from torch import Tensor

from dubito.core.products import linear
from dubito.methods.laplace.curvature import check_curvature
from dubito.methods.laplace.gradients import Gradient, Lookup, Outer


def eigenvectors(trace: Tensor) -> Tensor:
    check_curvature(trace)
    size = trace.shape[-1]
    largest = trace.diagonal(0, 1, 2).amax(1).clamp_min(torch.finfo(trace.dtype).tiny)
    scaled = (trace / largest[:, None, None]).to(torch.float64 if size <= 512 else trace.dtype)
    # LAPACK can fail to converge on many equal eigenvalues, such as those of dead units.
    ramp = torch.linspace(1, 2, size, device=trace.device) * torch.finfo(scaled.dtype).eps
    scaled.diagonal(0, 1, 2).add_(ramp)
    vectors = torch.linalg.eigh(scaled).eigenvectors.to(trace.dtype)
    return torch.nn.functional.hardshrink(vectors, 1e-15).contiguous()  # no slow denormals


def rotated(gradient: Gradient, left: Tensor | None, right: Tensor | None) -> Gradient:
    if isinstance(gradient, Outer):
        return Outer(times(gradient.left, left), times(gradient.right, right))
    return gradient if isinstance(gradient, Lookup) else rotated_matrices(gradient, left, right)


def rotated_matrices(values: Tensor, left: Tensor | None, right: Tensor | None) -> Tensor:
    """left' values right, for values (..., groups, outputs, inputs)."""
    values = times(values.transpose(-2, -3), right).transpose(-2, -3)
    return values if left is None else _as_stored(values, 3, left.mT.matmul)


def times(vectors: Tensor, matrices: Tensor | None) -> Tensor:
    """Map (..., groups, m) by (groups, m, n) to (..., groups, n). None leaves them as they are."""
    if matrices is None:
        return vectors
    if len(matrices) > 1:
        return torch.einsum("...gm,gmn->...gn", vectors, matrices)
    return _as_stored(
        vectors, 1, lambda v: linear(v.flatten(0, -2), matrices[0].T).unflatten(0, v.shape[:-1])
    )


def add_products(total: Tensor, left: Tensor, right: Tensor) -> None:
    """To (groups, m, n), add the outer products of (..., groups, m) and (..., groups, n)."""
    order = _stored_order(left, 2)
    left, right = (side.permute(order).flatten(0, -3) for side in (left, right))
    if len(total) > 1:
        total.baddbmm_(left.permute(1, 2, 0), right.transpose(0, 1))
    else:
        total += linear(left[:, 0].T, right[:, 0].T)


def _stored_order(values: Tensor, trailing: int) -> list[int]:
    """The axes, with all but the last few in the order of memory, where they merge for free."""
    leading = values.ndim - trailing
    return [*sorted(range(leading), key=values.stride, reverse=True), *range(leading, values.ndim)]


def _as_stored(values: Tensor, trailing: int, function: Callable[[Tensor], Tensor]) -> Tensor:
    order = _stored_order(values, trailing)
    return function(values.permute(order)).movedim(tuple(range(values.ndim)), order)
