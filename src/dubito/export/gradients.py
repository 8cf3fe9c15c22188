"""Layers' gradients, which Laplace's predictions need and ONNX lacks, as forward operations."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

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


def layer_gradients() -> Rewrites:
    return {
        aten.convolution_backward: _convolution_backward,
        aten.max_pool2d_with_indices_backward: partial(_max_pool_backward, 2),
        aten.max_pool3d_with_indices_backward: partial(_max_pool_backward, 3),
        aten.adaptive_max_pool2d_backward: partial(_max_pool_backward, 2),
        aten._weight_norm_interface_backward: _weight_norm_backward,
        **{op: partial(_resampling_backward, op, axes) for op, axes in _RESAMPLINGS.items()},
    }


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
    """For the inputs, it is the convolution with its two ends exchanged. For the weight, it is a
    product with the windows that the kernel saw, which unit kernels copy out."""
    axes, kernel = inputs.ndim - 2, weight.shape[2:]
    geometry, none = (None, stride, padding, dilation), [0] * axes

    def cut(images: Tensor, like: Tensor) -> Tensor:  # an output's padding may reach further
        for axis in range(2, like.ndim):
            images = images.narrow(axis, 0, like.shape[axis])
        return images

    def of_inputs() -> Tensor:
        reach = (np.array(gradient.shape[2:]) - 1) * stride - 2 * np.array(padding)
        reach += (np.array(kernel) - 1) * dilation + 1
        missing = none if transposed else (np.array(inputs.shape[2:]) - reach).tolist()
        moved = torch.convolution(gradient, weight, *geometry, not transposed, missing, groups)
        return cut(moved, inputs)

    def of_weight() -> Tensor:
        wide, narrow = (gradient, inputs) if transposed else (inputs, gradient)
        units = torch.eye(kernel.numel()).to(weight).view(-1, 1, *kernel)
        windows = torch.convolution(wide.flatten(0, 1)[:, None], units, *geometry, False, none, 1)
        shape = len(inputs), groups, -1, narrow.shape[2:].numel()
        products = narrow.reshape(shape) @ cut(windows, narrow).reshape(shape).mT
        return products.sum(0).reshape(weight.shape)

    def of_bias() -> Tensor:
        return gradient.flatten(2).sum((0, 2))

    parts = zip((of_inputs, of_weight, of_bias), wanted, strict=True)
    return tuple(part() if needed else None for part, needed in parts)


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
