"""ATen operations in terms of those that `vmap` and ONNX Runtime both have, and have accurately."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._decomp import core_aten_decompositions, get_decompositions

from dubito.export.recording import Rewrites

aten = torch.ops.aten

# The gradients of linear maps that treat each channel alike, and each axis of an image apart.
_RESAMPLINGS = {
    aten.avg_pool2d_backward: 2,
    aten.avg_pool3d_backward: 3,
    aten._adaptive_avg_pool2d_backward: 2,
    aten._adaptive_avg_pool3d_backward: 3,
    aten.upsample_linear1d_backward: 1,
    aten.upsample_bilinear2d_backward: 2,
    aten.upsample_bicubic2d_backward: 2,
    aten.upsample_trilinear3d_backward: 3,
    **{
        getattr(aten, f"{name}{axes}d_backward"): axes
        for name in ("upsample_nearest", "reflection_pad", "replication_pad")
        for axes in (1, 2, 3)
    },
}


@cache
def rewrites() -> Rewrites:
    more = (
        aten.native_batch_norm,
        aten._native_batch_norm_legit,
        aten._native_batch_norm_legit_no_training,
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
        aten.logaddexp: lambda *pair: torch.stack(torch.broadcast_tensors(*pair)).logsumexp(0),
        aten.view: _reshaped,
        aten._unsafe_view: _reshaped,
        aten.copy: lambda target, source, *_: source.to(target).expand_as(target),
        aten.slice_scatter: _slice_scatter,
        aten.select_scatter: _select_scatter,
        aten.convolution_backward: _convolution_backward,
        aten.max_pool2d_with_indices_backward: partial(_max_pool_backward, 2),
        aten.max_pool3d_with_indices_backward: partial(_max_pool_backward, 3),
        aten.adaptive_max_pool2d_backward: partial(_max_pool_backward, 2),
        aten._weight_norm_interface_backward: _weight_norm_backward,
        aten.linalg_cholesky_ex: _cholesky,
        aten.erfc: _erfc,
        aten.log1p: _log1p,
        aten.digamma: _digamma,
        aten.nextafter: _nextafter,
        **{op: partial(_resampling_backward, op, axes) for op, axes in _RESAMPLINGS.items()},
    }
    kept = (aten.unfold, aten.logsumexp)
    return {op: f for op, f in table.items() if op.overloadpacket not in (*own, *kept)} | own


def _addmm(bias: Tensor, left: Tensor, right: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    return (left @ (right if alpha == 1 else alpha * right)) + (bias if beta == 1 else beta * bias)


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


def _convolution_backward(
    gradient: Tensor,
    inputs: Tensor,
    weight: Tensor,
    bias_shape: Any,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
    wanted: list[bool],
) -> Any:
    """With respect to the inputs, it is the convolution with its two ends exchanged."""
    if wanted[1] or wanted[2]:
        return NotImplemented
    sizes, axes = inputs.shape[2:], inputs.ndim - 2
    reach = (np.array(gradient.shape[2:]) - 1) * stride - 2 * np.array(padding)
    reach += (np.array(weight.shape[2:]) - 1) * dilation + 1
    missing = [0] * axes if transposed else (np.array(sizes) - reach).tolist()
    result = torch.convolution(
        gradient, weight, None, stride, padding, dilation, not transposed, missing, groups
    )
    for axis, size in enumerate(sizes, 2):  # an output's padding may reach past the inputs
        result = result.narrow(axis, 0, size)
    return result, None, None


def _weight_norm_backward(
    gradient: Tensor, direction: Tensor, gain: Tensor, norms: Tensor, axis: int
) -> tuple[Tensor, Tensor]:
    """Of gain * direction / norms."""
    along = (gradient * direction).sum_to_size(gain.shape) / norms
    return gain / norms * (gradient - direction * along / norms), along


def _max_pool_backward(axes: int, gradient: Tensor, inputs: Tensor, *settings: Any) -> Tensor:
    places, zeros = settings[-1].flatten(-axes), torch.zeros_like(inputs).flatten(-axes)
    return zeros.scatter_add(-1, places, gradient.flatten(-axes)).reshape(inputs.shape)


def _resampling_backward(operation: Any, axes: int, gradient: Tensor, *settings: Any) -> Tensor:
    """One small matrix for each axis, read off the operation's response to a slice of ones."""
    sizes = gradient.shape[-axes:]
    # Either the forward pass's input comes next, or its output's size and then its input's.
    by_size = not isinstance(settings[0], Tensor)
    shape = (settings[1] if by_size else settings[0].shape)[-axes:]

    def response(probe: Tensor) -> Tensor:
        like = probe.new_zeros(len(probe), 1, *shape)
        given = (settings[0], like.shape, *settings[2:]) if by_size else (like, *settings[1:])
        return operation(probe[:, None].contiguous(), *given)[:, 0]

    total = response(gradient.new_ones(1, *sizes)).sum()
    for axis, size in enumerate(sizes):
        units = torch.eye(size).to(total).view(size, *[1] * axis, size, *[1] * (axes - axis - 1))
        spread = response(units.expand(size, *sizes)).movedim(1 + axis, 1)
        matrix = spread.reshape(size, shape[axis], -1).sum(2) / (total if axis else 1)
        gradient = (gradient.movedim(axis - axes, -1) @ matrix).movedim(-1, axis - axes)
    return gradient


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
