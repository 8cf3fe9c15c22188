"""Several fits from different starting points (Lakshminarayanan et al. 2017)."""

import dataclasses
from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass
from typing import final

import torch

from dubito.core.data import Data
from dubito.core.errors import require_count
from dubito.core.method import Method
from dubito.core.model import Model, Start
from dubito.core.network import pick
from dubito.core.posterior import MixedPosterior, NetworkPosterior, Posterior
from dubito.core.prior import NormalDensity
from dubito.core.randomness import borrowed_global_state, derive, stream
from dubito.core.team import Team
from dubito.methods.map import MAP, as_posterior


@final
@dataclass(frozen=True)
class Ensemble(Method):
    """An even mixture of several fits of one method.

    Args:
        method: What fits each member.
        members: How many.
        epochs: Passed on to `method`.
        batch_size: Passed on to `method`.
        reinitialize: Whether members begin from fresh weights. By default they do where the network
            is untrained, and begin from perturbed copies elsewhere.
        bagging: Whether each member sees its own bootstrap sample of the rows.
    """

    method: Method = MAP()  # noqa: RUF009 (it is frozen)
    members: int = 5
    _: KW_ONLY
    epochs: int | None = None
    batch_size: int | None = None
    reinitialize: bool | None = None
    bagging: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.method, Method):
            raise TypeError(f"Ensemble takes a method, got {self.method!r}. Did you mean members=?")
        require_count("members", self.members)
        self._member_method()

    def _member_method(self) -> Method:
        given = {"epochs": self.epochs, "batch_size": self.batch_size}
        given = {name: value for name, value in given.items() if value is not None}
        if missing := [name for name in given if not hasattr(self.method, name)]:
            raise ValueError(
                f"{type(self.method).__name__} has no `{missing[0]}`. Give it to the method that "
                "trains, as in Ensemble(Laplace(start=MAP(epochs=10)))."
            )
        return dataclasses.replace(self.method, **given)

    def fit(self, model: Model) -> NetworkPosterior:
        method, reinitialize = self._member_method(), self.reinitialize
        if reinitialize is None:
            reinitialize = getattr(method, "reinitialize", None)
        start = model.start(self.members, reinitialize)
        if isinstance(method, MAP) and not self.bagging:
            return as_posterior(method.settle(start))

        def fit_member(own: Model, _: int) -> Posterior:
            if self.bagging:
                own = own.replace(data=resampled(own.data, stream(own.seed, "bag")))
            return method.fit(own)

        return fit_members(start, self.members, fit_member)


def resampled(data: Data, generator: torch.Generator) -> Data:
    """As many rows as there are, drawn with replacement (Breiman 1996)."""
    if (bag := data.subset(torch.randint(data.rows, (data.rows,), generator=generator))) is None:
        raise ValueError(
            "Bagging picks rows by number, which these data do not allow. Give tensors, a Dataset "
            "with a length, or a DataLoader over one with no sampler of your own."
        )
    return bag


def fit_members(start: Start, count: int, fit: Callable[[Model, int], Posterior]) -> MixedPosterior:
    """Fit the first `count` members one by one, each in one of the processes. `fit` takes the
    member's model, which begins at its starting point, and its number."""
    model = start.model

    def fit_member(member: int) -> Posterior:
        own, prior = slice(member, member + 1), model.prior
        if isinstance(prior, NormalDensity) and len(prior.mean) > 1:
            prior = dataclasses.replace(prior, mean=prior.mean[own])
        begun = Start(model, start.theta[own], pick(start.statistics, own), start.fresh)
        seed = derive(model.seed, "member", member)
        with borrowed_global_state(derive(seed, "global"), model.network.device):
            return fit(model.replace(prior=prior, seed=seed, begun=begun, team=Team()), member)

    parts = model.team.divide(count, lambda own: list(map(fit_member, own)), model.network)
    return mixture(model, [member for part in parts for member in part])


def mixture(model: Model, posteriors: Iterable[Posterior]) -> MixedPosterior:
    members = []
    for posterior in posteriors:
        if not isinstance(posterior, NetworkPosterior):
            raise TypeError(
                f"An ensemble mixes posteriors over a network's weights, got {posterior!r}. "
                "Use a method from dubito.methods."
            )
        members.append(posterior)
    return MixedPosterior(
        network=model.network, likelihood=model.likelihood, seed=model.seed, members=members
    )
