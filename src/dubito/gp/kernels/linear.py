"""The kernel of Bayesian linear regression."""

from dataclasses import dataclass
from typing import Any, final

import torch
from torch import Tensor

from dubito.core.storage import saved
from dubito.gp.kernels.kernel import Kernel, Spectrum, Value
from dubito.gp.kernels.sample import Sample


@saved
@final
@dataclass(frozen=True, eq=False)
class Linear(Kernel):
    """k = variance Σ (x - center)(x' - center) / lengthscale², summed over the inputs.

    `lengthscale` is one number or one for each input. `center` is the inputs' mean unless it is
    given, and is not tuned.
    """

    hyperparameters = ("lengthscale", "variance")
    lengthscale: Value = None
    variance: Value = None
    center: Value = None

    def defaults(self, sample: Sample) -> dict[str, Any]:
        return {
            **super().defaults(sample.replace(stretch=1.0)),
            "center": sample.x.flatten(1).mean(0),
        }

    def coordinates(self, x: Tensor) -> Tensor:
        return (x.flatten(1) - self.center) / self.lengthscale

    def matrix(self, x1: Tensor, x2: Tensor) -> Tensor:
        return (self.variance * self.coordinates(x1)) @ self.coordinates(x2).T

    def diagonal(self, x: Tensor) -> Tensor:
        return self.variance * self.coordinates(x).square().sum(1)

    def spectrum(self, x: Tensor, count: int, generator: torch.Generator) -> Spectrum:
        """A projection with orthonormal rows where there is room for them, which is exact."""
        width = x[0].numel()
        noise = torch.randn(count, width, generator=generator, dtype=torch.float64)
        return (torch.linalg.qr(noise).Q if count >= width else noise / count**0.5).T.to(x)

    def features(self, x: Tensor, spectrum: Spectrum) -> Tensor:
        return (self.variance.sqrt() * self.coordinates(x)) @ spectrum
