"""Forecasts from a Gaussian over the network's outputs. See `Likelihood.gaussian_forecast`."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import final

import torch
from torch import Tensor

from dubito.core.distributions import Bell, Distribution, Labels, pick_labels
from dubito.core.errors import UnavailableError
from dubito.core.forecast import DerivedForecast, DrawsForecast, Forecast, Summary, entropy
from dubito.core.randomness import stream
from dubito.core.softmax import log_softmax

NODES = 64  # fixed draws that stand in for an integral over the outputs
_CHUNK_VALUES = 2**18  # of nodes at a time, to stay in cache
_FEW_CLASSES = 32
_LEAST_LOG = -60.0  # smaller values would soon be denormal numbers, which are very slow
_TAIL = -10.0
_BLUR = 0.3  # share of a location's standard deviation that widens each node instead
# sigmoid(x) is within 5e-5 of the sum of weight * Phi(slope * x) (Monahan and Stefanski 1992).
_PROBITS = ((0.252201578, 0.907930837), (0.585225059, 0.577787276), (0.162573363, 0.364037729))


@final
@dataclass(frozen=True)
class GaussianOutputs:
    """A Gaussian over the outputs of a block of rows, each tensor shaped as those outputs.

    Without `root`, the outputs of one position (its classes, say) count as independent: leave out
    of `variance` any shift that all classes share.
    """

    mean: Tensor  # (rows, ...)
    variance: Tensor  # (rows, ...)
    draw: Callable[[int, int], Tensor]  # (n, seed) to (n, rows, ...), joint over rows and blocks
    root: Tensor | None = None  # (rank, rows, ...): a position's covariance is sum_k r_k r_k'

    def map(self, linear: Callable[[Tensor], Tensor]) -> "GaussianOutputs":
        """Move, select or pad entries, by a function of tensors (draws, rows, ...)."""
        return GaussianOutputs(
            linear(self.mean[None])[0],
            linear(self.variance[None])[0],
            lambda n, seed: linear(self.draw(n, seed)),
            None if self.root is None else linear(self.root),
        )

    def scaled(self, factor: float) -> "GaussianOutputs":
        scaled = self.map(lambda values: values * factor)
        return dataclasses.replace(scaled, variance=scaled.variance * factor)

    def widened(self, factor: float) -> "GaussianOutputs":
        """With the same mean, and the covariance multiplied by `factor`."""
        mean, draw, root = self.mean, self.draw, math.sqrt(factor)
        return GaussianOutputs(
            mean,
            self.variance * factor,
            lambda n, seed: mean + root * (draw(n, seed) - mean),
            None if self.root is None else self.root * root,
        )

    def nodes(self) -> Tensor:
        """(nodes, rows, ...) fixed draws, the same for a row whatever its neighbours."""
        return _nodes(self.mean, self.variance, self.root)


def _nodes(mean: Tensor, variance: Tensor, root: Tensor | None) -> Tensor:
    if root is not None:
        points = standard_nodes(len(root), mean.dtype, mean.device)
        return mean + torch.tensordot(points, root, 1)
    points = standard_nodes(mean.shape[-1] if mean.ndim > 1 else 1, mean.dtype, mean.device)
    points = points.view(len(points), *[1] * (mean.ndim - 1), -1)
    return torch.addcmul(mean, points, variance.sqrt())


@lru_cache(maxsize=32)
def standard_nodes(width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """(nodes, width) in opposite pairs. Each column holds evenly spaced normal quantiles, and up
    to NODES / 2 columns are then made exactly uncorrelated."""
    half = (NODES if width <= 4096 else NODES // 4) // 2
    with torch.inference_mode(False):
        levels = (torch.arange(half, dtype=torch.float64) + 0.5) / (2 * half)
        keys = torch.rand(2, half, width, generator=stream(0, "nodes"))
        points = torch.special.ndtri(levels)[keys[0].argsort(0)] * (2 * (keys[1] < 0.5) - 1)
        if width <= half:
            left, _, right = torch.linalg.svd(points, full_matrices=False)
            points = left @ right
        points /= points.square().mean(0).sqrt()
        return torch.cat([points, -points]).to(device, dtype)


def log_mean_sigmoid(mean: Tensor, variance: Tensor) -> Tensor:
    """log E sigmoid(f) for normal f, with a small relative error far into the lower tail.

    There it uses E sigmoid(N(m, v)) = exp(m + v / 2) E sigmoid(N(-m - v, v)).
    """
    tilt = mean + variance / 2
    center = tilt.abs() - variance / 2
    scales = torch.stack([variance + slope**-2 for _, slope in _PROBITS]).rsqrt()
    terms = _log_normal_cdf(center * scales)
    # The last term is the largest where the argument is negative, and near it elsewhere.
    shares = (terms[:-1] - terms[-1]).exp()
    (first, _), (second, _), (last, _) = _PROBITS
    return terms[-1] + (first * shares[0] + second * shares[1] + last).log() + tilt.clamp_max(0)


def _log_normal_cdf(z: Tensor) -> Tensor:
    """Several times quicker than `log_ndtr`, which is not vectorised. Below a point where erfc
    would soon underflow, it goes on as the log of exp(-z² / 2) / |z| does."""
    near, far = z.clamp(_TAIL, -_TAIL), z.clamp_max(_TAIL) / _TAIL
    head = (near * -math.sqrt(0.5)).erfc() / (2 * far)
    return head.log() - (far.square() - 1) * (_TAIL**2 / 2)


def _summarize_labels(mean: Tensor, variance: Tensor, root: Tensor | None) -> Summary:
    """For logits (positions, classes). A class's probability is E sigmoid(its margin over the
    log-sum-exp of the others). Nodes give that margin's two moments and the integral is then done
    as if it were normal, which reaches tails that no few draws do, and is exact for two classes."""
    logits = _nodes(mean, variance, root)
    if mean.shape[-1] < _FEW_CLASSES:  # sums over them are vectorised only if they come first
        logits, mean = logits.mT.contiguous().mT, mean.T.contiguous().T
    top = logits.amax(-1, keepdim=True)
    shifted = logits - top
    odds = shifted.clamp_min(_LEAST_LOG).exp_()
    # The leader's rivals may vanish beside it, so they are summed on their own scale. Arithmetic
    # on zeros and ones is several times quicker than indices or masks.
    leaders = odds.floor()
    ties = leaders.sum(-1, keepdim=True).sub_(1)
    behind = shifted.add(leaders, alpha=-1e30)
    second = behind.amax(-1, keepdim=True).mul_(1 - ties.clamp_max(1))
    rivals = behind.sub_(second).clamp_min_(_LEAST_LOG).exp_().sum(-1, keepdim=True).add_(ties)
    rest = rivals * second.clamp_min(_LEAST_LOG).exp_()
    total = rest + 1
    others = (total - odds).clamp_min_(0.5).log_().lerp_(rivals.log_().add_(second), leaders)
    others += top
    center = others.mean(0)
    if root is None:
        spread = variance + others.sub_(center).square_().mean(0)
    else:
        spread = others.sub_(logits).add_(mean - center).square_().mean(0)
    log_probs = log_softmax(log_mean_sigmoid(mean - center, spread))

    # Both entropies keep their relative accuracy where the leader's probability rounds to one.
    probs = odds.div_(total)
    pooled = probs.mean(0).double()
    whole = entropy((pooled / pooled.sum(-1, keepdim=True)).log_()).to(mean.dtype)
    expected = (rest.log1p_().squeeze(-1) - probs.mul_(shifted).sum(-1)).mean(0)
    share = ((whole - expected) / (whole + 1e-6)).clamp(0, 1) * (spread.amax(-1) > 1e-9)
    uncertainty = entropy(log_probs)
    return Summary(log_probs, share * uncertainty, (1 - share) * uncertainty)


@final
@dataclass(frozen=True)
class GaussianLabelsForecast(Forecast):
    """Labels whose logits, with the classes last, are Gaussian."""

    logits: GaussianOutputs

    def tempered(self, temperature: float) -> "GaussianLabelsForecast":
        """The forecast with every logit divided by `temperature`."""
        return GaussianLabelsForecast(self.logits.scaled(1 / temperature))

    @property
    def shape(self) -> torch.Size:
        return self.logits.mean.shape[:-1]

    @property
    def classes(self) -> int:
        return self.logits.mean.shape[-1]

    @cached_property
    def summary(self) -> Summary:
        flat = self.logits.map(lambda values: values.reshape(len(values), -1, self.classes))
        size = max(1, _CHUNK_VALUES * (1 if flat.mean.is_cpu else 256) // (NODES * self.classes))
        means, variances = flat.mean.split(size), flat.variance.split(size)
        roots = [None] * len(means) if flat.root is None else flat.root.split(size, 1)
        parts = zip(*map(_summarize_labels, means, variances, roots), strict=True)
        return Summary(*(torch.cat(each).unflatten(0, self.shape) for each in parts))

    @property
    def nbytes(self) -> int:
        root = self.logits.root
        return self.logits.mean.nbytes * (2 + (0 if root is None else len(root)))

    def log_prob(self, y: Tensor) -> Tensor:
        return pick_labels(self.summary.center, y)

    def cdf(self, y: Tensor) -> Tensor:
        raise UnavailableError("Labels have no distribution function.")

    def sample_functions(self, n: int, seed: int) -> Tensor:
        return self.logits.draw(n, seed).softmax(-1)

    def sample(self, n: int, seed: int, noise: torch.Generator) -> Tensor:
        return Labels(self.logits.draw(n, seed)).sample(noise)


@final
@dataclass(frozen=True)
class GaussianNumbersForecast(DerivedForecast):
    """Numbers: `base` answers for each row alone, and samples come from joint draws."""

    moments: Summary
    draw: Callable[[int, int], Distribution]

    @classmethod
    def by_nodes(
        cls, outputs: GaussianOutputs, distribution: Callable[[Tensor], Distribution]
    ) -> "GaussianNumbersForecast":
        """For any distribution, as a mixture over fixed draws of the outputs."""
        parts = distribution(outputs.nodes())
        moments = DrawsForecast(parts).summary
        if isinstance(parts, Bell):
            # Far from the data the nodes lie many noise scales apart, and the density would be a
            # comb. Moving some variance from between them to within them keeps both moments.
            location = moments.center + math.sqrt(1 - _BLUR**2) * (parts.location - moments.center)
            blur = _BLUR**2 * moments.epistemic * (1 if parts.df is None else 1 - 2 / parts.df)
            parts = Bell(location, (parts.scale.square() + blur).sqrt(), parts.df)
        draw = outputs.draw
        return cls(DrawsForecast(parts), moments, lambda n, seed: distribution(draw(n, seed)))

    @property
    def summary(self) -> Summary:
        return self.moments

    def sample_functions(self, n: int, seed: int) -> Tensor:
        return self.draw(n, seed).mean

    def sample(self, n: int, seed: int, noise: torch.Generator) -> Tensor:
        return self.draw(n, seed).sample(noise)
