"""A kernel from outside the package needs no edit inside it."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch

import dubito
from dubito import gp
from dubito.gp import kernels
from dubito.nn import MLP
from tests.gp.reference import assert_matches, dense, given, waves


@dubito.saved
@dataclass(frozen=True, eq=False)
class Cauchy(kernels.Radial):
    """k = variance (1 + r²)^-power."""

    hyperparameters = ("lengthscale", "variance", "power")
    power: float | None = None

    def profile(self, squares):
        return (1 + squares) ** -self.power


@dubito.saved
@dataclass(frozen=True, eq=False)
class Quadratic(kernels.Kernel):
    """k = variance (offset + x·x')²."""

    hyperparameters = ("variance", "offset")
    variance: float | None = None
    offset: float = 2.0

    def matrix(self, x1, x2):
        return self.variance * (self.offset + x1 @ x2.T).square()


def cauchy(a, b):
    return 0.7 * (1 + ((a[:, None] - b) ** 2).sum(2) / 1.5**2) ** -2


GAUSSIAN = [
    gp.Exact(),
    gp.FullScale(inducing=8, neighbors=30),
    gp.Collapsed(inducing=20, iterations=5),
    gp.Variational(inducing=20, epochs=10),
    gp.ConjugateGradients(steps=2),
    gp.DeepGP(inducing=20, epochs=10),
    gp.DeepKernel(MLP([2, 8, 2]), epochs=60),
]
STATIONARY = [gp.KISS(grid=20, steps=2), gp.RandomFeatures(features=128, iterations=3)]
BINARY = [gp.Laplace(), gp.ExpectationPropagation()]


def name(value):
    return type(value).__name__


@pytest.mark.parametrize(
    ("kernel", "method"),
    [(Cauchy(), method) for method in GAUSSIAN + STATIONARY + BINARY]
    + [(Quadratic(), method) for method in GAUSSIAN[:5] + BINARY],
    ids=name,
)
def test_it_is_fitted_drawn_from_updated_and_saved(kernel, method, tmp_path):
    x = waves(80)[0] - 2
    y = x[:, 0] ** 2 - x[:, 1] + 0.1 * np.random.default_rng(1).normal(size=80)
    y = y > 1 if method in BINARY else y
    posterior = gp.fit(x[:60], y[:60], kernel=kernel, method=method)
    dubito.save(posterior.update((x[60:70], y[60:70])), tmp_path / "process")
    loaded = dubito.load(tmp_path / "process")
    p = loaded.predict(x[70:])
    torch.testing.assert_close(
        p.epistemic, posterior.update((x[60:70], y[60:70])).predict(x[70:]).epistemic
    )
    assert p.sample_functions(2).isfinite().all()
    if method in BINARY:
        assert dubito.metrics.accuracy(p, y[70:]) >= 0.8
    else:
        assert dubito.metrics.rmse(p, y[70:]) < y.std() / 2


@pytest.mark.parametrize(
    ("method", "tolerance"),
    [
        (gp.Exact(optimize=False), 1e-8),
        (gp.KISS(optimize=False, grid=60), 0.03),
        (gp.RandomFeatures(optimize=False, features=2000), 0.3),
    ],
    ids=name,
)
def test_it_gives_the_textbook_posterior(method, tolerance):
    (x, y), new = waves(40), waves(10, seed=1)[0]
    posterior = given(x, y, method, kernel=Cauchy(1.5, 0.7, 2.0))
    assert_matches(posterior.predict(new), *dense(x, y, new, kernel=cauchy)[:2], tolerance)


def test_its_own_hyperparameters_are_tuned():
    assert gp.fit(*waves(40), kernel=Cauchy()).kernel.power != pytest.approx(1, abs=0.05)


def test_a_rough_profile_has_gradients_at_repeated_rows_and_random_features():
    class Exponential(kernels.Radial):
        def profile(self, squares):
            return (-squares.sqrt()).exp()

    x, y = (np.concatenate([part, part[:3]]) for part in waves(30))
    ours, built_in = (
        gp.fit(x, y, kernel=k) for k in (Exponential(), kernels.Matern(smoothness=0.5))
    )
    assert ours.log_evidence() == pytest.approx(built_in.log_evidence(), abs=1e-3)
    kernel, points = ours.kernel, torch.tensor(x[:6])
    features = kernel.features(
        points, kernel.spectrum(points, 40_000, torch.Generator().manual_seed(0))
    )
    assert (features @ features.T - kernel(points)).abs().max() < 0.04 * kernel.variance


def test_a_profile_of_finite_range_has_no_random_features_but_still_has_draws():
    class Wendland(kernels.Radial):
        def profile(self, squares):
            return (1 - squares.sqrt()).clamp_min(0) ** 4 * (1 + 4 * squares.sqrt())

    x, y = waves(30)
    assert gp.fit(x, y, kernel=Wendland()).functions(2)(x + 0.1).isfinite().all()
    with pytest.raises(ValueError, match="Wendland has no random features"):
        gp.fit(x, y, kernel=Wendland(), method=gp.RandomFeatures())


@pytest.mark.parametrize("power", [0.01, 0.13, 1.0, 50.0])
def test_any_tail_has_random_features(power):
    x = torch.tensor(waves(6)[0])
    kernel = Cauchy(1.0, 1.0, power).started(kernels.Sample(x))
    features = kernel.features(x, kernel.spectrum(x, 40_000, torch.Generator().manual_seed(0)))
    assert (features @ features.T - kernel(x)).abs().max() < 0.04
