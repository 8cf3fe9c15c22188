"""ATen operations in terms of those that `vmap` and ONNX Runtime both have, and have accurately."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._decomp import core_aten_decompositions, get_decompositions
from torch._decomp.decompositions import native_batch_norm

from dubito.export.gradients import layer_gradients
from dubito.export.recording import Rewrites

aten = torch.ops.aten


@cache
def rewrites() -> Rewrites:
    more = (
        aten._native_batch_norm_legit,
        aten.native_batch_norm_backward,
        aten.native_layer_norm,
        aten.native_group_norm,
        aten._weight_norm_interface,
    )
    table: dict[Any, Callable[..., Any]] = {
        **core_aten_decompositions(),
        **get_decompositions(more),
    }
    own: dict[Any, Callable[..., Any]] = {
        aten.addmm: _addmm,
        aten.native_batch_norm: _batch_norm,
        aten.linalg_solve_triangular: _solve_triangular,
        aten.logaddexp: lambda *pair: torch.stack(torch.broadcast_tensors(*pair)).logsumexp(0),
        aten.view: _reshaped,
        aten._unsafe_view: _reshaped,
        aten.copy: lambda target, source, *_: source.to(target).expand_as(target),
        aten.slice_scatter: _slice_scatter,
        aten.select_scatter: _select_scatter,
        aten.linalg_cholesky_ex: _cholesky,
        aten.erfc: _erfc,
        aten.log1p: _log1p,
        aten.digamma: _digamma,
        aten.nextafter: _nextafter,
        aten._adaptive_avg_pool2d: _adaptive_pool,
        aten._adaptive_avg_pool3d: _adaptive_pool,
        **layer_gradients(),
    }
    kept = (aten.unfold, aten.logsumexp)
    return {op: f for op, f in table.items() if op.overloadpacket not in (*own, *kept)} | own


def _addmm(bias: Tensor, left: Tensor, right: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    return (left @ (right if alpha == 1 else alpha * right)) + (bias if beta == 1 else beta * bias)


def _batch_norm(values: Tensor, gain: Any, bias: Any, mean: Any, variance: Any, *mode: Any) -> Any:
    """As one product and one sum, which a runtime folds into the layer before."""
    training, _, epsilon = mode
    if training:  # as instance normalisation is
        return native_batch_norm(values, gain, bias, mean, variance, *mode)
    scale = (variance + epsilon).rsqrt() * (1 if gain is None else gain)
    shift = (0 if bias is None else bias) - mean * scale
    shape = (-1, *[1] * (values.ndim - 2))
    return (values * scale.view(shape) + shift.view(shape)).to(values), mean[:0], mean[:0]


def _solve_triangular(
    matrix: Tensor, values: Tensor, upper: bool, left: bool = True, unitriangular: bool = False
) -> Any:
    """A Gaussian process's factor is fixed, so its inverse is taken once."""
    if unitriangular:
        return NotImplemented
    inverse = (matrix.triu() if upper else matrix.tril()).double().inverse().to(values)
    return inverse @ values if left else values @ inverse


def _reshaped(values: Tensor, shape: Sequence[int] | torch.dtype) -> Any:
    """A view, of a tensor whose strides may have changed with the rewriting."""
    if isinstance(shape, torch.dtype) or values.is_contiguous():
        return NotImplemented
    return values.contiguous().view(shape)


def _slice_scatter(
    values: Tensor,
    part: Tensor,
    axis: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Any:
    if step != 1:
        return NotImplemented
    size = values.shape[axis]
    start, end, _ = slice(start, end).indices(size)
    parts = values.narrow(axis, 0, start), part, values.narrow(axis, end, size - end)
    return torch.cat([each for each in parts if each.numel()], axis)


def _select_scatter(values: Tensor, part: Tensor, axis: int, index: int) -> Tensor:
    index %= values.shape[axis]
    return _slice_scatter(values, part.unsqueeze(axis), axis, index, index + 1)


def _adaptive_pool(values: Tensor, sizes: Sequence[int]) -> Tensor:
    """One small matrix for each axis."""
    for axis, size in enumerate(sizes, -len(sizes)):
        matrix = torch.adaptive_avg_pool1d(torch.eye(values.shape[axis]).to(values), size)
        values = (values.movedim(axis, -1) @ matrix).movedim(-1, axis)
    return values


def _cholesky(matrices: Tensor, upper: bool = False, check_errors: bool = False) -> Any:
    """Column by column, each taking its outer product from what is left."""
    columns, size = [], matrices.shape[-1]
    for k in range(size):
        column = matrices[..., k : k + 1]
        columns.append(column / column[..., k : k + 1, :].sqrt())
        matrices = matrices - columns[-1] * columns[-1].mT
    root = torch.cat(columns, -1).tril()
    failed = ~(root * torch.eye(size).to(root)).sum((-2, -1)).isfinite()
    return root.mT if upper else root, failed.int()


def _erfc(values: Tensor) -> Tensor:
    """ONNX has only erf, which loses the tail. With t = 2 / (2 + z), log(erfc(z) / t) + z² is a
    smooth function of t, and a polynomial gives it to the last digits."""
    t = 2 / (2 + values.abs())
    centered, degree = 2 * t - 1, 24 if values.dtype == torch.float64 else 10
    first, *rest = reversed(_tail_polynomial(degree))
    polynomial: Any = first
    for coefficient in rest:
        polynomial = polynomial * centered + coefficient
    tail = t * (polynomial - values * values).exp()
    return tail.where(values > 0, 2 - tail)


@cache
def _tail_polynomial(degree: int) -> list[float]:
    from scipy.special import erfcx

    def smooth(centered: Any) -> Any:
        t = (centered + 1) / 2
        return np.log(erfcx(2 / t - 2) / t)

    chebyshev = np.polynomial.chebyshev
    return chebyshev.cheb2poly(chebyshev.chebinterpolate(smooth, degree)).tolist()


def _log1p(values: Tensor) -> Tensor:
    """ONNX has only log(1 + x), which rounds a small x away."""
    return (
        (1 + values).log().where(values.abs() > 1e-3, values - values * values * (0.5 - values / 3))
    )


def _digamma(values: Tensor) -> Tensor:
    """For x > 0: eight steps of psi(x) = psi(x + 1) - 1 / x, then the asymptotic series."""
    steps = (values[..., None] + torch.arange(8).to(values)).reciprocal().sum(-1)
    far = values + 8
    small = far**-2
    return far.log() - 0.5 / far - small * (1 / 12 - small * (1 / 120 - small / 252)) - steps


def _nextafter(values: Tensor, towards: Tensor) -> Tensor:
    """One or two steps, as ONNX cannot reach a number's bits."""
    limits = torch.finfo(values.dtype)
    step = (values.abs() * limits.eps).clamp(limits.tiny, limits.max)
    return values + step.where(towards > values, -step)
