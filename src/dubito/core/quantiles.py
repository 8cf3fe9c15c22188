"""Quantiles as roots of a distribution function."""

import math
from collections.abc import Callable, Sequence
from statistics import NormalDist

import torch
from torch import Tensor

# From points (levels, n), at the n entries that an index picks, to their F and their density.
Curve = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def solve_quantiles(
    curve: Curve, mean: Tensor, std: Tensor, levels: Sequence[float], whole_numbers: bool
) -> Tensor:
    """(levels, entries), by Newton's method on logit F, which is nearly straight for a bell, inside
    a shrinking bracket. An entry stops once it has settled, so no other affects it."""
    result = mean.repeat(len(levels), 1)
    index = (std > 0).nonzero().squeeze(1)
    # Far in a tail, single precision cannot tell the distribution function from the level.
    dtype = torch.float64 if min(*levels, 1 - max(levels)) < 1e-3 else mean.dtype
    mean, std = mean[index].to(dtype), std[index].to(dtype)
    columns = [(q, math.sqrt(q / (1 - q)), NormalDist().inv_cdf(q), min(q, 1 - q)) for q in levels]
    level, odds, score, tail = mean.new_tensor(columns).T[..., None]
    low, high = mean - std / odds, mean + std * odds  # Cantelli's inequality, for any distribution
    point = (mean + std * score).clamp(low, high)
    if whole_numbers:
        low, high, point = low.floor() - 1, high.ceil(), point.floor()
    precision = torch.finfo(dtype).eps
    tolerance = max(math.sqrt(precision), 1e-5) * tail  # one more step follows, and squares it
    moving, goal = torch.ones_like(point, dtype=torch.bool), level.logit()
    for iteration in range(200):
        if not len(index):
            break
        cdf, density = curve(point, index)
        below = cdf < level
        low, high = point.where(below, low), high.where(below, point)
        middle = (low + high) / 2
        if whole_numbers:
            point, found, done = middle.floor(), high, high - low <= 1
        else:
            newton = point + (goal - cdf.logit()) * cdf * (1 - cdf) / density
            close = (cdf - level).abs() <= tolerance
            # Newton's steps can cycle between modes, so every fourth one bisects.
            trusted = (newton >= low) & (newton <= high) & (close | (iteration % 4 < 3))
            found = point = newton.where(trusted, point.where(close, middle))
            done = close | (high - low <= 2 * precision * middle.abs())
        result[:, index] = found.to(result.dtype).where(moving, result[:, index])
        moving &= ~done
        if len(kept := moving.any(0).nonzero().squeeze(1)) < len(index):
            index = index[kept]
            point, low, high, moving = (part[:, kept] for part in (point, low, high, moving))
    return result
