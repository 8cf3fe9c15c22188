"""Distributions of a target given one draw of the network's output.

Every tensor has the shape (draws, rows, *event), and `Labels` adds an axis of classes. They stand
in for `torch.distributions`, which takes no generator and lacks the Student-t's and the
Poisson's distribution functions.
"""

import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Self, final

import torch
from torch import Tensor

from dubito.core.errors import UnavailableError
from dubito.core.randomness import normal_like
from dubito.core.softmax import log_softmax

IGNORED = -100  # the label of a position that has none, as in PyTorch's losses


@dataclass(frozen=True)
class Distribution(ABC):
    """Subclasses are dataclasses whose tensors all start with the axes (draws, rows, *event)."""

    whole_numbers: ClassVar[bool] = False

    @property
    def shape(self) -> torch.Size:
        return self.mean.shape

    @property
    @abstractmethod
    def mean(self) -> Tensor:
        """(draws, rows, ...)."""

    @property
    @abstractmethod
    def variance(self) -> Tensor:
        """(draws, rows, ...)."""

    @abstractmethod
    def log_prob(self, y: Tensor) -> Tensor:
        """Map y (rows, *event) to (draws, rows, *event)."""

    @abstractmethod
    def sample(self, generator: torch.Generator) -> Tensor:
        """One target for each draw, with random numbers from the generator alone."""

    def cdf(self, y: Tensor) -> Tensor:
        """The probability at or below y, broadcast as in `log_prob`. Intervals need it."""
        raise UnavailableError(f"{type(self).__name__} has no distribution function.")

    def cdf_and_density(self, y: Tensor) -> tuple[Tensor, Tensor]:
        return self.cdf(y), self.log_prob(y).exp_()

    def tensors(self) -> dict[str, Tensor]:
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return {name: value for name, value in values.items() if isinstance(value, Tensor)}

    def map(self, function: Callable[[Tensor], Tensor]) -> Self:
        """Index, reshape or cast all of the parameters alike."""
        return dataclasses.replace(self, **{k: function(v) for k, v in self.tensors().items()})


@final
@dataclass(frozen=True)
class Bell(Distribution):
    """A Student-t with `df` > 2 degrees of freedom, or with `df=None` its limit, the normal."""

    location: Tensor
    scale: Tensor
    df: float | Tensor | None = None

    @property
    def mean(self) -> Tensor:
        return self.location

    @property
    def variance(self) -> Tensor:
        squares = self.scale.square()
        return squares if self.df is None else squares * (self.df / (self.df - 2))

    def log_prob(self, y: Tensor) -> Tensor:
        squares = ((y - self.location) / self.scale).square()
        if self.df is None:
            return -0.5 * (squares + math.log(2 * math.pi)) - self.scale.log()
        tail = (self.df + 1) / 2 * (squares / self.df).log1p()
        return _student_constant(self.df) - tail - self.scale.log()

    @property
    def _whole_df(self) -> int:
        """The degrees of freedom if a short series serves them, and otherwise zero."""
        usable = isinstance(self.df, int | float) and self.df % 1 == 0 and self.df <= 40
        return int(self.df or 0) if usable else 0

    def cdf(self, y: Tensor) -> Tensor:
        z = (y - self.location) / self.scale
        if self.df is None:
            return torch.special.ndtr(z)
        if self._whole_df:
            return _whole_student(z, self._whole_df)[0]
        from scipy.special import stdtr

        return torch.as_tensor(stdtr(torch.as_tensor(self.df).cpu().numpy(), z.cpu().numpy())).to(z)

    def cdf_and_density(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """With no logarithm, which costs as much as ten products."""
        z = (y - self.location).div_(self.scale)
        if self.df is None:
            cdf, height = torch.special.ndtr(z), z.square_().div_(-2 * math.log(2)).exp2_()
            return cdf, height.div_(self.scale).div_(math.sqrt(2 * math.pi))
        if not (df := self._whole_df):
            return super().cdf_and_density(y)
        cdf, cosine = _whole_student(z, df)
        height = cosine.clamp_min_(1e-30 ** (1 / (df + 1))).clone()  # above the slow denormals
        for bit in f"{df + 1:b}"[1:]:  # its power df + 1, by squaring
            height = height.square_().mul_(cosine) if bit == "1" else height.square_()
        return cdf, height.div_(self.scale).mul_(math.exp(_student_constant(df)))

    def sample(self, generator: torch.Generator) -> Tensor:
        if self.df is None:
            return self.location + self.scale * normal_like(self.location, generator)
        # Bailey (1994): sqrt(df (u^(-2/df) - 1)) cos(2 pi v) for uniform u and v.
        u, v = _uniform((2, *self.shape), self.location, generator)
        radius = (self.df * torch.expm1(-2 / self.df * torch.log1p(-u))).sqrt()
        return self.location + self.scale * radius * torch.cos(2 * math.pi * v)


def _whole_student(z: Tensor, df: int) -> tuple[Tensor, Tensor]:
    """F, and the cosine of the angle atan(z / √df), in which F is a finite series far quicker than
    SciPy's (Abramowitz and Stegun 26.7.3 and 26.7.4)."""
    one = series = z.new_ones(())
    tangent = (z * df**-0.5).clamp_(-1e15, 1e15)
    cosine = torch.addcmul(one, tangent, tangent).rsqrt_()
    square = cosine * cosine
    for k in range(df - 2, 1, -2):
        series = torch.addcmul(one, series, square, value=(k - 1) / k)
    if df % 2:
        cdf = tangent.atan().addcmul_(square.mul_(tangent), series).div_(math.pi).add_(0.5)
    else:
        cdf = torch.addcmul(one / 2, tangent.mul_(cosine), series, value=0.5)
    return cdf.clamp_(0, 1), cosine


def _student_constant(df: float | Tensor) -> Any:
    maths: Any = torch if isinstance(df, Tensor) else math
    return maths.lgamma((df + 1) / 2) - maths.lgamma(df / 2) - maths.log(math.pi * df) / 2


@final
@dataclass(frozen=True)
class Labels(Distribution):
    """Classes with the given logits on the last axis."""

    logits: Tensor

    @property
    def shape(self) -> torch.Size:
        return self.logits.shape[:-1]

    @cached_property
    def log_probs(self) -> Tensor:
        return log_softmax(self.logits)

    @property
    def mean(self) -> Tensor:
        """The mean of the label's one-hot code: the probabilities."""
        return self.log_probs.exp()

    @property
    def variance(self) -> Tensor:
        return self.mean * (1 - self.mean)

    def log_prob(self, y: Tensor) -> Tensor:
        return pick_labels(self.log_probs, y)

    def sample(self, generator: torch.Generator) -> Tensor:
        return sample_classes(self.mean, generator)


def pick_labels(log_probs: Tensor, labels: Tensor) -> Tensor:
    """Each label's entry on the last axis, and zero for an ignored label."""
    index = labels.long().clamp_min(0).expand(log_probs.shape[:-1]).unsqueeze(-1)
    return log_probs.gather(-1, index).squeeze(-1).masked_fill(labels < 0, 0.0)


def sample_classes(probs: Tensor, generator: torch.Generator) -> Tensor:
    totals = probs.cumsum(-1)
    below = totals <= _uniform((*probs.shape[:-1], 1), probs, generator) * totals[..., -1:]
    return below.sum(-1).clamp_max(probs.shape[-1] - 1)


def _uniform(shape: tuple[int, ...], like: Tensor, generator: torch.Generator) -> Tensor:
    values = torch.rand(shape, generator=generator, dtype=like.dtype, device=generator.device)
    return values.to(like.device)


def align(y: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Give targets the shape of their predictions, where only axes of length one differ.

    Left to broadcasting, (N,) against (N, 1) would compare every row with every other.
    """
    if y.shape == shape:
        return y
    if y.shape[:1] != shape[:1] or [n for n in y.shape if n != 1] != [n for n in shape if n != 1]:
        raise ValueError(
            f"The targets have shape {tuple(y.shape)}, but the predictions call for "
            f"{tuple(shape)}. Reshape the targets, or check the network's last layer."
        )
    return y.reshape(shape)


def check_labels(labels: Tensor, classes: int) -> None:
    if labels.numel() and not labels.is_floating_point():
        least, most = labels.long().aminmax()
        if int(least) >= 0 and int(most) < classes:
            return
    bad = ((labels < 0) & (labels != IGNORED)) | (labels >= classes)
    if labels.is_floating_point():
        bad |= labels != labels.round()
    if bad.any():
        raise ValueError(
            f"Found the label {labels[bad][0].item():g}, but with {classes} classes labels are "
            f"whole numbers from 0 to {classes - 1}, or {IGNORED} where there is none. "
            "Renumber the labels, or check the network's last layer."
        )
