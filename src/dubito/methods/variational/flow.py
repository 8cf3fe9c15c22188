"""What the two flow posteriors share: a flow that can be saved, and the units of a network."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, final

import torch
from torch import Tensor

from dubito.core.errors import require_count
from dubito.core.flows import Chain, couplings
from dubito.core.storage import saved
from dubito.methods.variational.structured import Parameters, Structured

Shape = tuple[int, int]


@saved
@final
class UnitFlow:
    """Affine couplings over one value for each unit. It starts as the identity."""

    def __init__(self, chain: Chain) -> None:
        self.chain = chain

    @classmethod
    def start(cls, parameters: Parameters, size: int, depth: int, hidden: int) -> "UnitFlow":
        chain = couplings(size, parameters.generator, depth, hidden).to(parameters.objective.std)
        for parameter in chain.parameters():
            # The steps of all the entries of a row add up in its output.
            parameters.spread(parameter, 1 / parameter.shape[-1] if parameter.ndim > 1 else 0.5)
        return cls(chain)

    def saved_state(self) -> dict[str, Any]:
        return {"depth": len(self.chain.transforms), "weights": dict(self.chain.state_dict())}

    @classmethod
    def from_saved_state(cls, depth: int, weights: dict[str, Tensor]) -> "UnitFlow":
        first = weights["transforms.0.inner_weight"]
        chain = couplings(first.shape[1], torch.Generator(), depth, len(first)).to(first)
        chain.load_state_dict(weights)
        return cls(chain.requires_grad_(False))


def unit_shapes(parameters: Parameters) -> list[Shape]:
    """Each parameter as (units, weights of a unit). An entry of a vector is a unit by itself."""
    shapes = [
        (weight.shape[0], weight.size // weight.shape[0]) if weight.shape else (1, 1)
        for weight in parameters.network.layout
    ]
    rest = parameters.objective.model.likelihood.noise_size
    return [*shapes, (rest, 1)] if rest else shapes


def matrices(values: Tensor, shapes: Sequence[Shape]) -> list[Tensor]:
    """Cut the last axis into matrices of these shapes."""
    parts = values.split([height * width for height, width in shapes], -1)
    return [part.unflatten(-1, shape) for part, shape in zip(parts, shapes, strict=True)]


def flattened(parts: Sequence[Tensor]) -> Tensor:
    return torch.cat([part.flatten(-2) for part in parts], -1)


@dataclass(frozen=True, kw_only=True)
class WithFlow(Structured):
    """A method whose flow has `depth` couplings, each with `hidden` units."""

    depth: int = 2
    hidden: int = 32

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count("depth", self.depth)
        require_count("hidden", self.hidden)
