"""The networks of a model: private copies of the user's, or ready ones."""

import math
from collections.abc import Callable
from typing import Any, final

import torch
from torch import Tensor, nn

from dubito.core.copying import private_copy
from dubito.core.inputs import Inputs
from dubito.core.network import Network
from dubito.core.products import linear

_BLOCK_VALUES = 2**20


@final
class Parts(nn.Module):
    """Named modules, parameters and other tensors: everything that fitting changes."""

    def __init__(self, **parts: nn.Module | Tensor) -> None:
        super().__init__()
        for name, part in parts.items():
            if isinstance(part, nn.Module | nn.Parameter):
                setattr(self, name, part)
            else:
                self.register_buffer(name, part)


@final
class _WideLinear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


def quicken(module: nn.Module) -> nn.Module:
    """Send the plain linear layers of a private module through `linear`, which is quicker."""
    for layer in module.modules():
        if type(layer) is nn.Linear:
            layer.__class__ = _WideLinear
    return module


def trainable_copy(network: nn.Module) -> nn.Module:
    """A private copy in which what the user froze stays frozen."""
    copy = private_copy(network)
    for mine, theirs in zip(copy.parameters(), network.parameters(), strict=True):
        mine.requires_grad_(theirs.requires_grad)
    return copy


def output_size(network: nn.Module, example: Inputs, name: str) -> int:
    def check(module: nn.Module, inputs: Any, outputs: Any) -> None:
        if not isinstance(outputs, Tensor):
            raise TypeError(
                f"The {name} gives a {type(outputs).__name__}, but must give one tensor. "
                "Join its outputs with torch.cat([...], 1), or pick one."
            )

    watched = private_copy(network)
    watched.register_forward_hook(check)
    trace = Network(watched, "all").trace(example)
    if any(word in (trace.last_operation or "") for word in ("sigmoid", "softmax")):
        raise ValueError(
            f"The {name} ends in a {trace.last_operation}, but its outputs must be unbounded, as "
            "logits are. Remove that last step."
        )
    return math.prod(trace.output_shape)


def adopted(network: nn.Module, example: Inputs, outputs: int, name: str) -> nn.Module:
    """A copy to train, if the network gives `outputs` values for each row like the example's."""
    if (size := output_size(network, example, name)) != outputs:
        raise ValueError(
            f"The {name} gives {size} values for each row, but {outputs} are needed. "
            "Change its last layer."
        )
    return trainable_copy(network)


def default_width(columns: int) -> int:
    return min(256, max(64, 4 * columns))


def in_blocks(function: Callable[..., Tensor], *tensors: Tensor, values: int) -> Tensor:
    """Apply a function to a few rows at a time, given about how many `values` it makes for each."""
    blocks = (tensor.split(max(1, _BLOCK_VALUES // values)) for tensor in tensors)
    return torch.cat([function(*block) for block in zip(*blocks, strict=True)])


def with_gradient(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Any]:
    """A function of each row, as one that also gives its gradient, as Langevin steps need."""

    def both(position: Tensor) -> tuple[Tensor, Tensor]:
        with torch.inference_mode(False), torch.enable_grad():
            position = position.detach().clone().requires_grad_()
            values = function(position)
            return values.detach(), torch.autograd.grad(values.sum(), position)[0]

    return both
