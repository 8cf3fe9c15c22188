"""Matrices of a function of the scaled distance, and their gradients."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# Maps r², which it may overwrite, to k / variance and, if asked, -2 d(k / variance) / d(r²).
Profile = Callable[[Tensor, bool], tuple[Tensor, Tensor | None]]

FAR = 80.0  # exp(-80) is nothing, and products of much smaller numbers are slow denormals
_CACHED = 2**16  # entries that stay in cache through all the steps of a profile


def scaled(x1: Tensor, x2: Tensor, lengthscale: Tensor) -> tuple[Tensor, Tensor]:
    """Both in units of the length scale, from an origin among the data, so no digits are lost."""
    first = x2[:3].detach().flatten(1)
    origin = first.median(0).values if len(first) else 0.0  # one of them may be wild
    return (x1.flatten(1) - origin) / lengthscale, (x2.flatten(1) - origin) / lengthscale


def squared_distances(a: Tensor, b: Tensor, exact: bool = False) -> Tensor:
    """By differences in a few dimensions, where data may span very many length scales, and
    otherwise by one matrix product, which leaves an error of rounding times |a|²."""
    if a.shape[1] > 3 and not exact:
        left = torch.cat([-2 * a, a.square().sum(1, keepdim=True), torch.ones_like(a[:, :1])], 1)
        right = torch.cat([b, torch.ones_like(b[:, :1]), b.square().sum(1, keepdim=True)], 1)
        return left @ right.T
    total = None
    for first, second in zip(a.T, b.T.contiguous(), strict=True):
        gaps = first[:, None] - second
        total = gaps * gaps if total is None else total.addcmul_(gaps, gaps)
    assert total is not None
    return total


class _Radial(torch.autograd.Function):
    """One stored slope and two thin products give every gradient. Autograd would keep a matrix
    for each step of the profile, and meet an infinite slope of the root at r = 0."""

    @staticmethod
    def forward(
        context: Any,
        x1: Tensor,
        x2: Tensor,
        lengthscale: Tensor,
        variance: Tensor,
        profile: Profile,
        exact: bool,
    ) -> Tensor:
        a, b = scaled(x1, x2, lengthscale)
        values, slope = profile(squared_distances(a, b, exact), True)
        context.save_for_backward(a, b, lengthscale, variance, values, slope)
        return values * variance

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        a, b, lengthscale, variance, values, slope = context.saved_tensors
        weighted = grad * slope
        pull_a = (weighted @ b).addcmul_(weighted.sum(1, keepdim=True), a, value=-1)
        pull_b = (a.T @ weighted).T.addcmul(weighted.sum(0)[:, None], b, value=-1)
        factor = variance / lengthscale
        by_length = -factor * ((pull_a * a).sum(0) + (pull_b * b).sum(0))
        by_variance = (weighted if slope is values else grad * values).sum()
        return (
            pull_a * factor if context.needs_input_grad[0] else None,
            pull_b * factor if context.needs_input_grad[1] else None,
            by_length.sum_to_size(lengthscale.shape),
            by_variance.reshape(variance.shape),
            *(None,) * 2,
        )


def radial_matrix(
    x1: Tensor, x2: Tensor, length: Tensor, variance: Tensor, profile: Profile, exact: bool = False
) -> Tensor:
    tensors = (x1.flatten(1), x2.flatten(1), length, variance)
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return _Radial.apply(*tensors, profile, exact)
    squares = squared_distances(*scaled(x1, x2, length), exact)
    if not squares.is_cpu or squares.numel() <= 2 * _CACHED:
        return profile(squares, False)[0].mul_(variance)
    for block in squares.view(-1).split(_CACHED):
        torch.mul(profile(block, False)[0], variance.view(()), out=block)
    return squares


def bell_profile(squares: Tensor, sloped: bool) -> tuple[Tensor, Tensor | None]:
    values = squares.mul_(-0.5).clamp_(-FAR, 0).exp_()
    return values, values
