import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats
from sklearn.linear_model import BayesianRidge

from dubito.classical import BayesianLinearRegression


def problem(rows=40, width=4):
    random = np.random.default_rng(0)
    x = random.normal(size=(rows, width)) + 1
    return x, 3 + 2 * x[:, 0] - x[:, 1] + 0.5 * random.normal(size=rows)


@pytest.mark.parametrize(("rows", "width"), [(40, 4), (5, 9), (1, 2)])
@pytest.mark.parametrize("intercept", [False, True])
def test_the_closed_form(rows, width, intercept):
    x, y = problem(rows, width)
    precision, vague = np.arange(1.0, width + 1), 1e7
    model = BayesianLinearRegression(precision, 0.7, fit_intercept=intercept).fit(x, y)
    prior = np.diag([*1 / precision, vague if intercept else 1e-30])
    design, new = np.c_[x, np.ones(rows)], np.c_[problem(3, width)[0] * 3, np.ones(3)]
    covariance = np.linalg.inv(np.linalg.inv(prior) + design.T @ design / 0.49)
    mean = covariance @ design.T @ y / 0.49
    assert_allclose([*model.coef_, model.intercept_], mean, atol=1e-5)
    assert_allclose(model.covariance_, covariance[:-1, :-1], atol=1e-5)
    marginal = design @ prior @ design.T + 0.49 * np.eye(rows)
    evidence = -(np.linalg.slogdet(2 * np.pi * marginal)[1] + y @ np.linalg.solve(marginal, y)) / 2
    evidence += intercept * np.log(2 * np.pi * vague) / 2  # A flat prior has density one.
    assert_allclose(model.log_evidence(), evidence, atol=1e-4)

    predictive, signal = model.predict_distribution(new[:, :-1]), new @ covariance @ new.T
    assert_allclose(predictive.epistemic, signal.diagonal(), rtol=1e-5)
    assert_allclose(predictive.aleatoric, 0.49)
    expected = stats.norm.logpdf(1, new @ mean, (signal.diagonal() + 0.49) ** 0.5).sum()
    assert_allclose(model.log_likelihood(new[:, :-1], np.ones(3)), expected, rtol=1e-5)
    draws = predictive.sample_functions(20_000, seed=0)
    assert_allclose(draws.T.cov(), signal, atol=7 * signal.max() / 20_000**0.5)


def test_the_evidence_s_maximum_is_scikit_learn_s():
    x, y = problem()
    model = BayesianLinearRegression(fit_intercept=False, tol=1e-14).fit(x, y)
    flat = dict.fromkeys(["alpha_1", "alpha_2", "lambda_1", "lambda_2"], 0)
    peer = BayesianRidge(fit_intercept=False, tol=1e-12, **flat).fit(x, y)
    assert_allclose(model.prior_precision_, peer.lambda_, rtol=1e-5)
    assert_allclose(model.predict(x, return_std=True), peer.predict(x, return_std=True), rtol=1e-5)


def test_relevance_maximises_the_evidence_and_finds_the_inputs():
    x, y = problem(60, 5)
    model = BayesianLinearRegression(relevance=True).fit(x, y)
    assert model.convergence_.converged
    assert model.relevance_[:2].min() > 0.99
    assert model.relevance_[2:].min() < 1e-3

    def loss(logs):
        return -BayesianLinearRegression(np.exp(logs[1:]), np.exp(logs[0])).fit(x, y).log_evidence()

    assert_allclose(model.log_evidence(), -optimize.minimize(loss, np.zeros(6)).fun, atol=1e-3)
    rescaled = BayesianLinearRegression(relevance=True).fit(x * [1e6, 1e-6, 1, 1, 1] + 1e3, y)
    assert_allclose(rescaled.relevance_, model.relevance_, atol=1e-4)


@pytest.mark.parametrize("relevance", [False, True])
def test_online_updates_equal_one_fit(relevance):
    x, y = problem()
    whole = BayesianLinearRegression(relevance=relevance).fit(x, y)
    stream = BayesianLinearRegression(relevance=relevance)
    for rows in np.split(np.arange(40), [1, 2, 17]):
        stream.partial_fit(x[rows], y[rows])
    assert_allclose(stream.predict(x, return_std=True), whole.predict(x, return_std=True))
    assert_allclose(stream.log_evidence(), whole.log_evidence())


@pytest.mark.parametrize("relevance", [False, True])
def test_degenerate_data(relevance):
    x, y = problem()
    repeated = np.c_[x, x[:, 0], np.full(40, 0.1)]
    for inputs, targets in [(repeated, x[:, 0]), (x, np.full(40, 0.1)), (np.ones((40, 2)), y)]:
        model = BayesianLinearRegression(relevance=relevance).fit(inputs, targets)
        mean, std = model.predict(inputs, return_std=True)
        assert model.convergence_.converged
        assert (abs(mean - targets) <= 4 * std).all()
    assert_allclose(model.noise_std_, y.std(ddof=1))


@pytest.mark.parametrize("relevance", [False, True])
def test_more_inputs_than_rows_leave_some_noise(relevance):
    model = BayesianLinearRegression(relevance=relevance).fit(*problem(20, 60))
    assert model.convergence_.converged
    assert model.noise_std_ > 0.1  # The truth is 0.5.


def test_bad_input():
    x, y = problem()
    model = BayesianLinearRegression().fit(pd.DataFrame(x, columns=list("abcd")), y)
    before = model.predict(x)
    for arguments, message in [
        ((x, y[1:]), "40 rows, but y has 39"),
        ((x[:, 1:], y), "3 columns"),
        ((x, np.r_[y[1:], np.nan]), "nan in row 39"),
        ((pd.DataFrame(x, columns=list("bacd")), y), "has the columns"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.partial_fit(*arguments)
    assert_allclose(model.predict(x), before)


@pytest.mark.parametrize("used", [2, 60])
def test_relevance_keeps_its_error_bars_with_more_inputs_than_rows(used):
    covered = []
    for random in map(np.random.default_rng, range(10, 14)):
        x = random.normal(size=(530, 60))
        y = 2 * x[:, :used].sum(1) / used**0.5 + 0.5 * random.normal(size=530)
        model = BayesianLinearRegression(relevance=True).fit(x[:30], y[:30])
        mean, std = model.predict(x[30:], return_std=True)
        covered.append(abs(y[30:] - mean) < 1.645 * std)
        assert used > 2 or model.score(x[30:], y[30:]) > 0.85
    assert np.mean(covered) > 0.78  # A precision for every input covers under half.


def test_inputs_in_unlike_units_reach_the_highest_peak_of_the_evidence():
    x, y = problem(120)
    x = x * [1e-3, 1e3, 1, 1]
    model = BayesianLinearRegression().fit(x, y)
    scan = (BayesianLinearRegression(10.0**k).fit(x, y).log_evidence() for k in range(-9, 9))
    assert model.log_evidence() >= max(scan)
    assert model.score(x, y) > 0.9


def test_rows_taken_in_several_blocks_give_the_least_squares_line():
    x, y = problem(2500)
    model = BayesianLinearRegression(1e-12, 0.5).fit(x, y)
    expected = np.linalg.lstsq(np.c_[x, np.ones(len(x))], y)[0]
    assert_allclose([*model.coef_, model.intercept_], expected, atol=1e-10)


@pytest.mark.parametrize("shared", [0, 3])
def test_leaps_reach_the_peak_of_the_plain_updates_in_fewer_steps(shared, monkeypatch):
    x, y = problem(300, 20)
    x += shared * np.random.default_rng(1).normal(size=(300, 1))
    quick = BayesianLinearRegression(relevance=True).fit(x, y)
    monkeypatch.setattr("dubito.classical.regression_evidence._NEAR", -np.inf)
    plain = BayesianLinearRegression(relevance=True).fit(x, y)
    assert quick.log_evidence() == pytest.approx(plain.log_evidence(), abs=1e-3)
    assert_allclose(quick.coef_, plain.coef_, atol=1e-3)
    assert quick.convergence_.n_iter < plain.convergence_.n_iter / 2
