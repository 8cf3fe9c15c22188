"""Invertible maps of vectors with cheap Jacobians, for normalising flows.

Each maps z (..., size) to the new z and log |det dz'/dz| (...,). They are built on the CPU in
single precision from the generator given, and start as the identity; move them with `.to`.
"""

import math
from collections.abc import Iterable
from typing import final

import torch
from torch import Tensor, nn
from torch.nn import functional


def _random(generator: torch.Generator, *shape: int) -> nn.Parameter:
    """Normal entries, of unit length along the last axis on average."""
    return nn.Parameter(torch.randn(shape, generator=generator) / math.sqrt(max(1, shape[-1])))


def _tanh(values: Tensor) -> Tensor:
    return 2 * torch.sigmoid(2 * values) - 1  # several times quicker than MKL's


@final
class Planar(nn.Module):
    """z + u tanh(w·z + b), with w·u kept above -1 (Rezende and Mohamed 2015, appendix A.1)."""

    def __init__(self, size: int, generator: torch.Generator) -> None:
        super().__init__()
        self.normal = _random(generator, size)
        self.direction = nn.Parameter(torch.zeros(size))
        self.offset = nn.Parameter(torch.zeros(()))

    def forward(self, z: Tensor) -> tuple[Tensor, Tensor]:
        w, raw = self.normal, self.normal @ self.direction
        slope = functional.softplus(raw + math.log(math.e - 1)) - 1  # w·u, and 0 where raw is
        u = self.direction + (slope - raw) * w / (w @ w)
        bend = torch.tanh(z @ w + self.offset)
        return z + bend[..., None] * u, torch.log1p(slope * (1 - bend.square()))


@final
class Radial(nn.Module):
    """z + β (z - c) / (α + |z - c|), with β kept above -α (the same paper, appendix A.2)."""

    def __init__(self, size: int, generator: torch.Generator) -> None:
        super().__init__()
        self.center = _random(generator, size)
        self.raw_width = nn.Parameter(torch.zeros(()))
        self.raw_strength = nn.Parameter(torch.zeros(()))

    def forward(self, z: Tensor) -> tuple[Tensor, Tensor]:
        alpha = functional.softplus(self.raw_width)
        beta = functional.softplus(self.raw_strength) - alpha
        offsets = z - self.center
        reach = alpha + torch.linalg.vector_norm(offsets, dim=-1)
        across, along = beta / reach, alpha * beta / reach.square()  # the eigenvalues, less one
        log_determinant = (z.shape[-1] - 1) * torch.log1p(across) + torch.log1p(along)
        return z + across[..., None] * offsets, log_determinant


@final
class Coupling(nn.Module):
    """Scales and shifts every other coordinate by a small network of the rest (Dinh et al. 2017).

    Alternate `odd` from one to the next. A log scale is softly held within ±`limit`.
    """

    moved: Tensor

    def __init__(
        self,
        size: int,
        generator: torch.Generator,
        odd: bool = False,
        hidden: int = 32,
        limit: float = 3.0,
    ) -> None:
        super().__init__()
        self.odd, self.limit = odd, limit
        self.register_buffer("moved", torch.arange(size) % 2 == odd, persistent=False)
        self.inner_weight = _random(generator, hidden, size)
        self.inner_bias = _random(generator, hidden)
        self.outer_weight = nn.Parameter(torch.zeros(2 * size, hidden))
        self.outer_bias = nn.Parameter(torch.zeros(2 * size))

    def _terms(self, z: Tensor) -> tuple[Tensor, Tensor]:
        hidden = _tanh(functional.linear(z * ~self.moved, self.inner_weight, self.inner_bias))
        shift, raw = functional.linear(hidden, self.outer_weight, self.outer_bias).chunk(2, -1)
        return shift * self.moved, self.limit * _tanh(raw / self.limit) * self.moved

    def forward(self, z: Tensor) -> tuple[Tensor, Tensor]:
        shift, log_scale = self._terms(z)
        return torch.addcmul(shift, z, log_scale.exp()), log_scale.sum(-1)

    def inverse(self, z: Tensor) -> tuple[Tensor, Tensor]:
        shift, log_scale = self._terms(z)
        return (z - shift) / log_scale.exp(), -log_scale.sum(-1)


@final
class Chain(nn.Module):
    """Transforms applied in turn."""

    def __init__(self, transforms: Iterable[nn.Module]) -> None:
        super().__init__()
        self.transforms = nn.ModuleList(transforms)

    def forward(self, z: Tensor) -> tuple[Tensor, Tensor]:
        total = z.new_zeros(z.shape[:-1])
        for transform in self.transforms:
            z, log_determinant = transform(z)
            total = total + log_determinant
        return z, total

    def log_prob(self, x: Tensor) -> Tensor:
        """The density of x (..., size) under which the chain's output is standard normal."""
        z, log_determinant = self(x)
        return log_determinant - (z.square() + math.log(2 * math.pi)).sum(-1) / 2


def couplings(size: int, generator: torch.Generator, depth: int = 2, hidden: int = 32) -> Chain:
    """Couplings that move the even and the odd coordinates by turns."""
    return Chain(Coupling(size, generator, step % 2 == 1, hidden) for step in range(depth))
