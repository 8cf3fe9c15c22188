"""The views of a row in which `dubito.calibrate` measures distances."""

from dataclasses import dataclass
from functools import cached_property
from typing import final

import torch
from torch import Tensor
from torch.nn import functional

from dubito.core.features import PointNetwork
from dubito.core.inputs import Inputs, row_tensors
from dubito.core.posterior import NetworkPosterior, Posterior
from dubito.core.storage import saved

_FLAT_VALUES, _GRID_VALUES = 2048, 256


@saved
@final
@dataclass(frozen=True, eq=False, repr=False)
class Views:
    """The floating-point inputs, averaged down to a bounded size, and the last layer's features."""

    posterior: Posterior
    shapes: tuple[tuple[int, ...], ...]  # to which a row of each input is pooled

    @classmethod
    def of(cls, posterior: Posterior, x: Inputs) -> "Views":
        return cls(posterior, tuple(_bounded(t.shape[1:]) for t in _measured(posterior, x)))

    @cached_property
    def _network(self) -> PointNetwork | None:
        return (
            PointNetwork(self.posterior) if isinstance(self.posterior, NetworkPosterior) else None
        )

    def __call__(self, x: Inputs, shortened: Inputs) -> list[Tensor]:
        """`shortened` is x itself, or x after the network's backbone."""
        inputs = _measured(self.posterior, x)
        if len(inputs) != len(self.shapes):
            raise ValueError(
                f"Got {len(inputs)} floating-point inputs, but the held-out rows had "
                f"{len(self.shapes)}. Give inputs of the same kinds as when calibrating."
            )
        if isinstance(x, dict) and "attention_mask" in x:  # features are averaged under it
            shortened = shortened | {"attention_mask": x["attention_mask"]}
        # The network goes first, since it says best what is wrong with an input.
        features = [] if self._network is None else [self._features(self._network, shortened)]
        device = (features or inputs)[0].device
        pairs = zip(inputs, self.shapes, strict=True)
        return [_pooled(tensor, shape).to(device) for tensor, shape in pairs] + features

    def _features(self, network: PointNetwork, x: Inputs) -> Tensor:
        assert isinstance(self.posterior, NetworkPosterior)
        features = torch.cat([network.features(block) for block in self.posterior.blocks(x, 1)])
        if self.posterior.likelihood.labels and features.shape[1] > 8:
            # A classifier's features fade on unfamiliar rows, so only their direction is compared.
            features = functional.normalize(features)
        return _pooled(features, _bounded(features.shape[1:]))


def _measured(posterior: Posterior, x: Inputs) -> list[Tensor]:
    """A network's whole-number inputs are tokens or masks, whose differences mean nothing."""
    x = dict(sorted(x.items())) if isinstance(x, dict) else x
    tokens = isinstance(posterior, NetworkPosterior)
    return [tensor for tensor in row_tensors(x) if tensor.is_floating_point() or not tokens]


def _bounded(shape: torch.Size) -> tuple[int, ...]:
    sizes = [shape[:-2].numel(), *shape[-2:]] if len(shape) > 3 else list(shape) or [1]
    while torch.Size(sizes).numel() > (_FLAT_VALUES if len(sizes) == 1 else _GRID_VALUES):
        sizes[sizes.index(max(sizes))] = (max(sizes) + 1) // 2
    return tuple(sizes)


def _pooled(values: Tensor, shape: tuple[int, ...]) -> Tensor:
    values = values.to(torch.promote_types(values.dtype, torch.float32))
    if values.shape[1:].numel() == torch.Size(shape).numel():
        return values.reshape(len(values), -1)
    tail = values.shape[values.ndim - len(shape) + 1 :]
    grid = values.reshape(len(values), 1, -1, *tail)
    return functional.interpolate(grid, shape, mode="area").flatten(1)
