"""Sum-product and max-product on tables of logarithms (Koller and Friedman 2009, chapters 9-11)."""

import heapq
import math
from collections.abc import Collection, Hashable, Sequence
from itertools import combinations
from typing import Any, NamedTuple, final

import numpy as np

from dubito.classical.arrays import Array, log

MOST_ENTRIES = 2**26  # in all the cliques of a junction tree together


class Factor(NamedTuple):
    variables: tuple[Any, ...]
    logs: Array  # one axis for each variable

    def over(self, variables: Sequence[Any]) -> Array:
        """The table, shaped to broadcast against one over `variables`."""
        order = [self.variables.index(name) for name in variables if name in self.variables]
        shape = tuple(slice(None) if name in self.variables else None for name in variables)
        return self.logs.transpose(order)[shape]

    def onto(self, variables: Sequence[Any], maximize: bool = False) -> "Factor":
        """Sum or maximise out all other variables."""
        axes = tuple(i for i, name in enumerate(self.variables) if name not in variables)
        logs = self.logs.max(axes, keepdims=True)
        if not maximize:
            peak = np.where(logs > -np.inf, logs, 0.0)
            logs = peak + log(np.exp(self.logs - peak).sum(axes, keepdims=True))
        rest = tuple(name for name in self.variables if name in variables)
        return Factor(tuple(variables), Factor(rest, np.squeeze(logs, axes)).over(variables))

    def normalized(self) -> "Factor":
        total = self.onto(()).logs
        check_possible(float(total))
        return Factor(self.variables, self.logs - total)


def check_possible(log_total: float) -> None:
    if log_total == -math.inf:
        raise ValueError(
            "The factors and the evidence rule out every assignment, so there are no "
            "probabilities. Check the evidence against the zeros in the tables."
        )


def sizes_of(factors: Sequence[Factor]) -> dict[Any, int]:
    """How many values each variable has."""
    return {n: size for f in factors for n, size in zip(f.variables, f.logs.shape, strict=True)}


def product(factors: Sequence[Factor]) -> Factor:
    variables = tuple(dict.fromkeys(name for factor in factors for name in factor.variables))
    return Factor(variables, np.asarray(sum(factor.over(variables) for factor in factors)))


def _without(logs: Array, part: Array) -> Array:
    """Division, where 0 / 0 is 0."""
    return logs - np.where(part > -np.inf, part, 0.0)


def elimination_order(factors: Sequence[Factor], keep: Collection[Any]) -> list[Any]:
    """Greedily, the variable that joins the fewest new pairs. Refuses if tables grow too large."""
    sizes = sizes_of(factors)
    number = {name: i for i, name in enumerate(sizes)}
    names, near = list(sizes), [set[int]() for _ in sizes]
    for factor in factors:
        for a, b in combinations((number[name] for name in factor.variables), 2):
            near[a].add(b)
            near[b].add(a)

    def cost(i: int) -> tuple[float, int, int]:
        if len(near[i]) > 30:
            return math.inf, MOST_ENTRIES + 1, i
        fill = sum(b not in near[a] for a, b in combinations(near[i], 2))
        return fill, math.prod(sizes[names[j]] for j in (i, *near[i])), i

    costs = {i: cost(i) for i, name in enumerate(names) if name not in keep}
    heap, order, entries = sorted(costs.values()), [], math.prod(sizes[name] for name in keep)
    while costs and entries <= MOST_ENTRIES:
        _, size, i = top = heapq.heappop(heap)
        if costs.get(i) != top:
            continue
        del costs[i]
        order.append(names[i])
        entries += size
        for j in near[i]:
            near[j] |= near[i]
            near[j] -= {i, j}
        for j in near[i] & costs.keys():
            costs[j] = cost(j)
            heapq.heappush(heap, costs[j])
    if entries > MOST_ENTRIES:
        raise ValueError(
            f"Exact inference on this graph needs more than {MOST_ENTRIES:,} table entries. "
            'Use method="loopy", or give more evidence.'
        )
    return order


@final
class JunctionTree:
    """Building it is variable elimination: each variable's clique sends its sum to the clique of
    the next variable that it mentions. The root holds what is left, over `keep`."""

    def __init__(
        self, factors: Sequence[Factor], keep: Sequence[Any] = (), maximize: bool = False
    ) -> None:
        self.order = elimination_order(factors, keep)
        self._place = {name: i for i, name in enumerate(self.order)}
        buckets: list[list[Factor]] = [[] for _ in range(len(self.order) + 1)]
        for factor in factors:
            buckets[self._home(factor.variables)].append(factor)
        self.cliques, self._messages = [], []
        for name, bucket in zip(self.order, buckets, strict=False):
            clique = product(bucket)
            message = clique.onto([v for v in clique.variables if v != name], maximize)
            buckets[self._home(message.variables)].append(message)
            self.cliques.append(clique)
            self._messages.append(message)
        self.root = product(buckets[-1])
        self.log_total = float(self.root.onto(()).logs)

    def _home(self, variables: Sequence[Any]) -> int:
        root = len(self.order)
        return min((self._place.get(name, root) for name in variables), default=root)

    def marginals(self, scopes: Sequence[Sequence[Any]]) -> list[Array]:
        """Probabilities over each scope, which must lie within one factor. One pass down."""
        beliefs = [*self.cliques, self.root.normalized()]
        for i, message in reversed(list(enumerate(self._messages))):
            parent = beliefs[self._home(message.variables)].onto(message.variables)
            update = Factor(message.variables, _without(parent.logs, message.logs))
            beliefs[i] = product([beliefs[i], update])
        return [np.exp(beliefs[self._home(scope)].onto(scope).logs) for scope in scopes]

    def matching(self, scopes: Sequence[Sequence[Any]], targets: Sequence[Array]) -> list[Array]:
        """One sweep of proportional fitting: the logarithms by which to multiply the factor over
        each scope, so that its marginal is the target at its turn. The tree is walked down and up
        each branch, so each change reaches the next with one message."""
        beliefs, ratios = [*self.cliques, self.root.normalized()], list(targets)
        homed: list[list[int]] = [[] for _ in beliefs]
        children: list[list[int]] = [[] for _ in beliefs]
        for k, scope in enumerate(scopes):
            homed[self._home(scope)].append(k)
        for i, message in enumerate(self._messages):
            children[self._home(message.variables)].append(i)

        def match(i: int, target: Factor) -> Array:
            ratio = _without(target.logs, beliefs[i].onto(target.variables).logs)
            beliefs[i] = product([beliefs[i], Factor(target.variables, ratio)])
            return ratio

        waiting = [(len(self.order), True)]
        while waiting:
            i, down = waiting.pop()
            if i < len(self.order):
                shared = self._messages[i].variables
                source, target = (self._home(shared), i) if down else (i, self._home(shared))
                match(target, beliefs[source].onto(shared))
            for k in homed[i] if down else ():
                ratios[k] = match(i, Factor(tuple(scopes[k]), log(targets[k])))
            for child in children[i] if down else ():
                waiting += [(child, False), (child, True)]
        return ratios

    def assign(self, n: int, random: np.random.Generator | None) -> dict[Any, Array]:
        """n draws of each variable, last eliminated first; with no generator, the best values."""
        check_possible(self.log_total)
        values: dict[Any, Array] = {}
        for name, clique in zip(reversed(self.order), reversed(self.cliques), strict=True):
            others = [v for v in clique.variables if v != name]
            logs = clique.over([*others, name])[tuple(values[v] for v in others)]
            shape = (n, logs.shape[-1])
            values[name] = (
                logs + (random.gumbel(size=shape) if random else np.zeros(shape))
            ).argmax(1)
        return values


def loopy(
    factors: Sequence[Factor], max_iter: int, tol: float, damping: float
) -> tuple[dict[Hashable, Array], float, bool]:
    """Each variable's belief, the Bethe estimate of the log total, and whether they settled."""
    sizes = sizes_of(factors)
    inbox: dict[Any, dict[int, Array]] = {name: {} for name in sizes}
    for i, factor in enumerate(factors):
        for name in factor.variables:
            inbox[name][i] = np.full(sizes[name], -math.log(sizes[name]))

    def heard(name: Any, but: int = -1) -> Factor:
        others = (message for i, message in inbox[name].items() if i != but)
        return Factor((name,), sum(others, np.zeros(sizes[name])))

    change, schedule = math.inf, list(enumerate(factors))
    for _ in range(max_iter):
        change = 0.0
        for i, factor in schedule:
            incoming = [heard(name, but=i) for name in factor.variables]
            belief = product([factor, *incoming])
            for (name,), logs in incoming:
                new = Factor((name,), _without(belief.onto([name]).logs, logs)).normalized().logs
                old = inbox[name][i]
                change = max(change, abs(np.exp(new) - np.exp(old)).max())
                inbox[name][i] = (1 - damping) * new + damping * old if damping else new
        schedule.reverse()
        if change < tol:
            break

    beliefs = {name: heard(name).normalized().logs for name in sizes}
    total = sum((len(inbox[name]) - 1) * _expected(logs, logs) for name, logs in beliefs.items())
    for i, factor in enumerate(factors):
        logs = (
            product([factor, *(heard(name, but=i) for name in factor.variables)]).normalized().logs
        )
        total += _expected(logs, factor.logs) - _expected(logs, logs)
    return {name: np.exp(logs) for name, logs in beliefs.items()}, total, bool(change < tol)


def _expected(log_probs: Array, values: Array) -> float:
    return float((np.exp(log_probs) * np.where(log_probs > -np.inf, values, 0.0)).sum())
