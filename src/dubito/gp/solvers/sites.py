"""Binary labels, with each one's likelihood replaced by a Gaussian site exp(ν f - τ f² / 2).

The posterior is then the exact one for targets ν / τ with noise 1 / τ. Laplace's method and
expectation propagation differ in how they choose the sites (Rasmussen and Williams 2006, ch. 3, 5).
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import ClassVar, NamedTuple, final

import numpy as np
import torch
from scipy import special
from torch import Tensor
from torch.nn.functional import logsigmoid

from dubito.core.errors import check_positive
from dubito.core.posterior import Evidence
from dubito.core.storage import saved
from dubito.gp.factors import cross_matrix, factorize, invert, solve
from dubito.gp.kernels import Kernel
from dubito.gp.posterior import GaussianProcess, Latent, Paths, Solver
from dubito.gp.problem import Problem
from dubito.gp.solvers.ascent import maximize
from dubito.gp.solvers.evidence import with_gradient
from dubito.gp.solvers.exact import MEMORY_GIB, ExactLatent, check_memory
from dubito.gp.solvers.tuning import stored

_LEAST_PRECISION = 1e-8
_MOST_SWEEPS = 200
_MATRICES = 8
_TUNING_ROWS = 2000


class Sites(NamedTuple):
    precision: Tensor  # τ
    shift: Tensor  # ν

    def factor(self, matrix: Tensor) -> Tensor:
        """Of B = I + τ^½ K τ^½."""
        roots = self.precision.sqrt()
        return factorize(lambda: (matrix * roots).mul_(roots[:, None]), 1.0)[0]

    def smooth(self, matrix: Tensor, factor: Tensor, values: Tensor) -> Tensor:
        """(I + τ K)⁻¹ values. For ν this is α, where the posterior's mean is K α."""
        roots = self.precision.sqrt()
        return values - roots * solve(factor, (roots * (matrix @ values))[:, None])[:, 0]

    def gradient(self, inverse: Tensor, alpha: Tensor) -> Tensor:
        """Of the evidence with respect to K, were the sites fixed, from B⁻¹'s lower triangle."""
        roots, lower = self.precision.sqrt(), inverse.tril(-1)
        whole = (lower + inverse.tril().T).mul_(roots).mul_(roots[:, None])
        return whole.addr_(alpha, alpha, beta=-0.5, alpha=0.5)


class Approximation(NamedTuple):
    sites: Sites
    evidence: Tensor
    gradient: Tensor  # with respect to K


def laplace(matrix: Tensor, signs: Tensor, sites: Sites | None, tolerance: float) -> Approximation:
    """Newton's method for the mode, with each step halved until it climbs."""

    def height(alpha: Tensor) -> float:
        f = matrix @ alpha
        return float(logsigmoid(signs * f).sum() - alpha @ f / 2)

    alpha = torch.zeros_like(signs)
    if sites is not None:
        alpha = max(alpha, sites.smooth(matrix, sites.factor(matrix), sites.shift), key=height)
    for sweep in range(_MOST_SWEEPS):
        f = matrix @ alpha
        precision = (f.sigmoid() * (-f).sigmoid()).clamp_min(_LEAST_PRECISION)
        sites = Sites(precision, precision * f + signs * (-signs * f).sigmoid())
        factor = sites.factor(matrix)
        change = sites.smooth(matrix, factor, sites.shift) - alpha
        if (matrix @ change).abs().max() < tolerance or sweep == _MOST_SWEEPS - 1:
            break
        level = height(alpha) - 1e-9
        trials = (alpha + change / 2**k for k in range(30))
        alpha = next((trial for trial in trials if height(trial) > level), alpha)
    assert sites is not None
    evidence = height(alpha) - factor.diagonal().log().sum()
    inverse = invert(factor.clone())
    # The mode moves with K, and the log determinant with the mode.
    by_mode = -(1 - inverse.diagonal()) * (1 - 2 * f.sigmoid()) / 2
    moved = sites.smooth(matrix, factor, by_mode)
    return Approximation(sites, evidence, sites.gradient(inverse, alpha).addr_(moved, alpha))


@cache
def _logistic_mixture() -> tuple[np.ndarray, np.ndarray]:
    """Variances and log weights of normals that mix to the logistic distribution: its scale is
    twice a Kolmogorov variable (Stefanski 1991). The trapezoid rule runs over the log of that."""
    values = np.exp(np.linspace(math.log(0.25), math.log(6.0), 40))
    weights = special.kolmogorov(values * (1 - 1e-5)) - special.kolmogorov(values * (1 + 1e-5))
    return 4 * values**2, np.log(weights / weights.sum())


def _tilted(mean: Tensor, variance: Tensor, signs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """log E sigmoid(sign f) for normal f, and its slope and negative curvature in the mean."""
    variances, log_weights = map(mean.new_tensor, _logistic_mixture())
    scales = (variance[:, None] + variances).rsqrt()
    z = (signs * mean)[:, None] * scales
    log_mass = (log_weights + torch.special.log_ndtr(z)).logsumexp(1)
    densities = (log_weights - z**2 / 2 - log_mass[:, None]).exp() * scales / math.sqrt(2 * math.pi)
    slope = densities.sum(1)
    return log_mass, signs * slope, slope**2 + (densities * z * scales).sum(1)


def propagate(
    matrix: Tensor, signs: Tensor, sites: Sites | None, tolerance: float
) -> Approximation:
    """All the sites move at once, by a share that is halved whenever they begin to swing."""
    sites = sites or laplace(matrix, signs, None, 0.1).sites
    rate, before = 0.9, None
    for sweep in range(_MOST_SWEEPS):
        precision, shift = sites
        factor = sites.factor(matrix)
        alpha, logs = sites.smooth(matrix, factor, shift), factor.diagonal().log().sum()
        inverse, mean = invert(factor), matrix @ alpha
        variance = (1 / inverse.diagonal() - 1).clamp_min(0) / precision  # without its own site
        cavity = mean - variance * alpha
        log_mass, slope, curvature = _tilted(cavity, variance, signs)
        new = (curvature / (1 - variance * curvature)).clamp_min(_LEAST_PRECISION)
        target = Sites(new, slope + new * (cavity + variance * slope))
        # What each site's move does to its marginal, in units of that marginal.
        marginal = variance * inverse.diagonal()
        moves = torch.cat([(slope - alpha) * variance.sqrt(), (new - precision) * marginal])
        if moves.abs().max() < tolerance or sweep == _MOST_SWEEPS - 1:
            break
        swinging = before is not None and bool(moves @ before < -0.5 * before @ before)
        rate, before = max(0.05, rate / 2) if swinging else min(0.9, 1.1 * rate), moves
        sites = Sites(*(old.lerp(aim, rate) for old, aim in zip(sites, target, strict=True)))
    widened = 1 + precision * variance
    squares = (precision * cavity**2 - 2 * cavity * shift - variance * shift**2) / widened
    evidence = (log_mass + (widened.log() + squares + shift * mean) / 2).sum() - logs
    return Approximation(sites, evidence, sites.gradient(inverse, alpha))


_METHODS: dict[str, Callable[..., Approximation]] = {"Laplace": laplace, "EP": propagate}


@saved
@final
@dataclass(frozen=True, eq=False)
class SitesLatent(Latent):
    """Holds the training rows."""

    exact: ExactLatent
    signs: Tensor
    evidence: Evidence

    @classmethod
    def given(
        cls, kernel: Kernel, x: Tensor, signs: Tensor, kind: str, memory_gib: float
    ) -> "SitesLatent":
        check_memory(len(x), memory_gib, _MATRICES, "gp.Variational()")
        sites, evidence, _ = _METHODS[kind](cross_matrix(kernel, x, x), signs, None, 1e-5)
        y, noise = (sites.shift / sites.precision)[:, None], 1 / sites.precision
        exact = ExactLatent.given(kernel, x, y, noise, memory_gib=memory_gib)
        return cls(exact, signs, Evidence(float(evidence), kind))

    @property
    def kernel(self) -> Kernel:
        return self.exact.kernel

    def moments(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self.exact.moments(x)

    def paths(self, n: int, seed: int) -> Paths:
        return self.exact.paths(n, seed)

    def updated(self, more: Problem) -> "SitesLatent":
        x, signs = torch.cat([self.exact.x, more.x]), torch.cat([self.signs, _signs(more)])
        return self.given(self.kernel, x, signs, self.evidence.kind, self.exact.memory_gib)


def _signs(problem: Problem) -> Tensor:
    return 2 * problem.y.flatten() - 1


@dataclass(frozen=True, kw_only=True)
class _Sited(Solver):
    kind: ClassVar[str]
    memory_gib: float = MEMORY_GIB

    def __post_init__(self) -> None:
        check_positive("memory_gib", self.memory_gib)

    def fit(self, problem: Problem) -> GaussianProcess:
        if not problem.likelihood.labels or problem.outputs != 1:
            raise ValueError(
                f"gp.{type(self).__name__} is for one binary label a row, but the likelihood is "
                f"{type(problem.likelihood).__name__} over {problem.outputs} outputs. Give "
                "likelihood=likelihoods.Bernoulli(), or use method=gp.Variational()."
            )
        check_memory(problem.rows, self.memory_gib, _MATRICES, "gp.Variational()")
        problem = problem.started(self.optimize)
        if self.optimize:
            problem = problem.with_vector(self._tuned(stored(problem.subset(_TUNING_ROWS))))
        latent = SitesLatent.given(
            problem.kernel, problem.x, _signs(problem), self.kind, self.memory_gib
        )
        return GaussianProcess.of(problem, latent)

    def _tuned(self, part: Problem) -> Tensor:
        sites = None

        def objective(vector: Tensor) -> Tensor:
            nonlocal sites
            matrix = part.kernel.with_vector(vector).matrix(part.x, part.x)
            with torch.no_grad():
                sites, value, gradient = _METHODS[self.kind](matrix, _signs(part), sites, 3e-3)
            return with_gradient(value, (matrix, gradient)) + part.log_prior(vector)

        return maximize(objective, part.vector, part, tolerance=0.01)


@final
@dataclass(frozen=True, kw_only=True)
class Laplace(_Sited):
    """A Gaussian at the mode, for binary labels. It is quick, and underconfident where the classes
    are well apart. The default `memory_gib` allows 7,000 rows."""

    kind = "Laplace"


@final
@dataclass(frozen=True, kw_only=True)
class ExpectationPropagation(_Sited):
    """Matches each label's marginal moments (Minka 2001): for binary labels, the closest of these
    approximations. The default `memory_gib` allows 7,000 rows."""

    kind = "EP"
