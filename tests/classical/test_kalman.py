"""Filtering and smoothing, against dense Gaussian algebra and exact fractions."""

from fractions import Fraction

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import block_diag

from dubito.classical import Seasonal, StateSpaceModel, Trend, kalman
from dubito.classical.system_fitting import net


def dense(model, y, inputs=None):
    """The log-likelihood, and all states' mean and joint covariance, by generalised least squares
    for the diffuse start."""
    system, steps = model._system(), len(y)
    m = system.states
    a, c, q, r = (
        np.broadcast_to(each[:steps], (steps, *each.shape[1:]))
        for each in list(vars(system).values())[:4]
    )
    inputs = np.zeros((steps, 0)) if inputs is None else inputs
    difference = np.eye(steps * m)
    difference[m:, : (steps - 1) * m] -= block_diag(*a[1:], np.zeros((0, 0)))
    spread = np.linalg.inv(difference)
    shifts = np.vstack([system.initial_mean, inputs[1:] @ system.transition_inputs.T])
    proper = np.where(np.isinf(system.initial_covariance), 0, system.initial_covariance)
    mean, prior = spread @ shifts.ravel(), spread @ block_diag(proper, *q[1:]) @ spread.T
    flat = spread[:, :m][:, system.diffuse]
    values = (y.reshape(steps, -1) - inputs @ system.observation_inputs.T).ravel()
    seen = ~np.isnan(values)
    sensors = block_diag(*c)[seen]
    precision = np.linalg.inv(sensors @ prior @ sensors.T + block_diag(*r)[seen][:, seen])
    design, gain = sensors @ flat, prior @ sensors.T @ precision
    information, errors = design.T @ precision @ design, values[seen] - sensors @ mean
    start = np.linalg.solve(information, design.T @ precision @ errors)
    errors, left = errors - design @ start, flat - gain @ design
    total = np.linalg.slogdet(precision)[1] - np.linalg.slogdet(information)[1]
    total -= errors @ precision @ errors + (len(errors) - len(start)) * np.log(2 * np.pi)
    covariance = prior - gain @ sensors @ prior + left @ np.linalg.solve(information, left.T)
    mean = mean + flat @ start + gain @ errors
    return total / 2, mean.reshape(steps, m), covariance.reshape(steps, m, steps, m)


def random_model(random, m, p, steps=(), **changes):
    def covariance(size, stack=steps):
        root = random.normal(size=(*stack, size, size + 2))
        return root @ root.mT / size

    settings = {
        "transition": 0.9 * np.linalg.qr(random.normal(size=(*steps, m, m)))[0],
        "observation": random.normal(size=(*steps, p, m)),
        "transition_covariance": covariance(m),
        "observation_covariance": covariance(p),
        "transition_inputs": random.normal(size=(m, 2)),
        "observation_inputs": random.normal(size=(p, 2)),
        "initial_mean": random.normal(size=m),
        "initial_covariance": covariance(m, ()),
    }
    return StateSpaceModel(**settings | changes)


def check(model, y, inputs=None, atol=1e-8):
    total, means, joint = dense(model, y, inputs)
    steps = np.arange(len(y))
    system = model._system()
    arrays = net(system, y.reshape(len(y), -1), inputs)
    pairs = [smooth(system, *arrays) for smooth in (kalman.smooth_pairs, kalman.pairs_by_roots)]
    for states in (model.smooth(y, inputs=inputs), *(states for states, _ in pairs)):
        assert_allclose(states.log_likelihood, total, atol=10 * atol)
        assert_allclose(states.means, means, atol=atol)
        assert_allclose(states.covariances, joint[steps, :, steps], atol=atol)
    for _, lagged in pairs:
        assert_allclose(lagged, joint[steps[1:], :, steps[:-1]], atol=atol)
    assert_allclose(model.log_likelihood(y, inputs=inputs), total, atol=10 * atol)
    filtered = model.filter(y, inputs=inputs)
    _, means, joint = dense(model, y[:-2], None if inputs is None else inputs[:-2])
    assert_allclose(filtered.means[-3], means[-1], atol=atol)
    assert_allclose(filtered.covariances[-3], joint[-1, :, -1], atol=atol)


@pytest.mark.parametrize(("m", "p"), [(1, 1), (3, 1), (2, 4), (6, 3), (9, 2), (19, 5)])
@pytest.mark.parametrize("varying", [False, True])
@pytest.mark.parametrize("start", ["proper", "diffuse", "mixed"])
def test_random_systems_with_holes(m, p, varying, start):
    random, steps = np.random.default_rng(m + p), 16
    spread = {"diffuse": np.inf, "mixed": np.resize([np.inf, 2.0], m)}
    changes = {"initial_covariance": spread[start]} if start in spread else {}
    model = random_model(random, m, p, (steps,) if varying else (), **changes)
    y = np.where(random.random((steps, p)) < 0.25, np.nan, random.normal(size=(steps, p)))
    y[[0, 5]] = np.nan
    check(model, y, random.normal(size=(steps, 2)))


def test_the_steady_state_is_left_and_entered_again():
    random = np.random.default_rng(0)
    y = random.normal(size=(260, 2))
    y[100], y[130:200, 0] = np.nan, np.nan
    check(random_model(random, 2, 2), y, random.normal(size=(260, 2)), atol=1e-10)


def test_a_sparse_seasonal_system():
    parts = [Trend(0.1, 0.01), Seasonal(26, variance=0.2)]
    model = StateSpaceModel(parts=parts, observation_covariance=1.0)
    check(model, np.random.default_rng(0).normal(size=40), atol=1e-7)


def test_a_moving_average_with_no_observation_noise():
    # The filtered covariance tends to zero, where the usual smoother's gain amplifies errors.
    noise = np.outer([1, 0.5], [1, 0.5])
    model = StateSpaceModel([[0, 1], [0, 0]], [1, 0], noise, 0.0, initial_covariance=noise + 0.1)
    check(model, np.random.default_rng(0).normal(size=90), atol=1e-10)


def test_one_of_three_sensors_missing():
    noise = np.array([[1.0, 0.3, 0.5], [0.3, 2.0, 0.4], [0.5, 0.4, 1.5]])
    sensors, kept = np.array([[1.0, 0.0], [1.0, 1.0], [0.5, 2.0]]), [0, 2]
    three, two = (
        StateSpaceModel(np.eye(2), sensors[rows], 0.1, noise[rows][:, rows], initial_covariance=1)
        for rows in ([0, 1, 2], kept)
    )
    expected = two.filter(np.array([[0.7, -1.2]]))
    for y in (np.array([[0.7, np.nan, -1.2]]), np.ma.masked_equal([[0.7, 99, -1.2]], 99)):
        found = three.filter(y)
        assert_allclose(found.means, expected.means)
        assert_allclose(found.covariances, expected.covariances)
        assert_allclose(found.log_likelihood, expected.log_likelihood)


def test_a_long_ill_conditioned_run_in_float32():
    single = np.float32
    model = StateSpaceModel(
        single([[1, 1, 0.5], [0, 1, 1], [0, 0, 1]]),
        single([[1, 1e-4, 0], [1, 0, 0]]),
        single([0, 0, 1e-14]),
        single([1e-9, 1e-9]),
        initial_covariance=single(1e9),
    )
    y = single(3e-5 * np.random.default_rng(0).normal(size=(20_000, 2)))
    for states in (model.filter(y), model.smooth(y)):
        scaled = states.covariances / states.stds[:, None] / states.stds[..., None]
        assert abs(scaled - scaled.mT).max() < 1e-12
        assert np.linalg.eigvalsh(scaled).min() > -1e-12


def test_a_vague_start_and_a_precise_sensor_against_fractions():
    exact = np.vectorize(Fraction)
    transition, noise = np.array([[1.0, 1.0], [0.0, 1.0]]), np.diag([0, 2.0**-40])
    model = StateSpaceModel(transition, [1, 0], noise, 2.0**-30, initial_covariance=2.0**30)
    covariance = exact(2.0**30 * np.eye(2))
    for t, found in enumerate(model.filter(np.zeros(12)).covariances):
        if t:
            covariance = exact(transition) @ covariance @ exact(transition.T) + exact(noise)
        covariance -= np.outer(covariance[0], covariance[0]) / (covariance[0, 0] + Fraction(2**-30))
        assert_allclose(found, covariance.astype(float), rtol=1e-6)


def test_states_that_the_data_never_reach_have_infinite_variance():
    model = StateSpaceModel(np.eye(2), [1, 0], 0.0, 1.0)
    for states in (model.filter([1.0, 2.0, 6.0]), model.smooth([1.0, 2.0, 6.0])):
        assert_allclose(states.covariances[-1], [[1 / 3, 0], [0, np.inf]])
        assert_allclose(states.means[-1], [3, 0])
    assert_allclose(model.forecast([1.0, 2.0, 6.0], 1).variance, 4 / 3)


def test_certain_observations_are_skipped_or_impossible():
    model = StateSpaceModel(1, 1, 0.0, 0.0, initial_covariance=1.0)
    assert_allclose(model.log_likelihood([2.0, 2.0]), -2 - np.log(2 * np.pi) / 2)
    assert model.log_likelihood([2.0, 3.0]) == -np.inf
    with pytest.raises(ValueError, match="impossible"):
        model.smooth([2.0, 3.0])


def test_an_exploding_state_is_an_error():
    model = StateSpaceModel(np.diag([1, 10]), [1, 0], 1, 1, initial_covariance=1)
    with pytest.raises(ValueError, match="grew past"):
        model.filter(np.zeros(1000))


def test_online_steps_and_forecasts():
    random = np.random.default_rng(1)
    model = random_model(random, 3, 2, (12,), initial_covariance=np.inf)
    y, inputs = random.normal(size=(12, 2)), random.normal(size=(12, 2))
    y[3, 0] = np.nan
    filtered, tracker = model.filter(y[:9], inputs=inputs[:9]), model.online()
    for t in range(9):
        tracker.update(y[t], inputs[t])
        assert_allclose(tracker.covariance, filtered.covariances[t], atol=1e-9)
    assert_allclose(tracker.mean, filtered.means[-1])
    assert_allclose(tracker.log_likelihood, filtered.log_likelihood)

    _, means, joint = dense(model, np.vstack([y[:9], np.full((3, 2), np.nan)]), inputs)
    sensors = block_diag(*model.observation[9:])
    signal = sensors @ joint[9:, :, 9:].reshape(9, 9) @ sensors.T
    forecast = model.forecast(y[:9], 3, inputs=inputs[:9], future_inputs=inputs[9:])
    expected = sensors @ means[9:].ravel() + (inputs[9:] @ model.observation_inputs.T).ravel()
    assert_allclose(forecast.mean.ravel(), expected)
    assert_allclose(forecast.epistemic.ravel(), signal.diagonal())
    whole = signal + block_diag(*model.observation_covariance[9:])
    assert_allclose(forecast.variance.ravel(), whole.diagonal())
    draws, scale = forecast.sample(20_000, seed=0).flatten(1).numpy(), whole.diagonal() ** 0.5
    assert abs((draws.mean(0) - expected) / scale).max() < 5 / 20_000**0.5
    assert abs((np.cov(draws.T) - whole) / np.outer(scale, scale)).max() < 7 / 20_000**0.5
    with pytest.raises(ValueError, match="matrices for 12 steps"):
        tracker.forecast(4, inputs[:4])


@pytest.mark.parametrize("steps", [(), (12,)])
def test_one_step_ahead_agrees_with_the_online_filter(steps):
    random = np.random.default_rng(2)
    model = random_model(random, 3, 2, steps, initial_covariance=np.inf)
    y, inputs = random.normal(size=(2, 12, 2))
    y[6, 0] = np.nan
    found = model.one_step_ahead(y, 4, inputs=inputs)
    expected = model.online(y[:4], inputs=inputs[:4]).one_step_ahead(y[4:], inputs[4:])
    for name in ("mean", "epistemic", "aleatoric"):
        assert_allclose(getattr(found, name), getattr(expected, name), rtol=1e-9)
    assert_allclose(found.sample(20_000, seed=0).var(0), expected.variance, rtol=0.05)


def test_one_step_ahead_densities_add_up_to_the_likelihood():
    y = np.random.default_rng(0).normal(size=20)
    proper = StateSpaceModel(0.5, 1, 0.3, 1.0, initial_mean=1, initial_covariance=2)
    assert_allclose(proper.one_step_ahead(y).log_prob(y).sum(), proper.log_likelihood(y))
    diffuse = StateSpaceModel(parts=[Trend(0.1, 0.1)], observation_covariance=1)
    assert_allclose(diffuse.one_step_ahead(y, 2).log_prob(y[2:]).sum(), diffuse.log_likelihood(y))
    with pytest.raises(ValueError, match="Step 1 cannot be predicted"):
        diffuse.one_step_ahead(y)
