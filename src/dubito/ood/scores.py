"""Scores from predictions alone. Each gives one number for a row: the mean over its positions."""

from typing import Any

import torch
from torch import Tensor

from dubito.core import forecast
from dubito.core.distributions import Labels
from dubito.core.errors import UnavailableError, check_positive
from dubito.core.inputs import as_tensor
from dubito.core.predictive import Predictive, check_predictive
from dubito.core.softmax import log_softmax, softmax


def by_row(values: Tensor) -> Tensor:
    return values.flatten(1).mean(1) if values.ndim > 1 else values


def max_softmax(predictive: Predictive) -> Tensor:
    """One less the highest probability (Hendrycks and Gimpel, 2017)."""
    check_predictive(predictive, labels="max_softmax")
    return torch.cat([by_row(other_mass(block.class_scores())) for block in predictive.blocks])


def other_mass(logits: Tensor) -> Tensor:
    """Summed over the other classes, since the top probability often rounds to one."""
    return softmax(logits).scatter_(-1, logits.argmax(-1, keepdim=True), 0).sum(-1)


def entropy(predictive: Predictive) -> Tensor:
    """The entropy of the probabilities, in nats."""
    check_predictive(predictive, labels="entropy")
    return torch.cat([row_entropy(block.class_scores()) for block in predictive.blocks])


def row_entropy(logits: Tensor) -> Tensor:
    return by_row(forecast.entropy(log_softmax(logits)))


def mutual_information(predictive: Predictive) -> Tensor:
    """Between the target and the weights. For numbers it is that of normal distributions,
    log(variance / aleatoric) / 2."""
    check_predictive(predictive)
    if predictive.classes:
        return by_row(predictive.epistemic)
    return by_row((predictive.epistemic / predictive.aleatoric).log1p() / 2)


def energy(predictive: Predictive, temperature: float = 1.0) -> Tensor:
    """-T log Σ exp(logit / T) at the `temperature` T (Liu et al., 2020), averaged over the
    draws."""
    check_predictive(predictive, labels="energy")
    check_positive("temperature", temperature)
    return torch.cat([by_row(_energy(block, temperature)) for block in predictive.blocks])


def _energy(block: forecast.Forecast, temperature: float) -> Tensor:
    block = block.resolve()
    if isinstance(block, forecast.DerivedForecast):
        return _energy(block.base, temperature)
    if isinstance(block, forecast.MixedForecast):
        return torch.stack([_energy(part, temperature) for part in block.parts]).mean(0)
    if isinstance(block, forecast.DrawsForecast) and isinstance(block.distribution, Labels):
        return -temperature * (block.distribution.logits / temperature).logsumexp(-1).mean(0)
    raise UnavailableError(
        "These predictions keep no raw logits. Use `energy(Predictive.from_logits(network(x)))`."
    )


def likelihood_ratio(model: Any, background: Any, x: Any) -> Tensor:
    """log p_background(x) - log p_model(x), for any two objects with a `log_prob`.

    A broad background cancels what makes an input likely under any model (Ren et al., 2019).
    """
    with torch.no_grad():
        broad, own = (as_tensor(each.log_prob(x), "log densities") for each in (background, model))
    if broad.shape != own.shape or own.ndim == 0:
        raise ValueError(
            f"The models give log densities of shapes {tuple(own.shape)} and "
            f"{tuple(broad.shape)}. Both must give one for each row."
        )
    return (broad.to(own.device) - own).reshape(len(own), -1).sum(1)
