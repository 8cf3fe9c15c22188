"""Covariance functions. They combine with `+` and `*`, and `kernel.on(0, 2)` picks columns."""

from dubito.gp.kernels.borrowed import GPyTorch
from dubito.gp.kernels.kernel import Constant, Kernel
from dubito.gp.kernels.linear import Linear
from dubito.gp.kernels.periodic import Periodic, SpectralMixture
from dubito.gp.kernels.radial import Matern, Radial, RationalQuadratic, SquaredExponential
from dubito.gp.kernels.sample import Sample

__all__ = [
    "Constant",
    "GPyTorch",
    "Kernel",
    "Linear",
    "Matern",
    "Periodic",
    "Radial",
    "RationalQuadratic",
    "Sample",
    "SpectralMixture",
    "SquaredExponential",
]
