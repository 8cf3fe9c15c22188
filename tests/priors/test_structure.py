"""Scaling rules, priors by name, relevance, and the checks of a prior."""

import math

import pytest
import torch
from scipy import stats
from torch import nn

import dubito
from dubito import likelihoods, methods, priors
from dubito.core.network import Network
from dubito.core.prior import NormalDensity
from dubito.priors.checks import tail_parameter


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def test_automatic_normal_follows_fan_in_and_centres_gains():
    density = priors.Normal().density(Network(nn.Sequential(nn.Linear(16, 2), nn.LayerNorm(2))))
    assert density.precision.tolist() == [4.0] * 32 + [0.25] * 2 + [1.0] * 2 + [0.25] * 2
    assert density.mean[0].tolist() == [0.0] * 34 + [1.0] * 2 + [0.0] * 2


def test_edge_of_chaos_has_its_closed_forms():
    assert priors.EdgeOfChaos("relu").gain == pytest.approx(math.sqrt(2), rel=1e-5)
    q = 0.8  # erf has E[φ²] = 2/π asin(2q / (1 + 2q)) and E[φ'²] = 4 / (π √(1 + 4q))
    variance = math.pi * math.sqrt(1 + 4 * q) / 4
    bias = q - variance * 2 / math.pi * math.asin(2 * q / (1 + 2 * q))
    assert priors.EdgeOfChaos("erf", bias**0.5).gain ** 2 == pytest.approx(variance, rel=1e-4)


def test_gradients_keep_their_size_only_at_the_edge_of_chaos():
    network = Network(dubito.nn.MLP([150] * 21, "tanh"))

    def growth(scaling):
        weights = (
            priors.Normal(scaling).density(network).sample(1, torch.Generator().manual_seed(0))
        )
        x = normal(16, 150).requires_grad_()
        (network.outputs(weights, x)[0] * normal(16, 150, seed=1)).sum().backward()
        return float(x.grad.square().mean())

    assert 0.4 < growth(priors.EdgeOfChaos("tanh", 0.3)) < 6
    assert growth(priors.FanIn(1.0, 0.3)) < 0.02
    assert growth(priors.FanIn(2.5, 0.3)) > 100


def test_by_name_gives_each_weight_the_first_pattern_that_matches():
    network = Network(dubito.nn.MLP([2, 3, 1]).double())
    prior = priors.ByName(
        {"*.bias": priors.Normal(3.0), "layers.0": priors.DoubleExponential(0.5)},
        default=priors.StudentT(2.0, df=4),
    )
    density, w = prior.density(network), normal(1, 13).double()
    laws = [stats.laplace(0, 0.5)] * 6 + [stats.norm(0, 3)] * 3 + [stats.t(4, 0, 2)] * 3
    expected = sum(law.logpdf(v) for law, v in zip([*laws, stats.norm(0, 3)], w[0], strict=True))
    value, grad = density.value_and_grad(w)
    assert float(value) == pytest.approx(expected)
    torch.testing.assert_close(grad, torch.func.grad(lambda w: density.log_prob(w)[0])(w))
    draws = density.sample(4000, torch.Generator().manual_seed(0))
    torch.testing.assert_close(draws[:, 12].std().item(), 3.0, rtol=4 / math.sqrt(8000), atol=0)


def test_normal_parts_join_into_one_normal():
    network = Network(dubito.nn.MLP([2, 3, 1]))
    density = priors.ByName({"layers.2": priors.Normal(0.5)}).density(network)
    assert isinstance(density, NormalDensity)
    assert density.precision[9:].tolist() == [4.0] * 4
    assert density.groups.tolist() == [0] * 6 + [1] * 3 + [-1] * 4


def test_patterns_that_match_nothing_are_errors():
    network = Network(dubito.nn.MLP([2, 3, 1]))
    with pytest.raises(ValueError, match="'head' matches no"):
        priors.ByName({"head": priors.Normal()}).density(network)
    with pytest.raises(ValueError, match=r"layers\.0\.weight"):
        priors.ARD(layer="head").density(network)
    with pytest.raises(TypeError, match="mapping"):
        priors.ByName({"head": 0.1})


def test_ard_is_a_multivariate_t_over_each_inputs_weights():
    density = priors.ARD(0.5).density(Network(nn.Linear(2, 3, bias=False).double()))
    w = normal(3, 2).double()
    law = stats.multivariate_t([0] * 3, 0.5**2 * 0.05 / 0.5, df=1)
    assert float(density.log_prob(w.view(1, 6))) == pytest.approx(law.logpdf(w.T).sum())


def test_ard_switches_off_useless_inputs():
    x = normal(300, 6)
    y = x[:, 1].sin() + x[:, 4].abs() + 0.1 * normal(300, seed=1)

    def relevance(prior):
        network, method = dubito.nn.MLP([6, 16, 1]), methods.Ensemble(members=2, epochs=300)
        posterior = dubito.fit(network, (x, y), likelihoods.Gaussian(0.1), method, prior=prior)
        return priors.ARD().relevance(posterior)

    shrunk, plain = relevance(priors.ARD()), relevance(priors.Normal())
    assert shrunk[[1, 4]].min() > 0.3
    assert shrunk[[0, 2, 3, 5]].max() < plain[[0, 2, 3, 5]].min() / 3


def test_prior_predictive_of_a_linear_model_has_the_closed_form():
    x, draws = normal(5, 3), 4000
    p = priors.predictive(
        nn.Linear(3, 1), x, likelihoods.Gaussian(0.5), priors.Normal(2.0), draws=draws
    )
    expected = 4 * (x.square().sum(1, keepdim=True) + 1)
    torch.testing.assert_close(p.epistemic, expected, rtol=4 * math.sqrt(2 / draws), atol=0)
    torch.testing.assert_close(p.aleatoric, torch.full((5, 1), 0.25))
    labels = priors.predictive(nn.Linear(3, 4), x, likelihoods.Categorical(), priors.Horseshoe())
    assert labels.sample_functions(7).shape == (7, 5, 4)
    with pytest.raises(ValueError, match="fewer `draws`"):
        priors.predictive(nn.Linear(3, 1), x, likelihoods.Gaussian(), draws=10**9)


@pytest.mark.parametrize("factors", [1, 2, 3])
def test_a_product_of_normals_has_half_their_number_as_theta(factors):
    sizes = normal(factors, 20_000, 10).prod(0).abs()
    assert tail_parameter(sizes) == pytest.approx(factors / 2, rel=0.17)  # it nears θ from below


def test_tails_grow_heavier_with_depth():
    network, prior = dubito.nn.MLP([3, 3, 3, 3, 3]), priors.Normal(priors.EdgeOfChaos())
    tails = priors.unit_tails(network, 10 * normal(1, 3), prior, draws=3000)
    assert [(tail.layer, tail.limit) for tail in tails] == [
        (f"layers.{2 * k}", (k + 1) / 2) for k in range(4)
    ]
    thetas = [tail.theta for tail in tails]
    assert thetas[0] == pytest.approx(0.5, abs=0.06)
    assert thetas == sorted(thetas)
    assert 1.1 < thetas[-1] < 2


@pytest.mark.parametrize(
    "prior", [priors.Normal(1.0), priors.ByName({"*.bias": priors.Normal(1.0)})]
)
def test_a_prior_in_unit_scale_still_fits_large_targets(prior):
    x = torch.randn(400, 2, generator=torch.Generator().manual_seed(0))
    y = 2e5 + 5e4 * (x[:, 0] + 0.2 * x[:, 1])
    network, method = dubito.nn.MLP([1, 16, 1]), dubito.methods.MAP()
    posterior = dubito.fit(network, (x[:, :1], y), likelihoods.Gaussian(), method, prior=prior)
    assert dubito.metrics.rmse(posterior.predict(x[:, :1]), y) == pytest.approx(1e4, rel=0.2)
