import itertools

import pytest
import torch
from torch import nn
from torch.distributions import Bernoulli, MultivariateNormal

from dubito.generative import VAE
from dubito.nn import MLP

GENERATOR = torch.Generator().manual_seed(0)
LOADINGS = torch.tensor([[1.0, 0.8, 0.6, 0.2, -0.7], [0.0, 0.5, -0.6, 0.9, 0.4]])
X = torch.randn(3000, 2, generator=GENERATOR) @ LOADINGS
X = (3 * (X + 0.4 * torch.randn(3000, 5, generator=GENERATOR)) + 10).double()


def linear(**settings):
    encoder, decoder = MLP([5, 4]).double(), MLP([2, 5]).double()
    return VAE(encoder=encoder, decoder=decoder, **settings).fit(X)


def implied_normal(model):
    """A linear decoder's marginal, as in probabilistic PCA, with a noise for each column."""
    layer, scale = model.parts.decoder.layers[0], model.layout.scale
    noise = model._decode(X.new_zeros(1, 2)).scale
    covariance = (layer.weight @ layer.weight.T + noise.square().diag()) * scale * scale[:, None]
    return MultivariateNormal(model.layout.mean + scale * layer.bias, covariance)


@pytest.fixture(scope="module")
def trained():
    return linear(epochs=60, learning_rate=0.03)


def test_a_linear_autoencoder_is_probabilistic_pca(trained):
    from sklearn.decomposition import PCA

    assert float(trained.elbo(X, 1000).mean()) == pytest.approx(
        PCA(2).fit(X.numpy()).score(X.numpy()), abs=0.05
    )
    exact = implied_normal(trained).log_prob(X[:50])
    torch.testing.assert_close(trained.log_prob(X[:50], 5000), exact, atol=0.03, rtol=0)


def test_samples_have_the_models_moments(trained):
    samples, normal = trained.sample(20_000), implied_normal(trained)
    torch.testing.assert_close(samples.mean(0), normal.mean, atol=0.12, rtol=0)
    torch.testing.assert_close(samples.T.cov(), normal.covariance_matrix, atol=0.5, rtol=0)


@pytest.mark.parametrize("posterior", ["planar", "radial", "coupling"])
def test_any_posterior_weighs_up_to_the_exact_density(posterior):
    model = linear(posterior=posterior, flow_depth=2, epochs=2, learning_rate=0.02, draws=3)
    z = X[:4, :2] / 10
    assert model.parts.latents.flow(z)[1].abs().max() > 0.01
    exact = implied_normal(model).log_prob(X[:8])
    torch.testing.assert_close(model.log_prob(X[:8], 40_000), exact, atol=0.08, rtol=0)
    assert (model.elbo(X[:8], 2000) < exact).all()


def test_refinement_closes_the_gap_to_the_best_diagonal_posterior():
    model = linear(epochs=1)
    scaled = model.parts.decoder.layers[0].weight / model._decode(X.new_zeros(1, 2)).scale[:, None]
    precision = torch.eye(2) + scaled.T @ scaled
    left = (precision.diag().log().sum() - precision.logdet()) / 2
    best = implied_normal(model).log_prob(X[:10]) - left
    torch.testing.assert_close(model.elbo(X[:10], 4000, refine=300), best, atol=0.03, rtol=0)
    assert model.amortization_gap(X[:10]).mean() > 1


def test_imputation_is_the_conditional_normal(trained):
    rows = X[:2].clone()
    rows[:, 1:] = torch.nan
    draws, normal = trained.impute(rows, 2000), implied_normal(trained)
    covariance = normal.covariance_matrix
    slope = covariance[1:, 0] / covariance[0, 0]
    mean = normal.mean[1:] + (rows[:, :1] - normal.mean[0]) * slope
    spread = (covariance.diag()[1:] - slope * covariance[1:, 0]).sqrt()
    assert (draws[..., 0] == rows[:, 0]).all()
    assert ((draws[..., 1:].mean(0) - mean).abs() < 4 * spread / 2000**0.5).all()
    torch.testing.assert_close(draws[..., 1:].std(0), spread.expand(2, 4), atol=0, rtol=0.07)


def test_wake_sleep_learns_and_its_density_matches_enumeration():
    causes = torch.rand(2000, 2, generator=GENERATOR) < 0.4
    x = causes.repeat_interleave(4, 1) ^ (torch.rand(2000, 8, generator=GENERATOR) < 0.05)
    model = VAE(posterior="binary", latents=4, draws=4, epochs=25, learning_rate=0.01).fit(x)
    x, z = x.float(), torch.tensor(list(itertools.product([0.0, 1.0], repeat=4)))
    prior = Bernoulli(logits=model.parts.latents.logits).log_prob(z).sum(1)
    joint = prior + Bernoulli(logits=model.parts.decoder(z)).log_prob(x[:200, None]).sum(2)
    assert (model.log_prob(x[:200], 2000) - joint.logsumexp(1)).abs().mean() < 0.03
    assert model.elbo(x[:200]).mean() > Bernoulli(x.mean(0)).log_prob(x).sum(1).mean() + 1.5
    best = joint[:20].logsumexp(1)
    plain, refined = model.elbo(x[:20], 2000), model.elbo(x[:20], 2000, refine=100)
    assert (refined < best + 0.05).all()
    assert (best - refined).mean() < 0.7 * (best - plain).mean()
    decoded, rows = Bernoulli(logits=model.parts.decoder(z)), x[:3].clone()
    chances = (prior + decoded.log_prob(rows[:, None])[..., :2].sum(2)).softmax(1) @ decoded.mean
    rows[:, 2:] = torch.nan
    filled = model.impute(rows, 2000).mean(0)
    torch.testing.assert_close(filled[:, 2:], chances[:, 2:], atol=4 * (0.5 / 2000) ** 0.5, rtol=0)


def test_imputation_finds_answers_that_lie_apart():
    class Parabola(nn.Module):
        def __init__(self):
            super().__init__()
            self.shift = nn.Parameter(torch.zeros(2))

        def forward(self, z):
            return self.shift + torch.cat([z, (z.square() - 1) / 2**0.5], 1)

    z = torch.randn(2000, 1, generator=GENERATOR)
    x = Parabola()(z).detach() + 0.1 * torch.randn(2000, 2, generator=GENERATOR)
    model = VAE(decoder=Parabola(), latents=1, epochs=10, learning_rate=0.01).fit(x)
    filled = model.impute([[torch.nan, 1.0], [0.3, 0.4]], 400)
    assert float((filled[:, 0, 0] > 0).float().mean()) == pytest.approx(0.5, abs=0.15)
    grid = torch.cartesian_prod(torch.linspace(-3, 3, 121), torch.ones(1))
    chances = model.log_prob(grid, 2000).softmax(0)
    distance = float(chances @ grid[:, 0].abs())
    assert distance > 1
    assert float(filled[:, 0, 0].abs().mean()) == pytest.approx(distance, abs=0.12)
    assert (filled[:, 1] == torch.tensor([0.3, 0.4])).all()


def test_a_poisson_model_sums_to_one_and_takes_only_counts():
    counts = torch.poisson(torch.full((300, 1), 4.0), GENERATOR)
    model = VAE(likelihood="poisson", epochs=10).fit(counts)
    assert float(model.log_prob(torch.arange(40), 2000).exp().sum()) == pytest.approx(1, abs=0.02)
    with pytest.raises(ValueError, match=r"Found 0\.5 in row 0.*whole numbers"):
        model.log_prob([0.5])


def test_tied_values_do_not_collapse_the_noise():
    x = torch.randint(3, (500, 1), generator=GENERATOR).repeat(1, 3)
    model = VAE(epochs=40, learning_rate=0.03).fit(x)
    assert (model._decode(torch.zeros(1, 2)).scale * model.layout.scale > 12**-0.5 - 1e-4).all()


def test_unsuitable_networks_are_refused():
    with pytest.raises(ValueError, match="decoder ends in a sigmoid"):
        VAE(decoder=nn.Sequential(MLP([2, 5]), nn.Sigmoid())).fit(X)
    with pytest.raises(ValueError, match="decoder gives 4 values for each row, but 5"):
        VAE(decoder=MLP([2, 4])).fit(X)
    with pytest.raises(ValueError, match=r"fails on rows of shape \(5,\)"):
        VAE(encoder=MLP([3, 4])).fit(X)
