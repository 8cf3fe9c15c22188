"""Deep kernel learning with the network's weights sampled, which removes the overfitting of the
evidence at its root (Ober et al. 2021)."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, final

import torch
from torch import Tensor

from dubito.core.data import Batch, TensorData
from dubito.core.distributions import Distribution
from dubito.core.errors import UnavailableError, check_count, check_kind
from dubito.core.forecast import MixedForecast, choose_draws
from dubito.core.likelihood import Likelihood
from dubito.core.method import Method
from dubito.core.model import Model
from dubito.core.network import Statistics, pick
from dubito.core.posterior import DrawsPosterior, Evidence, Posterior
from dubito.core.predictive import Predictive, forecast_blocks
from dubito.core.prior import Prior
from dubito.core.storage import saved
from dubito.gp.deep.features import DeepKernelLatent, FeatureMap
from dubito.gp.deep.kernel import NetworkSolver
from dubito.gp.factors import SingularError
from dubito.gp.posterior import GaussianProcess
from dubito.gp.problem import PRIOR_STD, Problem
from dubito.gp.solvers.evidence import evidence_of
from dubito.gp.solvers.exact import Exact
from dubito.methods import MAP, Microcanonical
from dubito.methods.sampling.posterior import ChainsPosterior
from dubito.priors import Normal

_MOST_ROWS = 2000
_MOST_MEMBERS = 32
_WATCHED_ROWS = 32


@saved
@final
@dataclass(frozen=True)
class KernelHyperparameters(Likelihood):
    """Gives them the place of a likelihood's noise, after the weights, and their prior."""

    center: tuple[float, ...] = ()

    def distribution(self, outputs: Tensor, noise: Tensor) -> Distribution:
        raise UnavailableError("These outputs are features. Predict with the Gaussian process.")

    def noise_prior(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        return self.center, (PRIOR_STD,) * len(self.center)

    def skill(self, outputs: Tensor, y: Tensor) -> float:
        return 0.0


@dataclass(frozen=True, eq=False, kw_only=True)
class _MarginalModel(Model):
    """Its likelihood is the exact evidence of all the rows, which no batch can stand for."""

    features: FeatureMap
    problem: Problem

    def likelihood_value_and_grad(
        self,
        theta: Tensor,
        batch: Batch | None = None,
        statistics: Statistics | None = None,
        training: bool = False,
    ) -> tuple[Tensor, Tensor]:
        values, grads = theta.new_full((len(theta),), torch.nan).double(), torch.zeros_like(theta)
        for chain, vector in enumerate(theta.detach()):
            with torch.enable_grad():
                weights, rest = self.split(vector.requires_grad_())
                x = self.features.at(weights, pick(statistics, chain))(self.problem.x, training)
                try:
                    value = evidence_of(self.problem, rest.double(), x)
                except SingularError:  # NaN has the sampler undo the step
                    continue
                value.backward()
            assert vector.grad is not None
            values[chain], grads[chain] = value.detach(), vector.grad
        return values / self.temperature, grads / self.temperature


@saved
@final
@dataclass(frozen=True, eq=False, repr=False)
class SampledGaussianProcess(Posterior):
    """An even mixture of exact processes, one for each kept draw. Each holds the rows' features."""

    members: Sequence[GaussianProcess]
    chains: DrawsPosterior  # over the weights, then the logs of the hyperparameters

    def predict(self, x: Any, draws: int | None = None) -> Predictive:
        check_count("draws", draws)
        first, count = self.members[0], min(draws or len(self.members), len(self.members))
        chosen = choose_draws(len(self.members), count, first.seed).sort().values.tolist()
        each = [self.members[k].forecaster() for k in chosen]
        blocks = forecast_blocks(
            lambda rows: MixedForecast([f(rows) for f in each]), first.blocks(x)
        )
        return first.likelihood.predictive(blocks, first.seed)

    def sample_weights(self, n: int, seed: int | None = None) -> dict[str, Tensor]:
        return self.chains.sample_weights(n, seed)

    def log_evidence(self) -> Evidence:
        return self.chains.log_evidence()

    def diagnostics(self) -> Any:
        return self.chains.diagnostics()

    def update(self, data: Any) -> "SampledGaussianProcess":  # type: ignore[override]
        """Each member is conditioned on the new rows. The draws of the weights stay."""
        return dataclasses.replace(self, members=[member.update(data) for member in self.members])

    def __repr__(self) -> str:
        return f"SampledGaussianProcess({len(self.members)} draws)"


@final
@dataclass(frozen=True)
class BayesianDeepKernel(NetworkSolver):
    """Samples the weights and the hyperparameters, with the function integrated out exactly. It is
    for Gaussian noise and up to 2,000 rows, since every gradient costs n³.

    Args:
        network: Any module whose output is the features.
        guard: As for `DeepKernel`.
        sampler: From `dubito.methods`. At most 32 of its draws, evenly spaced, serve predictions.
        prior: Over the weights, from `dubito.priors`.
    """

    sampler: Method = Microcanonical(chains=2, steps=600, draws=16, start=MAP(epochs=100))  # noqa: RUF009 (it is frozen)
    prior: Prior = Normal()  # noqa: RUF009

    def __post_init__(self) -> None:
        self.check()
        check_kind("sampler", self.sampler, Method, "methods.Microcanonical()")
        check_kind("prior", self.prior, Prior, "priors.Normal()")

    def fit(self, problem: Problem) -> SampledGaussianProcess:
        self.require_gaussian(problem)
        if problem.rows > _MOST_ROWS:
            raise ValueError(
                f"gp.BayesianDeepKernel takes at most {_MOST_ROWS:,} rows, got {problem.rows:,}. "
                "Use gp.DeepKernel."
            )
        features, problem, _ = self.started(problem, training=True)
        model = _MarginalModel(
            features.network,
            KernelHyperparameters(tuple(problem.vector.tolist())),
            self.prior,
            TensorData(problem.x, problem.y, batch_size=problem.rows),
            seed=problem.seed,
            progress=problem.progress,
            features=features,
            problem=problem,
        )
        chains = self.sampler.fit(model)
        if not isinstance(chains, DrawsPosterior):
            raise TypeError(
                f"{type(self.sampler).__name__} gives no set of draws. Use a sampler, such as "
                "methods.Microcanonical()."
            )
        count = len(chains.theta)
        kept = torch.linspace(0, count - 1, min(count, _MOST_MEMBERS)).round().long().tolist()
        members, watched = [], []
        for k, theta in enumerate(chains.theta):
            weights, rest = model.split(theta)
            own = features.at(weights, pick(chains.statistics, k))
            rows = problem.with_vector(rest.double()).replace(x=own(problem.x))
            exact = Exact().condition(rows)
            means, _ = exact.moments(rows.subset(_WATCHED_ROWS).x)
            fit = means.new_tensor([exact.evidence / rows.y.numel()])
            watched.append(torch.cat([means.flatten(), rows.noise, fit]))
            if k in kept:
                members.append(GaussianProcess.of(rows, DeepKernelLatent(own, exact), raw=True))
        # Chains can agree on predictions, but never on features.
        if isinstance(chains, ChainsPosterior):
            chains = dataclasses.replace(chains, watched=torch.stack(watched))
        return SampledGaussianProcess(members, chains)
