"""Normalising flows as density models."""

import math
from dataclasses import dataclass
from typing import Any, Self, final

import torch
from torch import Tensor, nn

from dubito.core.data import Batch, TensorData
from dubito.core.errors import check_count, require_count
from dubito.core.flows import Chain, Planar, couplings
from dubito.core.randomness import normal_like, stream
from dubito.core.storage import saved
from dubito.generative.couplings import Couplings
from dubito.generative.model import Generative
from dubito.generative.networks import default_width, in_blocks, trainable_copy


@saved
@final
@dataclass(kw_only=True, eq=False)
class Flow(Generative):
    """An exact density of real numbers, through `depth` couplings (Dinh et al. 2017).

    A `transform` of your own maps flat standardised rows to normal noise and the log determinant,
    and its `inverse` does the reverse, as those of `dubito.core.flows.Coupling` do.
    `hidden` is the width of each coupling's network.
    """

    transform: nn.Module | None = None
    depth: int = 8
    hidden: int | None = None

    _networks = ("transform",)
    _whitens = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count("depth", self.depth, least=2)
        check_count("hidden", self.hidden)
        self._folded: Couplings | None = None
        if self.transform is not None and not hasattr(self.transform, "inverse"):
            raise TypeError(
                f"The transform, a {type(self.transform).__name__}, has no `inverse`. Add one."
            )

    def fit(self, x: Any) -> Self:
        """Fit to rows of any shape: an array, a frame, a `Dataset` or a loader."""
        return self._fit(x, "real")

    def log_prob(self, x: Any) -> Tensor:
        """The exact log density of each row."""
        rows = self.layout.read(x)
        chain = self._couplings() or self.parts

        def block(rows: Tensor) -> Tensor:
            z, log_determinant = chain(rows)
            return log_determinant.sub(z.square().sum(1), alpha=0.5)

        constant = self.layout.log_volume + self.layout.width * math.log(2 * math.pi) / 2
        return in_blocks(block, rows, values=self._values) - constant

    def sample(self, n: int, seed: int = 0) -> Tensor:
        """`n` new rows, the same for the same `seed`."""
        z = normal_like(self._zeros(n), self._stream("sample", seed))
        return self.layout.written(in_blocks(self._inverse, z, values=self._values))

    def _inverse(self, z: Tensor) -> Tensor:
        if ready := self._couplings():
            return ready.inverse(z)
        if self._one_column:
            low, high = torch.full_like(z, -1e4), torch.full_like(z, 1e4)
            for _ in range(math.ceil(math.log2(2e4 / torch.finfo(z.dtype).eps))):
                middle = (low + high) / 2
                below = self.parts(middle)[0] < z
                low, high = middle.where(below, low), high.where(below, middle)
            return low
        return self.parts.transforms[0].inverse(z)[0]

    def _couplings(self) -> Couplings | None:
        """The ready couplings, if they are in use, rearranged once for each fit."""
        if self._folded is None and self.transform is None and not self._one_column:
            self._folded = Couplings(self.parts.transforms)
        return self._folded

    @property
    def _one_column(self) -> bool:
        """Couplings could only scale it. Planar maps bend it, and bisection inverts them."""
        return self.transform is None and self.layout.width == 1

    def _build(self) -> nn.Module:
        width, generator, self._folded = self.layout.width, stream(self.seed, "weights"), None
        if self.transform is not None:
            return Chain(
                [_checked(trainable_copy(self.transform).to(self.layout.gap), self._zeros(3))]
            )
        if self._one_column:
            return Chain(Planar(1, generator) for _ in range(self.depth))
        return couplings(width, generator, self.depth, self.hidden or default_width(width))

    def _train(self, data: TensorData) -> None:
        def objective(batch: Batch, generator: torch.Generator, fraction: float) -> Tensor:
            return self.parts.log_prob(self.layout.spread_ties(batch.x, generator))

        rate = 0.05 if self._one_column else 0.01 / math.sqrt(self.layout.width)
        self._climb_validated(objective, data, rate)


@torch.no_grad()
def _checked(transform: nn.Module, rows: Tensor) -> nn.Module:
    """A log determinant of another shape would broadcast into a plausible wrong density."""
    given = transform.eval()(rows)
    shapes = [tuple(part.shape) for part in (given if isinstance(given, tuple) else [given])]
    if shapes != (needed := [tuple(rows.shape), (len(rows),)]):
        raise ValueError(
            f"For {len(rows)} rows the transform gives the shapes {shapes}. It must give noise and "
            f"log determinants, of shapes {needed}."
        )
    return transform
