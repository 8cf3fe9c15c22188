import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.exceptions import ConvergenceWarning

from dubito.classical import FactorGraph

SIZES = dict(zip("abcdefg", [2, 3, 2, 4, 2, 3, 2], strict=True))
LOOPS, TREE = ["ab", "cb", "cda", "de", "eb", "a", "gf"], ["ab", "cdb", "de", "a", "gf"]


def graph_of(scopes, seed=0, power=1.0, zeros=0.15, **settings):
    random, factors = np.random.default_rng(seed), []
    for scope in scopes:
        values = random.exponential(size=[SIZES[name] for name in scope]) ** power
        values.flat[1:] *= random.random(values.size - 1) >= zeros
        factors.append((list(scope), values))
    return FactorGraph(factors, **settings)


def joint(graph, evidence=None):
    """With an axis for each of a to g."""
    factors = [*graph.factors, *(([n], np.eye(SIZES[n])[v]) for n, v in (evidence or {}).items())]
    scopes = ",".join("".join(names) for names, _ in factors)
    return np.einsum(f"{scopes}->abcdefg", *(values for _, values in factors))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("evidence", [None, {"d": 0}, {"a": 0, "b": 0, "g": 0}])
@pytest.mark.parametrize(("scopes", "method"), [(LOOPS, "exact"), (TREE, "loopy")])
def test_inference_matches_enumeration(seed, evidence, scopes, method):
    graph = graph_of(scopes, seed)
    table = joint(graph, evidence)
    assert_allclose(graph.log_partition(evidence, method), np.log(table.sum()), atol=1e-6)
    table /= table.sum()
    for name, found in graph.marginals(evidence, method).items():
        assert_allclose(found, np.einsum(f"abcdefg->{name}", table), atol=1e-6)
    assert_allclose(graph.marginal(list("fda"), evidence), np.einsum("abcdefg->fda", table))
    best = graph.most_probable(evidence)
    assert_allclose(table[tuple(best[name] for name in SIZES)], table.max())


def test_loopy_beliefs_are_close_on_weak_loops_and_warn_if_unsettled():
    graph = graph_of(LOOPS, power=0.3, zeros=0)
    exact = graph.marginals()
    for name, found in graph.marginals(method="loopy").items():
        assert_allclose(found, exact[name], atol=0.01)
    with pytest.warns(ConvergenceWarning):
        graph.set_params(max_iter=2).marginals(method="loopy")


def test_samples_fitting_and_likelihood():
    truth = graph_of(LOOPS)
    x = truth.sample(5000, random_state=0)
    order = [list(truth.variables).index(name) for name in SIZES]
    table = joint(truth) / joint(truth).sum()
    assert_allclose(truth.log_likelihood(x), np.log(table[tuple(x[:, order].T)]).sum())
    model = graph_of(LOOPS, power=0, zeros=0, tol=1e-12).fit(x)
    for scope in LOOPS:  # At the maximum, each factor's marginal is that of the data.
        counts = np.zeros([SIZES[name] for name in scope])
        np.add.at(counts, tuple(x[:, list(truth.variables).index(name)] for name in scope), 1)
        assert_allclose(model.marginal(list(scope)), counts / 5000, atol=1e-5)
        assert_allclose(truth.marginal(list(scope)), counts / 5000, atol=4 * 0.5 / 5000**0.5)


def test_em_with_a_hidden_variable():
    sensor = [[0.9, 0.1], [0.1, 0.9]]
    truth = FactorGraph([(["hidden", name], sensor) for name in "abc"])
    x = truth.sample(500, random_state=0).astype(float)
    x[:, 0] = np.nan
    blank = [(["hidden", name], np.ones((2, 2))) for name in "abc"]
    model = FactorGraph(blank, tol=1e-6, n_init=2).fit(x)
    assert model.convergence_.converged
    assert model.log_likelihood(x) > truth.log_likelihood(x)
    assert_allclose(truth.log_likelihood([[np.nan, 0, 0, 1]]), np.log((0.081 + 0.009) / 2))


def test_a_long_chain_does_not_underflow():
    graph = FactorGraph([([i, i + 1], np.full((2, 2), 1e-5)) for i in range(500)])
    assert_allclose(graph.log_partition(), 501 * np.log(2) + 500 * np.log(1e-5))


def test_impossible_evidence_and_bad_input():
    graph = FactorGraph([(["a", "b"], np.eye(2))])
    assert graph.log_partition({"a": 0, "b": 1}) == graph.log_likelihood([[0, 1]]) == -np.inf
    dense = FactorGraph([(pair, np.ones((2, 2))) for pair in itertools.combinations(range(28), 2)])
    for call, message in [
        (lambda: graph.marginals({"a": 0, "b": 1}), "rule out"),
        (lambda: graph.marginals({"a": 0, "b": 1}, "loopy"), "rule out"),
        (lambda: graph.most_probable({"a": 0, "b": 1}), "rule out"),
        (lambda: graph.marginal("c"), "got 'c'"),
        (lambda: graph.marginals({"a": -1}), "got -1"),
        (lambda: graph.log_likelihood([[0, 2]]), "row 0 has 2"),
        (lambda: FactorGraph([("a", [1, -1])]).marginals(), "negative"),
        (lambda: FactorGraph([("a", [1, 1]), ("a", [1, 1, 1])]).marginals(), "2 values"),
        (dense.marginals, "loopy"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_one_update_carries_each_change_to_the_next_factor():
    x = graph_of(LOOPS, zeros=0).sample(400, random_state=0)
    start = graph_of(LOOPS, seed=1, zeros=0)
    columns = list(start.variables)
    targets = [np.zeros(np.shape(table)) for _, table in start.factors]
    for scope, target in zip(LOOPS, targets, strict=True):
        np.add.at(target, tuple(x[:, columns.index(name)] for name in scope), 1 / 400)
    with pytest.warns(ConvergenceWarning):
        fitted = graph_of(LOOPS, seed=1, zeros=0, max_iter=1).fit(x)
    # The last factor of each connected part to be fitted has its target exactly.
    matched = [
        np.allclose(fitted.marginal(list(s)), t) for s, t in zip(LOOPS, targets, strict=True)
    ]
    assert matched[-1]
    assert any(matched[:-1])
    assert fitted.log_likelihood(x) > start.log_likelihood(x)
