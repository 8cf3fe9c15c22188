import numpy as np
import pytest
import torch
from scipy import special, stats

from dubito import likelihoods
from dubito.core.forecast import entropy
from dubito.core.gaussian_forecast import GaussianLabelsForecast, GaussianOutputs, log_mean_sigmoid
from dubito.core.randomness import stream

NO_NOISE = torch.empty(1, 0, dtype=torch.float64)


def normal(*shape, seed=0):
    return torch.randn(shape, generator=stream(seed), dtype=torch.float64)


def gaussian(mean, variance=None, root=None):
    def draw(n, seed):
        if root is None:
            return mean + variance.sqrt() * normal(n, *mean.shape, seed=seed)
        return mean + torch.tensordot(normal(n, len(root), seed=seed), root, 1)

    return GaussianOutputs(mean, root.square().sum(0) if variance is None else variance, draw, root)


@pytest.mark.parametrize("variance", [1e-6, 0.5, 10.0, 300.0])
def test_mean_sigmoid_matches_quadrature_far_into_the_tail(variance):
    mean = torch.linspace(-60, 20, 17, dtype=torch.float64)
    z = np.linspace(-30, 30, 6001)[:, None]
    terms = special.log_expit(mean.numpy() + variance**0.5 * z) + stats.norm.logpdf(z)
    expected = special.logsumexp(terms, 0) + np.log(0.01)
    actual = log_mean_sigmoid(mean, torch.full_like(mean, variance))
    np.testing.assert_allclose(actual, expected, atol=0.01)


@pytest.mark.parametrize(("classes", "correlated"), [(2, 1), (10, 1), (10, 0), (300, 0)])
@pytest.mark.parametrize("std", [0.3, 1.5, 5.0])
def test_labels_match_monte_carlo(classes, correlated, std):
    mean = 3 * normal(8, classes)
    if correlated:  # with a large shift that all classes share
        root = std * normal(classes, 8, classes, seed=1) / classes**0.5 + 9 * normal(classes, 8, 1)
        outputs = gaussian(mean, root=root)
    else:
        outputs = gaussian(mean, std**2 * (0.5 + normal(8, classes, seed=1).sigmoid()))
    forecast = likelihoods.Categorical().gaussian_forecast(outputs, NO_NOISE)
    log_probs, epistemic, aleatoric = forecast.summary
    draws = forecast.sample_functions(600_000 // max(30, classes), 5)
    probs = draws.mean(0)
    assert (probs * (probs.log() - log_probs)).sum(-1).mean() < (0.03 if classes > 10 else 0.01)
    information = entropy(probs.log()) - entropy(draws.log()).mean(0)
    assert (epistemic - information).abs().mean() < 0.2 * information.mean()
    torch.testing.assert_close(epistemic + aleatoric, entropy(log_probs))


def test_without_variance_labels_are_the_softmax_and_temperature_divides_logits():
    mean = 20 * normal(5, 7)
    forecast = likelihoods.Categorical().gaussian_forecast(gaussian(mean, 0 * mean), NO_NOISE)
    summary = forecast.tempered(2.0).summary
    torch.testing.assert_close(summary.center, (mean / 2).log_softmax(-1), atol=3e-4, rtol=0)
    assert not summary.epistemic.any()


def test_gaussian_noise_has_the_closed_form():
    mean, variance, y = normal(6, 2), normal(6, 2, seed=1).exp(), normal(6, 2, seed=2)
    forecast = likelihoods.Gaussian(0.3).gaussian_forecast(gaussian(mean, variance), NO_NOISE)
    assert torch.equal(forecast.summary.epistemic, variance)
    expected = stats.norm.logpdf(y, mean, (variance + 0.09).sqrt())
    np.testing.assert_allclose(forecast.log_prob(y), expected)


@pytest.mark.parametrize("std", [0.02, 0.3, 30.0])
def test_student_noise_matches_the_convolution(std):
    y = torch.linspace(-2, 2, 9, dtype=torch.float64) * (std + 0.3)
    outputs = gaussian(0 * y, 0 * y + std**2)
    forecast = likelihoods.StudentT(scale=0.3).gaussian_forecast(outputs, NO_NOISE)
    z = np.linspace(-8, 8, 16001)[:, None]
    density = (stats.t.pdf(y.numpy() - std * z, 8, scale=0.3) * stats.norm.pdf(z)).sum(0) / 1000
    np.testing.assert_allclose(forecast.log_prob(y), np.log(density), atol=0.05)
    torch.testing.assert_close(forecast.summary.epistemic, outputs.variance)


def test_the_split_of_uncertainty_survives_single_precision_on_confident_rows():
    generator = torch.Generator().manual_seed(0)
    mean = 150 * torch.randn(5000, 3, generator=generator)
    root = 17 * torch.randn(3, 5000, 3, generator=generator)
    mean[0], root[:, 0] = torch.tensor([4.0, 4.0, 0.0]), 0  # two leaders
    single, double = (
        GaussianLabelsForecast(GaussianOutputs(m, r.square().sum(0), None, r)).summary
        for m, r in ((mean, root), (mean.double(), root.double()))
    )
    torch.testing.assert_close(single.epistemic.double(), double.epistemic, atol=2e-5, rtol=0)
    torch.testing.assert_close(single.center[0], mean[0].log_softmax(0), atol=2e-3, rtol=0)
