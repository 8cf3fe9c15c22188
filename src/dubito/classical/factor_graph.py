"""Discrete factor graphs."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self, final

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from dubito.classical import em
from dubito.classical.arrays import Array, finite, log, table
from dubito.classical.estimator import Estimator, generator
from dubito.classical.propagation import Factor, JunctionTree, check_possible, loopy, sizes_of
from dubito.core.errors import check_choice, require_count
from dubito.core.storage import saved

Evidence = Mapping[Any, int] | None


@saved
@final
@dataclass(eq=False, repr=False)
class FactorGraph(Estimator):
    """A distribution proportional to a product of tables. Each of `factors` is a pair: the names
    of some variables, and a table with an axis for each. Variables take the values 0, 1, ...

    >>> graph = FactorGraph([(["rain"], [0.8, 0.2]), (["rain", "wet"], [[0.9, 0.1], [0.1, 0.9]])])
    >>> graph.marginal("rain", {"wet": 1}).round(3)
    array([0.308, 0.692])

    Args:
        factors: The pairs of variables and tables.
        damping: The share of its old value that a message of loopy belief propagation keeps.
        max_iter: The most sweeps of belief propagation, or updates in a run of `fit`.
        tol: Those end when a message changes by less than this, or a row gains fewer nats.
        n_init: Runs of `fit` from different starts, where values are hidden.
        random_state: The seed of those starts.
    """

    factors: Sequence[tuple[Sequence[Any], Any]] = ()
    _: KW_ONLY
    damping: float = 0.3
    max_iter: int = 500
    tol: float = 1e-8
    n_init: int = 3
    random_state: Any = 0

    @property
    def variables(self) -> dict[Any, int]:
        """How many values each variable has, in the order of the data's columns."""
        return sizes_of(self._factors())

    def marginal(self, variables: Any, evidence: Evidence = None) -> Array:
        """The joint distribution of a list of variables, or of one, by variable elimination."""
        names = variables if isinstance(variables, list) else [variables]
        if len(set(names)) < len(names):
            raise ValueError(f"Name each variable once, got {names}.")
        factors = self._factors()
        for name in names:
            check_choice("Each variable", name, sizes_of(factors))
        root = JunctionTree(_given(factors, evidence, names), names).root
        return np.exp(root.normalized().over(names))

    def marginals(self, evidence: Evidence = None, method: str = "exact") -> dict[Any, Array]:
        """Every variable's distribution: "exact" by a junction tree, or "loopy"."""
        check_choice("method", method, ("exact", "loopy"))
        sizes, factors = self.variables, _given(self._factors(), evidence)
        if method == "loopy":
            found = self._loopy(factors)[0]
        else:
            tree = JunctionTree(factors)
            found = dict(zip(tree.order, tree.marginals([[n] for n in tree.order]), strict=True))
        found |= {name: 1.0 * (np.arange(sizes[name]) == v) for name, v in (evidence or {}).items()}
        return {name: found[name] for name in sizes}

    def log_partition(self, evidence: Evidence = None, method: str = "exact") -> float:
        """The log of the product's sum over what fits the evidence, or Bethe's estimate."""
        check_choice("method", method, ("exact", "loopy"))
        factors = _given(self._factors(), evidence)
        return self._loopy(factors)[1] if method == "loopy" else JunctionTree(factors).log_total

    def most_probable(self, evidence: Evidence = None) -> dict[Any, int]:
        """The best joint assignment."""
        tree = JunctionTree(_given(self._factors(), evidence), maximize=True)
        values = {**{name: v[0] for name, v in tree.assign(1, None).items()}, **(evidence or {})}
        return {name: int(values[name]) for name in self.variables}

    def sample(self, n: int, evidence: Evidence = None, random_state: Any = None) -> Array:
        """(n, variables) exact draws."""
        require_count("n", n)
        values = JunctionTree(_given(self._factors(), evidence)).assign(n, generator(random_state))
        values |= {name: np.full(n, int(value)) for name, value in (evidence or {}).items()}
        return np.stack([values[name] for name in self.variables], 1)

    def log_likelihood(self, x: Any) -> float:
        """The total over rows, whose columns are `variables`. NaN is summed over."""
        factors = self._factors()
        return _expect(factors, self._rows(x), learn=False)[0]

    def fit(self, x: Any, y: None = None) -> Self:
        """Fit every table by iterative proportional fitting, inside EM where values are NaN. The
        given tables are the start, and their zeros stay zero. The result is `factors_`."""
        em.check_settings(self.max_iter, self.tol, self.n_init)
        rows, given, random = self._rows(x), _checked(self.factors), generator(self.random_state)

        def step(factors: list[Factor]) -> tuple[float, Callable[[], list[Factor]]]:
            total, counts = _expect(factors, rows, learn=True)

            def update() -> list[Factor]:
                scopes, shares = [f.variables for f in factors], [c / len(rows) for c in counts]
                ratios = JunctionTree(factors).matching(scopes, shares)
                tables = (f.logs + ratio for f, ratio in zip(factors, ratios, strict=True))
                return [Factor(s, t - t.max()) for s, t in zip(scopes, tables, strict=True)]

            return total, update

        starts = [given]
        if np.isnan(rows).any():  # Only then are there local maxima.
            starts += [
                [Factor(names, logs + random.normal(size=logs.shape)) for names, logs in given]
                for _ in range(self.n_init - 1)
            ]
        runs = (em.climb(step, start, self.max_iter, self.tol, len(rows)) for start in starts)
        best, self.convergence_ = em.best_of(runs)
        self.factors_ = [(list(variables), np.exp(logs)) for variables, logs in best]
        return self

    def _factors(self) -> list[Factor]:
        return _checked(getattr(self, "factors_", self.factors))

    def _rows(self, x: Any) -> Array:
        sizes = sizes_of(_checked(self.factors))
        if isinstance(x, Mapping) or hasattr(x, "columns"):
            if absent := [name for name in sizes if name not in getattr(x, "columns", x)]:
                raise ValueError(f"The data lack {absent}. Give a hidden variable as NaN.")
            x = np.hstack([table(x[name], f"Column {name!r}") for name in sizes])
        rows = table(x, "The data", len(sizes)).astype(float)
        if (bad := (rows < 0) | (rows >= list(sizes.values())) | (rows > np.floor(rows))).any():
            row, column = np.argwhere(bad)[0]
            name, size = list(sizes.items())[column]
            raise ValueError(
                f"{name!r} runs from 0 to {size - 1}, but row {row} has {rows[row, column]:g}."
            )
        return rows

    def _loopy(self, factors: list[Factor]) -> tuple[dict[Any, Array], float]:
        em.check_settings(self.max_iter, self.tol)
        if not 0 <= self.damping < 1:
            raise ValueError(f"damping must be at least 0 and below 1, got {self.damping!r}.")
        beliefs, total, settled = loopy(factors, self.max_iter, self.tol, self.damping)
        if not settled:
            message = "Belief propagation did not settle. Raise `damping` or `max_iter`."
            warnings.warn(message, ConvergenceWarning, stacklevel=3)
        return beliefs, total


def _checked(factors: Sequence[tuple[Sequence[Any], Any]]) -> list[Factor]:
    if not len(factors):
        raise ValueError("The graph has no factors. Give a list of pairs (variables, table).")
    checked, sizes = [], dict[Any, int]()
    for variables, values in factors:
        names = (variables,) if isinstance(variables, str) else tuple(variables)
        array = finite(values, f"The table over {names}")
        if not len(set(names)) == len(names) == array.ndim or not array.size or array.min() < 0:
            raise ValueError(
                f"The table over {names} needs one axis for each distinct variable and no "
                f"negative entry; its shape is {array.shape}."
            )
        for name, size in zip(names, array.shape, strict=True):
            if sizes.setdefault(name, size) != size:
                raise ValueError(
                    f"{name!r} has {sizes[name]} values in one table, {size} in another."
                )
        checked.append(Factor(names, log(array)))
    return checked


def _given(factors: list[Factor], evidence: Evidence, keep: Sequence[Any] = ()) -> list[Factor]:
    """The factors with the evidence put in. Variables in `keep` keep their axes."""
    sizes, evidence = sizes_of(factors), evidence or {}
    for name, value in evidence.items():
        check_choice("Each variable", name, sizes)
        check_choice(f"The value of {name!r}", value, range(sizes[name]))
    result = []
    for variables, logs in factors:
        index = tuple(
            int(evidence[name]) if name in evidence else slice(None) for name in variables
        )
        rest = tuple(name for name in variables if name not in evidence)
        result.append(Factor(rest, np.asarray(logs[index])))
    seen = (name for name in keep if name in evidence)
    return result + [Factor((n,), log(1.0 * (np.arange(sizes[n]) == evidence[n]))) for n in seen]


def _expect(factors: list[Factor], rows: Array, learn: bool) -> tuple[float, list[Array]]:
    """The log-likelihood, and if `learn` the expected count of each entry of each table."""
    names, log_total = list(sizes_of(factors)), JunctionTree(factors).log_total
    check_possible(log_total)
    whole = ~np.isnan(rows).any(1)
    columns = dict(zip(names, rows[whole].astype(int).T, strict=True))
    total, counts = -len(rows) * log_total, [np.zeros(logs.shape) for _, logs in factors]
    for (variables, logs), count in zip(factors, counts, strict=True):
        index = tuple(columns[name] for name in variables)
        total += logs[index].sum() if index else whole.sum() * logs
        np.add.at(count, index, 1 if index else whole.sum())
    partial = np.unique(np.nan_to_num(rows[~whole], nan=-1).astype(int), axis=0, return_counts=True)
    for row, repeats in zip(*partial, strict=True):
        evidence = {name: value for name, value in zip(names, row, strict=True) if value >= 0}
        reduced = _given(factors, evidence)
        tree = JunctionTree(reduced)
        total += repeats * tree.log_total
        if learn and total > -np.inf:
            shares = tree.marginals([factor.variables for factor in reduced])
            for (variables, _), count, share in zip(factors, counts, shares, strict=True):
                count[tuple(evidence.get(n, slice(None)) for n in variables)] += repeats * share
    return float(total), counts
