"""Each approximation for Gaussian noise, against the exact posterior in its limit."""

import numpy as np
import pytest
import torch

from dubito import gp, likelihoods
from dubito.gp import fitting, kernels
from dubito.gp.factors import greedy_cholesky
from dubito.gp.problem import Problem
from dubito.gp.solvers import collapsed, operators
from dubito.gp.solvers.bases import FourierBasis, InducingBasis
from dubito.gp.solvers.evidence import log_evidence
from dubito.gp.solvers.iterative import evidence_gradient
from dubito.gp.targets import settle
from tests.gp.reference import (
    KERNEL,
    NOISE,
    assert_matches,
    dense,
    finite_differences,
    given,
    matern,
    waves,
)

X, Y = waves(150)
NEW = np.concatenate([waves(12, 1)[0], [[-1.0, 5.0]]])
# A solver, then the tolerance of its moments and of its evidence.
LIMITS = {
    "collapsed": (gp.Collapsed(optimize=False, inducing=X), 1e-5, 1e-4),
    "variational": (gp.Variational(optimize=False, inducing=X), 1e-5, 1e-4),
    "full rank": (gp.ConjugateGradients(optimize=False, rank=150), 1e-5, 1e-4),
    "low rank": (gp.ConjugateGradients(optimize=False, rank=20, probes=400), 1e-2, 1.5),
    "grid": (gp.KISS(optimize=False, grid=70, tolerance=1e-4), 5e-3, 0.05),
    "all neighbours": (gp.FullScale(optimize=False, inducing=8, neighbors=150), 1e-6, 1e-6),
    "all points": (gp.FullScale(optimize=False, inducing=X, neighbors=1), 1e-5, 1e-4),
}


def problem(rows=60, targets=1, kernel=KERNEL):
    x, y = map(torch.tensor, waves(rows))
    y = torch.stack([y, 3 * x[:, 0].cos() + y][:targets], 1)
    likelihood, outputs, noise = settle(likelihoods.Gaussian(), y, None)
    plain = Problem(
        x=x, y=y, kernel=kernel, likelihood=likelihood, outputs=outputs, noise=noise + 1
    )
    return plain.started(search=False)


@pytest.mark.parametrize("noise", [NOISE, np.linspace(0.1, 0.4, 150)], ids=["one", "by row"])
@pytest.mark.parametrize(("method", "tolerance", "nats"), LIMITS.values(), ids=LIMITS)
def test_the_limit_is_the_exact_posterior(method, tolerance, nats, noise):
    mean, covariance, evidence = dense(X, Y, NEW, noise)
    posterior = given(X, Y, method, likelihood=None, noise_std=noise)
    assert_matches(posterior.predict(NEW), mean, covariance, tolerance)
    assert posterior.log_evidence() == pytest.approx(evidence, abs=nats)


def test_random_features_are_exact_for_their_own_kernel_and_approach_the_true_one():
    mean, covariance, _ = dense(X, Y, NEW)
    errors = []
    for count in (64, 1024):
        posterior = given(X, Y, gp.RandomFeatures(optimize=False, features=count))
        features, predictive = posterior.latent.basis.features, posterior.predict(NEW)

        def own(a, b, features=features):
            return (features(torch.tensor(a)) @ features(torch.tensor(b)).T).numpy()

        *moments, evidence = dense(X, Y, NEW, kernel=own)
        assert_matches(predictive, *moments, 1e-7)
        assert posterior.log_evidence() == pytest.approx(evidence)
        errors.append(np.abs(predictive.epistemic.numpy() / np.diag(covariance) - 1).mean())
    assert errors[1] < min(0.06, errors[0] / 2)
    assert np.abs(predictive.mean.numpy() - mean)[:-1].max() < 0.03


def test_the_collapsed_bound_is_titsias_formula_and_the_best_variational_one():
    points = X[:15]

    def nystrom(a, b):
        return matern(a, points) @ np.linalg.solve(matern(points, points), matern(points, b))

    mean, covariance, evidence = dense(X, Y, NEW, kernel=nystrom)
    bound = evidence - np.trace(matern(X, X) - nystrom(X, X)) / NOISE**2 / 2
    for solver in (gp.Collapsed, gp.Variational):
        posterior = given(X, Y, solver(optimize=False, inducing=points))
        left = matern(NEW, NEW) - nystrom(NEW, NEW)
        assert_matches(posterior.predict(NEW), mean, covariance + left, 1e-5)
        assert posterior.log_evidence() == pytest.approx(bound, abs=1e-3)


@pytest.mark.parametrize("kept", [0, 2**20])
@pytest.mark.parametrize("fourier", [False, True])
def test_the_collapsed_gradient_matches_finite_differences(fourier, kept, monkeypatch):
    monkeypatch.setattr(collapsed, "_KEPT_VALUES", kept)
    monkeypatch.setattr(collapsed, "feature_spans", lambda *_: [slice(25), slice(25, 60)])
    rows = problem(targets=2)
    spectrum = rows.kernel.spectrum(rows.x, 20, torch.Generator().manual_seed(0))

    def basis(vector):
        kernel = rows.kernel.with_vector(vector[:3])
        return (
            FourierBasis(kernel, spectrum)
            if fourier
            else InducingBasis(kernel, vector[4:].view(4, 2))
        )

    def bound(vector):
        with torch.enable_grad():
            return collapsed.collapsed_bound(rows, basis, vector, vector[3:4])

    vector = torch.cat([rows.vector, rows.x[:4].flatten()]).requires_grad_()
    actual = torch.autograd.grad(bound(vector), vector)[0]
    torch.testing.assert_close(actual, finite_differences(bound, vector), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("kind", ["stored", "recomputed", "grid"])
def test_the_stochastic_gradient_averages_to_the_exact_one(kind, monkeypatch):
    monkeypatch.setattr(operators, "_STORED_ROWS", 0 if kind == "recomputed" else 100)
    rows = problem(targets=2)
    vector = rows.vector.requires_grad_()
    noise = rows.replace(noise=vector[3:]).noise_variances
    log_evidence(rows.kernel, vector[:3], rows.x, rows.residuals, noise).backward()
    operator = operators.RowOperator(rows.x)
    if kind == "grid":
        operator = operators.GridOperator.sized(rows.x, [45, 30])
    draws = torch.stack(
        [evidence_gradient(rows, operator, rows.vector, 10, 24, k) for k in range(12)]
    )
    error = draws.std(0) / 12**0.5
    assert ((draws.mean(0) - vector.grad).abs() < 4.5 * error + 0.01 * vector.grad.abs()).all()
    assert error.max() < 1


def test_conjugate_gradients_never_understate_a_variance_past_800_rows():
    x, y = waves(801)
    posterior = given(x, y, gp.ConjugateGradients(optimize=False, rank=15))
    ratios = posterior.predict(NEW).epistemic.numpy() / np.diag(dense(x, y, NEW)[1])
    assert 1 - 1e-9 < ratios.min() <= ratios.max() < 1.011
    again = given(x, y, gp.ConjugateGradients(optimize=False, rank=15))
    assert again.log_evidence() == posterior.log_evidence()


@pytest.mark.parametrize("kernel", [KERNEL, kernels.Periodic([2.0, 5.0], 1.0, 1.0) * KERNEL])
def test_the_default_grid_is_fine_enough(kernel):
    exact, grid = (given(X, Y, s(optimize=False), kernel=kernel) for s in (gp.Exact, gp.KISS))
    expected = exact.predict(NEW)
    assert_matches(grid.predict(NEW), expected.mean.numpy(), np.diag(expected.epistemic), 0.03)


def test_the_decoupled_mean_reaches_the_exact_one_while_the_variance_stays():
    mean, _, evidence = dense(X, Y, NEW)
    settings = {"optimize": False, "inducing": X[:8]}
    plain = given(X, Y, gp.Variational(**settings))
    decoupled = given(X, Y, gp.Variational(**settings, mean_points=150, epochs=400))
    errors = [np.abs(p.predict(NEW).mean.numpy() - mean).mean() for p in (plain, decoupled)]
    assert errors[1] < errors[0] / 8
    assert plain.log_evidence() < decoupled.log_evidence() < evidence
    torch.testing.assert_close(plain.predict(NEW).std, decoupled.predict(NEW).std)


@pytest.mark.parametrize(
    "method",
    [
        gp.Collapsed(inducing=50, iterations=40),
        gp.Variational(inducing=50, batch_size=100, epochs=50),
        gp.RandomFeatures(features=200),
        gp.ConjugateGradients(rank=40, steps=10),
        gp.KISS(rank=40, steps=10, grid=30),
    ],
    ids=lambda method: type(method).__name__,
)
def test_tuning_comes_close_to_the_exact_evidence(method):
    x, y = waves(300)
    exact, posterior = gp.fit(x, y), gp.fit(x, y, method=method)
    assert posterior.log_evidence() == pytest.approx(exact.log_evidence(), abs=8)
    assert float(posterior.noise_std) == pytest.approx(float(exact.noise_std), rel=0.06)


@pytest.mark.parametrize("lengthscale", [0.1, 1.0])
def test_full_scale_is_within_five_percent_of_exact_for_rough_and_smooth_kernels(lengthscale):
    x, y = waves(1500)
    kernel = kernels.Matern(lengthscale, 1.0, 1.5)
    exact = given(x, y, kernel=kernel).predict(NEW)
    close = given(x, y, gp.FullScale(optimize=False, inducing=64, neighbors=48), kernel=kernel)
    np.testing.assert_allclose(close.predict(NEW).epistemic.sqrt(), exact.epistemic.sqrt(), 0.05)
    assert ((close.predict(NEW).mean - exact.mean) / exact.std).abs().max() < 0.1


def test_the_default_past_the_exact_size_keeps_its_standard_deviations(monkeypatch):
    x, y = waves(500)
    exact = gp.fit(x, y)
    monkeypatch.setattr(fitting, "EXACT_ROWS", 499)
    large = gp.fit(x, y)
    assert large.log_evidence().kind != "exact"
    np.testing.assert_allclose(large.predict(NEW).std, exact.predict(NEW).std, rtol=0.01)


@pytest.mark.parametrize(("columns", "many"), [(1, False), (6, True)])
def test_full_scale_takes_as_many_neighbours_as_it_needs(columns, many):
    random = np.random.default_rng(0)
    x, new = random.uniform(size=(2, 1200, columns))
    options = {"kernel": kernels.Matern(2.0, 100.0), "likelihood": likelihoods.Gaussian(0.05)}
    if columns == 1:
        options["kernel"] = kernels.Matern(0.02, 1.0)
    exact, ours = (
        gp.fit(x, np.sin(3 * x).sum(1), method=method, **options)
        for method in (gp.Exact(optimize=False), gp.FullScale(optimize=False, inducing=30))
    )
    assert (ours.latent.neighbors > 128) == many
    np.testing.assert_allclose(ours.predict(new[:20]).std, exact.predict(new[:20]).std, rtol=0.05)


@pytest.mark.parametrize("solver", [gp.Collapsed, gp.Variational])
def test_points_that_are_given_stay_where_they_are(solver):
    points, brief = waves(6, seed=1)[0], {"epochs": 3} if solver is gp.Variational else {}
    posterior = gp.fit(*waves(40), method=solver(inducing=points, **brief))
    np.testing.assert_array_equal(posterior.latent.basis.points, points)


@pytest.mark.parametrize("rank", [30, 60])
def test_a_greedy_factor_never_exceeds_its_matrix(rank):
    x = torch.from_numpy(waves(60)[0])
    matrix = kernels.Matern()(torch.cat([x[:50], x[:10]]))  # singular
    features = greedy_cholesky(matrix, rank, 0.0)
    left = torch.linalg.eigvalsh(matrix - features @ features.T)
    assert features.shape == (60, min(rank, 50))
    assert left.min() > -1e-12
    assert (left.max() < 1e-10) == (rank == 60)
