"""The exact evidence, with its gradient from the Cholesky factor:

    d log p(y) = ½ Σ (α αᵀ - K⁻¹) ∘ dK,  α = K⁻¹ y

(Rasmussen and Williams 2006, equation 5.9). With only lower triangles computed, that takes n³
operations in all and one matrix of memory.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from dubito.gp.factors import factorize, invert, lower_triangle, row_spans, solve, square_zeros
from dubito.gp.kernels import Kernel
from dubito.gp.problem import Problem

_FEW_ROWS = 200  # up to this, the calls cost more than the arithmetic
_KEPT_ROWS = 2500  # past this, a block of the kernel matrix is computed again for its gradient


class _Known(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, value: Tensor, grads: Sequence[Tensor], *tensors: Tensor) -> Tensor:
        context.grads = grads
        return value.clone()

    @staticmethod
    def backward(context: Any, outer: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(None if grad is None else outer * grad for grad in context.grads)


def with_gradient(value: Tensor, *pairs: tuple[Tensor, Tensor | None]) -> Tensor:
    """A value whose gradients are already known, each beside its tensor, joined to autograd."""
    tensors, grads = zip(*pairs, strict=True)
    return _Known.apply(value.detach(), grads, *tensors)


def pull_back(pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
    """Backpropagate from each tensor with its weights, one at a time to bound the memory."""
    for values, weights in pairs:
        if values.requires_grad:
            values.backward(weights, retain_graph=True)


def leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_(tensor.requires_grad)


def gaussian_log_density(factor: Tensor, y: Tensor, alpha: Tensor) -> Tensor:
    logs = factor.diagonal().log().sum() + len(y) * math.log(2 * math.pi) / 2
    return -(y * alpha).sum() / 2 - y.shape[1] * logs


def log_evidence(kernel: Kernel, vector: Tensor, x: Tensor, y: Tensor, noise: Tensor) -> Tensor:
    """log N(y | 0, K + diag(noise)), summed over y's columns, for `kernel.with_vector(vector)`.
    It is differentiable in `vector`, x and `noise`."""
    if not (torch.is_grad_enabled() and any(t.requires_grad for t in (vector, x, noise))):
        factor, _ = factorize(lambda: lower_triangle(kernel.with_vector(vector), x), noise)
        return gaussian_log_density(factor, y, solve(factor, y))
    if len(x) <= _FEW_ROWS:
        return _in_one_piece(kernel.with_vector(vector).matrix(x, x), y, noise)
    own, points = leaf(vector), leaf(x)
    tracked, spans = kernel.with_vector(own), row_spans(len(x), len(x), x)
    if len(spans) == 1 and x.is_cpu:
        spans = [slice(0, len(x) // 2), slice(len(x) // 2, len(x))]

    def block(span: slice) -> Tensor:
        return tracked.matrix(points[span], points[: span.stop])

    kept = [block(span) for span in spans] if len(x) <= _KEPT_ROWS else None
    with torch.no_grad():
        factor, _ = factorize(_assembly(x, spans, kept or block), noise.detach())
        alpha = solve(factor, y)
        value = gaussian_log_density(factor, y, alpha)
        weights = invert(factor)
        for span in spans:
            # An entry below the diagonal stands for two.
            part = weights[span, : span.stop].addmm_(
                alpha[span], alpha[: span.stop].T, beta=-y.shape[1]
            )
            part[:, span].tril_().diagonal().mul_(0.5)
    parts = (weights[span, : span.stop] for span in spans)
    if kept is None:
        pull_back(zip(map(block, spans), parts, strict=True))
    elif kept[0].requires_grad:
        torch.autograd.backward(kept, list(parts))
    by_noise = weights.diagonal().clone()
    return with_gradient(value, (vector, own.grad), (x, points.grad), (noise, by_noise))


def _in_one_piece(matrix: Tensor, y: Tensor, noise: Tensor) -> Tensor:
    with torch.no_grad():
        factor, _ = factorize(matrix.detach().clone, noise)
        alpha = solve(factor, y)
        value = gaussian_log_density(factor, y, alpha)
        weights = torch.cholesky_inverse(factor).addmm_(
            alpha, alpha.T, beta=-y.shape[1] / 2, alpha=0.5
        )
    return with_gradient(value, (matrix, weights), (noise, weights.diagonal()))


def evidence_of(rows: Problem, vector: Tensor, x: Tensor | None = None) -> Tensor:
    """At the hyperparameters `vector`, with x in place of the rows' own inputs if it is given."""
    own, noise = rows.split(vector)
    variances = rows.replace(noise=noise).noise_variances
    return log_evidence(rows.kernel, own, rows.x if x is None else x, rows.residuals, variances)


def _assembly(
    x: Tensor, spans: list[slice], blocks: list[Tensor] | Callable[[slice], Tensor]
) -> Callable[[], Tensor]:
    def build() -> Tensor:
        matrix = square_zeros(len(x), x)
        for i, span in enumerate(spans):
            matrix[span, : span.stop] = blocks(span) if callable(blocks) else blocks[i]
        return matrix

    return build
