import dataclasses

import numpy as np
import pandas as pd
import pytest
import torch

import dubito
from dubito import gp, likelihoods
from dubito.gp import factors, infinite, kernels
from dubito.gp.kernels.sample import Sample
from dubito.gp.solvers import evidence
from tests.gp.reference import (
    KERNEL,
    assert_matches,
    dense,
    finite_differences,
    given,
    matern,
    waves,
)


@pytest.mark.parametrize("rows", [1, 50, 801, 2000])
def test_equal_to_a_double_precision_cholesky_with_a_repeatable_evidence(rows):
    (x, y), (new, _) = waves(rows), waves(20, 1)
    x = x.astype(np.float32)
    mean, covariance, value = dense(x.astype(float), y, new)
    posterior = given(x, y)
    assert_matches(posterior.predict(new), mean, covariance, 1e-8)
    assert posterior.log_evidence() == pytest.approx(value, abs=1e-7)
    assert posterior.log_evidence() == given(x, y, seed=5).log_evidence()
    assert (posterior.log_evidence().kind, posterior.jitter) == ("exact", 0)


def test_the_default_is_exact_past_800_rows():
    (x, y), (new, _) = waves(801), waves(20, 1)
    posterior = gp.fit(x, y)
    length, variance = posterior.kernel.lengthscale.numpy(), float(posterior.kernel.variance)
    mean, covariance, value = dense(
        x,
        y - y.mean(),
        new,
        float(posterior.noise_std),
        lambda a, b: matern(a, b, length, variance),
    )
    assert_matches(posterior.predict(new), mean + y.mean(), covariance, 1e-7)
    assert posterior.log_evidence() == pytest.approx(value, abs=1e-6)


@pytest.mark.parametrize(("rows", "kept"), [(30, 100), (450, 1000), (450, 100)])
def test_the_gradient_matches_autograd_through_a_cholesky(rows, kept, monkeypatch):
    monkeypatch.setattr(evidence, "_KEPT_ROWS", kept)
    x, y = map(torch.tensor, waves(rows))
    y = torch.stack([y, x[:, 0].cos()], 1)
    kernel = (KERNEL + kernels.Linear()).started(Sample(x))
    noise = torch.linspace(0.05, 0.2, rows, dtype=x.dtype)
    leaves = vector, x, noise = [t.requires_grad_() for t in (kernel.vector(x), x, noise)]
    matrix = kernel.with_vector(vector).matrix(x, x) + noise.diag()
    expected = torch.distributions.MultivariateNormal(0 * noise, matrix).log_prob(y.T).sum()
    actual = evidence.log_evidence(kernel, vector, x, y, noise)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(v, leaves) for v in (actual, expected)))


def test_tuning_ends_at_a_peak_of_the_evidence():
    x, y = waves(250)
    posterior = gp.fit(x, y)
    kernel = posterior.kernel
    logs = torch.cat([kernel.lengthscale, kernel.variance[None], posterior.noise_std[None]]).log()

    def value(logs):
        *lengths, variance, noise = logs.exp().tolist()
        return torch.tensor(
            dense(x, y - y.mean(), x[:1], noise, lambda a, b: matern(a, b, lengths, variance))[2]
        )

    assert finite_differences(value, logs).abs().max() < 0.05


def test_tuning_on_blocks_loses_little_evidence():
    x, y = waves(900)
    blocks = gp.fit(x, y, method=gp.Exact(tuning_rows=250))
    assert 0 < gp.fit(x, y).log_evidence() - blocks.log_evidence() < 2


@pytest.mark.parametrize("noise", [np.full(60, 1e-4), np.geomspace(1e-5, 1, 60)])
def test_variances_at_the_training_inputs_with_tiny_or_per_row_noise(noise):
    x, y = waves(60, noise=0)
    mean, covariance, value = dense(x, y, x, noise)
    posterior = given(x, y, likelihood=None, noise_std=noise)
    predictive = posterior.predict(x)
    assert (predictive.epistemic >= 0).all()
    assert_matches(predictive, mean, covariance, 1e-4)
    assert posterior.log_evidence() == pytest.approx(value)


@pytest.mark.parametrize(
    "kernel",
    [
        kernels.SquaredExponential(3.0, 1e6),
        infinite.NNGP(infinite.dense_network(100, "erf", 0.5, 1.0), 1e6),
        infinite.NTK(infinite.dense_network(60, "relu", 1.0, 0.1), 1e6),
    ],
)
@pytest.mark.parametrize("rows", [20, 100])
def test_a_singular_matrix_gets_jitter_relative_to_its_diagonal(kernel, rows):
    x, y = (np.concatenate([part, part]) for part in waves(rows, noise=0))
    posterior = given(x, y, kernel=kernel, likelihood=likelihoods.Gaussian(1e-9))
    assert 0 < posterior.jitter / kernel(x).diagonal().median() < 1.01e-6
    predictive = posterior.predict(x[:9] + 0.1)
    assert predictive.mean.isfinite().all()
    assert (predictive.epistemic >= 0).all()
    assert predictive.sample_functions(2).isfinite().all()


@pytest.mark.parametrize("entry", [2.0, float("nan"), float("inf")])
@pytest.mark.parametrize("rows", [3, 200])
def test_a_matrix_that_jitter_cannot_mend_is_an_error(entry, rows):
    matrix = torch.eye(rows, dtype=torch.float64)
    matrix[2, 1] = entry
    with pytest.raises(ValueError, match="not finite and positive definite"):
        factors.factorize(matrix.clone, 0.0)


def test_an_update_with_repeated_noise_free_rows_stays_finite():
    x, y = waves(30, noise=0)
    posterior = given(x, y, likelihood=likelihoods.Gaussian(1e-12)).update((x[:5], y[:5]))
    assert posterior.jitter > 0
    np.testing.assert_allclose(posterior.predict(x).mean, y, atol=1e-6)


def test_a_solve_too_large_is_refused_by_naming_another():
    x = np.arange(1e6)
    with pytest.raises(ValueError, match=r"1,000,000 rows needs 7,450.6 GiB.*gp.FullScale"):
        gp.fit(x, x, method=gp.Exact())


def test_the_mauna_loa_evidence_is_the_published_one(shared_data):
    weeks = pd.read_csv(shared_data / "sequences/mauna_loa_co2.csv", parse_dates=["date"]).dropna()
    months = weeks.groupby(weeks.date.dt.year + (weeks.date.dt.month - 1) / 12).co2.mean()
    kernel = (
        34.4**2 * kernels.SquaredExponential(41.8)
        + 3.27**2 * kernels.SquaredExponential(180) * kernels.Periodic(1.0, 1.44)
        + 0.446**2 * kernels.RationalQuadratic(0.957, alpha=17.7)
        + 0.197**2 * kernels.SquaredExponential(0.138)
    )
    noise = likelihoods.Gaussian(0.0336**0.5)
    posterior = given(months.index, months, kernel=kernel, likelihood=noise, mean=None)
    assert posterior.log_evidence() == pytest.approx(-118.718, abs=1e-3)


def test_a_saved_process_that_is_too_large_opens_and_is_refused_at_first_use(tmp_path):
    posterior, many = given(*waves(5)), torch.ones(100_000, 2, dtype=torch.float64)
    latent = dataclasses.replace(posterior.latent, x=many, y=many[:, :1], noise=many[:, 0])
    dubito.save(dataclasses.replace(posterior, latent=latent), tmp_path / "process")
    loaded = dubito.load(tmp_path / "process")
    with pytest.raises(ValueError, match="100,000 rows needs"):
        loaded.predict(many[:1])
    with pytest.raises(ValueError, match="for each of its rows"):
        dataclasses.replace(latent, y=many[:3])


@pytest.mark.parametrize("threads", [1, 2])
def test_many_new_rows_get_the_same_variances_from_either_library(threads, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    (x, y), (new, _) = waves(200), waves(100, 1)
    assert_matches(given(x, y).predict(new), *dense(x, y, new)[:2], 1e-8)
