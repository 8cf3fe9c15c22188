import math

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

import dubito
from dubito import likelihoods, methods, priors
from dubito.core.network import Network
from dubito.core.sources import as_data
from dubito.methods.ensembles.ensemble import resampled
from dubito.methods.ensembles.tangent import Tangent
from tests.zoo import networks, specimen


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def assert_drawn_from(draws, mean, variance):
    assert ((draws.mean(0) - mean).abs() < 4 * (variance / len(draws)).sqrt()).all()
    assert ((draws.var(0) / variance).log().abs() < 3.5 * math.sqrt(2 / len(draws))).all()


@pytest.mark.parametrize("method", [methods.MAP(), methods.SWAG()], ids=["MAP", "SWAG"])
def test_members_start_apart_in_bare_parameters(method):
    still = type(method)(epochs=2, learning_rate=1e-9)
    data = (normal(32, 3), normal(32, seed=1))
    posterior = dubito.fit(
        networks.Branching(), data, likelihoods.Gaussian(1.0), methods.Ensemble(still, 3)
    )
    assert all(draws.std(0).mean() > 1e-3 for draws in posterior.sample_weights(3).values())


@pytest.mark.parametrize(
    "method",
    [
        methods.AnchoredEnsemble(members=2, epochs=8),
        methods.NTKEnsemble(members=2, epochs=8),
        methods.RankOne(epochs=8),
        methods.SWAG(epochs=4),
    ],
    ids=lambda method: type(method).__name__,
)
def test_trained_weights_are_not_thrown_away(method):
    case = specimen("mlp")
    x, y = case.test
    p = dubito.fit(case.network, case.train, case.likelihood(), method).predict(x)
    assert dubito.metrics.rmse(p, y) < 1.4 * case.loss(case.outputs(x), y).sqrt()


def test_bagged_means_have_the_bootstraps_variance():
    y, members = normal(40), 40
    method = methods.Ensemble(methods.MAP(learning_rate=0.1), members, epochs=80, bagging=True)
    network, data = nn.Linear(1, 1, bias=False), (torch.ones(40, 1), y)
    posterior = dubito.fit(
        network, data, likelihoods.Gaussian(1.0), method, prior=priors.Normal(99)
    )
    draws = posterior.sample_weights(members)["weight"].flatten()
    assert_drawn_from(draws, y.mean(), y.var(correction=0) / 40)


def test_bagging_takes_data_sets_and_loaders():
    rows = Subset(TensorDataset(torch.arange(200.0)[:, None], torch.arange(200.0)), range(200))
    for source in (rows, DataLoader(rows, 50)):
        bag = resampled(as_data(source), torch.Generator().manual_seed(0))
        assert bag.rows == 200
        assert 105 < len(bag.targets.unique()) < 145  # 1 - 1/e of them
    with pytest.raises(ValueError, match="Give tensors"):
        resampled(as_data(DataLoader(rows, 50, sampler=range(100))), torch.Generator())


def test_anchored_members_are_exact_draws_for_a_linear_model(regression):
    problem, members = regression(6, [1.0, 0.3, 0.0]), 60
    method = methods.AnchoredEnsemble(members=members, epochs=100, learning_rate=0.15)
    draws = problem.fit(method).sample_weights(members)["weight"][:, 0]
    assert_drawn_from(draws, problem.mean, problem.covariance.diag())


def test_tangent_is_the_jacobian_vector_product():
    network, x = Network(dubito.nn.MLP([3, 8, 2], "tanh").double()), normal(5, 3).double()
    direction = normal(network.size).double()
    jacobian = torch.autograd.functional.jacobian(
        lambda weights: network.outputs(weights[None], x)[0], network.weights
    )
    torch.testing.assert_close(
        Tangent(network, network.weights, direction)(x), jacobian @ direction
    )


def test_untrained_ntk_members_have_the_tangent_kernel_as_their_variance():
    """For one ReLU layer with no biases, the kernel is twice the last layer's share of it."""
    network = nn.Sequential(nn.Linear(4, 64, bias=False), nn.ReLU(), nn.Linear(64, 40, bias=False))
    x = normal(3, 4)

    def variance(kind):
        method = kind(members=12, epochs=1, learning_rate=1e-9, reinitialize=True)
        prior, data = priors.Normal(priors.FanIn(1.0)), (x, torch.zeros(3, 40))
        p = dubito.fit(network, data, likelihoods.Gaussian(1.0), method, prior=prior).predict(x)
        return (p.epistemic + p.mean.square()).mean(1)

    share = x.square().mean(1) / 2
    torch.testing.assert_close(variance(methods.AnchoredEnsemble), share, rtol=0.3, atol=0)
    torch.testing.assert_close(variance(methods.NTKEnsemble), 2 * share, rtol=0.3, atol=0)


def test_rank_one_draws_differ_by_rank_one_factors_and_predict_as_their_weights():
    network, x = dubito.nn.MLP([3, 5, 2]), normal(16, 3)
    method = methods.RankOne(members=1, epochs=2)
    posterior = dubito.fit(network, (x, normal(16, 2)), likelihoods.Gaussian(1.0), method)
    (member,) = posterior.members
    first, second = member.sample_weights(2)["layers.0.weight"]
    values = torch.linalg.svdvals(first / second)
    assert values[1] < 1e-5 * values[0]
    outputs = member.network.outputs(member.draw(8, member.seed)[0], x)
    torch.testing.assert_close(member.predict(x, 8).epistemic, outputs.var(0, correction=0))


def test_rank_one_factors_return_to_their_prior_where_the_data_say_nothing(regression):
    method = methods.RankOne(members=2, factor_std=0.2, epochs=500)
    for member in regression(8, [0.0, 0.0]).fit(method).members:
        torch.testing.assert_close(member.mean, torch.ones(3), atol=0.01, rtol=0)
        torch.testing.assert_close(member.std, torch.full((3,), 0.2), atol=0.01, rtol=0)


@pytest.mark.parametrize(
    "method",
    [
        methods.MCDropout(0.01, epochs=400),
        methods.SWAG(epochs=200),
        methods.RankOne(epochs=400),
        dubito.nn.VariationalLastLayer(epochs=400),
    ],
    ids=lambda method: type(method).__name__,
)
def test_noise_does_not_collapse_when_the_network_could_memorise(method):
    x = normal(1100, 10)
    y = x[:, 0] + 0.5 * normal(1100, seed=1)
    network = dubito.nn.MLP([10, 64, 1])
    p = dubito.fit(network, (x[:100], y[:100]), likelihoods.Gaussian(), method).predict(x[100:])
    assert dubito.metrics.coverage(p, y[100:], 0.9) > 0.75


def test_bad_settings_are_refused():
    with pytest.raises(TypeError, match="members="):
        methods.Ensemble(5)
    for build in (methods.Ensemble, methods.AnchoredEnsemble, methods.RankOne):
        with pytest.raises(ValueError, match="members must"):
            build(members=0)
