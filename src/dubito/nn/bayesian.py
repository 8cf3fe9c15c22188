"""Layers with independent normal weights, for networks that are built and trained by hand."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal, final, get_args

import torch
from torch import Tensor, nn
from torch.nn import functional

from dubito.core.errors import check_choice, check_positive
from dubito.core.likelihood import Likelihood
from dubito.core.prior import NormalDensity
from dubito.core.randomness import borrowed_global_state
from dubito.fitting import build_model
from dubito.methods.variational.family import IndependentNormals
from dubito.methods.variational.layers import flipout_noise, local_noise, suits_local
from dubito.methods.variational.objective import SplitPrior, count_targets, finish
from dubito.methods.variational.posterior import VariationalPosterior

LayerEstimator = Literal["reparameterized", "local", "flipout"]


class BayesianLayer(nn.Module):
    """Takes the arguments of the PyTorch layer that it replaces, whose `weight` and `bias` are its
    means. As with dropout, each call draws noise in training mode, and none in evaluation mode.

    Args:
        prior_std: Of a centred normal prior; by default that of `priors.Normal()`.
        estimator: As for `methods.MeanField`. With "local" and "flipout", inputs must have the
            rows first. "local" uses Flipout where a row meets each weight more than once.
    """

    weight: Tensor
    bias: Any  # a tensor or None, which PyTorch's layers declare differently
    feature_axis: int

    def __init__(
        self,
        *arguments: Any,
        prior_std: float | None = None,
        estimator: LayerEstimator = "reparameterized",
        **options: Any,
    ) -> None:
        check_positive("prior_std", prior_std)
        check_choice("estimator", estimator, get_args(LayerEstimator))
        super().__init__(*arguments, **options)
        fan_in = self.weight[0].numel()
        self.estimator = estimator
        self.prior_stds = {"weight": prior_std or 2 / math.sqrt(fan_in), "bias": prior_std or 2.0}
        start = math.log(0.1 / math.sqrt(3 * fan_in))  # a tenth of a new weight's size
        self.log_stds = nn.ParameterDict(
            {name: torch.full_like(mean, start) for name, mean in self._means().items()}
        )
        self.held_noise: dict[str, Tensor] | None = None

    def operation(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        raise NotImplementedError

    def _means(self) -> dict[str, Tensor]:
        return {"weight": self.weight} | ({} if self.bias is None else {"bias": self.bias})

    def draw_noise(self) -> dict[str, Tensor]:
        return {name: torch.randn_like(mean) for name, mean in self._means().items()}

    def forward(self, input: Tensor) -> Tensor:
        if not (self.training or self.held_noise):
            return self.operation(input, self.weight, self.bias)

        def normal(shape: Sequence[int], purpose: str) -> Tensor:
            return input.new_empty(shape).normal_()

        stds = {name: log_std.exp() for name, log_std in self.log_stds.items()}
        has_rows = input.ndim > -self.feature_axis
        by_row = self.estimator != "reparameterized" and has_rows and not self.held_noise
        if by_row and self.estimator == "local" and suits_local(input, self.feature_axis):
            extra = local_noise(self.operation, input, stds["weight"], stds.get("bias"), normal)
            return self.operation(input, self.weight, self.bias) + extra
        shifts = {
            name: stds[name] * e for name, e in (self.held_noise or self.draw_noise()).items()
        }
        if by_row:
            extra = flipout_noise(
                self.operation,
                input,
                shifts["weight"],
                shifts.get("bias"),
                self.feature_axis,
                normal,
            )
            return self.operation(input, self.weight, self.bias) + extra
        drawn = {name: mean + shifts[name] for name, mean in self._means().items()}
        return self.operation(input, drawn["weight"], drawn.get("bias"))

    def parts(self) -> Iterator[tuple[Tensor, Tensor, float]]:
        """The means, the log standard deviations and the prior's, of the weight and the bias."""
        for name, mean in self._means().items():
            yield mean, self.log_stds[name], self.prior_stds[name]


@final
class BayesianLinear(BayesianLayer, nn.Linear):
    """`nn.Linear` with independent normal weights. It takes that layer's arguments, `prior_std`
    (by default that of `priors.Normal()`) and `estimator` (as in `methods.MeanField`)."""

    feature_axis = -1

    def operation(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return functional.linear(input, weight, bias)


@final
class BayesianConv1d(BayesianLayer, nn.Conv1d):
    """`nn.Conv1d` with independent normal weights. It takes that layer's arguments, `prior_std`
    (by default that of `priors.Normal()`) and `estimator` (as in `methods.MeanField`)."""

    feature_axis, operation = -2, nn.Conv1d._conv_forward


@final
class BayesianConv2d(BayesianLayer, nn.Conv2d):
    """`nn.Conv2d` with independent normal weights. It takes that layer's arguments, `prior_std`
    (by default that of `priors.Normal()`) and `estimator` (as in `methods.MeanField`)."""

    feature_axis, operation = -3, nn.Conv2d._conv_forward


@final
class BayesianConv3d(BayesianLayer, nn.Conv3d):
    """`nn.Conv3d` with independent normal weights. It takes that layer's arguments, `prior_std`
    (by default that of `priors.Normal()`) and `estimator` (as in `methods.MeanField`)."""

    feature_axis, operation = -4, nn.Conv3d._conv_forward


def _layers(network: nn.Module) -> list[BayesianLayer]:
    if not (layers := [m for m in network.modules() if isinstance(m, BayesianLayer)]):
        raise ValueError(
            "The network has no Bayesian layer. Use BayesianLinear in place of nn.Linear, or give "
            "the network as it is to dubito.fit with methods.MeanField()."
        )
    return layers


def kl_divergence(network: nn.Module) -> Tensor:
    """From the prior, summed over every weight of every Bayesian layer. Divide it by the number of
    training targets, and add it to a batch's mean negative log likelihood."""
    terms = []
    for mean, log_std, prior_std in (part for layer in _layers(network) for part in layer.parts()):
        wide = torch.promote_types(mean.dtype, torch.float32)
        scaled = IndependentNormals(
            mean.flatten().to(wide) / prior_std, log_std.flatten().to(wide).exp() / prior_std
        )
        terms.append(scaled.penalty(scaled.mean.new_zeros(()), scaled.mean.new_ones(())))
    return torch.stack(terms).sum()


@contextmanager
def one_draw(network: nn.Module) -> Iterator[None]:
    """Inside, one draw of the weights serves every call, in either mode. A network that calls a
    layer more than once, as a recurrent one does, needs this around each forward pass."""
    layers = _layers(network)
    before = [layer.held_noise for layer in layers]
    try:
        for layer in layers:
            layer.held_noise = layer.draw_noise()
        yield
    finally:
        for layer, noise in zip(layers, before, strict=True):
            layer.held_noise = noise


def _trained_statistics(network: nn.Module) -> dict[str, Tensor]:
    """Of the batch norms that the user has not frozen, by their parameters or by their mode."""
    return {
        name: buffer.clone()
        for path, module in network.named_modules()
        if hasattr(module, "running_mean")
        and (module.training or not network.training)
        and all(parameter.requires_grad for parameter in module.parameters())
        for name, buffer in module.named_buffers(path.replace("_orig_mod.", ""))
    }


def as_posterior(
    network: nn.Module, data: Any, likelihood: Likelihood, *, seed: int = 0
) -> VariationalPosterior:
    """The posterior that a trained network's Bayesian layers stand for, as `dubito.fit` gives one.

    The training data give the evidence bound, and any noise level that the likelihood leaves open.
    """
    layers = _layers(network)
    if any(layer.held_noise for layer in layers):
        raise ValueError("The layers are held at one draw. Use as_posterior outside one_draw.")
    parts = {id(part[0]): part for layer in layers for part in layer.parts()}
    named = {name: parts[id(p)] for name, p in network.named_parameters() if id(p) in parts}
    model = build_model(network, data, likelihood, uncertain=list(named), seed=seed)
    model = model.replace(network=model.network.with_statistics(_trained_statistics(network)))
    mean = model.network.weights
    with torch.no_grad(), borrowed_global_state(seed, mean.device):
        std = torch.cat([log_std.flatten().to(mean).exp() for _, log_std, _ in named.values()])
        precision = torch.cat([mean.new_full((m.numel(),), s**-2) for m, _, s in named.values()])
        model = model.replace(prior=NormalDensity(torch.zeros_like(mean)[None], precision))
        noise = model.initial_noise(mean)
        # The standard error of a log scale that is estimated from n residuals is 1 / √(2n).
        error = torch.full_like(noise, math.sqrt(len(noise) / (2 * count_targets(model) or 1)))
        family = IndependentNormals(torch.cat([mean, noise]), torch.cat([std, error]))
        return finish(model, SplitPrior.of(model, True), family, 1.0, 10 * model.data.rows)
