"""Deep Gaussian processes, by doubly stochastic variational inference (Salimbeni and Deisenroth
2017). A hidden layer adds a sparse process to its input, so that depth starts as the identity."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import final

import torch
from torch import Tensor

from dubito.core.errors import check_count, require_count
from dubito.core.gaussian_forecast import standard_nodes
from dubito.core.posterior import Evidence
from dubito.core.randomness import derive, normal_like, stream
from dubito.core.storage import saved
from dubito.gp.kernels import Kernel, SquaredExponential
from dubito.gp.kernels.sample import Sample
from dubito.gp.paths import normal
from dubito.gp.posterior import GaussianProcess, Latent, Paths
from dubito.gp.problem import Problem
from dubito.gp.solvers.bases import (
    FeatureWeights,
    InducingBasis,
    check_inducing,
    inducing_points,
    with_noise_for,
)
from dubito.gp.solvers.sparse import SparseLatent
from dubito.gp.solvers.trainer import RATE, Stochastic, Trainer, Warp
from dubito.gp.solvers.variational import FIRST_ROWS, warm_started

_MOST_WIDTH = 30
_HIDDEN_VARIANCE = 0.25  # at the start, against inputs of variance one
_SAMPLED_ROWS = 20_000  # the last layer's final fit sees about so many draws of hidden rows


@saved
@final
@dataclass(frozen=True, eq=False)
class HiddenLayer:
    """h(x) = x projection + φ(x)ᵀw, where each output's w is N(mean, root rootᵀ)."""

    basis: InducingBasis
    projection: Tensor  # (inputs, width)
    mean: Tensor  # (m, width)
    root: Tensor  # (width, m, m), lower triangular

    def moments(self, x: Tensor) -> tuple[Tensor, Tensor]:
        features = self.basis.features(x)
        # A sum of squares loses nothing to cancellation, so this, the bulk of the work, is single.
        spread = features.float() @ self.root.transpose(0, 1).flatten(1).float()
        own = torch.linalg.vector_norm(spread.unflatten(1, self.root.shape[:2]), dim=2).square()
        variance = self.basis.residual(x, features).clamp_min(1e-200)[:, None] + own
        return x @ self.projection + features @ self.mean, variance

    def sample(self, x: Tensor, generator: torch.Generator) -> Tensor:
        mean, variance = self.moments(x)
        return torch.addcmul(mean, variance.sqrt(), normal_like(mean, generator))

    def path(self, seed: int) -> Paths:
        noise = normal((*self.mean.T.shape, 1), self.mean, seed, "weights")
        functions = self.basis.functions(self.mean + (self.root @ noise)[:, :, 0].T, seed)
        return lambda x: x @ self.projection + functions(x)

    @property
    def divergence(self) -> Tensor:
        squares = self.mean.square().sum() + self.root.square().sum() - self.mean.numel()
        return squares / 2 - self.root.diagonal(dim1=1, dim2=2).log().sum()

    def free(self) -> list[tuple[Tensor, float]]:
        """Its parameters, each with a factor for the learning rate."""
        points, logs = self.basis.points, self.root.diagonal(dim1=1, dim2=2).log()
        kernel = self.basis.kernel.vector(points)
        return [(kernel, 1), (points, 0.6), (self.mean, 0.6), (logs, 1), (self.root.tril(-1), 0.03)]

    def rebuilt(self, parts: Sequence[Tensor]) -> "HiddenLayer":
        kernel, points, mean, logs, below = parts
        basis = InducingBasis(self.basis.kernel.with_vector(kernel), points)
        # The entries below the diagonal are relative to it, so one rate suits a tight Gaussian too.
        unit = below.tril(-1) + torch.eye(len(points), device=points.device)
        return HiddenLayer(basis, self.projection, mean, unit * logs.exp()[:, None])


@saved
@final
@dataclass(frozen=True, eq=False)
class DeepLatent(Latent):
    center: Tensor
    spread: Tensor
    hidden: Sequence[HiddenLayer]
    last: SparseLatent

    @property
    def kernel(self) -> Kernel:
        return self.last.kernel

    @property
    def evidence(self) -> Evidence:
        return self.last.evidence

    @property
    def block_rows(self) -> int:
        return 256

    def _standard(self, x: Tensor) -> Tensor:
        return (x.flatten(1) - self.center) / self.spread

    def moments(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """A mixture over fixed draws of the hidden layers, the same for every row."""
        widths = [layer.mean.shape[1] for layer in self.hidden]
        nodes = standard_nodes(sum(widths), x.dtype, x.device).split(widths, 1)
        values = self._standard(x)[None]
        for layer, noise in zip(self.hidden, nodes, strict=True):
            mean, variance = map(torch.stack, zip(*map(layer.moments, values), strict=True))
            values = mean + variance.sqrt() * noise[:, None]
        mean, variance = map(torch.stack, zip(*map(self.last.moments, values), strict=True))
        return mean, variance

    def paths(self, n: int, seed: int) -> Paths:
        chains = [
            [layer.path(derive(seed, k, depth)) for depth, layer in enumerate(self.hidden)]
            + [self.last.paths(1, derive(seed, k))]
            for k in range(n)
        ]

        def through(chain: list[Paths], x: Tensor) -> Tensor:
            for function in chain:
                x = function(x)
            return x

        return lambda x: torch.cat([through(chain, self._standard(x)) for chain in chains])

    def updated(self, more: Problem) -> "DeepLatent":
        """Only the last layer learns from the new rows."""
        return self.given(more)

    def given(self, rows: Problem, start: FeatureWeights | None = None) -> "DeepLatent":
        copies = max(1, min(64, _SAMPLED_ROWS // rows.rows))
        many = rows.take(torch.arange(rows.rows, device=rows.y.device).repeat(copies))
        generator, parts = stream(rows.seed, "hidden", device=rows.y.device), []
        for values in self._standard(many.x).split(1024):
            for layer in self.hidden:
                values = layer.sample(values, generator)
            parts.append(values)
        last = self.last.given(many.replace(x=torch.cat(parts)), start, 1 / copies)
        return dataclasses.replace(self, last=last)


@final
@dataclass(frozen=True, kw_only=True)
class DeepGP(Stochastic):
    """A stack of sparse processes, for any likelihood. `fit`'s kernel is the last layer's, on the
    standardised hidden values; the hidden layers' are squared exponentials.

    Args:
        layers: How many, the last among them.
        width: Of each hidden layer; by default that of the inputs, up to 30. A narrower one starts
            from their principal components.
        inducing: Points for each layer.
    """

    layers: int = 2
    width: int | None = None
    inducing: int = 100

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count("layers", self.layers, least=2)
        check_count("width", self.width)
        require_count("inducing", self.inducing)
        check_inducing(self.inducing)

    def fit(self, problem: Problem) -> GaussianProcess:
        sample = Sample(problem.subset(FIRST_ROWS).x)
        center, spread = sample.x.flatten(1).mean(0), sample.spread
        standard = problem.replace(x=(problem.x.flatten(1) - center) / spread)
        first, hidden = standard.subset(FIRST_ROWS), []
        for _ in range(self.layers - 1):
            hidden.append(self._layer(first))
            first = first.replace(x=first.x @ hidden[-1].projection)
        first = warm_started(first, self.optimize)
        points = inducing_points(first, self.inducing)
        if self.optimize:
            first = with_noise_for(points, first)
        standard = standard.replace(kernel=first.kernel, noise=first.noise, center=first.center)

        free = [part for layer in hidden for part in layer.free()]
        generator = stream(problem.seed, "layers", device=center.device)

        def layers(theta: Tensor) -> list[HiddenLayer]:
            flat = theta.split([values.numel() for values, _ in free])
            parts = [part.view_as(values) for part, (values, _) in zip(flat, free, strict=True)]
            return [layer.rebuilt(parts[5 * i : 5 * i + 5]) for i, layer in enumerate(hidden)]

        def apply(theta: Tensor, x: Tensor, training: bool) -> tuple[Tensor, Tensor | float]:
            penalty: Tensor | float = 0.0
            for layer in layers(theta):
                x, penalty = layer.sample(x, generator), penalty + layer.divergence
            return x, penalty

        theta = torch.cat([values.flatten() for values, _ in free])
        rates = torch.cat([theta.new_full((values.numel(),), rate) for values, rate in free])
        warp = Warp(apply, theta, (self.learning_rate or RATE) * rates)
        trainer = Trainer(self, standard, first, points, warp, learning_rate=self.learning_rate)
        tuned, prior, weights, theta = trainer.train(512, max(500, min(1200, problem.rows // 4)))
        hidden = layers(theta)
        penalty = sum(float(layer.divergence) for layer in hidden)
        prior = dataclasses.replace(prior, evidence=Evidence(-penalty, "ELBO"))
        problem = tuned.replace(x=problem.x)
        latent = DeepLatent(center, spread, tuple(hidden), prior).given(problem, weights)
        return GaussianProcess.of(problem, latent)

    def _layer(self, rows: Problem) -> HiddenLayer:
        inputs = rows.x.shape[1]
        width = self.width or min(inputs, _MOST_WIDTH)
        projection = torch.eye(inputs, width).to(rows.x)
        if width < inputs:
            directions = torch.linalg.svd(rows.x, full_matrices=False).Vh[:width].T
            projection = torch.nn.functional.pad(directions, (0, width - directions.shape[1]))
        lengthscale = rows.x.new_full((inputs,), math.sqrt(inputs))
        kernel = SquaredExponential(lengthscale, _HIDDEN_VARIANCE).started(Sample(rows.x))
        points = inducing_points(rows.replace(kernel=kernel), self.inducing)
        mean = points.new_zeros(len(points), width)
        root = points.new_full((width, len(points)), 0.03).diag_embed()
        return HiddenLayer(InducingBasis(kernel, points), projection, mean, root)
