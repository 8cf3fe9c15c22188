"""GPyTorch's kernels, for the many that are not here."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Self, final

from torch import Tensor, nn

from dubito.core.network import Network
from dubito.core.storage import saved
from dubito.gp.kernels.kernel import Kernel, Value
from dubito.gp.kernels.sample import Sample


@saved
@final
@dataclass(frozen=True, eq=False)
class GPyTorch(Kernel):
    """k = variance module(z, z'), for a `gpytorch.kernels.Kernel` and standardised inputs z.

    A private copy's parameters are tuned. It only ever gives dense matrices, so GPyTorch's
    settings for its solvers play no part. A saved posterior needs the module again:
    `dubito.load(path, module)`. The fit sets `weights`, the tuned parameters end to end, and the
    `center` and `spread` that standardise the inputs.
    """

    hyperparameters = ("variance",)
    module: Any
    variance: Value = None
    weights: Value = field(default=None, repr=False)
    center: Value = field(default=None, repr=False)
    spread: Value = field(default=None, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.module, nn.Module | Network):
            raise TypeError(f"Expected a GPyTorch kernel, got {type(self.module).__name__}.")

    def defaults(self, sample: Sample) -> dict[str, Any]:
        center = sample.x.flatten(1).mean(0)
        return {"variance": sample.variance, "center": center, "spread": sample.spread}

    def started(self, sample: Sample) -> Self:
        network = self.module
        if not isinstance(network, Network):
            network = Network(network, device=sample.x.device)
        weights = network.weights if self.weights is None else self.weights
        return super().started(sample).holding(module=network, weights=weights.to(sample.x))

    def free(self) -> list[Tensor]:
        return [*super().free(), self.weights]

    def rebuilt(self, values: Iterator[Tensor]) -> Self:
        return super().rebuilt(values).holding(weights=next(values))

    def coordinates(self, x: Tensor) -> Tensor:
        return (x.flatten(1) - self.center) / self.spread

    def matrix(self, x1: Tensor, x2: Tensor) -> Tensor:
        layout = self.module.layout  # the weights stay in double precision, whatever the module's
        with self.module.bound([self.weights[w.span].view(w.shape) for w in layout]):
            values = self.module.module(self.coordinates(x1), self.coordinates(x2)).to_dense()
        return self.variance * values
