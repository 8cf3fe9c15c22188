"""Random Fourier features."""

import math
from collections.abc import Callable

import numpy as np
import torch
from scipy import optimize, special
from torch import Tensor

from dubito.gp.kernels.kernel import Spectrum


def radial_spectrum(
    squared_radius: Callable[[np.ndarray], np.ndarray],
    x: Tensor,
    width: int,
    count: int,
    generator: torch.Generator,
) -> Spectrum:
    """Frequencies (width, count), phases and amplitudes (Rahimi and Recht 2007), given the squared
    radius that each share of the spectrum lies beyond.

    Near data, what is left of the variance is in the spectrum's far tail, which plain draws
    seldom reach. So the shares are t³ for evenly spread t, with weights 3t² to match.
    """
    jitter, phases = torch.rand(2, count, generator=generator, dtype=torch.float64)
    t = (torch.arange(count) + jitter.clamp_min(1e-3)) / count
    directions = torch.randn(width, count, generator=generator, dtype=torch.float64)
    radii = torch.from_numpy(squared_radius(t.numpy() ** 3)).sqrt()
    amplitudes = t * (2 / t.square().sum()).sqrt()
    parts = (directions * radii / directions.norm(dim=0), 2 * math.pi * phases, amplitudes)
    return tuple(part.to(x) for part in parts)


def bell_spectrum(x: Tensor, width: int, count: int, generator: torch.Generator) -> Spectrum:
    return radial_spectrum(lambda share: special.chdtri(width, share), x, width, count, generator)


def waves(coordinates: Tensor, variance: Tensor, spectrum: Spectrum) -> Tensor:
    frequencies, phases, amplitudes = spectrum
    return torch.addmm(phases, coordinates, frequencies).cos_().mul_(amplitudes * variance.sqrt())


def bell_mixture(profile: Callable[[Tensor], Tensor], like: Tensor) -> tuple[Tensor, Tensor] | None:
    """Precisions p and weights w with profile(r²) = Σ w exp(-p r² / 2), to 0.1%, or None.

    Every kernel of distance that holds in any number of dimensions is such a mixture
    (Schoenberg 1938). One that holds only in a few, such as one of finite range, is not.
    """
    squares = np.r_[1e-100, np.geomspace(1e-10, 1e8, 200)]
    precisions = np.geomspace(1e-13, 1e10, 231)
    values = profile(like.new_tensor(squares)).detach().cpu().numpy()
    bells = np.exp(-np.outer(squares, precisions) / 2)
    # Neighbouring bells are nearly alike, and without a slight ridge the search can cycle.
    ridged = np.vstack([bells, 1e-4 * np.eye(len(precisions))])
    weights, _ = optimize.nnls(ridged, np.pad(values, (0, len(precisions))), maxiter=10**4)
    if abs(bells @ weights - values).max() > 1e-3:
        return None
    return torch.from_numpy(precisions), torch.from_numpy(weights)
