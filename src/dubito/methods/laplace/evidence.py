"""The prior precision and the noise that the evidence favours (MacKay 1992)."""

import math
from collections.abc import Callable
from typing import Literal, final

import numpy as np
import torch
from torch import Tensor

from dubito.methods.laplace.curvature import Curvature
from dubito.methods.laplace.misfit import BINS, has_learned_scale, log_bins
from dubito.methods.laplace.posterior import LaplacePosterior

Grouping = Literal["network", "layer", "input"]
OVERFLOW = (
    "Every candidate prior scores NaN or infinity, since the outputs or their variances overflow "
    "on these rows. Check the scale of the inputs and the targets."
)
_REACH = 25.0  # in logs: how far a precision may move from the prior that was given


def least(
    cost: Callable[[float], float], low: float, high: float, step: float, finest: float
) -> float:
    """Where a cost is lowest: on a grid, and then at ever closer neighbours of the best point."""
    costs = {point: cost(point) for point in np.arange(low, high + step / 2, step).tolist()}
    while True:
        finite = {point: value for point, value in costs.items() if math.isfinite(value)}
        if not finite:
            raise ValueError(OVERFLOW)
        best = min(finite, key=finite.__getitem__)
        if (step := step / 2) < finest:
            return best
        costs |= {
            point: cost(point) for point in (best - step, best + step) if low <= point <= high
        }


def rescaled(posterior: LaplacePosterior, scale: float, noise: Tensor) -> LaplacePosterior:
    """With the prior's precision multiplied by `scale`, and this noise."""
    if scale != 1:
        posterior = posterior.with_prior(scale * posterior.curvature.precision(posterior.weights))
    return posterior.with_noise(noise) if has_learned_scale(posterior.likelihood) else posterior


@final
class Spectrum:
    """The eigenvalues of H / P, with near-equal ones counted as their mean."""

    def __init__(self, curvature: Curvature) -> None:
        pooled = torch.zeros(2, BINS, dtype=torch.float64)
        for block in curvature.blocks:
            values = block.spectrum.flatten().cpu()
            bins = log_bins(values + 1e-30)
            pooled += torch.stack([bins.bincount(w, BINS) for w in (None, values.double())])
        self.counts, sums = pooled[:, pooled[0] > 0].numpy()
        self.values = sums / self.counts

    def determined(self, scale: float) -> float:
        """How many directions the data, rather than a prior of this scale, settle."""
        return float(self.counts @ (self.values / (self.values + scale)))

    def log_determinant(self, scale: float) -> float:
        return float(self.counts @ np.log1p(self.values / scale))

    def scale_where(self, number: Callable[[float], float]) -> float:
        """The scale at which `determined` equals a function of it that never falls."""
        low, high = -_REACH, _REACH
        for _ in range(24):
            scale = math.exp(middle := (low + high) / 2)
            low, high = (middle, high) if self.determined(scale) > number(scale) else (low, middle)
        return math.exp((low + high) / 2)


def best_scale(posterior: LaplacePosterior, free: bool) -> tuple[float, Tensor]:
    """One factor for the prior's precision (one, unless `free`), and the noise."""
    spectrum = Spectrum(posterior.curvature)
    precision = posterior.curvature.precision(posterior.weights)
    pull = float((precision * posterior.offsets.square()).sum())
    misfit, reference = posterior.misfit, posterior.noise

    def outcome(shift: float) -> tuple[float, float]:
        gain = float(misfit.gain(reference + shift, reference))
        scale = gain * spectrum.scale_where(lambda ratio: gain * ratio * pull) if free else 1.0
        penalty = scale * pull + spectrum.log_determinant(scale / gain)
        return penalty / 2 - float(misfit.log_likelihood(reference + shift)), scale

    reach = 16 * has_learned_scale(posterior.likelihood)
    shift = least(lambda shift: outcome(shift)[0], -reach, reach, 2, 1e-3)
    return outcome(shift)[1], reference + shift


def best_groups(posterior: LaplacePosterior, groups: Tensor) -> LaplacePosterior:
    """A factor for each group of weights, by MacKay's fixed point: the group's number of
    well-determined weights, which is a gradient of the log determinant, over its pull."""
    base = posterior.curvature.precision(posterior.weights)
    pulls = base.new_zeros(int(groups.max()) + 1).index_add_(0, groups, base * posterior.offsets**2)
    logs = torch.zeros_like(pulls)
    for _ in range(100):
        with torch.enable_grad():
            leaf = logs.clone().requires_grad_()
            determinant = posterior.curvature.log_determinant(base * leaf.exp()[groups])
        determined = -torch.autograd.grad(determinant, leaf)[0]
        proposal = (
            (determined.clamp_min(0) / pulls).log().nan_to_num(0.0).clamp(-_REACH / 2, _REACH / 2)
        )
        logs, before = proposal, logs
        if (logs - before).abs().max() < 0.01:
            break
    return posterior.with_prior(base * logs.exp()[groups])


def weight_groups(posterior: LaplacePosterior, grouping: Grouping) -> Tensor:
    """A group for each layer, and by input one more for each input of the first matrix."""
    layout = posterior.network.layout
    groups = torch.empty_like(posterior.weights, dtype=torch.long)
    owners = {weight.start: weight.name.rpartition(".")[0] or weight.name for weight in layout}
    layers = {name: number for number, name in enumerate(dict.fromkeys(owners.values()))}
    for matrix in posterior.curvature.matrices:
        matrix.put(
            groups.new_full((1, 1, 1), layers[owners[matrix.start]]).expand(matrix.shape), groups
        )
    if grouping == "input":
        runs_first = posterior.network.first_matrices
        first = min(layout, key=lambda w: (w.role != "matrix", w.name not in runs_first))
        matrix = next(m for m in posterior.curvature.matrices if first.start in m.starts)
        # A convolution's inputs are its channels.
        columns = torch.arange(matrix.shape[2], device=groups.device) // first.shape[2:].numel()
        matrix.put((len(layers) + columns).expand(matrix.shape), groups)
    return groups
