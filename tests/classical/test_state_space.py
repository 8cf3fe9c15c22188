import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.exceptions import NotFittedError

from dubito.classical import Level, Seasonal, StateSpaceModel, Trend


@pytest.mark.parametrize("settings", [{}, {"method": "em", "tol": 1e-11, "max_iter": 2000}])
def test_the_nile(shared_data, settings):
    flow = np.loadtxt(shared_data / "sequences/nile.csv", delimiter=",", skiprows=1)[:, 1]
    model = StateSpaceModel(parts=[Level()], **settings).fit(flow)
    assert model.convergence_.converged
    assert_allclose(model.observation_covariance_, 15098.5, rtol=1e-4)
    assert_allclose(model.transition_covariance_, 1469.18, rtol=5e-4)
    assert_allclose(model.log_likelihood(flow), -632.5456, atol=1e-4)


def test_em_and_the_search_reach_the_same_maximum():
    random = np.random.default_rng(0)
    fixed = {"observation": [[1.0], [0.5]], "initial_mean": 0, "initial_covariance": 1}
    truth = StateSpaceModel(
        transition=0.7,
        transition_covariance=1.0,
        observation_covariance=[[1, 0.4], [0.4, 0.8]],
        transition_inputs=[1.0],
        observation_inputs=[0.5, -1.0],
        **fixed,
    )
    inputs = [random.normal(size=n) for n in (150, 1, 80)]
    y = [truth.sample(len(u), random, inputs=u)[0] for u in inputs]
    y = [np.where(random.random(each.shape) < 0.2, np.nan, each) for each in y]
    learn = ["transition_inputs", "observation_inputs"]
    by_em, by_search = (
        StateSpaceModel(**fixed, learn=learn, method=method, tol=tol, n_init=1).fit(
            y, inputs=inputs
        )
        for method, tol in (("em", 1e-9), ("likelihood", 1e-6))
    )
    assert by_em.convergence_.converged
    assert np.diff(by_em.convergence_.history).min() > 0
    assert by_em.log_likelihood(y, inputs=inputs) > truth.log_likelihood(y, inputs=inputs)
    for name in ["transition", "transition_covariance", "observation_covariance", *learn]:
        assert_allclose(getattr(by_em, f"{name}_"), getattr(by_search, f"{name}_"), atol=3e-3)


def test_everything_is_learned_from_the_number_of_states():
    turn = 0.95 * np.array([[0.8, 0.6], [-0.6, 0.8]])
    truth = StateSpaceModel(turn, [[1, 0], [0, 1], [1, 1]], 0.3, 0.5, initial_covariance=1)
    y = truth.sample(300, random_state=0)[0]
    model = StateSpaceModel(n_states=2, tol=1e-4).fit(y)
    assert model.convergence_.converged
    assert model.log_likelihood(y) > truth.log_likelihood(y)
    assert abs(np.linalg.eigvals(model.transition_)[0] - np.linalg.eigvals(turn)[0]) < 0.06


@pytest.mark.parametrize("seasonal", [Seasonal(4, variance=0), Seasonal(4, 2, variance=0)])
def test_rigid_parts_are_least_squares(seasonal):
    t = np.arange(23)
    y = 0.3 * t + np.resize([2, -1, 0, -1], 23) + np.random.default_rng(0).normal(size=23)
    model = StateSpaceModel(parts=[Trend(0, 0), seasonal]).fit(y)
    design = np.c_[np.ones(23), t, np.vstack([np.eye(3), -np.ones(3)])[t % 4]]
    weights, (misfit,), *_ = np.linalg.lstsq(design, y)
    trend, season = model.decompose(y).means.T
    assert_allclose(trend, design[:, :2] @ weights[:2], atol=1e-9)
    assert_allclose(season, design[:, 2:] @ weights[2:], atol=1e-9)
    assert_allclose(model.observation_covariance_, misfit / (23 - 5), rtol=1e-4)


@pytest.mark.parametrize("unit", [1e-8, 1e8])
def test_a_regression_beside_a_level_in_any_units(unit):
    random = np.random.default_rng(0)
    u = random.normal(size=120)
    y = 0.3 * random.normal(size=120).cumsum() + 2 * u + random.normal(size=120)
    plain = StateSpaceModel().fit(y, inputs=u)
    scaled = StateSpaceModel().fit(unit * y, inputs=u / unit)
    assert_allclose(plain.observation_inputs_, 2, atol=0.35)
    assert_allclose(scaled.observation_inputs_ / unit**2, plain.observation_inputs_, rtol=1e-4)
    assert_allclose(scaled.transition_covariance_ / unit**2, plain.transition_covariance_, 1e-3)


def test_learning_a_transition_in_any_units():
    y = StateSpaceModel(0.8, 1, 1.0, 0.3, initial_mean=9).sample(100, random_state=0)[0]
    plain, scaled = (StateSpaceModel(observation=1, tol=1e-4).fit(unit * y) for unit in (1, 1e6))
    assert_allclose(plain.transition_, 0.8, atol=0.15)
    assert_allclose(scaled.transition_, plain.transition_, rtol=1e-6)


@pytest.mark.parametrize("method", ["em", "likelihood"])
def test_a_constant_series(method):
    model = StateSpaceModel(method=method).fit(np.full(30, 5.0))
    assert_allclose(model.forecast(np.full(30, 5.0), 2).interval(0.9), 5, atol=1e-3)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"transition_covariance": -1}, "semi-definite"),
        ({"transition": np.eye(2), "transition_covariance": [[1, 2], [2, 1]]}, "semi-definite"),
        ({"transition": np.eye(2), "observation": [1, 1, 1]}, "shape"),
        ({"transition": np.nan}, "finite"),
        ({"observation": np.eye(2)}, "1 columns"),
        ({"transition": np.ones((3, 1, 1)), "observation": 1}, "for 3 steps"),
        ({"transition_inputs": [1.0]}, "inputs"),
        ({"parts": [Level(), Trend()]}, "two levels"),
        ({"parts": [Level()], "transition": 1}, "leave those out"),
        ({"parts": [Seasonal(12)]}, "too few"),
        ({"parts": [Seasonal(52.18)]}, "whole number"),
        ({"parts": [Seasonal(10**6)]}, "harmonics"),
        ({"parts": ["level"]}, "such as"),
        ({"learn": ["gain"]}, "must be one of"),
        ({"n_states": 1, "initial_covariance": np.inf}, "finite `initial_covariance`"),
    ],
)
def test_bad_input(settings, message):
    with pytest.raises((ValueError, TypeError), match=message):
        StateSpaceModel(**settings).fit(np.arange(6.0))


def test_it_says_what_is_missing():
    with pytest.raises(NotFittedError, match="or give observation_covariance"):
        StateSpaceModel(1, 1, 1).filter([1.0])


@pytest.mark.parametrize("frequency", ["D", "B", "MS", "QE"])
def test_dates_that_would_put_a_season_out_of_step_are_refused(frequency):
    dates = pd.date_range("2020-01-01", periods=40, freq=frequency)
    y = pd.Series(np.random.default_rng(0).normal(size=40), dates)
    model = StateSpaceModel(parts=[Level(0.1), Seasonal(4, variance=0)], observation_covariance=1)
    gapped = y.drop(dates[[9, 10]])
    for use in (model.fit, model.smooth, model.log_likelihood, lambda y: model.forecast(y, 2)):
        with pytest.raises(ValueError, match="dates are uneven"):
            use(gapped)
        with pytest.raises(ValueError, match="sort_index"):
            use(y[::-1])
    assert model.smooth(gapped.asfreq(frequency)).means.shape == (40, 4)
    assert model.log_likelihood([y, y]) == 2 * model.log_likelihood(y)
    if frequency != "B":  # joining forgets that weekends are meant to be left out
        assert model.log_likelihood(pd.concat([y, y]), [40, 40]) == 2 * model.log_likelihood(y)
    assert StateSpaceModel(1, 1, 1, 1).smooth(gapped).means.shape == (38, 1)
    with pytest.raises(TypeError, match=r"set_index\('index'\)"):
        model.fit(y.reset_index())
