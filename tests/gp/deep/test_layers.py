import numpy as np
import pytest
import torch

from dubito import gp, likelihoods, metrics
from dubito.gp.deep.layers import DeepLatent, HiddenLayer
from dubito.gp.kernels import SquaredExponential
from dubito.gp.kernels.sample import Sample
from dubito.gp.solvers.bases import InducingBasis
from tests.gp.reference import assert_matches, dense, given, waves


def layer(variance, generator):
    points = torch.tensor(waves(6)[0])
    kernel = SquaredExponential(1.0, variance).started(Sample(points))
    mean = torch.randn(6, 2, generator=generator).double()
    root = 0.3 * torch.randn(2, 6, 6, generator=generator).double().tril(-1) + 0.5 * torch.eye(6)
    return HiddenLayer(InducingBasis(kernel, points), torch.eye(2).double(), mean, root)


def test_a_hidden_layer_has_the_textbook_moments_and_divergence():
    hidden, x = layer(0.8, torch.Generator().manual_seed(0)), torch.tensor(waves(5, 1)[0])
    kernel, points = hidden.basis.kernel, hidden.basis.points
    prior = kernel(points)
    factor, weights = torch.linalg.cholesky(prior), torch.linalg.solve(prior, kernel(points, x)).T
    values = torch.distributions.MultivariateNormal(
        (factor @ hidden.mean).T, scale_tril=factor @ hidden.root
    )
    covariance = kernel(x) + weights @ (values.covariance_matrix - prior) @ weights.T
    mean, variance = hidden.moments(x)
    torch.testing.assert_close(mean, x + weights @ values.mean.T)
    torch.testing.assert_close(variance, covariance.diagonal(0, 1, 2).T, rtol=1e-5, atol=0)
    reference = torch.distributions.MultivariateNormal(torch.zeros(6).double(), prior)
    torch.testing.assert_close(
        hidden.divergence, torch.distributions.kl_divergence(values, reference).sum()
    )


def test_with_silent_hidden_layers_it_is_the_shallow_process():
    (x, y), (new, _) = waves(40), waves(5, 1)
    shallow = given(x, y, gp.Collapsed(optimize=False, inducing=x))
    hidden = [layer(1e-16, torch.Generator().manual_seed(k)) for k in range(2)]
    latent = DeepLatent(torch.zeros(2), torch.ones(2), hidden, shallow.latent)
    deep = type(shallow)(**vars(shallow) | {"latent": latent})
    assert_matches(deep.predict(new), *dense(x, y, new)[:2], 1e-4)


def test_depth_fits_a_step_that_a_stationary_kernel_cannot():
    generator = np.random.default_rng(0)
    x = generator.uniform(-1, 1, 400)
    y = (x > 0) + 0.03 * generator.normal(size=400)
    shallow = gp.fit(x[:200], y[:200], method=gp.Collapsed(inducing=15))
    deep = gp.fit(x[:200], y[:200], method=gp.DeepGP(inducing=15, epochs=400))
    medians = [p.predict(x[200:]).log_prob(y[200:]).median() for p in (shallow, deep)]
    assert medians[1] > medians[0] + 0.3
    assert deep.log_evidence() > shallow.log_evidence() + 20


def test_labels_through_a_narrower_layer():
    (x, y), (new, truth) = waves(200, noise=0), waves(200, 1, noise=0)
    method = gp.DeepGP(width=2, inducing=20, epochs=100)
    posterior = gp.fit(np.tile(x, 2), y > 0, likelihood=likelihoods.Bernoulli(), method=method)
    assert metrics.accuracy(posterior.predict(np.tile(new, 2)), truth > 0) > 0.88


@pytest.mark.slow
def test_the_published_figures_on_kin8nm(shared_data):
    from benchmarks import data

    x, y, x_test, y_test = data.uci("kin8nm")
    for method, goal in ((gp.Collapsed(inducing=100), -0.93), (gp.DeepGP(), -1.24)):
        assert metrics.nll(gp.fit(x, y, method=method).predict(x_test), y_test) < goal
