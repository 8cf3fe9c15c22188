"""What the states of a hidden Markov model emit: the interface, symbols and counts."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import Any, Self, final

import numpy as np
import torch
from scipy.special import gammaln

from dubito.classical.arrays import Array, Scratch, finite, log, numbers, probabilities
from dubito.classical.chain_loops import UNUSED, reestimate
from dubito.core.distributions import Distribution, Labels
from dubito.core.errors import check_count
from dubito.core.storage import saved
from dubito.likelihoods.poisson import Counts

MOST_SYMBOLS = 10**7


@dataclass(frozen=True)
class Observations:
    """Step t saw values[rows[t]], so that repeated values are scored once. NaN is missing."""

    values: Array
    rows: Array
    shared: bool = field(default=False, kw_only=True)  # False if step t saw values[t]
    scratch: Scratch = field(default_factory=Scratch, kw_only=True)


class Emission(ABC):
    """A frozen dataclass of settings and parameters. Parameters left as None are drawn to suit
    the data at the start of each run of EM."""

    @property
    @abstractmethod
    def complete(self) -> bool:
        """Whether every parameter has a value."""

    @property
    @abstractmethod
    def columns(self) -> int | None: ...

    @abstractmethod
    def checked(self, states: int) -> Self:
        """A copy whose parameters are valid float64 arrays."""

    @abstractmethod
    def observe(self, values: Array) -> Observations: ...

    @abstractmethod
    def start(self, data: Any, states: int, random: np.random.Generator) -> Self: ...

    @abstractmethod
    def log_likelihoods(self, data: Any) -> Array:
        """(values, states)."""

    @abstractmethod
    def maximized(self, data: Any, weights: Array, pseudocount: float = 0.0) -> Self:
        """The M step, from the weights (values, states)."""

    @abstractmethod
    def sample(self, states: Array, random: np.random.Generator) -> Array:
        """(*states.shape, columns)."""

    @abstractmethod
    def distribution(self) -> Distribution:
        """Of shape (states, columns)."""

    def admissible(self, data: Any) -> Self:
        """Given parameters, moved within any limits that the M step keeps to."""
        return self

    def log_prior(self, pseudocount: float) -> float:
        return 0.0

    @staticmethod
    def _by_state(value: Any, name: str, states: int) -> Array:
        array = finite(value, name)
        if array.ndim not in (1, 2) or len(array) != states or not array.size:
            raise ValueError(f"{name} needs one row for each of {states} states: {array.shape}.")
        return array.reshape(states, -1)


def log_dirichlet(probs: Array, pseudocount: float) -> float:
    """The log prior, up to a constant, that `reestimate` maximises beside the likelihood."""
    return pseudocount * np.log(probs[probs > 0]).sum()


def clusters(data: Observations, count: int, random: np.random.Generator) -> tuple[Array, Array]:
    """Centres from a short k-means on some rows, and each column's variance about them."""
    from sklearn.cluster import kmeans_plusplus

    known = ~np.isnan(data.values)
    rows = data.rows[known.sum(1)[data.rows] > 0]
    if len(rows) > (most := max(2000, 50 * count)):
        rows = random.choice(rows, most, replace=False)
    rows = np.resize(rows, max(len(rows), count))
    points = np.ma.array(data.values[rows], mask=~known[rows])
    center = points.mean(0).filled(np.fmax.reduce(data.values))
    scale = points.std(0).filled(0)
    scale[scale == 0] = 1
    white = ((points - center) / scale).filled(0)
    centers, _ = kmeans_plusplus(white, count, random_state=random.integers(2**31))
    for _ in range(random.integers(1, 6)):  # Unfinished runs keep the restarts apart.
        nearest = ((centers**2).sum(1) - 2 * white @ centers.T).argmin(1)
        members = (nearest == np.arange(count)[:, None]).astype(float)
        centers = (members @ white + 1e-9 * centers) / (members.sum(1, keepdims=True) + 1e-9)
    return center + scale * centers, scale**2 * ((white - centers[nearest]) ** 2).mean(0)


def check_observed(values: Array) -> None:
    if np.count_nonzero(np.isnan(values[0])) and (empty := np.isnan(values).all(0)).any():
        raise ValueError(f"Column {empty.argmax()} is missing in every row. Leave it out.")


def _check_whole(values: Array, what: str) -> float:
    """Gives the largest value, or zero if all are missing."""
    if values.dtype.kind != "f" and values.min() >= 0:
        return float(values.max())
    bad = values < 0
    if values.dtype.kind == "f":
        bad |= values > np.floor(values)
    if bad.any():
        raise ValueError(
            f"{what} are whole numbers from zero, or NaN where missing; found {values[bad][0]:g} "
            f"at step {bad.any(1).argmax()}."
        )
    return float(np.fmax.reduce(values, None, initial=0))


def _tabulated(values: Array, size: int) -> Observations:
    """One column of whole numbers below `size`. The table's last row stands for a missing one."""
    column = values[:, 0]
    if column.dtype.kind == "f":
        column = np.where(np.isnan(column), size, column)
    rows = np.ascontiguousarray(column, np.int64)
    rows = rows if rows.flags.writeable else rows.copy()  # Numba would compile afresh for it.
    symbols = np.arange(size + 1.0)
    symbols[size] = np.nan
    return Observations(symbols[:, None], rows, shared=True)


@saved
@final
@dataclass(frozen=True, eq=False)
class CategoricalEmission(Emission):
    """Symbols 0, 1, ..., with the probabilities `probs` (states, symbols). Give `n_symbols` if
    later data may hold higher symbols than the training data do."""

    probs: Any = None
    n_symbols: int | None = None

    @property
    def complete(self) -> bool:
        return self.probs is not None

    @property
    def columns(self) -> int:
        return 1

    def checked(self, states: int) -> Self:
        check_count("n_symbols", self.n_symbols)
        if self.probs is None:
            return self
        probs = numbers(self.probs, "probs")
        symbols = self.n_symbols or (1, *probs.shape)[-1]
        return type(self)(probabilities(probs, "probs", (states, symbols)), symbols)

    def observe(self, values: Array) -> Observations:
        highest = int(_check_whole(values, "Symbols"))
        if highest >= (limit := self.n_symbols or MOST_SYMBOLS):
            raise ValueError(
                f"Found the symbol {highest}, but the model takes only 0 to {limit - 1}. Renumber "
                "the symbols, mark it missing with NaN, or fit with "
                "CategoricalEmission(n_symbols=...) and a `pseudocount`."
            )
        return _tabulated(values, self.n_symbols or highest + 1)

    def start(self, data: Observations, states: int, random: np.random.Generator) -> Self:
        counts = np.bincount(data.rows, minlength=len(data.values))[:-1] + 1
        probs = counts * random.exponential(size=(states, len(counts)))
        return replace(self, probs=probs / probs.sum(1, keepdims=True), n_symbols=len(counts))

    def log_likelihoods(self, data: Observations) -> Array:
        table = np.zeros((len(data.values), len(self.probs)))
        table[:-1] = log(self.probs.T)
        return table

    def maximized(self, data: Observations, weights: Array, pseudocount: float = 0.0) -> Self:
        probs = self.probs.copy()
        reestimate(weights[:-1].T.copy(), pseudocount, probs)
        return type(self)(probs, self.n_symbols)

    def log_prior(self, pseudocount: float) -> float:
        return log_dirichlet(self.probs, pseudocount)

    def sample(self, states: Array, random: np.random.Generator) -> Array:
        symbols = np.empty(states.shape, np.int64)
        for state, probs in enumerate(self.probs):
            own = states == state
            symbols[own] = random.choice(len(probs), own.sum(), p=probs)
        return symbols[..., None]

    def distribution(self) -> Labels:
        return Labels(torch.tensor(log(self.probs))[:, None])


@saved
@final
@dataclass(frozen=True, eq=False)
class PoissonEmission(Emission):
    """Counts with the means `rates` (states, columns), independent given the state."""

    rates: Any = None

    @property
    def complete(self) -> bool:
        return self.rates is not None

    @property
    def columns(self) -> int | None:
        return None if self.rates is None else self.rates.shape[1]

    def checked(self, states: int) -> Self:
        if self.rates is None:
            return self
        rates = self._by_state(self.rates, "rates", states)
        if rates.min() < 0:
            raise ValueError(f"rates must be zero or above, got {rates.min():g}.")
        return replace(self, rates=rates)

    def observe(self, values: Array) -> Observations:
        highest = _check_whole(values, "Counts")
        if values.shape[1] == 1 and highest + 2 < len(values):
            return _tabulated(values, int(highest) + 1)
        return Observations(values.astype(float), np.arange(len(values)))

    def start(self, data: Observations, states: int, random: np.random.Generator) -> Self:
        centers, _ = clusters(data, states, random)
        # EM cannot move a rate off zero, nor part two equal ones.
        return replace(self, rates=centers.clip(0) + random.uniform(0.01, 0.1, centers.shape))

    def log_likelihoods(self, data: Observations) -> Array:
        seen, counts = _split_missing(data.values)
        silent = self.rates == 0
        table = counts @ np.log(self.rates + silent).T - seen @ self.rates.T
        table -= gammaln(counts + 1).sum(1, keepdims=True)
        if silent.any():
            table[counts @ silent.T > 0] = -np.inf
        return table

    def maximized(self, data: Observations, weights: Array, pseudocount: float = 0.0) -> Self:
        seen, counts = _split_missing(data.values)
        exposure = weights.T @ seen
        rates = np.divide(weights.T @ counts, exposure, self.rates.copy(), where=exposure > UNUSED)
        return type(self)(rates)

    def sample(self, states: Array, random: np.random.Generator) -> Array:
        return random.poisson(self.rates[states])

    def distribution(self) -> Counts:
        return Counts(torch.tensor(np.log(self.rates.clip(1e-300))))


def _split_missing(values: Array) -> tuple[Array, Array]:
    seen = ~np.isnan(values)
    return seen.astype(float), np.where(seen, values, 0.0)
