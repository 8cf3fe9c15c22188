import numpy as np
import pytest
import torch
from sklearn.gaussian_process import kernels as theirs

import dubito
from dubito import gp
from dubito.gp import kernels
from dubito.gp.kernels.sample import Sample
from tests.gp.reference import finite_differences, waves

LENGTHS = [0.7, 1.3, 2.0, 0.9, 1.1]
FREQUENCIES = [[0.1, 0.2, 0.05, 0.3, 0.1], [0.3, 0.02, 0.1, 0.1, 0.2]]
KERNELS = {
    "squared exponential": kernels.SquaredExponential(LENGTHS, 1.7),
    "shared length": kernels.Matern(1.5, 1.7),
    "Matérn 1/2": kernels.Matern(LENGTHS, 1.7, 0.5),
    "Matérn 3/2": kernels.Matern(LENGTHS, 1.7, 1.5),
    "rational quadratic": kernels.RationalQuadratic(LENGTHS, 1.7, 0.8),
    "periodic": kernels.Periodic(LENGTHS, 3.0, 1.7),
    "linear": kernels.Linear(LENGTHS, 1.7),
    "spectral mixture": kernels.SpectralMixture(2, FREQUENCIES, 2.0, [1.0, 0.7]),
    "sum": kernels.Matern(1.0, 0.6).on(0, 2) + kernels.Linear(2.0, 0.5) + 0.3,
    "product": 1.7 * kernels.SquaredExponential(2.0) * (kernels.Periodic(1.5, 1.0).on(1) + 0.2),
}
every_kernel = pytest.mark.parametrize("kernel", KERNELS.values(), ids=KERNELS)


def points(rows, columns=5, seed=0):
    return torch.tensor(np.random.default_rng(seed).uniform(-1, 1, (rows, columns)))


@pytest.mark.parametrize("columns", [1, 5])
@pytest.mark.parametrize(
    ("ours", "reference"),
    [
        (kernels.SquaredExponential(0.8, 2.0), 2 * theirs.RBF(0.8)),
        *((kernels.Matern(0.8, 2.0, nu), 2 * theirs.Matern(0.8, nu=nu)) for nu in (0.5, 1.5, 2.5)),
        (kernels.RationalQuadratic(0.8, 2.0, 0.6), 2 * theirs.RationalQuadratic(0.8, 0.6)),
        (3 * kernels.Matern(0.5, None, 1.5) + 0.2, 3 * theirs.Matern(0.5) + 0.2),
    ],
)
def test_values_match_scikit_learn(ours, reference, columns):
    a, b = points(7, columns).numpy(), points(9, columns, 1).numpy()
    np.testing.assert_allclose(ours(a, b), reference(a, b), rtol=1e-12)
    np.testing.assert_allclose(ours(a), reference(a), rtol=1e-12)


def test_the_others_match_their_formulas():
    a, b = points(7), points(9, seed=1)
    gaps, lengths = (a[:, None] - b).numpy(), np.array(LENGTHS)
    periodic = 1.7 * np.exp(-2 * (np.sin(np.pi * gaps / lengths) ** 2).sum(2) / 9)
    np.testing.assert_allclose(KERNELS["periodic"](a, b), periodic)
    mixture = sum(
        weight * (np.exp(-(gaps**2) / 8) * np.cos(2 * np.pi * gaps * frequency)).prod(2)
        for weight, frequency in zip((1.0, 0.7), FREQUENCIES, strict=True)
    )
    np.testing.assert_allclose(KERNELS["spectral mixture"](a, b), mixture)
    linear = 1.7 * (a.numpy() / lengths**2) @ b.numpy().T
    np.testing.assert_allclose(kernels.Linear(LENGTHS, 1.7, center=0)(a, b), linear)


@every_kernel
def test_matrices_are_covariances_with_the_stated_diagonal(kernel):
    x = points(40)
    matrix = kernel(x)
    torch.testing.assert_close(matrix, matrix.T)
    assert torch.linalg.eigvalsh(matrix).min() > -1e-12
    torch.testing.assert_close(kernel.started(Sample(x)).diagonal(x), matrix.diagonal())


@every_kernel
def test_gradients_match_finite_differences(kernel):
    x, weights = points(4), points(5, 4, 1)
    kernel = kernel.started(Sample(x))
    size = len(kernel.vector(x))

    def total(vector):  # with a repeated row, where a distance has no slope
        own, rows = kernel.with_vector(vector[:size]), vector[size:].view(4, 5)
        return (own.matrix(torch.cat([rows, rows[:1]]), rows) * weights).sum()

    vector = torch.cat([kernel.vector(x), x.flatten()]).requires_grad_()
    torch.testing.assert_close(
        torch.autograd.grad(total(vector), vector)[0],
        finite_differences(total, vector),
        rtol=1e-6,
        atol=1e-7,
    )


@every_kernel
def test_random_features_average_to_the_kernel(kernel):
    x, generator = points(5) / 2, torch.Generator().manual_seed(0)
    kernel = kernel.started(Sample(x))
    features = [kernel.features(x, kernel.spectrum(x, 300, generator)) for _ in range(30)]
    products = torch.stack([each @ each.T for each in features])
    error = products.std(0) / 30**0.5
    assert ((products.mean(0) - kernel.matrix(x, x)).abs() < 4.5 * error + 1e-12).all()
    assert error.max() < 0.06


def test_periods_and_frequencies_start_from_the_data():
    generator = np.random.default_rng(0)
    t = np.sort(generator.uniform(1000, 1040, 150))
    later = np.linspace(1040, 1046, 30)

    def signal(t):
        return np.sin(2 * np.pi * t / 3.1) + 0.6 * np.cos(2 * np.pi * t / 1.3)

    y = signal(t) + 0.1 * generator.normal(size=150)
    untuned = gp.fit(t, y, kernel=kernels.Periodic(), method=gp.Exact(optimize=False))
    assert float(untuned.kernel.period) == pytest.approx(3.1, rel=0.01)
    mixture = gp.fit(t, y, kernel=kernels.SpectralMixture(2))
    np.testing.assert_allclose(1 / mixture.kernel.frequency[:, 0], [3.1, 1.3], rtol=0.01)
    assert np.abs(mixture.predict(later).mean.numpy() - signal(later)).max() < 0.15


def test_fixed_values_stay_and_others_move():
    kernel = gp.fit(*waves(40), kernel=kernels.Matern([1.0, 2.0], 5.0, fixed="lengthscale")).kernel
    assert kernel.lengthscale.tolist() == [1.0, 2.0]
    assert kernel.variance < 4


def test_a_gpytorch_kernel_fits_like_ours_whatever_its_settings(tmp_path):
    gpytorch = pytest.importorskip("gpytorch")
    x, y = waves(210)
    module = gpytorch.kernels.RBFKernel(ard_num_dims=2)
    with gpytorch.settings.max_cholesky_size(1), gpytorch.settings.cg_tolerance(100):
        borrowed = gp.fit(x, y, kernel=kernels.GPyTorch(module))
    ours = gp.fit(x, y, kernel=kernels.SquaredExponential())
    assert borrowed.log_evidence() == pytest.approx(ours.log_evidence(), abs=0.01)
    assert not module.raw_lengthscale.any()
    dubito.save(borrowed, tmp_path / "gp")
    loaded = dubito.load(tmp_path / "gp", module)
    torch.testing.assert_close(loaded.predict(x).std, borrowed.predict(x).std)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: kernels.Matern(-1.0), "above zero"),
        (lambda: kernels.Matern(smoothness=2), "smoothness"),
        (lambda: kernels.Matern(fixed=["period"]), "no 'period'"),
        (lambda: kernels.Matern([1.0, 2.0])(points(3)), r"shape \(2,\)"),
        (lambda: kernels.Matern().on(7)(points(3)), "have 5"),
        (lambda: kernels.Matern() + "linear", "combine"),
    ],
)
def test_bad_kernels_are_refused(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build()


def test_tuning_a_period_over_many_cycles_does_as_well_as_knowing_it():
    generator, t = np.random.default_rng(1), np.arange(400.0)
    y = 0.5 * t + generator.normal(size=400).cumsum() + generator.normal(0, 3, 400)
    y += 15 * np.sin(2 * np.pi * t / 7) + 6 * np.cos(4 * np.pi * t / 7)
    rest = kernels.Linear() + kernels.Matern(smoothness=0.5)
    tuned, known = (
        gp.fit(t, y, kernel=rest + kernels.Periodic(7.0, fixed=fixed)) for fixed in ((), "period")
    )
    assert tuned.log_evidence() > known.log_evidence() - 1


def test_a_kernel_prints_as_it_is_written():
    kernel = kernels.Matern([1.0, 2.34567], 3.0) * (kernels.Periodic(7.0, 1.0, 2.0).on(1) + 0.5)
    assert str(kernel.started(Sample(points(3, 2)))) == (
        "Matern(lengthscale=[1, 2.346], variance=3, smoothness=2.5) * "
        "(Periodic(period=7, lengthscale=1, variance=2).on(1) + Constant(variance=0.5))"
    )


@every_kernel
def test_a_large_matrix_equals_its_parts(kernel):
    x = points(400)
    kernel = kernel.started(Sample(x))
    torch.testing.assert_close(kernel(x), torch.cat([kernel(part, x) for part in x.split(100)]))


def test_a_started_kernel_still_refuses_other_columns():
    with pytest.raises(ValueError, match=r"lengthscale has shape \(5,\)"):
        kernels.Matern().started(Sample(points(9)))(points(9, 1))
