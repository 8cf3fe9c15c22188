"""Checking the targets, and fitting a likelihood to their level and scale."""

import dataclasses
import math
from typing import Any

import torch
from torch import Tensor

from dubito.core.inputs import as_tensor
from dubito.core.likelihood import Likelihood, Probe
from dubito.gp.problem import NOISE_SHARES
from dubito.likelihoods import Categorical, Gaussian, Mixture, Poisson, Quantiles
from dubito.likelihoods.location_scale import LocationScale

_MOST_CLASSES = 1000


def as_targets(y: Tensor, likelihood: Likelihood, device: torch.device) -> Tensor:
    if y.ndim > 2 or not y.numel():
        raise ValueError(
            f"The targets have shape {tuple(y.shape)}. Give (rows,) or (rows, targets)."
        )
    if likelihood.labels and (y < 0).any():
        raise ValueError(
            f"Found the label {y.min().item():g}, but labels are whole numbers from 0. "
            "Renumber them, and leave out rows that have none."
        )
    return y.to(device, torch.float64, copy=True)


def row_variances(noise_std: Any, y: Tensor, likelihood: Likelihood) -> Tensor | None:
    if noise_std is None:
        return None
    std = as_tensor(noise_std, "noise_std").to(y)
    if not isinstance(likelihood, Gaussian):
        raise ValueError(f"noise_std is for Gaussian noise, not {type(likelihood).__name__}.")
    if std.shape not in ((), (len(y),), (len(y), 1)) or not ((std > 0) & std.isfinite()).all():
        raise ValueError(
            f"noise_std needs a finite number above zero for each of the {len(y)} rows, got shape "
            f"{tuple(std.shape)} with a least value of {std.min().item():g}."
        )
    return std.flatten().square().expand(len(y))


def settle(likelihood: Likelihood, y: Tensor, mean: float | None) -> tuple[Likelihood, int, Tensor]:
    """The likelihood fitted to the targets' level and scale, how many latent functions it reads,
    and its starting noise."""
    outputs = y[0].numel()
    if isinstance(likelihood, Categorical):
        classes = int(y.max()) + 1
        if outputs > 1 or classes > _MOST_CLASSES:
            raise ValueError(
                f"Categorical takes one class number for each row, below {_MOST_CLASSES}; got "
                f"targets of shape {tuple(y.shape)} up to {classes - 1}. Renumber the labels."
            )
        outputs = classes if classes > 2 else 1
    elif isinstance(likelihood, LocationScale) and likelihood.scale_link:
        outputs *= 2
    latent = y.new_zeros(min(2, len(y)), outputs, dtype=torch.float64)
    if isinstance(likelihood, Mixture | Quantiles):
        raise ValueError(
            f"A Gaussian process cannot use {type(likelihood).__name__}. For noise that is not "
            "plainly Gaussian, use StudentT() or Heteroscedastic()."
        )
    likelihood = likelihood.adapt(Probe(latent, y[:2], y, "", False))
    noise = latent.new_empty(0)
    if isinstance(likelihood, LocationScale):
        likelihood = _in_common_units(likelihood, y.reshape(len(y), -1), mean)
        if likelihood.noise_size:
            scale = NOISE_SHARES[0] * likelihood.spread[0] / likelihood.unit[0]
            noise = latent.new_tensor([math.log(scale)])
    elif isinstance(likelihood, Poisson):
        level = math.log(max(float(y.mean()), 1e-6)) if mean is None else mean
        likelihood = dataclasses.replace(likelihood, offset=level)
    elif likelihood.noise_size or mean:
        raise ValueError(
            f"A Gaussian process cannot {'shift' if mean else 'learn the parameters of'} "
            f"{type(likelihood).__name__}. Use Gaussian, StudentT or Poisson for that."
        )
    return likelihood, outputs, noise


def _in_common_units(likelihood: LocationScale, y: Tensor, mean: float | None) -> LocationScale:
    """Targets are centred, and several are brought to one spread, so that they can share a kernel.
    The units multiply to one, which leaves the evidence in the user's own."""
    offset = y.mean(0) if mean is None else y.new_full(y.shape[1:], mean)
    spread = (y - offset).square().mean(0).sqrt()
    spread = spread.where(spread > 1e-14 * offset.abs(), offset.abs().where(offset != 0, 1.0))
    unit = torch.ones_like(spread)
    if likelihood.scale_link:
        unit = spread  # raw scales share the kernel too, and are near one
    elif not likelihood.fixed_scale:
        unit = (spread.log() - spread.log().mean()).exp()
    # A gap between values is a sign of rounding only if many are tied. Otherwise it would keep a
    # few exact observations from being interpolated.
    tied = y.new_tensor([len(column[:100_000].unique()) for column in y.T]) < min(len(y), 1e5) / 2
    floor = (y.new_tensor(likelihood.floor) * tied).maximum((1e-4 * spread) ** 2)
    floor = (floor / unit**2).max() * unit**2 * (likelihood.fixed_scale is None)
    spread = (spread / unit).square().mean().sqrt() * unit
    values = {"offset": offset, "unit": unit, "floor": floor, "spread": spread}
    return dataclasses.replace(likelihood, **{k: tuple(v.tolist()) for k, v in values.items()})
