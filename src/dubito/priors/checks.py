"""What a prior implies about a network's outputs and units, before any data."""

import math
from collections import defaultdict
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dubito.core.errors import check_count
from dubito.core.inputs import Inputs, as_inputs, check_finite, take_rows
from dubito.core.likelihood import Likelihood
from dubito.core.network import Network
from dubito.core.posterior import DrawsPosterior
from dubito.core.predictive import Predictive
from dubito.core.prior import Prior
from dubito.core.randomness import normal_like, stream
from dubito.core.weights import Uncertain
from dubito.priors.normal import Normal

_MOST_VALUES = 2**29  # of all draws together
_UNITS = 64  # of each layer whose draws are kept
_TAIL = 0.05  # the share of the draws that counts as the tail


def predictive(
    network: nn.Module,
    x: Any,
    likelihood: Likelihood,
    prior: Prior | None = None,
    *,
    draws: int = 64,
    uncertain: Uncertain = None,
    seed: int = 0,
) -> Predictive:
    """The prior predictive at x, in the network's own units. `sample_functions` gives its draws,
    and the other arguments are as in `dubito.fit`."""
    check_count("draws", draws)
    private = Network(network, uncertain, _checked(x))
    if draws * private.size > _MOST_VALUES:
        raise ValueError(
            f"{draws} draws of {private.size:,} weights are more than {_MOST_VALUES:,} values. "
            "Use fewer `draws`, or fewer `uncertain` weights."
        )
    generator = stream(seed, "prior")
    weights = (prior or Normal()).density(private).sample(draws, generator)
    mean, std = map(weights.new_tensor, likelihood.noise_prior())
    noise = mean + std * normal_like(mean.expand(draws, -1), generator)
    theta = torch.cat([weights, noise], 1)
    return DrawsPosterior(network=private, likelihood=likelihood, seed=seed, theta=theta).predict(x)


class Tail(NamedTuple):
    """P(|unit| > t) falls like exp(-t^(1/θ)): θ is 1/2 for a normal and 1 for an exponential."""

    layer: str
    theta: float  # as measured on the draws
    limit: float  # depth / 2


def unit_tails(
    network: nn.Module, x: Any, prior: Prior | None = None, *, draws: int = 2000, seed: int = 0
) -> list[Tail]:
    """How heavy the tails of each layer's outputs are at the first row of x, in the order run.

    Under independent normal weights and ReLU-like activations, a unit at depth d is sub-Weibull
    with θ = d / 2 (Vladimirova et al. 2019). That describes the far tail. The wider the layers, the
    further out it begins, and the nearer to 1/2 is the θ that draws can show.
    """
    check_count("draws", draws, least=200)
    row = take_rows(_checked(x), slice(1))
    private = Network(network, "all", row)
    density = (prior or Normal()).density(private).with_fixed_scales()
    seen: dict[str, list[Tensor]] = defaultdict(list)

    def record(name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        units = (output[0] if isinstance(output, tuple) else output).flatten()
        seen[name].append(units[:: math.ceil(len(units) / _UNITS)].float().abs())

    for name in {w.name.rpartition(".")[0] for w in private.layout if w.role == "matrix"}:
        private.module.get_submodule(name).register_forward_hook(partial(record, name))
    private.trace(row)
    seen.clear()
    generator, at_once = stream(seed, "prior"), max(1, 2**22 // private.size)
    for done in range(0, draws, at_once):
        for weights in density.sample(min(at_once, draws - done), generator):
            with torch.no_grad(), private.bound(private.unflatten(weights)):
                private.call(row)
    return [
        Tail(name, tail_parameter(torch.stack(sizes)), depth / 2)
        for depth, (name, sizes) in enumerate(seen.items(), 1)
    ]


def tail_parameter(sizes: Tensor) -> float:
    """θ from absolute values (draws, units): half the slope of their log quantiles against a
    normal's. That is exact for a normal, and tends to θ for any Weibull tail."""
    sizes = sizes[:, sizes.any(0)].double().cpu()
    pooled = (sizes / sizes.mean(0)).flatten()
    top = pooled.topk(int(_TAIL * len(pooled))).values.log()
    beyond = (torch.arange(len(top), dtype=torch.float64) + 0.5) / len(pooled)
    normal = torch.special.ndtri(1 - beyond / 2).log()
    normal -= normal.mean()
    return float(normal @ top / (normal @ normal)) / 2


def _checked(x: Any) -> Inputs:
    inputs = as_inputs(x)
    check_finite(inputs, "inputs")
    return inputs
